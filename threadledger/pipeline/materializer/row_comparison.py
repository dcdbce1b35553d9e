"""Compares stored derived rows with the rows derived from the records."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from threadledger.common.worker import CAUGHT_EXCEPTIONS
from threadledger.pipeline.materializer.deriver import Deriver
from threadledger.pipeline.materializer.diff import diff_table
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, get_record_pointers
from threadledger.pipeline.materializer.working_set import WorkingSet
from threadledger.processors.derivation.derive import Frames
from threadledger.processors.derivation.volumes import merge_thread_rows
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.queries import consistency, derived_rows, volumes
from threadledger.storage.queries.filters import UnassignedEventFilter
from threadledger.storage.schema.derived_tables import SORT_KEYS

_EVENT_BATCH_SIZE = 50_000
_MAX_REPORTED_ROWS = 100


@dataclass(frozen=True)
class RowDifference:
    table: str
    tenant: str
    thread_id: str
    detail: str


def compare_open_volumes(
    deriver: Deriver, create_working_set: Callable[[], WorkingSet], threads: pl.DataFrame
) -> list[RowDifference]:
    def derive_rows() -> tuple[Frames, Frames]:
        (working_set := create_working_set()).add_threads(threads)
        expected = deriver.derive_open_rows(working_set, from_records=True)
        return working_set.frames, expected

    return _compare_frames(derive_rows, threads)


def compare_closed_volume(deriver: Deriver, volume: int) -> list[RowDifference]:
    stored = volumes.load_volume(deriver.client, volume)
    return _compare_frames(
        lambda: (stored, deriver.derive_closed_volume(volume, get_record_pointers(stored))), stored["threads"]
    )


def compare_volume_sums(client: ClickHouseClient, split_threads: pl.DataFrame) -> list[RowDifference]:
    """Compare the rows of `split_threads` with the sums of their volumes."""
    keys = split_threads[THREAD_KEY]
    stored, expected = (
        derived_rows.read_threads(client, keys),
        merge_thread_rows(volumes.read_volume_rows(client, keys)),
    )
    duplicates = consistency.find_threads_with_duplicate_spans(client, keys).iter_rows()
    return [
        *_compare_rows("threads", stored, expected),
        *(RowDifference("spans", tenant, thread_id, "a span is in two volumes") for tenant, thread_id in duplicates),
    ]


def compare_unassigned_events(deriver: Deriver) -> Iterator[RowDifference]:
    for event_filter in derived_rows.split_event_filter(deriver.client, UnassignedEventFilter(), _EVENT_BATCH_SIZE):
        stored = derived_rows.read_unassigned_events(deriver.client, event_filter)
        try:
            yield from _compare_rows("events", stored, deriver.derive_unassigned_events(stored))
        except ClickHouseError:
            raise
        except CAUGHT_EXCEPTIONS as error:
            yield RowDifference("events", "", "", f"events without a thread cannot be derived: {type(error).__name__}")


def _compare_frames(derive_rows: Callable[[], tuple[Frames, Frames]], threads: pl.DataFrame) -> list[RowDifference]:
    """`derive_rows` returns the stored and the expected rows of `threads`."""
    try:
        stored, expected = derive_rows()
    except ClickHouseError:
        raise
    except CAUGHT_EXCEPTIONS as error:
        tenant, thread_id = threads[THREAD_KEY].row(0)
        detail = f"this thread or a later one cannot be derived: {type(error).__name__}"
        return [RowDifference("threads", tenant, thread_id, detail)]
    tables = (table for table in expected if table != "traces")
    return [difference for table in tables for difference in _compare_rows(table, stored[table], expected[table])]


def _compare_rows(table: str, stored: pl.DataFrame, expected: pl.DataFrame) -> Iterator[RowDifference]:
    if (diff := diff_table(table, stored, expected)).is_empty:
        return
    for row in diff.deleted.head(_MAX_REPORTED_ROWS).iter_rows(named=True):
        yield RowDifference(table, row["tenant"], row["thread_id"], f"{_describe_row(table, row)} has no source record")
    key, expected_rows = list(SORT_KEYS[table]), diff.upserted.head(_MAX_REPORTED_ROWS)
    stored_rows = stored.join(expected_rows, on=key, how="semi").iter_rows(named=True)
    stored_by_key = {tuple(row[name] for name in key): row for row in stored_rows}
    for row in expected_rows.iter_rows(named=True):
        if stored_row := stored_by_key.get(tuple(row[name] for name in key)):
            detail = f"was changed in {', '.join(name for name, value in row.items() if value != stored_row[name])}"
        else:
            detail = "is missing"
        yield RowDifference(table, row["tenant"], row["thread_id"], f"{_describe_row(table, row)} {detail}")


def _describe_row(table: str, row: Mapping[str, object]) -> str:
    key = [f"{name} {row[name]}" for name in SORT_KEYS[table] if name not in (*THREAD_KEY, "opened", "volume")]
    return f"the row with {', '.join(key)}" if key else "the thread's row"
