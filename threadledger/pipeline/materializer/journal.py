"""A redo log that makes a commit to several derived tables atomic across failures.

ClickHouse has no multi-table transactions. So the rows of a commit are first written to a journal file, and if their
insertion is interrupted, the next commit starts by inserting them again.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from threadledger.common.atomic_file import write_atomically
from threadledger.pipeline.materializer.diff import TableDiff
from threadledger.processors.derivation.schema import LABEL, TIME, Column, conform_frame, is_all_default, is_uniform
from threadledger.records import arrays
from threadledger.storage.clickhouse import arrow_ipc
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.schema.derived_tables import INDEXED_TIME_COLUMNS, SORT_KEYS, TABLE_COLUMNS

_TABLE_METADATA_KEY = b"table"


class Journal:
    """`check_ownership` raises if this server is no longer the coordinator."""

    def __init__(self, client: ClickHouseClient, path: Path, check_ownership: Callable[[], None]) -> None:
        self._client, self._path, self._check_ownership = client, path, check_ownership

    def commit(self, diffs: Mapping[str, TableDiff], version: int) -> None:
        streams = [_serialize_diff(table, diff, version) for table, diff in diffs.items()]
        write_atomically(self._path, streams)
        self._insert_streams(streams)

    def replay(self) -> None:
        """Finish the interrupted commit, if there is one."""
        if not self._path.exists():
            return
        data = memoryview(self._path.read_bytes())
        reader, streams = pa.BufferReader(data), []
        while (start := reader.tell()) < len(data):
            pa.ipc.open_stream(reader).read_all()
            streams.append(data[start : reader.tell()])
        self._insert_streams(streams)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def _insert_streams(self, streams: list[memoryview]) -> None:
        self._check_ownership()
        self._client.insert_all((_read_table_name(stream), stream) for stream in streams)
        self.discard()


def _read_table_name(stream: memoryview) -> str:
    return str(pa.ipc.open_stream(stream).schema.metadata[_TABLE_METADATA_KEY].decode())


def _serialize_diff(table: str, diff: TableDiff, version: int) -> memoryview:
    """Return `diff` as an Arrow stream, without the columns that contain only their default.

    A tombstone has its key and its indexed times. With a time of 0, its granule would match every time range.
    """
    columns, tombstone_columns = TABLE_COLUMNS[table], [*SORT_KEYS[table], *INDEXED_TIME_COLUMNS.get(table, ())]
    written_columns = {
        series.name: columns[series.name]
        for series in diff.upserted
        if series.name in tombstone_columns or not is_all_default(series)
    }
    rows = diff.upserted[list(written_columns)]
    if diff.deleted.height:
        rows = pl.concat([rows, conform_frame(diff.deleted[tombstone_columns], written_columns)])
    is_deleted = np.arange(rows.height) >= diff.upserted.height
    column_arrays = {"version": np.full(rows.height, version, np.uint64), "deleted": is_deleted.view(np.uint8)}
    column_arrays |= {series.name: _convert_to_arrow(series, columns[series.name]) for series in rows}
    return arrow_ipc.serialize_table(pa.table(column_arrays, metadata={_TABLE_METADATA_KEY: table}))


def _convert_to_arrow(series: pl.Series, column: Column) -> pa.Array:
    if column is LABEL and is_uniform(series):
        return arrays.build_constant_labels(series[0], len(series))
    if column is LABEL:
        encoded = series.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
        return arrays.build_labels(encoded.indices, encoded.dictionary.cast(pa.large_string()))
    array = series.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    return array.view(pa.timestamp("ns", "UTC")) if column is TIME else array
