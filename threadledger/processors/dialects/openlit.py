"""OpenLIT."""

import polars as pl

from threadledger.processors.dialects.base import AGENT, RETRIEVAL, WORKFLOW, Dialect, replace_field

_is_zero_cost = pl.col("cost").cast(pl.Float64, strict=False) == 0

DIALECT = Dialect(
    keys={
        "total_tokens": ["gen_ai.client.token.usage"],
        "cached_input_tokens": ["gen_ai.usage.prompt_tokens_details.cached_tokens"],
        "cache_write_tokens": ["gen_ai.usage.prompt_tokens_details.cache_creation_tokens"],
        "reasoning_tokens": ["gen_ai.usage.completion_tokens_details.reasoning_tokens"],
        "output_audio_tokens": ["gen_ai.usage.completion_tokens_details.audio_tokens"],
    },
    operations={"gen_ai.operation.name": {"agent": AGENT, "workflow": WORKFLOW, "vectordb": RETRIEVAL}},
    trigger_keys=["gen_ai.usage.cost"],
    # OpenLIT reports a cost of zero for a model that is missing from its price list.
    corrections=[replace_field("cost", "", when=pl.col("scope").str.starts_with("openlit") & _is_zero_cost)],
    envelope_patterns=["telemetry.sdk.name", "gen_ai.sdk.version"],
)
