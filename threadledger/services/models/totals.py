"""The totals that a thread, a group and the entire store have in common."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from threadledger.common.money import EXACT_CONTEXT, Money


class CostComponent(BaseModel):
    status: Literal["priced", "partly priced", "not priced"]
    cost_usd: Money | None = Field(description="Null, never zero, when nothing in the component has a price")
    priced: int = Field(description="Calls, writes or runs that the cost includes")
    unpriced: int = Field(description="Those that it omits; writes and runs are counted only if they have rates")

    @classmethod
    def from_counts(cls, cost: Decimal, priced_count: int, unpriced_count: int) -> Self:
        if priced_count <= 0 and not cost:
            return cls(status="not priced", cost_usd=None, priced=0, unpriced=unpriced_count)
        status: Any = "partly priced" if unpriced_count else "priced"
        return cls(status=status, cost_usd=cost, priced=max(priced_count, 0), unpriced=unpriced_count)


class CostComponents(BaseModel):
    inference: CostComponent
    retrieval: CostComponent
    tools: CostComponent
    state: CostComponent = Field(description="Checkpoint writes")
    infrastructure: CostComponent = Field(description="Run time")


class PricedBy(BaseModel):
    """How many model calls took their price from each source."""

    price_list: int
    prices_file: int
    sender: int


class Totals(BaseModel):
    spans: int = Field(description="Distinct spans")
    model_calls: int
    input_tokens: int = Field(description="Cache reads and writes included")
    cached_input_tokens: int
    cache_write_tokens: int
    cache_write_1h_tokens: int
    input_audio_tokens: int
    output_tokens: int = Field(description="Reasoning included")
    reasoning_tokens: int
    output_audio_tokens: int
    tool_calls: dict[str, int] = Field(description="Executions of each tool, failed attempts included")
    errors: int = Field(description="Failed spans; a pause is not a failure")
    unpriced_calls: int = Field(description="Model calls that `cost_usd` omits, because their price is unknown")
    cost_usd: Money = Field(description="The sum of the components that have a price")
    components: CostComponents
    priced_by: PricedBy
    reported_cost_usd: Money | None = Field(description="The sum of the costs that clients reported, if any did")
    cache_savings_usd: Money = Field(description="The savings from cache reads, minus the surcharge on cache writes")
    failed_cost_usd: Money = Field(description="The cost of failed model calls, tool calls and retrievals")

    @classmethod
    def from_sums(cls, sums: Mapping[str, Any], tool_calls: Mapping[str, int], /, **fields: Any) -> Self:
        """Build from summed span columns; an absent column is zero. `fields` are those of a subclass."""

        def get_count(name: str) -> int:
            return int(sums.get(name) or 0)

        def get_amount(name: str) -> Decimal:
            return Decimal(sums.get(name) or 0)

        inference = get_amount("cost_usd")
        for column in ("retrieval_cost_usd", "tool_cost_usd", "state_cost_usd", "run_cost_usd"):
            inference = EXACT_CONTEXT.subtract(inference, get_amount(column))
        priced_calls = get_count("model_calls") - get_count("unpriced_calls")
        priced_retrievals, priced_tool_calls = get_count("priced_retrievals"), get_count("priced_tool_calls")
        file_priced_calls, client_priced_calls = get_count("file_priced_calls"), get_count("sender_priced_calls")
        values: dict[str, Any] = {name: get_count(name) for name in _COUNT_FIELDS}
        values |= {name: get_amount(name) for name in ("cost_usd", "cache_savings_usd", "failed_cost_usd")}
        values |= {
            "tool_calls": dict(sorted(tool_calls.items())),
            "reported_cost_usd": get_amount("reported_cost_usd") or None,
            "priced_by": PricedBy(
                price_list=max(priced_calls - file_priced_calls - client_priced_calls, 0),
                prices_file=file_priced_calls,
                sender=client_priced_calls,
            ),
            "components": CostComponents(
                inference=CostComponent.from_counts(inference, priced_calls, get_count("unpriced_calls")),
                retrieval=CostComponent.from_counts(
                    get_amount("retrieval_cost_usd"), priced_retrievals, get_count("retrievals") - priced_retrievals
                ),
                tools=CostComponent.from_counts(
                    get_amount("tool_cost_usd"), priced_tool_calls, sum(tool_calls.values()) - priced_tool_calls
                ),
                state=CostComponent.from_counts(
                    get_amount("state_cost_usd"), get_count("priced_writes"), get_count("unpriced_writes")
                ),
                infrastructure=CostComponent.from_counts(
                    get_amount("run_cost_usd"), get_count("priced_runs"), get_count("unpriced_runs")
                ),
            ),
        }
        return cls(**values | fields)


_COUNT_FIELDS = [name for name, field in Totals.model_fields.items() if field.annotation is int]
