"""Model Context Protocol clients and servers. Both may report the same tool call, which is counted once."""

import polars as pl

from threadledger.processors.dialects.base import TOOL, Dialect, replace_field

METHOD_KEY = "mcp.method.name"
_tool_from_span_name = pl.col("name").str.extract(r"tools/call (.+)$").fill_null("")

DIALECT = Dialect(
    keys={"tool": ["mcp.tool.name"]},
    operations={METHOD_KEY: {"tools/call": TOOL}},
    trigger_keys=[METHOD_KEY],
    corrections=[
        replace_field("tool", _tool_from_span_name, when=(pl.col(METHOD_KEY) == "tools/call") & (pl.col("tool") == ""))
    ],
    envelope_patterns=["mcp.protocol.version", "mcp.session.id", "jsonrpc.request.id", "rpc.response.status_code"],
)
