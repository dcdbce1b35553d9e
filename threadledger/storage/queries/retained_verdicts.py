"""Reads the retained verdicts of records, and the derived rows from which they are made."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow.compute as pc

from threadledger.processors.derivation import findings, retained_verdicts
from threadledger.processors.derivation.checkpoints.event_parser import PAUSED, RESUMED
from threadledger.processors.derivation.derive import COLUMNS
from threadledger.processors.derivation.retained_verdicts import (
    NO_RETAINED_VERDICTS,
    POINTER,
    RetainedVerdicts,
)
from threadledger.processors.derivation.schema import THREAD, conform_frame
from threadledger.processors.redaction.rules import PAYMENT_CARD
from threadledger.records import leaf, packing
from threadledger.records.attested.erasure import FindingsRetained, VerdictsRetained
from threadledger.records.packing import FIELD_DELIMITER, VALUE_DELIMITER
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literal
from threadledger.storage.queries import records

_CACHED_RECORD_COUNT = 64


def _build_field_sql(key: str) -> str:
    """Return the SQL for the text of the envelope attribute `key`."""
    prefix = FIELD_DELIMITER + key.encode() + VALUE_DELIMITER
    return (
        f"substringIndex(substring(envelope, position(envelope, {format_literal(prefix)}) + {len(prefix) + 1}), "
        "x'ff', 1)"
    )


class RetainedVerdictIndex:
    """Caches the range that each `VerdictsRetained` record covers. A lookup outside the ranges needs no query."""

    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client
        self._read_rows = lru_cache(_CACHED_RECORD_COUNT)(self._read_record_rows)
        self._ranges = pl.DataFrame()

    def reload_ranges(self) -> None:
        self._ranges = self._client.query_frame(
            f"SELECT toString(log_id) AS record_log_id, seq, {_build_field_sql('log_id')} AS covered_log_id,"
            f" toUInt64OrZero({_build_field_sql('first_seq')}) AS first_seq,"
            f" toUInt64OrZero({_build_field_sql('last_seq')}) AS last_seq,"
            f" toUInt64OrZero({_build_field_sql('generation')}) AS generation"
            f" FROM records WHERE kind = {Kind.ATTESTED} AND name = {format_literal(VerdictsRetained.NAME)}"
            " ORDER BY generation"
        )

    @property
    def next_generation(self) -> int:
        """Orders the records of all logs without a clock."""
        return int(self._ranges["generation"][-1]) + 1 if self._ranges.height else 1

    def find_records(self, pointers: pl.DataFrame) -> pl.DataFrame:
        """Return pointers to the `VerdictsRetained` records whose ranges contain any of `pointers`, oldest first."""
        ranges = self._ranges
        overlaps = np.zeros(ranges.height, bool)
        for (log_id,), group in pointers[POINTER].partition_by("log_id", as_dict=True).items():
            seqs = np.sort(group["seq"].to_numpy())
            first_indices = np.searchsorted(seqs, ranges["first_seq"].to_numpy())
            end_indices = np.searchsorted(seqs, ranges["last_seq"].to_numpy(), "right")
            overlaps |= (ranges["covered_log_id"] == log_id).to_numpy() & (first_indices < end_indices)
        return ranges.filter(overlaps).select(log_id="record_log_id", seq="seq")

    def load_verdicts(self, *frames: pl.DataFrame) -> RetainedVerdicts:
        """Return the retained verdicts of the records that the rows of `frames` point at."""
        if self._ranges.is_empty():
            return NO_RETAINED_VERDICTS
        pointers = pl.concat(frame[POINTER] for frame in frames)
        if (record_pointers := self.find_records(pointers)).is_empty():
            return NO_RETAINED_VERDICTS
        tables = {name: [getattr(NO_RETAINED_VERDICTS, name)] for name in retained_verdicts.COLUMNS}
        for log_id, seq in record_pointers.iter_rows():
            for name, rows in self._read_rows(log_id, seq):
                tables[name].append(rows.join(pointers, POINTER, "semi"))
        return RetainedVerdicts(
            **{
                name: pl.concat(parts).unique(retained_verdicts.KEYS[name], keep="last")
                for name, parts in tables.items()
            }
        )

    def _read_record_rows(self, log_id: str, seq: int) -> list[tuple[str, pl.DataFrame]]:
        """Return the rows by table. A record that does not match its leaf hash has none, and `verify` reports it."""
        tables = []
        for packed in records.iter_packed_at(self._client, pl.DataFrame({"log_id": [log_id], "seq": [seq]})):
            is_intact = pc.equal(leaf.compute_leaf_hashes(packed), packed["leaf"])
            for record in packing.unpack_batch(packed.filter(is_intact)).to_records():
                verdicts = VerdictsRetained.from_record(record)
                name = verdicts.table
                rows = retained_verdicts.decode_rows(verdicts.rows, retained_verdicts.COLUMNS[name])
                tables.append((name, rows.with_columns(log_id=pl.lit(verdicts.log_id))))
        return tables


def read_content_dependent_spans(client: ClickHouseClient, threads: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return the columns `names` of the tool calls in `threads`, and of the spans that contained a payment card."""
    return _read_thread_rows(client, "spans", threads, names, f"tool != '' OR position(data_classes, '{PAYMENT_CARD}')")


def read_approvals(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    return _read_thread_rows(client, "approvals", threads, [*THREAD, *retained_verdicts.COLUMNS["approvals"]])


def find_conflicting_resends(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return the pointers of the resent spans in `threads` that differ from their first version."""
    return _read_thread_rows(client, "events", threads, POINTER, "differs")


def find_review_span_events(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return the pointers of the spans in `threads` that have a pause or resume event."""
    return _read_thread_rows(client, "events", threads, POINTER, f"position > 0 AND name IN ('{PAUSED}', '{RESUMED}')")


def read_findings(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    return _read_thread_rows(client, "findings", threads, [*THREAD, *findings.TABLE.columns])


def read_retained_findings(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return the rows in `events` of the `FindingsRetained` records in `threads`."""
    names = [*THREAD, "name", "kind", "data"]
    return _read_thread_rows(client, "events", threads, names, f"name = '{FindingsRetained.NAME}'")


def _read_thread_rows(
    client: ClickHouseClient, table: str, threads: pl.DataFrame, names: Sequence[str], predicate: str = "1"
) -> pl.DataFrame:
    """Return the columns `names` of the rows in `threads` that match `predicate`."""
    in_threads = build_in_predicate(threads["tenant", "opened", "thread_id"])
    columns = {name: COLUMNS[table][name] for name in names}
    selected = ", ".join(f"`{name}`" for name in columns)
    return conform_frame(
        client.query_frame(f"SELECT {selected} FROM {table} FINAL WHERE {in_threads} AND ({predicate})"), columns
    )
