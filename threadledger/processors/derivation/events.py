"""Every record that is not the canonical version of a span: log records, attested records and resends.

A recognised span event also gets a row, which `position` distinguishes from its span.
"""

from typing import Any

import numpy as np
import orjson
import polars as pl
import xxhash

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation import base_columns, span_fields
from threadledger.processors.derivation.record_order import UNLINKED, LogOrder, sort_events
from threadledger.processors.derivation.schema import (
    COUNT,
    FLAG,
    ID,
    LABEL,
    TEXT,
    THREAD,
    TIME,
    UINT8,
    Table,
    build_empty_frame,
    conform_frame,
)
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID, Batch
from threadledger.records.record import Kind, to_nested_value

_USAGE = [f"own_{name}" for name in TOKEN_FIELDS]
TABLE = Table(
    "events",
    {
        **base_columns.POINTER,
        "position": COUNT,
        "kind": UINT8,
        "name": LABEL,
        "time": TIME,
        "own_thread_id": TEXT,
        "own_user": TEXT,
        **dict.fromkeys(_USAGE, COUNT),
        "data": TEXT,
        "redacted": LABEL,
        "digest": ID,
        "repeat": FLAG,
        "differs": FLAG,  # whether a resend differs from the first version
    },
    ("log_id", "seq", "position"),
)
COLUMNS = {**THREAD, **TABLE.columns}
SPAN = ["tenant", "trace_id", "span_id"]
IS_RESEND = (pl.col("kind") == Kind.SPAN) & (pl.col("position") == 0)

_THREAD_EVENT_PREFIXES = ("threadledger.", "gen_ai.agent.")
_RECOGNIZED_PREFIXES = (*_THREAD_EVENT_PREFIXES, "gen_ai.evaluation.")
_CHECKPOINT_VALUES_KEY = "threadledger.checkpoint.values"
_SERVER_KEY_PREFIXES = ("@lifted.", "@redacted", "@fingerprint")


def _build_alternation(texts: tuple[str, ...]) -> str:
    return "(?:" + "|".join(map(pl.escape_regex, texts)) + ")"


def _starts_with(names: Any, prefixes: tuple[str, ...]) -> Any:
    return names.str.contains("^" + _build_alternation(prefixes))


def _serialize_attributes(attributes: dict[str, Any]) -> str:
    """Return JSON with sorted keys, because the store does not preserve attribute order."""
    sorted_attributes = {key: attributes[key] for key in sorted(attributes) if key != _CHECKPOINT_VALUES_KEY}
    return orjson.dumps(sorted_attributes, default=to_nested_value).decode()


def extract_log_events(batch: Batch, mapping: span_fields.AttributeMapping) -> pl.DataFrame:
    """Return one event row for each log record or attested record in `batch`."""
    if not len(batch):
        return build_empty_frame(COLUMNS)
    times = [base_columns.get_clipped_series(batch, name, 0, MAX_TIMESTAMP_NS, np.int64) for name in ("start", "end")]
    frame = pl.DataFrame(
        [*base_columns.get_pointer_series(batch), batch.get_series("kind"), batch.get_series("name"), *times]
    ).with_columns(
        *span_fields.extract_token_counts(batch),
        name=pl.coalesce(pl.col("name").replace("", None), batch.get_text("event.name"), pl.lit("")),
        time=pl.coalesce(pl.col("start", "end").replace(0, None), "received"),
        own_thread_id=span_fields.extract_thread_ids(batch, mapping),
        redacted=batch.get_text("@redacted"),
    )
    # A server-wide record has no thread, and its consumers read the record itself.
    needs_data = _starts_with(frame["name"], _RECOGNIZED_PREFIXES) & (frame["tenant"] != "")
    data = pl.repeat("", len(batch), eager=True)
    if needs_data.any():
        data = data.scatter(
            needs_data.arg_true(),
            [_serialize_attributes(record.attributes) for record in batch.filter(needs_data).to_records()],
        )
    # The author of an evaluation or a resume is not the user of the run.
    has_run_user = (frame["kind"] == Kind.LOG) & ~_starts_with(frame["name"], _RECOGNIZED_PREFIXES)
    user = pl.when(has_run_user).then(span_fields.extract_users(batch, mapping)).otherwise(pl.lit(""))
    return conform_frame(frame.with_columns(data=data, own_user=user, digest=_compute_digests(batch)), COLUMNS)


def _compute_digests(batch: Batch) -> pl.Series:
    """Return a digest of each record as it was sent, independent of attribute order."""

    def hash_texts(texts: pl.Series) -> Any:
        return np.fromiter(map(xxhash.xxh3_64_intdigest, texts.cast(pl.Binary).to_list()), np.uint64, len(texts))

    names, digests = batch.get_column("name"), np.zeros(len(batch), np.uint64)
    for word in (
        *arrays.fixed_binary_to_numpy(batch.get_column("trace_id")).view("<u8").reshape(-1, 2).T,
        *(np.asarray(batch.get_column(name)) for name in ("span_id", "start", "end")),
        hash_texts(pl.Series(names.dictionary))[np.asarray(names.indices)],
    ):
        digests = _mix_bits(digests ^ word)
    keys = pl.Series(batch.key_names, dtype=pl.String)
    is_client_attribute = ~_starts_with(keys, _SERVER_KEY_PREFIXES).to_numpy()[batch.key_codes]
    pairs = (hash_texts(keys) | np.uint64(1))[batch.key_codes] * hash_texts(pl.Series(batch.values))
    np.add.at(digests, batch.attr_rows[is_client_attribute], pairs[is_client_attribute])
    return pl.Series(digests)


def _mix_bits(words: Array) -> Array:
    """Apply the SplitMix64 step, after which each output bit depends on all input bits."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words


def extract_span_events(batch: Batch) -> pl.DataFrame:
    if "@events" not in batch.keys:
        return build_empty_frame(COLUMNS)
    texts = batch.get_text("@events")
    rows = texts.str.contains('"name":"' + _build_alternation(_RECOGNIZED_PREFIXES)).arg_true()
    event_rows = [
        (row, position, event["name"], min(event["time"], MAX_TIMESTAMP_NS), _serialize_attributes(event["attributes"]))
        for row, text in zip(rows, texts.gather(rows), strict=True)
        for position, event in enumerate(orjson.loads(text), start=1)
        if event["name"].startswith(_RECOGNIZED_PREFIXES)
    ]
    if not event_rows:
        return build_empty_frame(COLUMNS)
    events = pl.DataFrame(event_rows, ["row", "position", "name", "time", "data"], orient="row")
    spans = pl.DataFrame([*base_columns.get_pointer_series(batch), batch.get_series("kind")])[events["row"]]
    return conform_frame(spans.hstack(events), COLUMNS)


def collapse_resends(
    spans: pl.DataFrame, events: pl.DataFrame, log_order: LogOrder = UNLINKED
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the first version of each span, `events` plus the later versions, and the spans that were resent."""
    if events.height:
        events = events.unique(list(TABLE.key), keep="first", maintain_order=True)
    if spans["span_id"].n_unique() == spans.height:
        return spans, events, spans.clear()
    # Only the lowest `seq` of a span in each log competes by time, even if it has already lost and is an event.
    versions = pl.concat(rows[[*SPAN, "log_id", "seq"]] for rows in (spans, events.filter(IS_RESEND)))
    first_seqs = versions.group_by(*SPAN, "log_id").agg(first_seq=pl.col("seq").min())
    spans = spans.unique(["log_id", "seq"]).join(first_seqs, [*SPAN, "log_id"])
    spans = spans.sort(pl.col("seq") != pl.col("first_seq"), log_order.build_time_expression(), "log_id", "seq")
    spans = spans.drop("first_seq")
    is_first = spans.select(pl.struct(SPAN).is_first_distinct()).to_series()
    duplicates = spans.filter(~is_first)
    resends = duplicates.select("tenant", *base_columns.POINTER, time="start", kind=Kind.SPAN, repeat=True)
    events = pl.concat([events.join(duplicates, on=["log_id", "seq"], how="anti"), conform_frame(resends, COLUMNS)])
    spans = spans.filter(is_first)
    return spans, events, spans.join(duplicates, on=SPAN, how="semi")


def fill_from_logs(spans: pl.DataFrame, events: pl.DataFrame) -> list[pl.Series]:
    """Return the columns of `spans` that their log records complete: the user, and the usage of a model call."""
    if events.is_empty():
        return []
    columns: list[pl.Series] = []
    if (users := events.select(*SPAN, log_user="own_user").filter(pl.col("log_user") != "")).height:
        joined = spans[[*SPAN, "own_user"]].join(users.group_by(SPAN).min(), SPAN, "left", maintain_order="left")
        columns.extend(joined.select(pl.coalesce(pl.col("own_user").replace("", None), "log_user", pl.lit(""))))
    tokens = pl.col("own_input_tokens") + pl.col("own_output_tokens")
    lacks_usage = pl.col("own_operation").is_in(span_fields.MODEL_OPERATIONS) & (tokens == 0)
    if (counts := events[[*SPAN, *_USAGE]].filter(tokens > 0)).height and spans.select(lacks_usage.any()).item():
        # The log records of one call contain cumulative counts.
        counts = counts.sort(tokens, *_USAGE).unique(SPAN, keep="last")
        joined = spans[[*SPAN, "own_operation", *_USAGE]].join(counts, SPAN, "left", maintain_order="left")
        usage_columns = {name: pl.coalesce(pl.when(lacks_usage).then(f"{name}_right"), name) for name in _USAGE}
        columns.extend(joined.select(**usage_columns))
    return columns


def assign_threads(spans: pl.DataFrame, events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Assign each event the thread of its span, else its own thread id, else the thread of its trace, else none."""
    if events.is_empty():
        return spans.with_columns(resent_differently=False), events
    related_spans = spans.filter(pl.col("trace_id").is_in(events["trace_id"].unique().implode()))
    by_trace = related_spans.group_by("tenant", "trace_id").agg(trace_thread_id=pl.col("thread_id").min())
    event_thread_id = pl.col("own_thread_id").replace("", None)
    thread_id = pl.coalesce(
        pl.when(_starts_with(pl.col("name"), _THREAD_EVENT_PREFIXES)).then(event_thread_id),
        "span_thread_id",
        event_thread_id,
        "trace_thread_id",
        pl.when(pl.col("trace_id") != EMPTY_TRACE_ID).then(pl.col("trace_id").bin.encode("hex")),
        pl.lit(""),
    )
    is_duplicate = ~pl.struct("tenant", "thread_id", "digest", "kind").is_first_distinct()
    events = (
        events.join(related_spans.select(*SPAN, span_thread_id="thread_id"), on=SPAN, how="left")
        .join(by_trace, on=["tenant", "trace_id"], how="left")
        .with_columns(thread_id=thread_id)
        .pipe(sort_events)
        .with_columns(repeat=IS_RESEND | (is_duplicate & (pl.col("kind") == Kind.LOG) & (pl.col("thread_id") != "")))
        .select(list(COLUMNS))
    )
    conflicts = events.filter("differs")
    has_conflict = pl.struct(SPAN).is_in(conflicts.select(pl.struct(SPAN)).to_series().implode())
    return spans.with_columns(resent_differently=has_conflict if conflicts.height else False), events
