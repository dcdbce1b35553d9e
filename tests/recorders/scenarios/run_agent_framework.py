"""Microsoft Agent Framework on the Responses API: only a service-side conversation id is exported."""

import asyncio

from agent_framework import Agent
from agent_framework.observability import configure_otel_providers
from agent_framework.openai import OpenAIChatClient
from common import LARGE_MODEL, REFUND_PROMPT, SMALL_MODEL, SUPPORT_PROMPT, TURNS, issue_refund, lookup_order

configure_otel_providers(enable_sensitive_data=True)


async def main():
    refunds = Agent(
        client=OpenAIChatClient(model=SMALL_MODEL),
        name="refund_agent",
        instructions=REFUND_PROMPT,
        tools=[issue_refund],
    )
    support = Agent(
        client=OpenAIChatClient(model=LARGE_MODEL),
        name="support_agent",
        instructions=SUPPORT_PROMPT,
        tools=[lookup_order, issue_refund, refunds.as_tool()],
    )
    sessions = {thread: support.get_session(service_session_id=thread) for thread, _ in TURNS}
    for thread, text in TURNS:
        await support.run(text, session=sessions[thread])


asyncio.run(main())
