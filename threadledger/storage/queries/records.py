"""Writes and reads the `records` table."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.records import arrays, leaf, packing
from threadledger.records.batch import ROW_SCHEMA, Batch
from threadledger.records.packing import PACKED_SCHEMA, Part
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals, format_timestamp
from threadledger.storage.clickhouse.settings import BULK_READ_SETTINGS
from threadledger.storage.queries.derived_rows import IN_THREAD, load_progress
from threadledger.storage.schema.base_tables import BLOCK_SIZE

MAX_CHUNK_BYTES = 24 * 2**20
STORED_SCHEMA = PACKED_SCHEMA.append(pa.field("leaf", pa.binary(32)))
COLUMNS_WITHOUT_PROOF = [*ROW_SCHEMA.names, *(part.column for part in Part)]
POINTER = ["log_id", "seq"]

STRINGS_AS_BYTES_SETTINGS = {"output_format_arrow_string_as_string": 0}
_ROW_OVERHEAD_BYTES = 200


def insert_records(client: ClickHouseClient, packed: pa.Table, may_exist: bool) -> None:
    """Insert consecutive records of one log, idempotently.

    `may_exist` means that an earlier call may have inserted some.
    """
    log_id, first_seq, last_seq = packed["log_id"][0].as_py(), packed["seq"][0].as_py(), packed["seq"][-1].as_py()
    # The token guards against an earlier insert that is still in progress. ClickHouse may retain a token whose rows
    # were lost in a power failure, so a repeated insert is checked, and retried with a new token if rows are missing.
    range_token = f"{log_id}/{first_seq}-{last_seq}"
    for token in (range_token, secrets.token_hex()) if may_exist else (range_token,):
        if may_exist:
            existing = client.query_arrow(
                f"SELECT seq FROM records WHERE {build_range_predicate(log_id, first_seq, last_seq + 1)}"
            )
            packed = packed.filter(
                pc.invert(pc.is_in(packed["seq"], existing["seq"].combine_chunks()))
            ).combine_chunks()
        if packed.num_rows:
            client.insert("records", to_insertable(packed), {"insert_deduplication_token": token})


def to_insertable(packed: pa.Table) -> pa.Table:
    """Return `packed` with `received` as a timestamp, because ClickHouse would read an integer as seconds."""
    received = packed["received"].cast(pa.timestamp("ns", "UTC"))
    return packed.set_column(packed.schema.get_field_index("received"), "received", received)


def build_range_predicate(log_id: str, first_seq: int, end_seq: int) -> str:
    blocks = f"intDiv(seq, {BLOCK_SIZE}) BETWEEN {first_seq // BLOCK_SIZE} AND {(end_seq - 1) // BLOCK_SIZE}"
    return f"log_id = {format_literal(log_id)} AND {blocks} AND seq >= {first_seq} AND seq < {end_seq}"


def build_pointer_predicate(pointers: pl.DataFrame) -> str:
    predicates = []
    for (log_id,), group in pointers.partition_by("log_id", as_dict=True).items():
        seqs = group["seq"].sort().unique(maintain_order=True).to_numpy()
        predicate = build_range_predicate(str(log_id), int(seqs[0]), int(seqs[-1]) + 1)
        if len(seqs) * 2 <= seqs[-1] - seqs[0]:
            blocks = format_literals(np.unique(seqs // BLOCK_SIZE).tolist())
            predicate = f"log_id = {format_literal(str(log_id))} AND indexHint(intDiv(seq, {BLOCK_SIZE}) IN ({blocks}))"
            predicate += f" AND seq IN ({format_literals(seqs.tolist())})"
        else:
            all_seqs = np.arange(seqs[0], seqs[-1], dtype=seqs.dtype)
            if len(gaps := np.setdiff1d(all_seqs, seqs, assume_unique=True)):
                predicate += f" AND seq NOT IN ({format_literals(gaps.tolist())})"
        predicates.append(f"({predicate})")
    return " OR ".join(predicates) or "0"


def select_packed(client: ClickHouseClient, predicate: str, columns: Sequence[str] = STORED_SCHEMA.names) -> pa.Table:
    """Return the rows that match `predicate` exactly as stored, in log order."""
    table = client.query_arrow(
        f"SELECT {', '.join(columns)} FROM records WHERE {predicate}",
        settings=STRINGS_AS_BYTES_SETTINGS | BULK_READ_SETTINGS,
    )
    packed = pa.table(
        {name: _cast_column(table[name].combine_chunks(), STORED_SCHEMA.field(name).type) for name in columns}
    )
    log_ids = arrays.combine_chunks(packed["log_id"])
    sort_indexes = np.lexsort((packed["seq"].to_numpy(), pc.rank(log_ids.dictionary).take(log_ids.indices)))
    return packed if (np.diff(sort_indexes) == 1).all() else packed.take(sort_indexes)


def _cast_column(column: pa.Array, target_type: pa.DataType) -> pa.Array:
    if not pa.types.is_dictionary(target_type):
        return column.cast(target_type)
    # ClickHouse's dictionary also contains the values of rows that were not selected.
    encoded = arrays.prune_dictionary(column.dictionary_encode())
    return arrays.build_labels(encoded.indices, packing.decode_utf8(encoded.dictionary))


def _iter_chunks(
    client: ClickHouseClient, predicate: str, columns: Sequence[str] = STORED_SCHEMA.names
) -> Iterator[pa.Table]:
    row_bytes_sql, settings = f"size + {_ROW_OVERHEAD_BYTES}", {"optimize_move_to_prewhere": 0}
    total_bytes = client.query_frame(
        f"SELECT sum({row_bytes_sql}) FROM records WHERE {predicate}", settings=BULK_READ_SETTINGS | settings
    ).item()
    if total_bytes > MAX_CHUNK_BYTES:
        sizes = client.query_frame(
            f"SELECT log_id, seq, {row_bytes_sql} AS bytes FROM records WHERE {predicate} ORDER BY log_id, seq"
        )
        for chunk in sizes.with_columns(pl.col("bytes").cum_sum() // MAX_CHUNK_BYTES).partition_by("bytes"):
            yield select_packed(client, build_pointer_predicate(chunk), columns)
    elif total_bytes:
        yield select_packed(client, predicate, columns)


def iter_packed_range(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> Iterator[pa.Table]:
    """Yield the records in [first_seq, end_seq) in order, in chunks of bounded size."""
    step = 2 * BLOCK_SIZE
    for start in range(first_seq // step * step, end_seq, step):
        yield from _iter_chunks(
            client, build_range_predicate(log_id, max(start, first_seq), min(start + step, end_seq))
        )


def iter_packed_at(
    client: ClickHouseClient, pointers: pl.DataFrame, columns: Sequence[str] = STORED_SCHEMA.names
) -> Iterator[pa.Table]:
    """Yield the records at `pointers` in log order, in chunks of bounded size."""
    if pointers.height > 4 * BLOCK_SIZE:
        pointers = pointers.unique(POINTER).sort(POINTER)
    for pointer_batch in pointers.iter_slices(4 * BLOCK_SIZE):
        yield from _iter_chunks(client, build_pointer_predicate(pointer_batch), columns)


def fetch_records(
    client: ClickHouseClient,
    pointers: pl.DataFrame | Iterable[Mapping[str, object]],
    parts: Iterable[Part] = Part,
    predicate: str = "1",
) -> Batch:
    """Return the records at `pointers` that match `predicate`, in log order, with one query."""
    if not isinstance(pointers, pl.DataFrame):
        pointers = pl.DataFrame([{key: row[key] for key in POINTER} for row in pointers])
    if pointers.is_empty():
        return Batch.from_records([])
    return packing.unpack_batch(
        select_packed(
            client,
            f"({build_pointer_predicate(pointers)}) AND {predicate}",
            [*ROW_SCHEMA.names, *(part.column for part in parts)],
        )
    )


def list_thread_pointers(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    """Return `log_id` and `seq` of every record in the thread, including duplicates."""
    return client.query_frame(
        f"SELECT log_id, seq FROM spans FINAL WHERE {IN_THREAD} UNION ALL"
        f" SELECT log_id, seq FROM events FINAL WHERE {IN_THREAD} AND position = 0",
        {"tenant": tenant, "thread_id": thread_id},
    )


def build_from_seqs_predicate(start_seqs: Mapping[str, int]) -> str:
    """Match each log from its entry in `start_seqs` on, and all of any other log."""
    ranges = [f"({build_range_predicate(log_id, seq, 2**63)})" for log_id, seq in start_seqs.items()]
    return " OR ".join([f"log_id NOT IN ({format_literals(start_seqs)})", *ranges]) if start_seqs else "1"


def load_attested_records(
    client: ClickHouseClient, names: Iterable[str], start_seqs: Mapping[str, int] | None = None
) -> list[Record]:
    predicate = f"kind = {Kind.ATTESTED} AND name IN ({format_literals(names)})"
    packed = select_packed(client, f"{predicate} AND ({build_from_seqs_predicate(start_seqs or {})})")
    if packed.num_rows:
        # A tampered record must not take effect, nor prevent `verify` from opening the store to report it.
        packed = packed.filter(pc.equal(leaf.compute_leaf_hashes(packed), packed["leaf"]))
    return packing.unpack_batch(packed).to_records()


def find_end_of_other_logs(client: ClickHouseClient, log_id: str, min_received_ns: int) -> tuple[int, dict[str, int]]:
    """Return the highest `received` (at least `min_received_ns`) and the end offset of each log but `log_id`."""
    end_seqs = {
        other_id: seq
        for other_id, seq in read_end_offsets_near(client, load_progress(client).offsets).items()
        if other_id != log_id
    }
    if not end_seqs:
        return min_received_ns, end_seqs
    predicate = f"log_id != {format_literal(log_id)} AND received >= {format_timestamp(min_received_ns)}"
    max_received_ns = client.query_frame(
        f"SELECT toUnixTimestamp64Nano(max(received)) FROM records WHERE {predicate}"
    ).item()
    return max(max_received_ns, min_received_ns), end_seqs


def list_arrivals(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> pl.DataFrame:
    """Return `seq` and `received`, in nanoseconds, of the stored records in this range."""
    sql = f"SELECT seq, received FROM records WHERE {build_range_predicate(log_id, first_seq, end_seq)}"
    return client.query_frame(sql).cast({"received": pl.Int64})


def find_next_seq(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> int:
    """Return the first stored sequence number in [first_seq, end_seq), or `end_seq` if there is none."""
    min_seq = client.query_frame(
        f"SELECT minOrNull(seq) FROM records WHERE {build_range_predicate(log_id, first_seq, end_seq)}"
    ).item()
    return end_seq if min_seq is None else int(min_seq)


def read_end_offsets(client: ClickHouseClient, cached_offsets: Mapping[str, int]) -> dict[str, int]:
    """Return, by log id, the sequence number after the last stored record.

    Records below `cached_offsets` are not read.
    """
    predicate = build_from_seqs_predicate(cached_offsets)
    rows = client.query_frame(f"SELECT log_id, max(seq) + 1 FROM records WHERE {predicate} GROUP BY log_id")
    return {**cached_offsets, **dict(rows.iter_rows())}


def read_end_offsets_near(client: ClickHouseClient, estimated_offsets: Mapping[str, int]) -> dict[str, int]:
    """Return the end offsets without reading entire logs. A wrong entry in `estimated_offsets` only costs time."""
    lower_bounds = {log_id: max(seq - 1, 0) for log_id, seq in estimated_offsets.items()}
    confirmed_offsets = {
        log_id: end_seq
        for log_id, end_seq in read_end_offsets(client, lower_bounds).items()
        if end_seq > lower_bounds.get(log_id, 0)
    }
    return read_end_offsets(client, confirmed_offsets)
