"""The total cost of a thread: inference, retrieval, tools, state and infrastructure.

Every amount is attributed to a span, so any total is a sum of the columns in `SUMS`. Checkpoint writes and run time are
attributed to the span that began the run. `cost_usd` includes all five components; inference is `cost_usd` minus the
other four.
"""

import polars as pl

from threadledger.processors.derivation.schema import COUNT, LABEL, MONEY, Column
from threadledger.processors.pricing import Prices, charges, tokens

REPORTED_PRICE_SOURCE = "reported by the sender"

DERIVED_COLUMNS: dict[str, Column] = {
    "price_source": LABEL,
    "cost_usd": MONEY,
    "unpriced_calls": COUNT,
    "file_priced_calls": COUNT,
    "sender_priced_calls": COUNT,
    "reported_cost_usd": MONEY,
    "cache_savings_usd": MONEY,
    "failed_cost_usd": MONEY,
    "retrieval_cost_usd": MONEY,
    "retrievals": COUNT,
    "priced_retrievals": COUNT,
    "tool_cost_usd": MONEY,
    "priced_tool_calls": COUNT,
    "state_cost_usd": MONEY,
    "priced_writes": COUNT,
    "unpriced_writes": COUNT,
    "run_cost_usd": MONEY,
    "priced_runs": COUNT,
    "unpriced_runs": COUNT,
}
SUMS = tuple(name for name in DERIVED_COLUMNS if name != "price_source")
CHECKPOINT_COLUMNS: dict[str, Column] = {"cost_usd": MONEY, "price_source": LABEL}

_THREAD = ["tenant", "thread_id"]
_TRACE = ["tenant", "trace_id"]
_ZERO = MONEY.default_literal
_HAS_START_TIME = pl.col("start") > 0
PRICING_TIME = (
    pl.when(_HAS_START_TIME).then("start").when(pl.col("end") > 0).then("end").otherwise("received").cast(pl.Int64)
)
_DURATION_NS = (
    pl.when(_HAS_START_TIME, pl.col("end") > pl.col("start")).then(pl.col("end") - pl.col("start")).otherwise(0)
)
IS_BILLABLE = (pl.col("model_calls") > 0) | (pl.col("input_tokens") > 0) | (pl.col("output_tokens") > 0)

CostColumns = dict[str, pl.Series]


def add_costs(spans: pl.DataFrame, checkpoints: pl.DataFrame, prices: Prices) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Add `DERIVED_COLUMNS` to the spans of complete threads, and `CHECKPOINT_COLUMNS` to their checkpoints."""
    timed_spans = spans.with_row_index("row").with_columns(time=PRICING_TIME, nanoseconds=_DURATION_NS)
    cost_columns = _build_default_columns(DERIVED_COLUMNS, spans.height)
    checkpoint_costs = _build_default_columns(CHECKPOINT_COLUMNS, checkpoints.height)
    _price_inference(timed_spans, cost_columns, prices)
    _price_tools_and_retrievals(timed_spans, cost_columns, prices)
    if spans["error"].any():
        cost_columns["failed_cost_usd"] = cost_columns["cost_usd"].zip_with(
            spans["error"], cost_columns["failed_cost_usd"]
        )
    if prices.file.run_time or (prices.file.checkpoints and checkpoints.height):
        checkpoint_costs |= _price_runs_and_writes(timed_spans, checkpoints, cost_columns, prices)
    return (
        spans.with_columns(
            cost_columns[name].cast(column.dtype).alias(name) for name, column in DERIVED_COLUMNS.items()
        ),
        checkpoints.with_columns(
            checkpoint_costs[name].cast(column.dtype).alias(name) for name, column in CHECKPOINT_COLUMNS.items()
        ),
    )


def _build_default_columns(columns: dict[str, Column], length: int) -> CostColumns:
    defaults = {
        MONEY: tokens.build_zero_costs(length),
        COUNT: pl.zeros(length, COUNT.dtype, eager=True),
        LABEL: pl.repeat("", length, eager=True),
    }
    return {name: defaults[column] for name, column in columns.items()}


def _price_inference(spans: pl.DataFrame, cost_columns: CostColumns, prices: Prices) -> None:
    is_billable = spans.select(IS_BILLABLE).to_series()
    if not is_billable.any():
        return
    computed = tokens.price_tokens(spans, is_billable, spans["time"].to_numpy(), prices)
    is_refused = spans["error"] & (spans["input_tokens"] == 0) & (spans["output_tokens"] == 0)
    cost_columns["cost_usd"], cost_columns["price_source"] = computed["cost"], computed["source"]
    cost_columns["cache_savings_usd"], cost_columns["file_priced_calls"] = (
        computed["cache_savings"],
        computed["from_file"],
    )
    cost_columns["unpriced_calls"] = is_billable & ~computed["priced"] & ~is_refused
    if spans["has_reported_cost"].any():
        cost_columns["reported_cost_usd"] = reported = _get_reported_costs(spans)
        # Clients report zero for a model that they cannot price.
        cost_columns["sender_priced_calls"] = uses_reported_cost = ~computed["priced"] & (reported > 0)
        cost_columns["cost_usd"] = reported.zip_with(uses_reported_cost, computed["cost"])
        cost_columns["price_source"] = pl.Series([REPORTED_PRICE_SOURCE]).zip_with(
            uses_reported_cost, computed["source"]
        )
        cost_columns["unpriced_calls"] &= ~uses_reported_cost


def _get_reported_costs(spans: pl.DataFrame) -> pl.Series:
    """Return the reported cost of each counted call, from its span or else from a duplicate."""
    key = [*_THREAD, "span_id", "operation"]
    duplicate_costs = (
        spans.filter("has_reported_cost", ~IS_BILLABLE, pl.col("counted_in") != 0)
        .group_by(*_THREAD, "operation", span_id="counted_in")
        .agg(other=pl.min("reported_cost"))
    )
    reported_cost = pl.when("has_reported_cost").then("reported_cost").otherwise(pl.col("other").fill_null(_ZERO))
    return (
        spans.select(*key, "has_reported_cost", "reported_cost", billable=IS_BILLABLE)
        .join(duplicate_costs, on=key, how="left", maintain_order="left")
        .select(pl.when("billable").then(reported_cost).otherwise(_ZERO))
        .to_series()
    )


def _price_tools_and_retrievals(spans: pl.DataFrame, cost_columns: CostColumns, prices: Prices) -> None:
    is_retrieval = spans["operation"] == "retrieval"
    if is_retrieval.any():
        # A nested or duplicate retriever span is part of the same retrieval.
        retrievals = spans.select("row", *_TRACE, "span_id", "parent_span_id").filter(is_retrieval)
        nested_retrievals = retrievals.join(
            retrievals, left_on=[*_TRACE, "parent_span_id"], right_on=[*_TRACE, "span_id"], how="semi"
        )
        cost_columns["retrievals"] = is_retrieval = is_retrieval.scatter(nested_retrievals["row"], False)
    kinds = (
        (is_retrieval, "name", prices.file.retrievals, "retrieval_cost_usd", "priced_retrievals"),
        (spans["tool_calls"] > 0, "tool", prices.file.tools, "tool_cost_usd", "priced_tool_calls"),
    )
    for mask, name, entries, cost_column, count_column in kinds:
        has_reported_cost = mask & spans["has_reported_cost"] & (cost_columns["reported_cost_usd"] == 0)
        if (entries and mask.any()) or has_reported_cost.any():
            billable_rows = spans.select("row", "time", "nanoseconds", name=name).filter(mask)
            charge_rows = charges.apply_charges(billable_rows, entries, prices.label)
            if has_reported_cost.any():
                charge_rows = _fill_reported_costs(charge_rows, spans, has_reported_cost, cost_columns)
            _attribute_charges(cost_columns, charge_rows, cost_column, count_column)


def _fill_reported_costs(
    charge_rows: pl.DataFrame, spans: pl.DataFrame, has_reported_cost: pl.Series, cost_columns: CostColumns
) -> pl.DataFrame:
    """Use the reported cost where no rate matches. A span with children is skipped, as its cost may be their sum."""
    parents = spans.select(*_TRACE, span_id="parent_span_id")
    leaves = spans.filter(has_reported_cost).join(parents, on=[*_TRACE, "span_id"], how="anti").sort("row")
    cost_columns["reported_cost_usd"] += _scatter_values(leaves["row"], leaves["reported_cost"], spans.height)
    uses_reported_cost = ~pl.col("priced") & (pl.col("reported_cost").fill_null(_ZERO) > 0)
    return charge_rows.join(leaves.select("row", "reported_cost"), on="row", how="left").with_columns(
        cost=pl.when(uses_reported_cost).then("reported_cost").otherwise("cost"),
        source=pl.when(uses_reported_cost).then(pl.lit(REPORTED_PRICE_SOURCE)).otherwise("source"),
        priced=uses_reported_cost | pl.col("priced"),
    )


def _price_runs_and_writes(
    spans: pl.DataFrame, checkpoints: pl.DataFrame, cost_columns: CostColumns, prices: Prices
) -> CostColumns:
    """Return the checkpoints' cost columns. Traces with no agent activity, such as health checks, cost nothing."""
    active_threads = spans.filter(IS_BILLABLE | (pl.col("operation") != "")).select(_THREAD)
    runs = charges.find_active_intervals(
        spans.join(pl.concat([active_threads, checkpoints.select(_THREAD)]), on=_THREAD, how="semi")
    )
    if prices.file.run_time:
        charge_rows = charges.apply_charges(runs, prices.file.run_time, prices.label)
        _attribute_charges(cost_columns, charge_rows, "run_cost_usd", "priced_runs", "unpriced_runs")
    if not (prices.file.checkpoints and checkpoints.height):
        return {}
    writes = charges.apply_charges(
        charges.attribute_checkpoint_writes(checkpoints, runs), prices.file.checkpoints, prices.label
    )
    _attribute_charges(cost_columns, writes.drop_nulls("row"), "state_cost_usd", "priced_writes", "unpriced_writes")
    return {"cost_usd": writes["cost"], "price_source": writes["source"]}


def _attribute_charges(
    cost_columns: CostColumns,
    charge_rows: pl.DataFrame,
    cost_column: str,
    priced_column: str,
    unpriced_column: str = "",
) -> None:
    """Add charges to the spans in their `row`s."""
    length = len(cost_columns[cost_column])
    by_span = charge_rows.group_by("row").agg(
        pl.sum("cost", "priced"), pl.max("source"), unpriced=(~pl.col("priced")).sum()
    )
    for column, name in ((cost_column, "cost"), (priced_column, "priced"), (unpriced_column, "unpriced")):
        if column:
            cost_columns[column] = _scatter_values(by_span["row"], by_span[name], length)
    cost_columns["cost_usd"] += cost_columns[cost_column]
    old, new = pl.col("old"), pl.col("new")
    merged_source = pl.when((new == "") | (old == new)).then(old).when(old == "").then(new).otherwise(old + "; " + new)
    sources = {"old": cost_columns["price_source"], "new": _scatter_values(by_span["row"], by_span["source"], length)}
    cost_columns["price_source"] = pl.DataFrame(sources).select(merged_source).to_series()


def _scatter_values(rows: pl.Series, values: pl.Series, length: int) -> pl.Series:
    """Return a column of `length` with `values` at `rows` and the default value elsewhere."""
    default = pl.Series(["" if values.dtype == pl.String else 0]).cast(values.dtype)
    index = pl.zeros(length, pl.UInt32, eager=True).scatter(rows, pl.int_range(1, len(rows) + 1, eager=True))
    return pl.concat([default, values]).gather(index)
