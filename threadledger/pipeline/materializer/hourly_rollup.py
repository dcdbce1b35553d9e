"""Maintains `usage_hours` by read-modify-write, with a cache of the recently changed hours."""

import polars as pl

from threadledger.processors.derivation import aggregates
from threadledger.processors.derivation.schema import build_empty_frame
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows

MAX_CACHED_HOUR_ROWS = 2_000
_TENANT_HOUR = ["tenant", "hour"]


class HourlyRollup:
    def __init__(self, client: ClickHouseClient) -> None:
        self._client, self._cached_rows = client, build_empty_frame(aggregates.HOURS)

    def apply_span_changes(self, old_spans: pl.DataFrame, new_spans: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `usage_hours` that change. If the caller fails to write them, it must discard `self`."""
        deltas = aggregates.sum_hours(
            aggregates.aggregate_hours(new_spans), subtract=aggregates.aggregate_hours(old_spans)
        )
        if (uncached := deltas.join(self._cached_rows, on=_TENANT_HOUR, how="anti")).height:
            self._cached_rows = pl.concat([self._cached_rows, derived_rows.read_usage_hours(self._client, uncached)])
        key = list(aggregates.HOUR_KEY)
        changed_rows = aggregates.sum_hours(deltas, self._cached_rows.join(deltas, on=key, how="semi"))
        unchanged_rows = self._cached_rows.join(deltas, on=key, how="anti")
        if unchanged_rows.height > MAX_CACHED_HOUR_ROWS:
            unchanged_rows = unchanged_rows.join(deltas, on=_TENANT_HOUR, how="semi")
        self._cached_rows = pl.concat([unchanged_rows, changed_rows], rechunk=True)
        return changed_rows
