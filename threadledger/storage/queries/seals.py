"""Writes and reads seals and Merkle tree hashes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from threadledger.records import arrays
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals, format_timestamp
from threadledger.storage.schema.base_tables import BLOCK_SIZE

BASE_TABLES = ("records", "absent_leaves", "tree_hashes", "seals")
"""The tables that cannot be derived."""

_TILE_WIDTH = 256
_SEAL_COLUMNS = (
    "toValidUTF8(log_id), size, number, toUnixTimestamp64Nano(sealed),"
    " toValidUTF8(note), toValidUTF8(public_key), toValidUTF8(voucher)"
)


class SealRow(NamedTuple):
    log_id: str
    size: int
    number: int
    sealed: int
    note: str
    public_key: str
    voucher: str = ""

    @property
    def hmac_message(self) -> bytes:
        return "\n".join(map(str, self[:-1])).encode()


def insert_seal(client: ClickHouseClient, row: SealRow) -> None:
    columns = {name: [value] for name, value in row._asdict().items()}
    client.insert("seals", pa.table(columns | {"sealed": pa.array([row.sealed], pa.timestamp("ns", "UTC"))}))


def insert_hashes(client: ClickHouseClient, log_id: str, rows: Sequence[tuple[int, int, bytes]]) -> None:
    """Insert rows of level, position and hash."""
    if rows:
        frame = pl.DataFrame(rows, {"level": pl.UInt8, "position": pl.UInt64, "hash": pl.Binary}, orient="row")
        client.insert("tree_hashes", frame.with_columns(log_id=pl.lit(log_id)))


def insert_absent_leaves(client: ClickHouseClient, log_id: str, first_seq: int, leaves: bytes) -> None:
    column = arrays.to_fixed_binary(leaves, 32)
    seqs = pa.array(range(first_seq, first_seq + len(column)), pa.uint64())
    client.insert("absent_leaves", pa.table({"log_id": [log_id] * len(column), "seq": seqs, "leaf": column}))


def _select_seals(client: ClickHouseClient, predicate: str, trailing_clauses: str = "ORDER BY size") -> list[SealRow]:
    rows = client.query_frame(f"SELECT {_SEAL_COLUMNS} FROM seals WHERE {predicate} {trailing_clauses}").iter_rows()
    return [SealRow(*row) for row in dict.fromkeys(rows)]


def list_seals_between(client: ClickHouseClient, log_id: str, min_size: int, max_size: int) -> list[SealRow]:
    return _select_seals(client, f"log_id = {format_literal(log_id)} AND size BETWEEN {min_size} AND {max_size}")


def list_seals_by_size(client: ClickHouseClient, log_id: str, sizes: Iterable[int]) -> list[SealRow]:
    return _select_seals(client, f"log_id = {format_literal(log_id)} AND size IN ({format_literals(sizes)})")


def list_latest_seals(
    client: ClickHouseClient, log_id: str, limit: int, below_size: int | None = None
) -> list[SealRow]:
    size_predicate = "" if below_size is None else f"AND size < {below_size}"
    return _select_seals(
        client, f"log_id = {format_literal(log_id)} {size_predicate}", f"ORDER BY size DESC LIMIT {limit}"
    )


def list_recent_seals(client: ClickHouseClient, limit: int) -> list[SealRow]:
    """Return the `limit` most recent seals of all logs."""
    return _select_seals(client, "1", f"ORDER BY sealed DESC LIMIT {limit}")


def has_rows(client: ClickHouseClient) -> bool:
    return any(client.query_frame(f"SELECT 1 FROM {table} LIMIT 1").height for table in reversed(BASE_TABLES))


def list_seals_newer_than(client: ClickHouseClient, cached_sizes: Mapping[str, int]) -> list[SealRow]:
    """Return the latest seal of each log that is missing from `cached_sizes`, or has grown."""
    growth_predicates = [
        f"(log_id = {format_literal(log_id)} AND size > {size})" for log_id, size in cached_sizes.items()
    ]
    predicate = (
        " OR ".join([f"log_id NOT IN ({format_literals(cached_sizes)})", *growth_predicates]) if cached_sizes else "1"
    )
    return _select_seals(
        client, f"(log_id, size) IN (SELECT log_id, max(size) FROM seals WHERE {predicate} GROUP BY log_id)"
    )


def list_log_ids(client: ClickHouseClient) -> list[str]:
    """Return the log ids in any base table."""
    sql = " UNION DISTINCT ".join(
        f"SELECT DISTINCT toValidUTF8(log_id) AS valid_log_id FROM {table}" for table in BASE_TABLES
    )
    return sorted(client.query_frame(sql)["valid_log_id"])


def read_tiles(client: ClickHouseClient, log_id: str, level: int, tile_indexes: Sequence[int]) -> dict[int, bytes]:
    """Return the concatenated hashes of each tile, up to its first missing hash."""
    in_log, in_tiles = f"log_id = {format_literal(log_id)}", f"IN ({format_literals(tile_indexes)})"
    if level:
        sql = f"SELECT position, hash FROM tree_hashes WHERE {in_log} AND level = {level}"
        sql += f" AND intDiv(position, {_TILE_WIDTH}) {in_tiles}"
    else:
        blocks = format_literals({tile_index * _TILE_WIDTH // BLOCK_SIZE for tile_index in tile_indexes})
        leaves_sql = (
            f"SELECT seq AS position, leaf AS hash FROM {{}} WHERE {in_log} AND intDiv(seq, {_TILE_WIDTH}) {in_tiles}"
        )
        sql = f"{leaves_sql.format('records')} AND intDiv(seq, {BLOCK_SIZE}) IN ({blocks})"
        sql += f" UNION ALL {leaves_sql.format('absent_leaves')}"
    hashes_by_tile: dict[int, list[bytes]] = {tile_index: [] for tile_index in tile_indexes}
    for position, hash_ in client.query_frame(sql).sort("position").iter_rows():
        tile_index, offset = divmod(position, _TILE_WIDTH)
        if len(hashes_by_tile[tile_index]) == offset:
            hashes_by_tile[tile_index].append(hash_)
    return {tile_index: b"".join(hashes) for tile_index, hashes in hashes_by_tile.items()}


def find_leaf(client: ClickHouseClient, tenant: str, log_id: str, seq: int) -> bytes | None:
    """Return the leaf hash of a record that belongs to `tenant` or to the server, or None."""
    predicate = f"log_id = {format_literal(log_id)} AND intDiv(seq, {BLOCK_SIZE}) = {seq // BLOCK_SIZE} AND seq = {seq}"
    rows = client.query_frame(
        f"SELECT leaf FROM records WHERE {predicate} AND tenant IN ({format_literals([tenant, ''])})"
    )
    return bytes(rows.item(0, 0)) if rows.height else None


def list_subtree_hashes(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> pl.DataFrame:
    """Return the stored hashes of the subtrees that end after `first_seq` and at or before `end_seq`."""
    levels = " OR ".join(
        f"(level = {level} AND position >= {first_seq >> 8 * level} AND position < {end_seq >> 8 * level})"
        for level in range(1, 8)
    )
    predicate = f"log_id = {format_literal(log_id)} AND ({levels})"
    return client.query_frame(f"SELECT DISTINCT level, position, hash FROM tree_hashes WHERE {predicate}")


def list_absent_leaves(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> pl.DataFrame:
    predicate = f"log_id = {format_literal(log_id)} AND seq >= {first_seq} AND seq < {end_seq}"
    return client.query_frame(f"SELECT DISTINCT seq, leaf FROM absent_leaves WHERE {predicate}")


class UnsealedRowCounts(NamedTuple):
    """The counts of a log's rows past its sealed size."""

    records: int
    absent_leaves: int
    orphan_hashes: int


def count_unsealed_rows(client: ClickHouseClient, log_id: str, size: int) -> UnsealedRowCounts:
    in_log = f"log_id = {format_literal(log_id)}"
    is_unsealed = f"{in_log} AND seq >= {size}"
    # Hashes are written after their records, so they are read first.
    level_ends = client.query_frame(
        f"SELECT level, max(position) + 1 FROM tree_hashes WHERE {in_log} GROUP BY level"
    ).rows()
    blocks = f"intDiv(seq, {BLOCK_SIZE}) >= {size // BLOCK_SIZE}"
    record_count, absent_count = client.query_frame(
        f"SELECT (SELECT count() FROM records WHERE {is_unsealed} AND {blocks}),"
        f" (SELECT count() FROM absent_leaves WHERE {is_unsealed})"
    ).row(0)
    orphan_count = sum(
        not level or not 0 < end << 8 * level <= size + record_count + absent_count for level, end in level_ends
    )
    return UnsealedRowCounts(record_count, absent_count, orphan_count)


def find_period_range(
    client: ClickHouseClient, log_id: str, since_ns: int | None, until_ns: int | None, size: int
) -> tuple[int, int]:
    """Return the range that arrived in a period, plus the adjacent records so that gaps at its bounds are detected."""
    is_before = "0" if since_ns is None else f"received < {format_timestamp(since_ns)}"
    is_after = "0" if until_ns is None else f"received >= {format_timestamp(until_ns)}"
    is_inside = f"NOT ({is_before}) AND NOT ({is_after})"
    last_seq_before, first_seq_after, min_seq, max_seq = client.query_frame(
        f"SELECT maxOrNullIf(seq, {is_before}), minOrNullIf(seq, {is_after}), minOrNullIf(seq, {is_inside}),"
        f" maxOrNullIf(seq, {is_inside}) FROM records WHERE log_id = {format_literal(log_id)} AND seq < {size}"
    ).row(0)
    bounds = [
        last_seq_before or 0,
        size - 1 if first_seq_after is None else first_seq_after,
        *(seq for seq in (min_seq, max_seq) if seq is not None),
    ]
    return max(min(bounds), 0), min(max(bounds) + 1, size)
