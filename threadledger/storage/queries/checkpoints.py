"""Reads one thread's checkpoints, and the columns of its spans and events that checkpoint results use."""

import polars as pl

from threadledger.processors.derivation import volumes
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import threads
from threadledger.storage.queries.derived_rows import IN_THREAD

_USAGE_COLUMNS = ("model_calls", "tool_calls", "input_tokens", "output_tokens", "unpriced_calls", "cost_usd")


def _query_frame(client: ClickHouseClient, sql: str, tenant: str, thread_id: str) -> pl.DataFrame:
    """Run `sql` for one thread, and convert timestamps to nanoseconds, as the processors expect."""
    frame = client.query_frame(sql, {"tenant": tenant, "thread_id": thread_id})
    return frame.with_columns(pl.col(pl.Datetime).dt.epoch("ns"), pl.col(pl.Categorical).cast(pl.String))


def get_thread_state(client: ClickHouseClient, tenant: str, thread_id: str) -> str | None:
    """Return the current state of the thread, or None if it does not exist."""
    states = _query_frame(
        client, f"SELECT {threads.STATE_SQL} AS present_state FROM threads FINAL WHERE {IN_THREAD}", tenant, thread_id
    )
    return str(states["present_state"][0]) if states.height else None


def load_checkpoints(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    sql = f"SELECT * FROM checkpoints FINAL WHERE {IN_THREAD} ORDER BY time, checkpoint_id, checkpoint_ns"
    return _query_frame(client, sql, tenant, thread_id)


def load_step_usage(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    """Return the usage of each pair of a checkpoint and the next checkpoint."""
    sums = ", ".join(f"sum({name}) AS {name}" for name in _USAGE_COLUMNS)
    sql = (
        "SELECT checkpoint_ns, checkpoint_id, next_checkpoint_id, count() AS spans,"
        " groupUniqArray(20)(toString(if(tool != '', tool, model))) AS called,"
        f" countIf(joined_by = 'unresolved') AS unresolved, {sums} FROM spans FINAL WHERE {IN_THREAD} GROUP BY 1, 2, 3"
    )
    return _query_frame(client, sql, tenant, thread_id)


def load_spans(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    """Return the thread's spans. Beyond the size limit, return only the limit plus one of those that ended last."""
    columns = "tenant, thread_id, trace_id, span_id, parent_span_id, name, operation, start, end, error, paused"
    sql = f"SELECT {columns}, own_task_id, {', '.join(_USAGE_COLUMNS)} FROM spans FINAL WHERE {IN_THREAD}"
    sql += f" ORDER BY end DESC LIMIT {volumes.MAX_THREAD_RECORDS + 1}"
    return _query_frame(client, sql, tenant, thread_id).sort("start", "span_id")


def load_events(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    columns = "tenant, thread_id, log_id, seq, position, received, kind, name, time, repeat, data"
    return _query_frame(
        client, f"SELECT {columns} FROM events FINAL WHERE {IN_THREAD} AND data != ''", tenant, thread_id
    )
