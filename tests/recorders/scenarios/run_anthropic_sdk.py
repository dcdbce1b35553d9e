"""A hand-written tool loop on the anthropic SDK under OpenLLMetry."""

import json
import os

import common
from anthropic import Anthropic
from common import CLAUDE_MODEL, SUPPORT_PROMPT, TOOL_SCHEMAS, TURNS
from traceloop.sdk import Traceloop
from traceloop.sdk.decorators import agent, conversation, tool
from traceloop.sdk.instruments import Instruments

Traceloop.init(
    app_name="support-desk",
    api_endpoint=os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"],
    telemetry_enabled=False,
    instruments={Instruments.ANTHROPIC},
)
client, history = Anthropic(), {}
functions = {name: tool(name=name)(getattr(common, name)) for name in TOOL_SCHEMAS}
tools = [{"name": name, "input_schema": schema} for name, schema in TOOL_SCHEMAS.items()]


def execute_tool(block):
    result = {"type": "tool_result", "tool_use_id": block.id}
    try:
        return {**result, "content": json.dumps(functions[block.name](**block.input))}
    except RuntimeError as error:
        return {**result, "content": str(error), "is_error": True}


@agent(name="support_agent")
def run_turn(thread, text):
    messages = history.setdefault(thread, [])
    messages.append({"role": "user", "content": text})
    while True:
        response = client.messages.create(
            model=CLAUDE_MODEL, max_tokens=1024, system=SUPPORT_PROMPT, messages=messages, tools=tools
        )
        messages.append(
            {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in response.content]}
        )
        if response.stop_reason != "tool_use":
            return response.content[0].text
        messages.append({"role": "user", "content": [execute_tool(block) for block in response.content]})


for thread, text in TURNS:
    conversation(conversation_id=thread)(run_turn)(thread, text)
