"""CrewAI under OpenInference: one crew run for each turn, with delegation."""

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
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool
from openinference.instrumentation import using_session
from openinference.instrumentation.crewai import CrewAIInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor

provider = setup_otel()
CrewAIInstrumentor().instrument(tracer_provider=provider)
OpenAIInstrumentor().instrument(tracer_provider=provider)
lookup, refund = tool("lookup_order")(lookup_order), tool("issue_refund")(issue_refund)
for thread, text in TURNS:
    refunds = Agent(
        role="refund_agent",
        goal="Settle refunds.",
        backstory=REFUND_PROMPT,
        tools=[refund],
        llm=LLM(model=f"openai/{SMALL_MODEL}"),
    )
    support = Agent(
        role="support_agent",
        goal="Answer the customer.",
        backstory=SUPPORT_PROMPT,
        tools=[lookup, refund],
        llm=LLM(model=f"openai/{LARGE_MODEL}"),
        allow_delegation=True,
    )
    task = Task(description=text, expected_output="A short reply.", agent=support)
    with using_session(thread):
        Crew(name="support", agents=[support, refunds], tasks=[task], tracing=False).kickoff()
