"""Microsoft Agent Framework."""

import polars as pl

from threadledger.processors.dialects.base import Dialect, replace_field

# Without a stored conversation, the conversation id is the previous response id, which changes with every call.
_thread_is_response_id = (pl.col("scope") == "agent_framework") & pl.col("thread").str.starts_with("resp_")


DIALECT = Dialect(
    keys={"workflow": ["workflow.name"]},
    trigger_keys=["scope:agent_framework"],
    corrections=[replace_field("thread", "", when=_thread_is_response_id)],
    provider_aliases={"microsoft.agent_framework": ""},
)
