"""The derivation steps, in order, from records to the rows of the derived tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from threadledger.processors.derivation import (
    aggregates,
    approvals,
    base_columns,
    call_counting,
    checkpoints,
    cost,
    events,
    findings,
    policy_columns,
    span_fields,
    thread_assignment,
)
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.retained_verdicts import (
    NO_RETAINED_VERDICTS,
    RetainedVerdicts,
    restore_findings,
)
from threadledger.processors.derivation.schema import (
    LABEL,
    THREAD,
    Columns,
    Table,
    build_empty_frame,
    concat_compact,
    conform_frame,
)
from threadledger.records.batch import EMPTY_TRACE_ID, Batch
from threadledger.records.record import Kind

SPAN_FIELD_COLUMNS: Columns = {
    "tenant": LABEL,
    **base_columns.FIELD_COLUMNS,
    **span_fields.FIELD_COLUMNS,
    **checkpoints.FIELD_COLUMNS,
    **policy_columns.FIELD_COLUMNS,
}
_DERIVATION_STEPS = (base_columns, thread_assignment, call_counting, checkpoints, cost, approvals)
SPANS = Table(
    "spans",
    {
        name: column
        for part in (SPAN_FIELD_COLUMNS, *(step.DERIVED_COLUMNS for step in _DERIVATION_STEPS))
        for name, column in part.items()
    },
    ("seq", "log_id"),
)
CHECKPOINTS = Table("checkpoints", {**checkpoints.TABLE.columns, **cost.CHECKPOINT_COLUMNS}, checkpoints.TABLE.key)
TABLES = {
    table.name: table
    for table in (
        SPANS,
        events.TABLE,
        CHECKPOINTS,
        approvals.TABLE,
        findings.TABLE,
        aggregates.TRACES,
        aggregates.THREADS,
    )
}
COLUMNS: dict[str, Columns] = {
    name: {**THREAD, **aggregates.SORT_KEY_COLUMNS, **table.columns} for name, table in TABLES.items()
}

Frames = dict[str, pl.DataFrame]
"""The derived rows of complete threads, by table name."""

EMPTY_FRAMES: Frames = {name: build_empty_frame(columns) for name, columns in COLUMNS.items()}


def count_records(frames: Frames) -> int:
    """Return the approximate number of records from which `frames` were derived."""
    return frames["spans"].height + frames["events"].height


def concat_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    non_empty_frames = [frame for frame in frames if frame.height] or frames[:1]
    return non_empty_frames[0] if len(non_empty_frames) == 1 else pl.concat(non_empty_frames)


@dataclass(frozen=True)
class ExtractedFields:
    """The columns that can be extracted from a single record, without the other records of its thread."""

    spans: pl.DataFrame
    events: pl.DataFrame

    def __len__(self) -> int:
        return self.spans.height + self.events.height

    @classmethod
    def from_batch(cls, batch: Batch, config: DerivationConfig) -> ExtractedFields:
        span_batch, spans = batch.filter_by_kind(Kind.SPAN), EMPTY_FIELDS.spans
        if len(span_batch):
            spans = span_fields.add_span_fields(
                base_columns.extract_base_fields(span_batch), span_batch, config.mapping
            )
            spans = checkpoints.add_checkpoint_fields(spans, span_batch)
            spans = conform_frame(
                policy_columns.add_policy_fields(spans, span_batch, config.policies), SPAN_FIELD_COLUMNS
            )
        event_frames = [events.extract_span_events(span_batch)]
        if len(span_batch) < len(batch):
            event_frames.append(
                events.extract_log_events(batch.filter_by_kind(Kind.LOG, Kind.ATTESTED), config.mapping)
            )
        return cls(spans, concat_frames(event_frames))

    @classmethod
    def from_frames(cls, frames: Frames) -> ExtractedFields:
        return cls(frames["spans"][list(SPAN_FIELD_COLUMNS)], frames["events"][list(events.COLUMNS)])

    @classmethod
    def concat(cls, parts: Sequence[ExtractedFields]) -> ExtractedFields:
        parts = parts or [EMPTY_FIELDS]
        return cls(concat_compact([part.spans for part in parts]), concat_frames([part.events for part in parts]))

    def split_in_half(self) -> list[ExtractedFields]:
        """Split by the thread id of each trace, else by trace id. Return [] if all rows have the same one."""
        keys = pl.concat(rows["trace_id", "own_thread_id"] for rows in (self.spans, self.events))
        thread_id = pl.col("own_thread_id").replace("", None)
        name = pl.when(pl.col("trace_id") == EMPTY_TRACE_ID).then(thread_id).otherwise(thread_id.max().over("trace_id"))
        numbers = keys.select(pl.coalesce(name.cast(pl.Binary), "trace_id").hash().rank("dense")).to_series()
        is_lower_half = numbers <= numbers.n_unique() // 2
        masks, span_count = (is_lower_half, ~is_lower_half) if is_lower_half.any() else (), self.spans.height
        return [
            ExtractedFields(self.spans.filter(mask[:span_count]), self.events.filter(mask[span_count:]))
            for mask in masks
        ]

    def exclude_records(self, pointers: pl.DataFrame) -> ExtractedFields:
        return ExtractedFields(*(rows.join(pointers, ["log_id", "seq"], "anti") for rows in (self.spans, self.events)))


EMPTY_FIELDS = ExtractedFields(build_empty_frame(SPAN_FIELD_COLUMNS), build_empty_frame(events.COLUMNS))


def derive_tables(
    fields: ExtractedFields,
    config: DerivationConfig,
    ancestors: pl.DataFrame = EMPTY_FIELDS.spans,
    retained: RetainedVerdicts = NO_RETAINED_VERDICTS,
) -> Frames:
    """Derive all tables from the deduplicated `fields` of complete threads, or of a volume and its `ancestors`."""
    input_spans = concat_frames([retained.restore_span_fields(fields.spans), ancestors]).rechunk()
    log_columns = events.fill_from_logs(input_spans, fields.events)
    # `own_*` is stored as the input of the next batch, so the span's original values are restored.
    spans = call_counting.count_calls(
        thread_assignment.assign_threads(input_spans.with_columns(log_columns))
    ).with_columns(input_spans[column.name] for column in log_columns)
    spans, all_events = events.assign_threads(spans, retained.restore_conflicts(fields.events))
    thread_events = all_events.filter(pl.col("thread_id") != "")
    spans, checkpoint_rows = checkpoints.join_checkpoints(spans, thread_events)
    states = checkpoints.derive_thread_states(spans, checkpoint_rows, thread_events)
    spans, checkpoint_rows = cost.add_costs(spans, checkpoint_rows, config.prices)
    spans, approval_rows = approvals.derive_approvals(spans, thread_events, checkpoint_rows, config.policies)
    if ancestors.height:
        spans = spans.head(fields.spans.height)  # no step changes their order
    spans, approval_rows = retained.restore_approvals(spans, approval_rows)
    keyed_spans = retained.replace_action_digests(spans)
    finding_rows = findings.detect_findings(
        findings.DetectorInput(keyed_spans, thread_events, approval_rows, ancestors, config.policies)
    )

    frames = {
        "spans": spans,
        "events": all_events,
        "checkpoints": checkpoint_rows,
        "approvals": approval_rows,
        "findings": restore_findings(finding_rows, thread_events),
    }
    thread_rows = aggregates.aggregate_threads(frames, states, config)
    frames = {name: _add_sort_key(frame, thread_rows, name) for name, frame in frames.items()}
    return frames | {
        "traces": conform_frame(aggregates.build_trace_index(frames), COLUMNS["traces"]),
        "threads": thread_rows,
    }


def _add_sort_key(frame: pl.DataFrame, thread_rows: pl.DataFrame, table: str) -> pl.DataFrame:
    """Add `opened`, the sort key on disk. An event without a thread uses its own `received`."""
    if frame.is_empty():
        return EMPTY_FRAMES[table]
    keys = frame.select(aggregates.KEY).join(
        thread_rows.select(*aggregates.KEY, "opened"), aggregates.KEY, "left", maintain_order="left"
    )
    opened = keys["opened"].fill_null(frame["received"].cast(pl.UInt64)) if table == "events" else keys["opened"]
    return conform_frame(frame.with_columns(opened), COLUMNS[table])
