"""Writes the `health` table."""

from collections.abc import Iterable, Mapping

import polars as pl

from threadledger.storage.clickhouse.client import ClickHouseClient


def insert_health_samples(client: ClickHouseClient, samples: Iterable[Mapping[str, object]]) -> None:
    client.insert("health", pl.DataFrame(list(samples), schema_overrides={"problems": pl.List(pl.String)}))
