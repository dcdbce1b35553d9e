"""Tools on an MCP server in another process. Argument: sdk (the MCP client) or pydantic (Pydantic AI)."""

import asyncio
import os
import sys
from pathlib import Path

import common
from common import LARGE_MODEL, SUPPORT_PROMPT, TURNS

tracer = common.setup_otel().get_tracer("support-desk")
SERVER_PARAMETERS = {
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("mcp_server.py"))],
    "env": dict(os.environ),
}
history = {}


async def run_with_mcp_client():
    from mcp import Client, StdioServerParameters, stdio_client
    from openai import OpenAI
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    loop = asyncio.get_running_loop()
    async with Client(stdio_client(StdioServerParameters(**SERVER_PARAMETERS))) as mcp_client:

        def execute_tool(name, arguments):
            return (
                asyncio.run_coroutine_threadsafe(mcp_client.call_tool(name, arguments), loop).result().content[0].text
            )

        for thread, text in TURNS:
            with tracer.start_as_current_span("handle_message", attributes={"gen_ai.conversation.id": thread}):
                await asyncio.to_thread(common.run_tool_loop, OpenAI(), history, thread, text, execute_tool)


async def run_with_pydantic_ai():
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset

    Agent.instrument_all()
    toolset = MCPToolset(StdioTransport(**SERVER_PARAMETERS, keep_alive=False))
    async with Agent(
        f"openai-chat:{LARGE_MODEL}", name="support_agent", instructions=SUPPORT_PROMPT, toolsets=[toolset]
    ) as support:
        for thread, text in TURNS:
            result = await support.run(text, conversation_id=thread, message_history=history.get(thread))
            history[thread] = result.all_messages()


asyncio.run(run_with_mcp_client() if sys.argv[1] == "sdk" else run_with_pydantic_ai())
