"""Explains why a span happened and what entered a model call, and finds what a document or a version affected."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Literal

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput
from threadledger.governance.auth.identity import Identity
from threadledger.processors.content.context import Context, build_context
from threadledger.processors.content.impact import ImpactQuery, ImpactResult, analyze_impact
from threadledger.processors.content.matching import canonicalize
from threadledger.processors.content.provenance import MAX_LIST_LENGTH, explain_span, find_subject
from threadledger.processors.content.timeline import Timeline, TimelineSpan
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.processors.dialects import PROMPT_NAME_KEYS, PROMPT_VERSION_KEYS
from threadledger.processors.dialects.values import parse_literal
from threadledger.services.approval_history import Approval
from threadledger.services.models.filters import parse_key_value
from threadledger.services.models.pagination import Page, UInt64, decode_cursor, encode_cursor
from threadledger.services.models.provenance import (
    CheckpointStep,
    Intervention,
    PolicyOutcome,
    ProvenanceQuery,
    SourceCheckpoint,
    SpanExplanation,
    SpanVersions,
)
from threadledger.services.thread_access import ErasureTimeLookup, SpanLoader
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import history, provenance
from threadledger.storage.queries.provenance import Row, ThreadReader

_MAX_HISTORY_ROWS = 10_000
_MAX_CANDIDATES_PER_ITEM = 5  # threads that are read per requested item before a short page is returned
_CheckpointsByKey = dict[tuple[str, str], Row]


class ProvenanceService:
    def __init__(self, client: ClickHouseClient, span_loader: SpanLoader, get_erasure_time: ErasureTimeLookup) -> None:
        self._client = client
        self._span_loader = span_loader
        self._get_erasure_time = get_erasure_time

    def explain_span(self, caller: Identity, trace_id: str, span_id: str) -> SpanExplanation:
        return self._span_loader.read_span(caller.tenant, trace_id, span_id, self._build_explanation)

    def get_model_context(self, caller: Identity, trace_id: str, span_id: str) -> Context:
        return self._span_loader.read_span(caller.tenant, trace_id, span_id, _build_model_context)

    def list_impacted_threads(self, caller: Identity, query: ProvenanceQuery) -> Page[ImpactResult]:
        """Return one page of threads, newest first. SQL selects candidates, and their parsed content confirms them."""
        arguments = [parse_key_value(pair, "argument") for pair in query.argument]
        criteria = ImpactQuery(**query.model_dump(exclude={"argument", "limit", "cursor"}), arguments=arguments)
        after = decode_cursor(query.cursor, tuple[UInt64, str])
        max_candidates = query.limit * _MAX_CANDIDATES_PER_ITEM
        candidate_filter = _build_candidate_filter(caller.tenant, criteria)
        threads = provenance.list_candidate_threads(self._client, candidate_filter, after, max_candidates + 1)
        items: list[ImpactResult] = []
        for read_count, thread in enumerate(threads, start=1):
            if item := analyze_impact(thread.load_latest_timeline(), thread.thread_id, thread.span_count, criteria):
                items.append(item)
            if (len(items) == query.limit or read_count == max_candidates) and read_count < len(threads):
                return Page(items=items, next_cursor=encode_cursor(thread.opened_ns, thread.thread_id))
        return Page(items=items, next_cursor=None)

    def _build_explanation(
        self, thread: ThreadReader, timeline: Timeline, span: TimelineSpan
    ) -> SpanExplanation | None:
        subject = find_subject(timeline, span)
        history_future = self._client.submit_query(self._load_history, thread)
        context_future = self._client.submit_query(thread.get_execution_context, *subject.key)
        span_causes = explain_span(timeline, span)
        if not (execution_context := context_future.result()):
            return None
        row = asdict(subject) | execution_context
        explanation = SpanExplanation(
            **dict(span_causes),
            thread_id=thread.thread_id,
            versions=SpanVersions(
                **row, prompt_name=span_causes.prompt_name, prompt_version=span_causes.prompt_version
            ),
            policy=PolicyOutcome(**row),
            erased=self._get_erasure_time(thread.tenant, thread.thread_id),
        )
        for name, key in ("workflow_version", "gen_ai.workflow.version"), ("agent_version", "gen_ai.agent.version"):
            if not row[name]:
                explanation.add_missing(name, f"Neither the span nor any of its ancestors names a version ({key}).")
        checkpoints, approvals, findings = history_future.result()
        _add_checkpoints(explanation, row, checkpoints)
        _add_interventions(explanation, row, approvals, checkpoints)
        explanation.findings = [
            finding for finding in findings if _is_related(finding, subject.span_id, explanation.approvals)
        ]
        return explanation

    def _load_history(self, thread: ThreadReader) -> tuple[_CheckpointsByKey, list[Approval], list[Finding]]:
        """Return the checkpoints, approvals and findings of `thread`, oldest first."""
        row_filter = history.HistoryFilter(thread.tenant, thread.thread_id, opened_ns=thread.opened_ns)

        def load_rows(table: history.HistoryTable, row_count: int) -> list[Row]:
            return (
                history.list_history_rows(self._client, table, row_filter, None, _MAX_HISTORY_ROWS)[::-1]
                if row_count
                else []
            )

        return (
            {(row["checkpoint_ns"], row["checkpoint_id"]): row for row in thread.list_checkpoints()},
            list(map(Approval.from_row, load_rows("approvals", thread.approval_count))),
            list(map(Finding.from_row, load_rows("findings", thread.finding_count))),
        )


def _build_model_context(_: ThreadReader, timeline: Timeline, span: TimelineSpan) -> Context:
    if call := timeline.find_model_call(span):
        return build_context(timeline, call)
    raise BadInput(f"span {span.span_id} is not a model call; /why returns the context of the call that caused it")


def _build_candidate_filter(tenant: str, criteria: ImpactQuery) -> provenance.CandidateFilter:
    texts = [_get_common_substring(value) for _, value in criteria.arguments]
    if source_id := criteria.document or criteria.memory:
        texts.append(source_id)
    prompt_attributes = ((PROMPT_NAME_KEYS, criteria.prompt_name), (PROMPT_VERSION_KEYS, criteria.prompt_version))
    return provenance.CandidateFilter(
        tenant=tenant,
        tool=criteria.tool,
        texts=texts,
        attributes=[(keys, value) for keys, value in prompt_attributes if value],
        span_values=criteria.versions,
    )


def _get_common_substring(argument_value: str) -> str:
    """Return text that every serialization of `argument_value` contains: `500` for `500.0`, nothing for an object."""
    parsed_value = parse_literal(argument_value)
    if isinstance(parsed_value, float) and argument_value.startswith(canonicalize(parsed_value)):
        return canonicalize(parsed_value)
    return "" if isinstance(parsed_value, dict | list | float) else argument_value


def _is_related(finding: Finding, span_id: str, approvals: list[Approval]) -> bool:
    span_ids = [finding.span_id, *(evidence.span_id for evidence in finding.evidence)]
    return span_id in span_ids or finding.approval_id in [approval.id for approval in approvals]


def _add_checkpoints(explanation: SpanExplanation, row: Row, checkpoints: _CheckpointsByKey) -> None:
    def get_checkpoint_fields(checkpoint_id: str) -> Row:
        key_fields = {"checkpoint_ns": row["checkpoint_ns"], "checkpoint_id": checkpoint_id}
        return checkpoints.get((row["checkpoint_ns"], checkpoint_id), key_fields)

    if not row["checkpoint_id"]:
        if not checkpoints:
            reason = "No checkpoint of this thread has arrived. Run threadledger-sync, or wrap the checkpointer."
        elif row["joined_by"] == "unresolved":
            reason = "Unresolved: this span matches none of the received checkpoints, or more than one."
        else:
            reason = "The span did not run inside one step of a graph."
        explanation.add_missing("checkpoint", reason)
        return
    task_fields = {name: row[name] for name in ("node", "task_id", "joined_by")}
    explanation.checkpoint = SourceCheckpoint(**get_checkpoint_fields(row["checkpoint_id"]), **task_fields)
    if row["next_checkpoint_id"]:
        explanation.checkpoint_after = CheckpointStep(**get_checkpoint_fields(row["next_checkpoint_id"]))
    else:
        reason = "None has arrived: the step is still running, or it paused, failed or was killed."
        explanation.add_missing("checkpoint_after", reason)


def _iterate_lineage(row: Row, checkpoints: _CheckpointsByKey) -> Iterator[tuple[str, str]]:
    """Yield the keys of the span's checkpoint and of its ancestors, including those in the calling graphs."""
    key, unvisited = (row["checkpoint_ns"], row["checkpoint_id"]), dict(checkpoints)
    while checkpoint := unvisited.pop(key, None):
        yield key
        parent_id = checkpoint["parent_id"]
        key = (key[0], parent_id) if parent_id else (checkpoint["caller_ns"], checkpoint["caller_id"])


def _matches_action(approval: Approval, row: Row) -> bool:
    """Return whether `approval` is for the tool call in `row`. Some providers reuse a call id for other arguments."""
    digests = ("", approval.action_digest, approval.approved_digest)
    is_same_action = not approval.action_digest or row["action_digest"] in digests
    return (
        (approval.trace_id, approval.span_id) == (row["trace_id"], row["span_id"])
        or (bool(approval.tool_call_id) and approval.tool_call_id == row["tool_call_id"] and is_same_action)
        or approval.id == row["approval_id"]
    )


def _add_interventions(
    explanation: SpanExplanation, row: Row, approvals: list[Approval], checkpoints: _CheckpointsByKey
) -> None:
    """Add approvals, state edits and replays. Omit decisions on other branches, which did not lead to the span."""
    lineage = set(_iterate_lineage(row, checkpoints))
    interventions = []
    for approval in approvals:
        if is_for_action := bool(explanation.action) and _matches_action(approval, row):
            explanation.approvals.append(approval)
        key = approval.checkpoint_ns, approval.checkpoint_id
        is_on_other_branch = lineage and key not in lineage and key in checkpoints and key[0] == row["checkpoint_ns"]
        if (
            approval.decided
            and approval.decided <= ns_to_datetime(row["end"])
            and (is_for_action or not is_on_other_branch)
        ):
            interventions.append(Intervention(kind="decision", time=approval.decided, approval=approval))
    for checkpoint in (checkpoints[key] for key in lineage):
        if checkpoint["source"] in ("update", "fork"):
            kind: Literal["state_edit", "replay"] = "state_edit" if checkpoint["source"] == "update" else "replay"
            step = CheckpointStep(**checkpoint)
            interventions.append(Intervention(kind=kind, time=checkpoint["time"], checkpoint=step))
    explanation.interventions = sorted(interventions, key=lambda intervention: intervention.time)[-MAX_LIST_LENGTH:]
    if row["approval_state"] == "missing":
        explanation.add_missing("approval", "The policy requires an approval of this action, and none covers it.")
