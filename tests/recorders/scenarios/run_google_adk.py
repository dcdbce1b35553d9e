"""Google ADK, native instrumentation, LiteLlm models, sub-agent reached by transfer."""

import asyncio

from common import (
    CLAUDE_MODEL,
    LARGE_MODEL,
    REFUND_PROMPT,
    SUPPORT_PROMPT,
    TURNS,
    issue_refund,
    lookup_order,
    setup_otel,
)
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.genai import types

setup_otel()


def handle_tool_error(tool, args, tool_context, error):
    return {"error": str(error)}


async def main():
    refunds = LlmAgent(
        name="refund_agent",
        model=LiteLlm(model=f"anthropic/{CLAUDE_MODEL}"),
        instruction=REFUND_PROMPT,
        description=REFUND_PROMPT,
        tools=[issue_refund],
        on_tool_error_callback=handle_tool_error,
    )
    support = LlmAgent(
        name="support_agent",
        model=LiteLlm(model=f"openai/{LARGE_MODEL}"),
        instruction=SUPPORT_PROMPT,
        tools=[lookup_order, issue_refund],
        sub_agents=[refunds],
        on_tool_error_callback=handle_tool_error,
    )
    runner = InMemoryRunner(agent=support, app_name="support")
    for thread in dict(TURNS):
        await runner.session_service.create_session(app_name="support", user_id="customer", session_id=thread)
    for thread, text in TURNS:
        message = types.Content(role="user", parts=[types.Part(text=text)])
        async for _ in runner.run_async(user_id="customer", session_id=thread, new_message=message):
            pass


asyncio.run(main())
