"""A LangGraph agent that pauses for approval and is then replayed. Prints the recorded checkpoint tree.

    threadledger serve --data-dir data &
    pip install './sdk[langgraph]' langgraph openinference-instrumentation-langchain
    python examples/langgraph_refund.py

The model is scripted, so no provider key is needed.
"""

import json
import time
import uuid

import threadledger_sdk
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from openinference.instrumentation.langchain import LangChainInstrumentor
from threadledger_sdk.connection import Connection
from threadledger_sdk.langgraph import record

LangChainInstrumentor().instrument(tracer_provider=threadledger_sdk.setup("refund-example"))

TOOL_CALL = {"name": "issue_refund", "args": {"order_id": "A-17", "amount": 120}, "id": "call_1"}
model = GenericFakeChatModel(messages=iter([AIMessage("", tool_calls=[TOOL_CALL])]))


@tool
def issue_refund(order_id: str, amount: int) -> str:
    """Refund an order."""
    return f"refunded {amount} USD for {order_id}"


def call_model(state: MessagesState) -> dict:
    return {"messages": [model.invoke(state["messages"])]}


def request_review(state: MessagesState) -> Command:
    call = state["messages"][-1].tool_calls[0]
    decision = interrupt({"tool": call["name"], "args": call["args"]})
    return Command(goto="tools" if decision["approved"] else "__end__")


builder = StateGraph(MessagesState).add_sequence([call_model, request_review]).add_edge(START, "call_model")
builder.add_node("tools", ToolNode([issue_refund]))
graph = builder.compile(checkpointer=record(InMemorySaver()))  # `record` is the only change to the graph

thread_id = f"refund-{uuid.uuid4().hex[:8]}"
config = {"configurable": {"thread_id": thread_id}}
graph.invoke({"messages": "Order A-17 arrived broken."}, config)
graph.invoke(Command(resume={"approved": True, "reviewer": "kim", "role": "finance"}), config)
before_refund = next(state for state in graph.get_state_history(config) if state.next == ("tools",))
graph.invoke(None, before_refund.config)  # a replay: the customer is refunded twice

if not threadledger_sdk.flush():
    raise SystemExit("The server is unreachable. The records are buffered, and the next run will deliver them.")


def get_json(path: str) -> dict:
    response = Connection.from_environment().send_request("GET", f"/api/v1/{path}")
    if response.status != 200:
        raise SystemExit(f"The run was recorded, but cannot be read back: {response.body.decode()}")
    return json.loads(response.body)


while get_json("status")["backlog"]:
    time.sleep(0.1)
tree = get_json(f"threads/{thread_id}/checkpoints")
print(f"{thread_id}: {tree['state']}, {tree['total']} checkpoints, {tree['forks']} fork")
for checkpoint in tree["items"]:
    notes = [f"runs {task['node']}" for task in checkpoint["tasks"]]
    notes += [f"{pause['decision']} by {pause['reviewer']}" for pause in checkpoint["pauses"]]
    notes += ["abandoned"] * checkpoint["abandoned"]
    print(f"  step {checkpoint['step']:2} {checkpoint['source']:6} {', '.join(notes)}")
for finding in get_json(f"findings?thread_id={thread_id}")["items"]:
    print("finding:", finding["kind"])
