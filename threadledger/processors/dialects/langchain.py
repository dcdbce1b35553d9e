"""LangChain and LangGraph, whose provider names and exceptions appear in every instrumentation of them."""

from threadledger.processors.dialects.base import Dialect

DIALECT = Dialect(
    provider_aliases={
        "langchain": "",
        "langgraph": "",
        "azure_openai": "azure.ai.openai",
        "google_genai": "gcp.gemini",
        "google_vertexai": "gcp.vertex_ai",
    },
    pause_exceptions=["Interrupt", "GraphInterrupt", "NodeInterrupt"],
    control_flow_exceptions=["ParentCommand", "GraphBubbleUp"],
)
