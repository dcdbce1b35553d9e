"""The retained form of the verdicts that depend on content, and their restoration after the content is deleted.

Only outcomes are retained: the conditions that a call met, its approval state, and which calls had equal arguments. No
value is a function of the content's bytes, so none can be used to confirm a guessed value.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
import polars as pl

from threadledger.processors.derivation import approvals, findings
from threadledger.processors.derivation.findings.evidence import ORDER, SPAN_KEY
from threadledger.processors.derivation.schema import ID, LABEL, TEXT, THREAD, Columns, build_empty_frame, conform_frame
from threadledger.records.attested.erasure import FindingsRetained
from threadledger.records.record import Kind

POINTER = ["log_id", "seq"]
_POINTER_COLUMNS: Columns = {"log_id": LABEL, "seq": ID}
_APPROVAL_KEY = [*POINTER, "approval_id"]
# The columns that are set when an approval is matched to a tool call.
APPROVAL_MATCH = [
    *("tool", "tool_call_id", "trace_id", "span_id", "matched_by"),
    *("policy_rule", "required_roles", "quorum", "workflow_version"),
]
# Span events are content, so an approval that was reported in them needs these too.
APPROVAL_DETAILS = [
    *("source", "state", "decision", "decided_by", "edited", "edited_tool", "requested", "decided", "estimated"),
    *("policy_version", "checkpoint_ns", "checkpoint_id"),
]
COLUMNS: dict[str, Columns] = {
    "spans": {
        **_POINTER_COLUMNS,
        **dict.fromkeys(("policy_version", "conditions_met", "data_classes", "approval_state"), LABEL),
        **dict.fromkeys(("approval_id", "action_key"), TEXT),
    },
    "approvals": {name: approvals.TABLE.columns[name] for name in (*_APPROVAL_KEY, *APPROVAL_MATCH, *APPROVAL_DETAILS)},
    "conflicts": _POINTER_COLUMNS,
}
KEYS = {"spans": POINTER, "approvals": _APPROVAL_KEY, "conflicts": POINTER}

_UNDECIDED_STATES = ["", "missing", "pending", "insufficient"]
_ACTION = [*THREAD, "action_digest"]


def encode_rows(rows: pl.DataFrame, columns: Columns) -> list[dict[str, Any]]:
    """Return `rows` as JSON objects without their default values. Trace ids are hex."""
    return [
        {
            name: value.hex() if isinstance(value, bytes) else value
            for name, value in row.items()
            if value != columns[name].default
        }
        for row in rows.select(list(columns)).iter_rows(named=True)
    ]


def decode_rows(rows: Iterable[Mapping[str, Any]], columns: Columns) -> pl.DataFrame:
    schema = {name: pl.String() if column.dtype == pl.Binary else column.dtype for name, column in columns.items()}
    frame = pl.DataFrame(list(rows), schema)
    binary_names = [name for name, column in columns.items() if column.dtype == pl.Binary]
    return conform_frame(frame.with_columns(pl.col(binary_names).str.decode("hex")), columns)


@dataclass(frozen=True)
class RetainedVerdicts:
    """The latest retained row of each span, approval and conflicting resend, with the `COLUMNS` of that name."""

    spans: pl.DataFrame
    approvals: pl.DataFrame
    conflicts: pl.DataFrame

    def restore_span_fields(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Restore `conditions_met` and `data_classes`. `conditions_met` is valid for one policy version only."""
        if self.spans.is_empty():
            return spans
        key = [*POINTER, "policy_version"]
        retained = spans[key].join(self.spans, key, "left", maintain_order="left")
        return spans.with_columns(
            retained[name].replace("", None).fill_null(spans[name]) for name in ("conditions_met", "data_classes")
        )

    def restore_conflicts(self, events: pl.DataFrame) -> pl.DataFrame:
        if self.conflicts.is_empty():
            return events
        return events.update(self.conflicts.with_columns(position=0, differs=True), [*POINTER, "position"])

    def restore_approvals(self, spans: pl.DataFrame, approval_rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Restore the approval state of each span, and the match of each approval."""
        if self.spans.height:
            spans = self._restore_approval_states(spans, approval_rows)
        if self.approvals.height:
            matched = self.approvals.filter(pl.col("span_id") != 0).select(*_APPROVAL_KEY, *APPROVAL_MATCH)
            missing = self.approvals.join(approval_rows, "approval_id", "anti").join(
                spans[[*POINTER, *THREAD]], POINTER
            )
            restored = conform_frame(
                missing.with_columns(decisions=pl.lit("[]")), {**THREAD, **approvals.TABLE.columns}
            )
            approval_rows = pl.concat([approval_rows.update(matched, _APPROVAL_KEY), restored])
        return spans, approval_rows

    def _restore_approval_states(self, spans: pl.DataFrame, approval_rows: pl.DataFrame) -> pl.DataFrame:
        """Restore `approval_state` and `approval_id`. A newer decision supersedes any retained state but `differs`."""
        newer_ids = approval_rows.join(self.approvals, _APPROVAL_KEY, "anti")["approval_id"]
        key = [*POINTER, "policy_version"]
        joined = spans[[*key, "verdict", "approval_state", "approval_id"]].join(
            self.spans, key, "left", maintain_order="left", suffix="_retained"
        )
        state, approval_id = pl.col("approval_state_retained"), pl.col("approval_id_retained")
        is_other_approval = (pl.col("approval_id") != approval_id) & (state != "differs")
        is_superseded = pl.col("approval_id").is_in(newer_ids.implode()) & (
            state.is_in(_UNDECIDED_STATES) | is_other_approval
        )
        is_restored = state.is_not_null() & ~is_superseded
        # Without an approval the state follows the verdict, which a late ancestor can still change.
        unreviewed_state = pl.when(pl.col("verdict") == "hold").then(pl.lit("missing")).otherwise(pl.lit(""))
        restored_state = pl.when(state.is_in(["", "missing"])).then(unreviewed_state).otherwise(state)
        restored = joined.select(
            approval_state=pl.when(is_restored).then(restored_state).otherwise("approval_state"),
            approval_id=pl.when(is_restored).then(approval_id).otherwise("approval_id"),
        )
        return spans.with_columns(*restored)

    def compute_action_keys(self, spans: pl.DataFrame) -> pl.Series:
        """Return the id of the earliest call in each span's thread with equal arguments, or '' if they are unknown."""
        retained = spans[POINTER].join(self.spans, POINTER, "left", maintain_order="left")["action_key"]
        rows = spans.select(*_ACTION, *ORDER, retained=retained.replace("", None)).with_row_index()
        rows = rows.with_columns(candidate_key=pl.coalesce("retained", pl.format("action {}", SPAN_KEY)))
        rows = rows.sort(pl.col("retained").is_null(), *ORDER)
        by_digest = pl.when(pl.col("action_digest") != "").then(pl.col("candidate_key").first().over(_ACTION))
        return rows.with_columns(action_key=pl.coalesce("retained", by_digest, pl.lit(""))).sort("index")["action_key"]

    def replace_action_digests(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Return the spans that findings are derived from. A finding's id must not depend on a digest of content.

        A digest that occurs once in its thread is the subject of no finding, and is left as it is.
        """
        if (is_replaced := spans["action_digest"] != "").any():
            is_replaced &= spans["thread_id", "action_digest"].hash_rows().is_duplicated()
        if self.spans.height:
            is_replaced |= spans["seq"].is_in(self.spans.filter(pl.col("action_key") != "")["seq"].implode())
        if not is_replaced.any():
            return spans
        keys = self.compute_action_keys(spans[[*POINTER, *_ACTION, *ORDER]].filter(is_replaced))
        return spans.with_columns(spans["action_digest"].clone().scatter(is_replaced.arg_true(), keys))


NO_RETAINED_VERDICTS = RetainedVerdicts(**{name: build_empty_frame(columns) for name, columns in COLUMNS.items()})


def restore_findings(finding_rows: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Add the findings whose records expired. Of two versions of a finding, the one with more evidence is kept."""
    if events.is_empty() or not (events["name"] == FindingsRetained.NAME).any():
        return finding_rows
    records = events.filter(name=FindingsRetained.NAME, kind=int(Kind.ATTESTED))
    retained = [
        row | {"tenant": tenant, "thread_id": thread_id}
        for tenant, thread_id, data in records.select(*THREAD, "data").iter_rows()
        for row in orjson.loads(data)["findings"]
    ]
    versions = pl.concat([decode_rows(retained, {**THREAD, **findings.TABLE.columns}), finding_rows])
    return versions.sort("occurrences", descending=True, maintain_order=True).unique(
        [*THREAD, "finding_id"], keep="first", maintain_order=True
    )
