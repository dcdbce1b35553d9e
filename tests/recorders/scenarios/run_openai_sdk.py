"""A hand-written tool loop on the openai SDK, content in log records. Argument: genai or v2."""

import json
import sys

import common
from common import LARGE_MODEL, SMALL_MODEL, SUPPORT_PROMPT, TOOL_SCHEMAS, TURNS
from openai import OpenAI

if sys.argv[1] == "genai":
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
else:
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

tracer = common.setup_otel().get_tracer("support-desk")
OpenAIInstrumentor().instrument()
client, history = OpenAI(), {}
tools = [
    {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOL_SCHEMAS.items()
]
for thread, text in TURNS:
    model = LARGE_MODEL if thread in history else SMALL_MODEL
    messages = history.setdefault(thread, [{"role": "system", "content": SUPPORT_PROMPT}])
    messages.append({"role": "user", "content": text})
    # Chat completions have no conversation id, so the application's own span carries it.
    with tracer.start_as_current_span("handle_message", attributes={"gen_ai.conversation.id": thread}):
        while True:
            reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                try:
                    result = getattr(common, call.function.name)(**json.loads(call.function.arguments))
                except RuntimeError as error:
                    result = {"error": str(error)}
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
