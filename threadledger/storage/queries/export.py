"""Reads received records for export, in batches of a few megabytes."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.processors.dialects import FIELD_KEYS
from threadledger.processors.dialects.base import LIFTED_PREFIX
from threadledger.records import packing
from threadledger.records.packing import Part
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literal, format_literals
from threadledger.storage.queries import records
from threadledger.storage.schema.base_tables import BLOCK_SIZE

# Each batch becomes one request, which must fit a Collector's default gRPC limit of 4 MiB.
BATCH_BYTES = 2 * 2**20
_RECORD_OVERHEAD_BYTES = 1024
_RECORD_TIME_SQL = "if(start > 0, toInt128(start), toUnixTimestamp64Nano(received))"


class ExportReader:
    """Reads a tenant's spans and log records, including duplicates, as of the time of its construction."""

    def __init__(
        self,
        client: ClickHouseClient,
        tenant: str,
        kinds: Sequence[Kind],
        thread_ids: Sequence[str] = (),
        since_ns: int | None = None,
        until_ns: int | None = None,
    ) -> None:
        predicates = [f"tenant = {format_literal(tenant)}", f"kind IN ({format_literals(map(int, kinds))})"]
        predicates += [
            f"{_RECORD_TIME_SQL} {operator} {bound}"
            for operator, bound in ((">=", since_ns), ("<", until_ns))
            if bound is not None
        ]
        if thread_ids:
            pointers = pl.concat(records.list_thread_pointers(client, tenant, thread_id) for thread_id in thread_ids)
            predicates.append(build_in_predicate(pointers) if pointers.height else "0")
        self._client, self._predicate = client, " AND ".join(predicates)
        self._blocks = client.query_frame(
            f"SELECT log_id, intDiv(seq, {BLOCK_SIZE}) AS block, max(seq) AS last, count() AS records"
            f" FROM records WHERE {self._predicate} GROUP BY log_id, block"
            " ORDER BY max(min(received)) OVER (PARTITION BY log_id ORDER BY block), log_id, block"
        )
        self.record_count = int(self._blocks["records"].sum())

    def iterate_batches(self) -> Iterator[list[Record]]:
        """Yield each log's records in order of arrival, so that an import keeps the same version of a resent span."""
        for log_id, block, last_seq, _ in self._blocks.iter_rows():
            pointers = self._client.query_frame(
                f"SELECT log_id, seq FROM records WHERE {self._predicate}"
                f" AND log_id = {format_literal(log_id)} AND intDiv(seq, {BLOCK_SIZE}) = {block}"
                f" AND seq <= {last_seq}"
            )
            for packed in records.iter_packed_at(self._client, pointers):
                yield from map(_unpack_records, _split_batches(packed))


def _unpack_records(packed: pa.Table) -> list[Record]:
    """Unpack `packed`. If content was removed, copy the usage and ids extracted from it to standard attributes."""
    unpacked = packing.unpack_batch(packed).to_records()
    for index in np.flatnonzero(pc.binary_length(packed["content_digest"])):
        attributes = unpacked[index].attributes
        for aliases in FIELD_KEYS.values():
            key = next((alias for alias in aliases if alias in attributes), "")
            if key.startswith(LIFTED_PREFIX):
                attributes[aliases[0]] = attributes[key]
    return unpacked


def _split_batches(packed: pa.Table) -> Iterator[pa.Table]:
    sizes = sum(np.asarray(pc.binary_length(packed[part.column])) for part in Part) + _RECORD_OVERHEAD_BYTES
    _, starts, counts = np.unique(np.cumsum(sizes) // BATCH_BYTES, return_index=True, return_counts=True)
    return (packed.slice(start, count) for start, count in zip(starts.tolist(), counts.tolist(), strict=True))
