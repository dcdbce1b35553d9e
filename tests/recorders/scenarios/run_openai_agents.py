"""OpenAI Agents SDK with a handoff. Argument: otel or openinference."""

import sys

from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool, set_default_openai_api, set_trace_processors
from common import (
    LARGE_MODEL,
    REFUND_PROMPT,
    SMALL_MODEL,
    SUPPORT_PROMPT,
    TURNS,
    issue_refund,
    lookup_order,
    setup_otel,
)

provider = setup_otel()
set_trace_processors([])  # no upload to the hosted tracing service
set_default_openai_api("chat_completions")
refunds = Agent(name="refund_agent", instructions=REFUND_PROMPT, model=SMALL_MODEL, tools=[function_tool(issue_refund)])
support = Agent(
    name="support_agent",
    instructions=SUPPORT_PROMPT,
    model=LARGE_MODEL,
    handoffs=[refunds],
    tools=[function_tool(lookup_order), function_tool(issue_refund)],
)
sessions = {thread: SQLiteSession(thread) for thread, _ in TURNS}


def run_turn(thread, text):
    Runner.run_sync(
        support, text, session=sessions[thread], run_config=RunConfig(workflow_name="support", group_id=thread)
    )


if sys.argv[1] == "otel":
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument(disable_openai_trace_export=True)
    OpenAIInstrumentor().instrument()
    for thread, text in TURNS:
        run_turn(thread, text)
else:
    from openinference.instrumentation import using_session
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument(tracer_provider=provider)
    for thread, text in TURNS:
        with using_session(thread):
            run_turn(thread, text)
