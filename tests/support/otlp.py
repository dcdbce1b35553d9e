"""Builds OTLP requests with the official protobuf classes."""

import random
import time

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

_random = random.SystemRandom()


def build_value(python_value):
    match python_value:
        case None:
            return AnyValue()
        case list():
            return AnyValue(array_value=ArrayValue(values=map(build_value, python_value)))
        case dict():
            return AnyValue(kvlist_value=KeyValueList(values=build_attributes(python_value)))
    field = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}[type(python_value)]
    return AnyValue(**{f"{field}_value": python_value})


def build_attributes(values):
    return [KeyValue(key=key, value=build_value(value)) for key, value in values.items()]


def build_span(name="work", attrs=None, *, parent=None, thread=None, start=None, seconds=1.0, error=None, **fields):
    """Build a child of `parent`, or the root of a new trace."""
    start = time.time_ns() if start is None else start
    attrs = ({"gen_ai.conversation.id": thread} if thread else {}) | (attrs or {})
    defaults = {
        "trace_id": parent.trace_id if parent else _random.randbytes(16),
        "span_id": _random.randbytes(8),
        "parent_span_id": parent.span_id if parent else b"",
        "start_time_unix_nano": start,
        "end_time_unix_nano": start + int(seconds * 1e9),
        "status": Status(code=Status.STATUS_CODE_ERROR, message=error) if error else None,
    }
    return Span(name=name, attributes=build_attributes(attrs), **defaults | fields)


def build_agent_span(name="support", attrs=None, **options):
    defaults = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return build_span(f"invoke_agent {name}", defaults | (attrs or {}), **options)


def build_chat_span(attrs=None, *, model="gpt-4o-2024-08-06", tokens=(1000, 100), **options):
    """Build a model call, which costs $0.0035 with the defaults."""
    defaults = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": tokens[0],
        "gen_ai.usage.output_tokens": tokens[1],
    }
    return build_span(f"chat {model}", defaults | (attrs or {}), **options)


def build_tool_span(name="lookup_order", attrs=None, **options):
    defaults = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return build_span(f"execute_tool {name}", defaults | (attrs or {}), **options)


def build_log(name="", attrs=None, *, span=None, body=None, **fields):
    context = {"trace_id": span.trace_id, "span_id": span.span_id} if span else {}
    fields = {"time_unix_nano": time.time_ns()} | context | fields
    return LogRecord(event_name=name, attributes=build_attributes(attrs or {}), body=build_value(body), **fields)


def encode_traces(*spans, resource=None, scope="test"):
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add(
        resource={"attributes": build_attributes(resource or {"service.name": "shop"})}
    )
    resource_spans.scope_spans.add(scope={"name": scope}, spans=spans)
    return request.SerializeToString()


def encode_logs(*records, resource=None, scope="test"):
    request = ExportLogsServiceRequest()
    resource_logs = request.resource_logs.add(
        resource={"attributes": build_attributes(resource or {"service.name": "shop"})}
    )
    resource_logs.scope_logs.add(scope={"name": scope}, log_records=records)
    return request.SerializeToString()
