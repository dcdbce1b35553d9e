"""Queries for the gate's attested records. The gate decides from these, never from a derived table."""

import re
from collections.abc import Sequence

from threadledger.processors.derivation.proposal_state import CLAIMABLE
from threadledger.records import packing
from threadledger.records.attested import registry
from threadledger.records.attested.approvals import ProposalCreated
from threadledger.records.attested.base import THREAD_KEY
from threadledger.records.packing import FIELD_DELIMITER, PACKED_SCHEMA, VALUE_DELIMITER
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals
from threadledger.storage.queries import records
from threadledger.storage.schema.state_sql import build_effective_state_sql

_MAX_CLOCK_SKEW_MS = 86_400_000


def _build_field_sql(key: str, type_code: bytes = b"s", column: str = "envelope") -> str:
    field_header = FIELD_DELIMITER + key.encode() + VALUE_DELIMITER + type_code
    return (
        f"splitByString({format_literal(FIELD_DELIMITER)}, splitByString({format_literal(field_header)}, "
        f"{column})[2])[1]"
    )


_IS_GATE_RECORD = f"kind = {Kind.ATTESTED} AND name IN ({format_literals(registry.GATE_NAMES)})"
_IS_CREATION = f"kind = {Kind.ATTESTED} AND name = {format_literal(ProposalCreated.NAME)}"
_ID, _STATE = _build_field_sql("proposal_id"), _build_field_sql("state")
# Proposals that are not `salted` have the call key in the envelope.
_CALL_KEY = f"concat({_build_field_sql('call_key')}, {_build_field_sql('call_key', column='content')})"
_EXPIRES_NS = f"toInt64OrZero({_build_field_sql('expires', b'i')})"
_STEP_ORDER = f"(toUInt64OrZero({_build_field_sql('step', b'i')}), received)"
_EFFECTIVE_STATE = build_effective_state_sql(
    f"argMax({_STATE}, {_STEP_ORDER})", f"argMaxIf({_EXPIRES_NS}, {_STEP_ORDER}, {_EXPIRES_NS} > 0)", "{now:Int64}"
)


def is_proposal_id(text: str) -> bool:
    return re.fullmatch(r"0[0-4][0-9a-f]{30}", text) is not None


def load_proposal_records(client: ClickHouseClient, proposal_ids: Sequence[str]) -> list[Record]:
    """Return the records of `proposal_ids`.

    Each id starts with its creation time in milliseconds, which bounds the scan.
    """
    since_ms = max(int(min(proposal_ids)[:12], 16) - _MAX_CLOCK_SKEW_MS, 0)
    since_sql, has_requested_id = (
        f"fromUnixTimestamp64Milli({since_ms}::Int64)",
        f"{_ID} IN ({format_literals(proposal_ids)})",
    )
    predicate = f"{_IS_GATE_RECORD} AND received >= {since_sql} AND {has_requested_id}"
    recent = packing.unpack_batch(records.select_packed(client, predicate, PACKED_SCHEMA.names)).to_records()
    if not recent:
        return []
    # After a backward clock step, a later record of a proposal has an earlier `received` than its id.
    start_seqs = {record.log_id: record.seq for record in reversed(recent)}
    predicate = (
        f"{_IS_GATE_RECORD} AND received < {since_sql} AND "
        f"({records.build_from_seqs_predicate(start_seqs)}) AND "
        f"{has_requested_id}"
    )
    return [*recent, *packing.unpack_batch(records.select_packed(client, predicate, PACKED_SCHEMA.names)).to_records()]


def find_pending_ids(client: ClickHouseClient, now_ns: int, policy_tool: str) -> list[str]:
    """Return the ids of the pending proposals, and of the approved ones for `policy_tool`."""
    candidates_sql = (
        f"SELECT {_ID} AS candidate FROM records WHERE {_IS_GATE_RECORD} AND {_STATE} = 'pending' AND "
        f"{_EXPIRES_NS} > {{now:Int64}}"
    )
    sql = f"""
        SELECT {_ID} AS id FROM records WHERE {_IS_GATE_RECORD} AND id IN ({candidates_sql}) GROUP BY id
        HAVING ({_EFFECTIVE_STATE} AS state) = 'pending'
            OR (state = 'approved' AND any({_build_field_sql("tool")}) = {{tool:String}})"""
    return client.query_frame(sql, {"now": now_ns, "tool": policy_tool})["id"].to_list()


def find_claimable_ids(client: ClickHouseClient, now_ns: int) -> list[str]:
    candidates_sql = f"SELECT {_ID} AS candidate FROM records WHERE {_IS_GATE_RECORD} AND {_EXPIRES_NS} > {{now:Int64}}"
    sql = f"""
        SELECT {_ID} AS id FROM records WHERE {_IS_GATE_RECORD} AND id IN ({candidates_sql}) GROUP BY id
        HAVING {_EFFECTIVE_STATE} IN ({format_literals(state.value for state in CLAIMABLE)}) ORDER BY id"""
    return client.query_frame(sql, {"now": now_ns})["id"].to_list()


def list_latest_calls(client: ClickHouseClient, limit: int) -> list[tuple[str, str]]:
    """Return the call key and proposal id of the latest `limit` proposals, oldest first."""
    sql = f"""
        SELECT {_CALL_KEY} AS call, {_ID} AS id FROM records WHERE {_IS_CREATION} AND call != ''
        ORDER BY received DESC LIMIT {{limit:UInt32}}"""
    return client.query_frame(sql, {"limit": limit}).reverse().rows()


def find_id_by_call_key(client: ClickHouseClient, call_key: str) -> str | None:
    sql = f"SELECT max({_ID}) AS id FROM records WHERE {_IS_CREATION} AND {_CALL_KEY} = {{call:String}}"
    return str(client.query_frame(sql, {"call": call_key}).item()) or None


def find_erased_calls(client: ClickHouseClient, limit: int) -> set[tuple[str, ...]]:
    """Return the tenant, thread id, call id and tool of the latest claimed proposals that have lost their call key."""
    claimed = f"SELECT {_ID} FROM records WHERE {_IS_GATE_RECORD} AND {_STATE} = 'claimed'"
    sql = f"""
        SELECT tenant, {_build_field_sql(THREAD_KEY)} AS thread_id, {_build_field_sql("call_id")} AS call_id,
            {_build_field_sql("tool")} AS tool, {_ID} AS id
        FROM records
        WHERE {_IS_CREATION} AND content_digest != '' AND call_id != '' AND {_CALL_KEY} = '' AND id IN ({claimed})
        ORDER BY received DESC LIMIT {{limit:UInt32}}"""
    # A proposal without a thread is stored under its own id.
    return {
        (tenant, "" if thread_id == proposal_id else thread_id, call_id, tool)
        for tenant, thread_id, call_id, tool, proposal_id in client.query_frame(sql, {"limit": limit}).rows()
    }


def list_proposal_ids(
    client: ClickHouseClient,
    tenant: str,
    state: str | None,
    thread_id: str | None,
    before_id: str,
    limit: int,
    now_ns: int,
) -> list[str]:
    """Return the ids of a tenant's newest proposals that sort before `before_id`."""
    in_thread = "" if thread_id is None else f"AND {_build_field_sql(THREAD_KEY)} = {{thread:String}}"
    has_first_record = f"countIf(name = {format_literal(ProposalCreated.NAME)}) > 0"
    in_state = f"GROUP BY id HAVING {has_first_record} AND {_EFFECTIVE_STATE} = {{state:String}}"
    sql = f"""
        SELECT {_ID} AS id FROM records
        WHERE {_IS_GATE_RECORD if state else _IS_CREATION} AND tenant = {{tenant:String}}
            AND id < {{before:String}} {in_thread}
        {in_state if state else ""}
        ORDER BY id DESC LIMIT {{limit:UInt32}}"""
    params = {
        "tenant": tenant,
        "thread": thread_id,
        "state": str(state),
        "before": before_id,
        "limit": limit,
        "now": now_ns,
    }
    return client.query_frame(sql, params)["id"].to_list()
