"""Reads the attested records of the audit trail."""

import polars as pl

from threadledger.processors.derivation.record_order import LogOrder
from threadledger.records import packing
from threadledger.records.attested import registry
from threadledger.records.packing import FIELD_DELIMITER, PACKED_SCHEMA, VALUE_DELIMITER
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals
from threadledger.storage.queries import records


def list_entries(
    client: ClickHouseClient, tenant: str, include_server_wide: bool, before_time: int, limit: int
) -> list[tuple[int, Record]]:
    """Return the records below the logical time `before_time`, each with its logical time, newest first.

    The records of a tenant's API keys are server-wide, but that tenant always sees them.
    """
    tenant_key_field = FIELD_DELIMITER + b"key_tenant" + VALUE_DELIMITER + b"s" + tenant.encode() + FIELD_DELIMITER
    server_wide_predicate = (
        "1"
        if include_server_wide
        else f"position(concat(envelope, {format_literal(FIELD_DELIMITER)}), {format_literal(tenant_key_field)}) > 0"
    )
    where = f"""
        kind = {Kind.ATTESTED} AND name NOT IN ({format_literals(registry.NON_AUDIT_NAMES)})
        AND (tenant = {format_literal(tenant)} OR (tenant = '' AND {server_wide_predicate}))"""
    arrivals = client.query_frame(f"SELECT log_id, seq, toUnixTimestamp64Nano(received) FROM records WHERE {where}")
    log_order = LogOrder.from_records(records.load_attested_records(client, registry.LINK_NAMES))
    times = pl.Series(log_order.compute_logical_times(arrivals.rows()), dtype=pl.Int64)
    page = arrivals.select("log_id", "seq", time=times).filter(pl.col("time") < before_time)
    page = page.filter(pl.col("time").rank("min", descending=True) <= limit)
    time_by_pointer = {(log_id, seq): time for log_id, seq, time in page.iter_rows()}
    columns = [name for name in PACKED_SCHEMA.names if not name.startswith(("content", "personal"))]
    batches = map(packing.unpack_batch, records.iter_packed_at(client, page, columns))
    entries = [
        (time_by_pointer[record.log_id, record.seq], record) for batch in batches for record in batch.to_records()
    ]
    return sorted(entries, key=lambda entry: entry[0], reverse=True)
