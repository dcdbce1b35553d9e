"""Decides whether a record started before an erasure, without trusting any single timestamp of its sender."""

from typing import NamedTuple

import polars as pl

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure

_SECOND_NS = 10**9
MAX_DELIVERY_DELAY_NS = 300 * _SECOND_NS
"""The default retry limit of OTLP exporters."""
_TYPICAL_DELIVERY_DELAY_NS = 10 * _SECOND_NS
_BATCH_DELAY_NS = 5 * _SECOND_NS
_CLOCK_TOLERANCE_NS = _SECOND_NS
_ESTIMATE_MARGIN_NS = _SECOND_NS // 5
_IN_FLIGHT_WINDOW_NS = 60 * _SECOND_NS
_MIN_STABLE_OFFSET_DURATION_NS = 30 * _SECOND_NS
_MIN_PLAUSIBLE_TIME_NS = 1_546_300_800 * _SECOND_NS
"""2019-01-01. OpenTelemetry is newer, so an earlier timestamp comes from a clock that was never set."""
_RESEND_KEY = ["kind", "trace_id", "span_id", "name", "start", "end"]


class Cutoff(NamedTuple):
    time_ns: int
    """The server's time of the erasure."""
    end_seqs: tuple[tuple[str, int], ...] = ()
    """The length of each log at that time. Erasures of format 1 have none."""


def mark_covered(client: ClickHouseClient, tenant: str, rows: pl.DataFrame, cutoff: Cutoff | None) -> pl.Series:
    """Return, for each of a subject's `rows`, whether it was stored or had started when the erasure was requested.

    A record's clock offset is its end time less its arrival time. The offset is applied only if the same sender's
    earlier records confirm it. An unconfirmed past time is taken as it is, because the record may have been delayed.
    An unconfirmed time in the future or before 2019 is impossible, so the arrival time decides.
    """
    if cutoff is None:
        return pl.repeat(True, rows.height, eager=True)
    start, end, received, offset = pl.col("start"), pl.col("end"), pl.col("received"), pl.col("offset")
    end_seq = pl.col("log_id").replace_strict(dict(cutoff.end_seqs), default=None, return_dtype=pl.UInt64)
    rows = rows.with_row_index("index").with_columns(
        was_stored=(pl.col("seq") < end_seq).fill_null(received <= cutoff.time_ns),
        offset=end - received,
        is_impossible=(start - received > _CLOCK_TOLERANCE_NS)
        | (end - received > _TYPICAL_DELIVERY_DELAY_NS)
        | (end < _MIN_PLAUSIBLE_TIME_NS),
    )
    is_timely = ~pl.col("is_impossible") & (offset >= -_TYPICAL_DELIVERY_DELAY_NS)
    stored = rows.filter("was_stored")
    samples = stored.select("sender", "offset", is_timely=is_timely)
    if unknown_senders := set(rows.filter(~is_timely)["sender"]) - set(stored["sender"]):
        other_samples = _load_other_samples(client, tenant, unknown_senders, cutoff)
        samples = pl.concat([samples, other_samples.cast(samples.schema)])
    # The greatest offset belongs to the record that was delayed least.
    peers = samples.filter(~pl.col("is_timely")).select("sender", peer_offset="offset").sort("peer_offset")
    accurate_senders = samples.filter("is_timely")["sender"].implode()
    rows = (
        rows.with_columns(limit=offset + MAX_DELIVERY_DELAY_NS)
        .sort("limit")
        .join_asof(peers, left_on="limit", right_on="peer_offset", by="sender", check_sortedness=False)
        .join(stored[_RESEND_KEY].unique().with_columns(is_resend=True), _RESEND_KEY, "left")
        .sort("index")
    )
    is_confirmed = (
        (pl.col("peer_offset") >= offset - _BATCH_DELAY_NS) & ~is_timely & ~pl.col("sender").is_in(accurate_senders)
    )
    started_before = (
        pl.when(is_confirmed)
        .then(start - pl.max_horizontal("peer_offset", offset) <= cutoff.time_ns + _ESTIMATE_MARGIN_NS)
        .when("is_impossible")
        .then(start - offset <= cutoff.time_ns + _IN_FLIGHT_WINDOW_NS)
        # A timely record that follows the erasure in the log but precedes it in time shows that the clock stepped back.
        .when(is_timely & (received < cutoff.time_ns - _TYPICAL_DELIVERY_DELAY_NS))
        .then(False)
        .otherwise(start <= cutoff.time_ns)
    )
    return rows.select(pl.col("was_stored") | pl.col("is_resend").fill_null(False) | started_before).to_series()


def _load_other_samples(client: ClickHouseClient, tenant: str, senders: set[int], cutoff: Cutoff) -> pl.DataFrame:
    """Return the offsets in other subjects' records. A replayed backlog has no stable offset, so it confirms none."""
    return (
        erasure.load_sender_offsets(client, tenant, senders, cutoff.time_ns)
        .with_columns(is_timely=pl.col("offset").abs() <= _TYPICAL_DELIVERY_DELAY_NS)
        .filter(pl.col("is_timely") | (pl.col("duration") >= _MIN_STABLE_OFFSET_DURATION_NS))
        .drop("duration")
    )
