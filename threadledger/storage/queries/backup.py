"""Reads the base tables up to a snapshot, and loads them into another store, which rebuilds the derived tables."""

import secrets
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal
from threadledger.storage.queries import records, seals

_PAGE_SIZE = 200_000
# For each base table except `records`: the column to page by, and the minimum log size that includes a row.
_PAGING_EXPRESSIONS = {
    "absent_leaves": ("seq", "seq + 1"),
    "tree_hashes": ("position", "bitShiftLeft(position + 1, 8 * level)"),
    "seals": ("size", "size"),
}


def iter_log_tables(
    client: ClickHouseClient, log_id: str, end_seq: int, sealed_size: int
) -> Iterator[tuple[str, pa.Table]]:
    """Yield the table name and rows of one log in bounded chunks. Hashes and seals are included up to `sealed_size`."""
    for packed in records.iter_packed_range(client, log_id, 0, end_seq):
        seqs = packed["seq"]  # `near` is not hashed, but content compresses far better when sorted by it
        predicate = records.build_range_predicate(log_id, seqs[0].as_py(), seqs[-1].as_py() + 1)
        locality_rows = client.query_arrow(f"SELECT seq, near FROM records WHERE {predicate}")
        locality_hashes = locality_rows["near"].take(pc.index_in(seqs, locality_rows["seq"].combine_chunks()))
        yield "records", records.to_insertable(packed.append_column("near", locality_hashes))
    for table, (key, min_log_size) in _PAGING_EXPRESSIONS.items():
        predicate = (
            f"log_id = {format_literal(log_id)} AND {min_log_size} <= "
            f"{end_seq if table == 'absent_leaves' else sealed_size}"
        )
        page_sql = f"intDiv({key}, {_PAGE_SIZE})"
        for (page_index,) in client.query_frame(
            f"SELECT DISTINCT {page_sql} FROM {table} WHERE {predicate}"
        ).iter_rows():
            in_page = f"{key} BETWEEN {page_index * _PAGE_SIZE} AND {(page_index + 1) * _PAGE_SIZE - 1}"
            yield table, client.query_arrow(f"SELECT DISTINCT * FROM {table} WHERE {predicate} AND {in_page}")


def insert_backup_rows(client: ClickHouseClient, table: str, rows: pa.Table) -> None:
    """Insert with a new deduplication token, or ClickHouse would skip rows that an aborted restore had inserted."""
    client.insert(table, rows, {"insert_deduplication_token": secrets.token_hex()})


def truncate_base_tables(client: ClickHouseClient) -> None:
    for table in seals.BASE_TABLES:
        client.truncate_table(table)
