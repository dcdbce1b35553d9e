"""Shared by the Python scenarios: the plan, the two tools and the OTLP setup."""

import json
from pathlib import Path

from opentelemetry import _logs, trace
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

PLAN = json.loads(Path("plan.json").read_text())
TURNS = [(turn["thread"], turn["text"]) for turn in PLAN["turns"]]
LARGE_MODEL, SMALL_MODEL, CLAUDE_MODEL = "gpt-4o-2024-08-06", "gpt-4o-mini", "claude-sonnet-4-5"
SUPPORT_PROMPT, REFUND_PROMPT = "You help shop customers with their orders.", "You handle difficult refunds."
ORDER_ID_PROPERTY = {"order_id": {"type": "string"}}
TOOL_SCHEMAS = {
    name: {"type": "object", "properties": fields, "required": list(fields)}
    for name, fields in {
        "lookup_order": ORDER_ID_PROPERTY,
        "issue_refund": {**ORDER_ID_PROPERTY, "amount": {"type": "number"}},
    }.items()
}


def setup_otel():
    """Export spans and log records over OTLP/HTTP. Both providers flush at exit."""
    tracer_provider, logger_provider = TracerProvider(), LoggerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    logger_provider.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    trace.set_tracer_provider(tracer_provider)
    _logs.set_logger_provider(logger_provider)
    return tracer_provider


def record_tool_call(tool, order_id):
    failed = PLAN["fail"] == [tool, order_id]
    with Path("tools.jsonl").open("a") as log:
        log.write(json.dumps({"thread": PLAN["orders"][order_id], "tool": tool, "failed": failed}) + "\n")
    if failed:
        PLAN["fail"] = None
        raise RuntimeError(f"order service timed out for {order_id}")


def lookup_order(order_id: str) -> dict:
    """Look up an order."""
    record_tool_call("lookup_order", order_id)
    return {"order_id": order_id, "status": "shipped", "city": "Zürich"}


def issue_refund(order_id: str, amount: float) -> dict:
    """Refund an order."""
    record_tool_call("issue_refund", order_id)
    return {"order_id": order_id, "refunded": amount}


def request_completion(client, messages, stream):
    """Request a chat completion and return the assistant's message."""
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOL_SCHEMAS.items()
    ]
    if not stream:
        response = client.chat.completions.create(model=LARGE_MODEL, messages=messages, tools=tools)
        return response.choices[0].message.model_dump(exclude_none=True)
    chunks = list(
        client.chat.completions.create(
            model=SMALL_MODEL, messages=messages, tools=tools, stream=True, stream_options={"include_usage": True}
        )
    )
    return chunks[0].choices[0].delta.model_dump(exclude_none=True)  # the mock sends the message in one chunk


def run_tool_loop(client, history, thread, text, execute_tool):
    """Run one turn of a minimal agent on an OpenAI `client`. A thread's second turn uses streaming."""
    stream = thread in history
    messages = history.setdefault(thread, [{"role": "system", "content": SUPPORT_PROMPT}])
    messages.append({"role": "user", "content": text})
    while True:
        messages.append(request_completion(client, messages, stream))
        if not messages[-1].get("tool_calls"):
            return
        for call in messages[-1]["tool_calls"]:
            try:
                result = execute_tool(call["function"]["name"], json.loads(call["function"]["arguments"]))
            except RuntimeError as error:
                result = {"error": str(error)}
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
