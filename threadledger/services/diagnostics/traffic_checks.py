"""Checks of the telemetry that clients send."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator

from threadledger.common.formatting import format_one_line, format_relative_time, pluralize
from threadledger.common.timestamps import DAY_NS, ns_to_datetime
from threadledger.records.batch import format_span_id
from threadledger.services.diagnostics.checks import Check, build_check
from threadledger.storage.queries import provenance
from threadledger.storage.queries.diagnostics import Row, TrafficReader

_RUNNING_THREAD_AGE_NS = 600 * 10**9  # a more recent thread may still be waiting for its root span
_IDLE_THRESHOLD_NS = DAY_NS
_SAMPLING_THRESHOLD_PATTERN = re.compile(r"(?:^|,)\s*ot=(?:[^,]*;)?th:0*[1-9a-f]")


def _format_service_name(row: Row) -> str:
    return format_one_line(row["service"], 60) or "(no service name)"


def _describe_counts(services: list[Row], count_column: str, total_column: str, noun: str) -> Iterator[str]:
    return (
        f"{_format_service_name(row)}: {row[count_column]:,} of {pluralize(row[total_column], noun)}"
        for row in services
        if row[count_column]
    )


def check_traffic(traffic: TrafficReader) -> Iterator[Check]:
    services = traffic.count_by_service()
    span_count, agent_services = sum(row["spans"] for row in services), [row for row in services if row["calls"]]
    arrival_text = f"{pluralize(span_count, 'span')} arrived from {pluralize(len(services), 'service')}"
    latest_text = f"latest: {format_relative_time(ns_to_datetime(traffic.last_arrival_ns))}"
    if not span_count:
        service_text = "" if traffic.service is None else f" from the service {format_one_line(traffic.service, 60)!r}"
        summary = f"No span has arrived{service_text}" + (
            f" in this period ({latest_text})." if traffic.last_arrival_ns else "."
        )
        fix = "Set OTEL_EXPORTER_OTLP_ENDPOINT to this server, and flush the tracer provider before the agent exits."
        yield Check(name="traffic", status="problem", summary=summary, fix=fix)
    elif not agent_services:
        summary = f"{arrival_text}, but none is a model call or a tool call."
        fix = "Turn on your framework's GenAI instrumentation. The page /connect shows how."
        yield Check(name="traffic", status="problem", summary=summary, fix=fix)
    else:
        calls = traffic.list_latest_calls()
        is_idle = time.time_ns() - traffic.last_arrival_ns > _IDLE_THRESHOLD_NS
        yield Check(name="traffic", status="note" if is_idle else "ok", summary=f"{arrival_text} ({latest_text}).")
        yield from _check_identifiers(agent_services)
        yield from _check_content(traffic, agent_services, calls)
        yield _check_sampling(traffic, calls)
        yield from _check_prices(traffic.list_unpriced_models())
        yield from _check_checkpoints(agent_services)
        yield build_check(
            "clocks",
            _describe_counts(services, "invalid_start", "spans", "span"),
            fail_summary="Spans have no start time, or one in the future, so their cost falls on the wrong day.",
            fix="Set the client's clock, and send times in nanoseconds.",
        )


def _check_identifiers(agent_services: list[Row]) -> Iterator[Check]:
    yield build_check(
        "thread_ids",
        _describe_counts(agent_services, "without_thread", "calls", "call"),
        pass_summary="Every call names its thread.",
        fail_summary="Calls name no thread, so each of their traces counts as a separate conversation.",
        fix="Set gen_ai.conversation.id or session.id on the root span, or name your own key with --thread-attribute.",
    )
    yield build_check(
        "users",
        (_format_service_name(row) for row in agent_services if row["without_user"] == row["calls"]),
        pass_summary="Every service names its users.",
        fail_summary="Some services name no user, so cost, budgets and erasure by user miss them.",
        fix="Set user.id on the root span, or name your own key with --user-attribute.",
        is_minor=True,
    )
    yield build_check(
        "service_names",
        (
            _format_service_name(row)
            for row in agent_services
            if not row["service"] or row["service"].startswith("unknown_service")
        ),
        fail_summary="Some services have no name.",
        fix="Set OTEL_SERVICE_NAME.",
        is_minor=True,
    )


def _has_content(traffic: TrafficReader, call: Row) -> bool:
    """Read `call` as the transcript does, since its messages may be in log records or in a duplicate span."""
    key = call["trace_id"].hex(), format_span_id(call["span_id"])
    loaded = provenance.load_span_timeline(traffic.client, traffic.tenant, *key)
    if not loaded or not (span := (timeline := loaded[1]).find_span(*key)):
        return False
    content = timeline.get_content(span)
    return content.has_input or bool(content.output_messages)


def _check_content(traffic: TrafficReader, agent_services: list[Row], calls: list[Row]) -> Iterator[Check]:
    calls_by_service = defaultdict(list)
    for call in calls:
        calls_by_service[_format_service_name(call)].append(call)
    services_without_messages = [
        name
        for name, service_calls in calls_by_service.items()
        if not any(_has_content(traffic, call) for call in service_calls)
    ]
    services_without_arguments = [
        _format_service_name(row)
        for row in agent_services
        if row["tool_calls"] and row["without_arguments"] == row["tool_calls"]
    ]
    yield build_check(
        "content",
        [
            *(f"{name}: no messages in its latest model calls" for name in services_without_messages),
            *(f"{name}: no arguments in any tool call" for name in services_without_arguments),
        ],
        pass_summary="Messages and tool arguments are captured.",
        fail_summary="Content is missing, so transcripts are empty, and `why` and rules on arguments lack their input.",
        fix="Set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY, or your framework's own switch (see"
        " /connect). If it sends messages as log records, export logs too. Ignore this if you drop content on purpose.",
    )
    yield build_check(
        "limits",
        dict.fromkeys(_format_service_name(call) for call in calls if call["dropped"]),
        fail_summary="Clients report that they dropped attributes or events.",
        fix="Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT and OTEL_SPAN_EVENT_COUNT_LIMIT.",
    )


def _check_sampling(traffic: TrafficReader, calls: list[Row]) -> Check:
    idle_counts = traffic.count_idle_threads(time.time_ns() - _RUNNING_THREAD_AGE_NS)
    sampling_services = dict.fromkeys(
        _format_service_name(call) for call in calls if _SAMPLING_THRESHOLD_PATTERN.search(str(call["trace_state"]))
    )
    descriptions = {
        "incomplete": "with a span whose parent never arrived",
        "without_spans": "with checkpoints but no spans",
    }
    return build_check(
        "sampling",
        [
            *(f"{name}: its trace state names a sampling threshold" for name in sampling_services),
            *(
                f"{pluralize(idle_counts[column], 'thread')} {description}"
                for column, description in descriptions.items()
                if idle_counts[column]
            ),
        ],
        pass_summary="No trace shows a sign of sampling or loss.",
        fail_summary="Traces are sampled or lose spans, so totals are too low.",
        fix="Set OTEL_TRACES_SAMPLER=always_on, keep a Collector's samplers out of this pipeline, and flush on exit.",
    )


def _check_prices(models: list[Row]) -> Iterator[Check]:
    def describe_models(has_usage: bool) -> Iterator[str]:
        for row in models:
            if row["has_usage"] == has_usage:
                model = format_one_line(
                    "/".join(filter(None, (row["provider"], row["model"] or "(no model name)"))), 80
                )
                yield f"{model}: {pluralize(row['calls'], 'call')}"

    yield build_check(
        "prices",
        describe_models(True),
        pass_summary="Every model has a price.",
        fail_summary="Models have no price, so totals omit their calls.",
        fix="Set their rates, or `same_as`, in a file for `serve --prices`. History is repriced.",
    )
    yield build_check(
        "usage",
        describe_models(False),
        fail_summary="Model calls report no tokens, so they cannot be priced.",
        fix='Request usage on streamed calls; with OpenAI, stream_options={"include_usage": true}.',
    )


def _check_checkpoints(agent_services: list[Row]) -> Iterator[Check]:
    fix = "Wrap the checkpointer with threadledger_sdk.langgraph.record, or run threadledger-sync on its database."
    graph_services = [row for row in agent_services if row["graph_spans"]]
    if graph_services or any(row["checkpointed"] for row in agent_services):
        yield build_check(
            "checkpoints",
            (
                f"{_format_service_name(row)}: no checkpoint has arrived"
                for row in graph_services
                if not row["checkpointed"]
            ),
            pass_summary="Checkpoints arrive from every service that runs a graph.",
            fail_summary="Graphs send no checkpoints, so forks, replays and reviews are not recorded.",
            fix=fix,
        )
    else:
        summary = (
            "No checkpoints have arrived. If your framework keeps any, `why` could name the state behind an action."
        )
        yield Check(name="checkpoints", status="note", summary=summary, fix=fix)
    yield build_check(
        "joins",
        _describe_counts(agent_services, "unresolved", "calls", "call"),
        fail_summary="Some calls match no checkpoint, or more than one.",
        fix="Use the SDK's wrapper, which adds the checkpoint id to each span. With threadledger-sync, check that "
        "it has caught up.",
        is_minor=True,
    )
