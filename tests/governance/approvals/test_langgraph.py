"""Real LangGraph agents with a scripted model, paused and resumed by the gate."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from threadledger_sdk.gate import Refused
from threadledger_sdk.gate.langgraph import GraphGate
from threadledger_sdk.gate.middleware import GateMiddleware

from tests.support.gate import wait_for_pending_proposals

AGENT_INPUT = {"messages": "Go."}


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


class OperationsAgent:
    """An agent whose model requests `calls` in parallel."""

    def __init__(self, middleware, *calls):
        self.executed_arguments, self.thread_id = [], f"graph/{uuid.uuid4()}"
        self.config = {"configurable": {"thread_id": self.thread_id}}

        def deploy_api(version: str) -> str:
            """Deploy a version."""
            self.executed_arguments.append(version)
            return "deployed"

        def refund(amount: int) -> str:
            """Refund an amount."""
            self.executed_arguments.append(amount)
            return "refunded"

        tool_calls = [{"name": name, "args": args, "id": f"call_{index}"} for index, (name, args) in enumerate(calls)]
        model = ScriptedModel(messages=iter([AIMessage("", tool_calls=tool_calls), AIMessage("Done.")]))
        self.graph = create_agent(model, [deploy_api, refund], middleware=[middleware], checkpointer=InMemorySaver())

    def get_tool_results(self):
        messages = self.graph.get_state(self.config).values["messages"]
        assert messages[-1].content == "Done."
        return {message.tool_call_id: message.content for message in messages if message.type == "tool"}


def build_gate(deployment, timeout=0):
    return GraphGate(deployment.server.url, deployment.agent.secret, timeout=timeout, workflow_version="v7")


def index_by_call_id(proposals):
    return {proposal["call_id"]: proposal for proposal in proposals}


def test_graph_waits_for_required_role(deployment):
    gate = build_gate(deployment)
    agent = OperationsAgent(GateMiddleware(gate), ("deploy_api", {"version": "2.4"}), ("refund", {"amount": 5}))
    [pause] = agent.graph.invoke(AGENT_INPUT, agent.config)["__interrupt__"]
    [proposal] = wait_for_pending_proposals(deployment, agent.thread_id)
    assert pause.value["proposal_id"] == proposal["id"]

    deployment.ada.decide(proposal, expect=403)
    assert agent.graph.invoke(Command(resume={"approved": True}), agent.config)["__interrupt__"]
    assert gate.resume(agent.graph, agent.config) is None
    assert agent.executed_arguments == [5]

    deployment.lead.decide(proposal)
    build_gate(deployment).resume(agent.graph, agent.config)
    assert (agent.executed_arguments, agent.get_tool_results()) == (
        [5, "2.4"],
        {"call_0": "deployed", "call_1": "refunded"},
    )
    final_proposal = deployment.auditor.reload_proposal(proposal)
    [vote] = final_proposal["decisions"]
    assert (final_proposal["outcome"], vote["actor"], vote["workflow_version"]) == (
        "committed",
        "lead@example.com",
        "v7",
    )
    assert vote["policy_version"] == deployment.server.get_status()["policy_version"]
    checkpoint_config = {"configurable": {"thread_id": agent.thread_id, "checkpoint_id": vote["checkpoint_id"]}}
    assert set(agent.graph.get_state(checkpoint_config).next) == {"tools"}


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize("middleware", ["GateMiddleware", "HumanInTheLoopMiddleware"])
def test_each_decision_resumes_graph(deployment, middleware, style):
    gate = build_gate(deployment, timeout=60)
    middleware_instance = (
        GateMiddleware(gate) if middleware == "GateMiddleware" else HumanInTheLoopMiddleware({"refund": True})
    )
    agent = OperationsAgent(
        middleware_instance, *(("refund", {"amount": amount}) for amount in (600, 601, 602, 603, 10**6))
    )
    invoke = {"sync": gate.invoke, "async": lambda *arguments: asyncio.run(gate.ainvoke(*arguments))}[style]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(invoke, agent.graph, AGENT_INPUT, agent.config)
        while len(pending := index_by_call_id(wait_for_pending_proposals(deployment, agent.thread_id))) < 4:
            assert not future.done(), future.result()
        assert agent.executed_arguments == []
        deployment.ada.decide(pending["call_0"])
        deployment.ada.decide(pending["call_1"], "edit", arguments={"amount": 550})
        deployment.ada.decide(pending["call_2"], "reject", comment="Not ours.")
        deployment.ada.decide(pending["call_3"], "respond", comment="Offer a voucher.")
        future.result()
    results = agent.get_tool_results()
    assert sorted(agent.executed_arguments) == [550, 600]
    assert ("Not ours." in results["call_2"], "denies" in results["call_4"]) == (True, True)
    assert results["call_3"] == "Offer a voucher."
    states = [
        proposal["state"]
        for _, proposal in sorted(
            index_by_call_id(deployment.auditor.list_proposals(thread_id=agent.thread_id)).items()
        )
    ]
    assert states == ["committed", "committed", "rejected", "responded", "denied"]


class Forecast(TypedDict):
    amount: int


@pytest.mark.parametrize("concurrent_value", [None, 1_300_000])
def test_rerun_writes_once_over_approved_baseline(deployment, concurrent_value):
    gate, row, thread_id = build_gate(deployment), [1_240_000], f"graph/{uuid.uuid4()}"

    def plan(state: Forecast):
        with gate.write("set_forecast", target="forecast/emea", before=row[-1], after=state["amount"]) as write:
            write.claim(row[-1])
            row.append(write.after)

    graph = StateGraph(Forecast).add_node(plan).add_edge(START, "plan").compile(checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": thread_id}}
    gate.invoke(graph, {"amount": 1_880_000}, config)
    deployment.ada.decide(*wait_for_pending_proposals(deployment, thread_id))
    if concurrent_value:
        row.append(concurrent_value)
        with pytest.raises(Refused, match="no longer holds"):
            gate.resume(graph, config)
    else:
        gate.resume(graph, config)
    assert row == [1_240_000, concurrent_value or 1_880_000]
    assert [proposal["state"] for proposal in deployment.auditor.list_proposals(thread_id=thread_id)] == [
        "stale" if concurrent_value else "committed"
    ]
