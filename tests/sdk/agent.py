"""A LangGraph agent with a scripted model, which the live tests run as a subprocess.

    agent.py STORE THREAD_PREFIX stock|wrapped|async URL CALL_LOG_PATH

`stock` uses the standard OTLP exporter and no threadledger code. The first run ends with SIGKILL, and the second starts
after a line is read from stdin. Each tool or model call appends its LangGraph checkpoint to CALL_LOG_PATH.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import uuid

import threadledger_sdk
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from threadledger_sdk.langgraph import record

STORE_LOCATION, THREAD_PREFIX, MODE, URL, CALL_LOG_PATH = sys.argv[1:]
run_state = {"is_first_run": True}


def log_call(operation):
    configurable = get_config()["configurable"]
    namespace, checkpoint_id = list(configurable["checkpoint_map"].items())[-1]
    with open(CALL_LOG_PATH, "a") as file:  # noqa: PTH123
        print(json.dumps([configurable["thread_id"], operation, namespace, checkpoint_id]), file=file)


class ScriptedModel(BaseChatModel):
    """Calls the tools named in the user's message in parallel, and then returns a final message."""

    model: str = "gpt-4o"
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        log_call("chat")
        names = messages[-1].content.split() if messages[-1].type == "human" else []
        message = AIMessage(
            "" if names else "Done.",
            tool_calls=[{"name": name, "args": {"amount": 40}, "id": f"call_{uuid.uuid4().hex}"} for name in names],
            usage_metadata={"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100},
            response_metadata={"id": f"response_{uuid.uuid4().hex}", "model_name": self.model},
        )
        return ChatResult(generations=[ChatGeneration(message=message)], llm_output={"model_name": self.model})


@tool
def lookup(amount: int, runtime: ToolRuntime) -> str:
    """Look up an order."""
    log_call("execute_tool")
    return "delivered"


@tool
def refund(amount: int, runtime: ToolRuntime) -> str:
    """Refund an order."""
    log_call("execute_tool")
    return f"refunded {amount}"


@tool
def crash(amount: int, runtime: ToolRuntime) -> str:
    """Call the model, and on the first run kill the process."""
    ScriptedModel().invoke("")
    if run_state["is_first_run"]:
        if MODE == "stock":
            run_state["provider"].force_flush()
        os.kill(os.getpid(), signal.SIGKILL)
    log_call("execute_tool")
    return "survived"


async def open_saver(stack):
    is_postgres = STORE_LOCATION.startswith("postgresql://")
    if MODE == "async":
        saver_class = AsyncPostgresSaver if is_postgres else AsyncSqliteSaver
        saver = record(await stack.enter_async_context(saver_class.from_conn_string(STORE_LOCATION)))
        await saver.setup()
        return saver
    saver = stack.enter_context((PostgresSaver if is_postgres else SqliteSaver).from_conn_string(STORE_LOCATION))
    saver = saver if MODE == "stock" else record(saver, send_values=True)
    saver.setup()
    return saver


async def run_agent():
    if MODE == "stock":
        run_state["provider"] = TracerProvider()
        run_state["provider"].add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{URL}/v1/traces")))
    else:
        run_state["provider"] = threadledger_sdk.setup("desk", url=URL)
    LangChainInstrumentor().instrument(tracer_provider=run_state["provider"])

    async def call_graph(graph, method, *args, **options):
        if MODE == "async":
            return await getattr(graph, f"a{method}")(*args, **options)
        return getattr(graph, method)(*args, **options)

    def build_config(name):
        return {"configurable": {"thread_id": f"{THREAD_PREFIX}/{name}"}}

    def build_resume_command(decision_type, **fields):
        return Command(resume={"decisions": [{"type": decision_type, **fields}], "reviewer": "kim", "role": "finance"})

    async with contextlib.AsyncExitStack() as stack:
        saver = await open_saver(stack)
        support = create_agent(
            ScriptedModel(),
            [lookup, refund, crash],
            middleware=[HumanInTheLoopMiddleware({"refund": True})],
            name="support",
        )
        desk = StateGraph(MessagesState).add_node("support", support).add_edge(START, "support").compile(saver)
        agent = support.copy({"checkpointer": saver})
        if run_state["is_first_run"]:
            await call_graph(desk, "invoke", {"messages": "lookup lookup refund"}, build_config("nested"))
            await call_graph(agent, "invoke", {"messages": "refund"}, build_config("replayed"))
            await call_graph(agent, "invoke", build_resume_command("approve"), build_config("replayed"))
            state = await call_graph(agent, "get_state", build_config("replayed"))
            while "tools" not in state.next:
                state = await call_graph(agent, "get_state", state.parent_config)
            await call_graph(agent, "invoke", None, state.config)
            await call_graph(agent, "invoke", {"messages": "crash"}, build_config("killed"), durability="sync")
        else:
            edited_action = {"name": "refund", "args": {"amount": 5}}
            await call_graph(
                desk, "invoke", build_resume_command("edit", edited_action=edited_action), build_config("nested")
            )
            await call_graph(agent, "invoke", None, build_config("killed"))
    run_state["provider"].force_flush()


if __name__ == "__main__":
    if not (child_pid := os.fork()):
        asyncio.run(run_agent())
        os._exit(1)
    print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
    if sys.stdin.readline():
        run_state["is_first_run"] = False
        asyncio.run(run_agent())
