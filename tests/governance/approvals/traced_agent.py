"""An instrumented LangGraph agent that uses each integration of the gate. Usage: `traced_agent.py THREAD_PREFIX`."""

import contextlib
import sys

import threadledger_sdk
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from openinference.instrumentation.langchain import LangChainInstrumentor
from threadledger_sdk.gate import Gate, Refused
from threadledger_sdk.gate.langgraph import GraphGate
from threadledger_sdk.gate.middleware import GateMiddleware
from threadledger_sdk.langgraph import record

provider = threadledger_sdk.setup("gated")
LangChainInstrumentor().instrument(tracer_provider=provider)
gate = GraphGate(timeout=60)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def refund(amount: int) -> str:
    """Refund an amount."""
    return "refunded"


def set_forecast(region: str, amount: int) -> str:
    """Change a forecast."""
    with gate.write("set_forecast", target=f"forecast/{region}", before=1_240_000, after=amount) as write:
        write.claim(1_240_000)
    return "changed"


@gate.guard()
def deploy_api(version: str, region: str = "eu") -> str:
    """Deploy a version."""
    return "deployed"


@gate.guard()
def shell(command: str, timeout: int = 5) -> str:
    """Run a command."""
    return "ran"


for scenario, middleware, tool, arguments in (
    ("middleware", [GateMiddleware(gate)], refund, {"amount": 600}),
    ("edited", [GateMiddleware(gate)], refund, {"amount": 600}),
    ("human", [HumanInTheLoopMiddleware({"refund": True})], refund, {"amount": 600}),
    ("write", [], set_forecast, {"region": "emea", "amount": 1_880_000}),
    ("small-write", [], set_forecast, {"region": "emea", "amount": 1_240_001}),
    ("decorator", [], deploy_api, {"version": "2.4"}),
    ("rejected", [], deploy_api, {"version": "2.5"}),
    ("denied", [], shell, {"command": "ls"}),
):
    call = {"name": tool.__name__, "args": arguments, "id": "call_1"}
    model = ScriptedModel(messages=iter([AIMessage("", tool_calls=[call]), AIMessage("Done.")]))
    agent = create_agent(model, [tool], middleware=middleware, checkpointer=record(InMemorySaver()))
    with contextlib.suppress(Refused):
        gate.invoke(agent, {"messages": "Go."}, {"configurable": {"thread_id": f"{sys.argv[1]}-{scenario}"}})

# Another framework's tool span, around a guarded function that blocks until it is approved.
span_attributes = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "refund",
    "gen_ai.tool.call.id": "call_1",
}
span_attributes["gen_ai.tool.call.arguments"] = '{"amount": 600}'
tracer = provider.get_tracer("other")
with (
    threadledger_sdk.thread(f"{sys.argv[1]}-other-framework"),
    tracer.start_as_current_span("refund", attributes=span_attributes),
):
    Gate(timeout=60).guard()(refund)(600)

sys.exit(not threadledger_sdk.flush(60))
