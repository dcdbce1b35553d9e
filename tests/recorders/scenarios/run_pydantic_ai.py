"""pydantic-ai, native instrumentation. Argument: openai or anthropic."""

import functools
import sys

from common import (
    CLAUDE_MODEL,
    LARGE_MODEL,
    REFUND_PROMPT,
    SMALL_MODEL,
    SUPPORT_PROMPT,
    TURNS,
    issue_refund,
    lookup_order,
    setup_otel,
)
from pydantic_ai import Agent, ModelRetry, RunContext

setup_otel()
Agent.instrument_all()


def wrap_with_retry(tool):
    @functools.wraps(tool)
    def wrapper(*args, **kwargs):
        try:
            return tool(*args, **kwargs)
        except RuntimeError as error:
            raise ModelRetry(str(error)) from error

    return wrapper


support_model, refund_model = (
    [f"openai-chat:{LARGE_MODEL}", f"openai-chat:{SMALL_MODEL}"]
    if sys.argv[1] == "openai"
    else [f"anthropic:{CLAUDE_MODEL}"] * 2
)
refunds = Agent(refund_model, name="refund_agent", instructions=REFUND_PROMPT, tools=[wrap_with_retry(issue_refund)])
support = Agent(
    support_model,
    name="support_agent",
    instructions=SUPPORT_PROMPT,
    tools=[wrap_with_retry(lookup_order), wrap_with_retry(issue_refund)],
)


@support.tool
async def refund_agent(ctx: RunContext, request: str) -> str:
    """Pass a difficult refund to the specialist."""
    return (await refunds.run(request, usage=ctx.usage)).output


history = {}
for thread, text in TURNS:
    history[thread] = support.run_sync(text, conversation_id=thread, message_history=history.get(thread)).all_messages()
