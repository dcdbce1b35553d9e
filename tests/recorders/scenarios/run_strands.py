"""Strands Agents, native instrumentation: a Claude support agent with an OpenAI sub-agent."""

from common import CLAUDE_MODEL, REFUND_PROMPT, SMALL_MODEL, SUPPORT_PROMPT, TURNS, issue_refund, lookup_order
from strands import Agent, tool
from strands.models.anthropic import AnthropicModel
from strands.models.openai import OpenAIModel
from strands.telemetry import StrandsTelemetry

StrandsTelemetry().setup_otlp_exporter()


@tool
def refund_agent(request: str) -> str:
    """Pass a difficult refund to the specialist."""
    return str(
        Agent(
            name="refund_agent",
            model=OpenAIModel(model_id=SMALL_MODEL),
            system_prompt=REFUND_PROMPT,
            tools=[tool(issue_refund)],
            callback_handler=None,
        )(request)
    )


agents = {}
for thread, text in TURNS:
    if thread not in agents:
        agents[thread] = Agent(
            name="support_agent",
            model=AnthropicModel(model_id=CLAUDE_MODEL, max_tokens=1024),
            system_prompt=SUPPORT_PROMPT,
            tools=[tool(lookup_order), tool(issue_refund), refund_agent],
            trace_attributes={"session.id": thread},
            callback_handler=None,
        )
    agents[thread](text)
