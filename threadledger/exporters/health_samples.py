"""Writes samples of this server's status to the `health` table of a ClickHouse server, for Grafana."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from threadledger.common import metrics
from threadledger.common.component import PeriodicComponent
from threadledger.errors import UnavailableError
from threadledger.pipeline.pipeline import Pipeline
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.local.spool import Spool
from threadledger.storage.queries.health import insert_health_samples

_COUNTERS = {
    "accepted_records": metrics.ACCEPTED,
    "refused_records": metrics.REFUSED,
    "refused_requests": metrics.REFUSED_REQUESTS,
}
_STATUS_FIELD_DEFAULTS = {"unsealed_records": 0, "seconds_since_seal": 0.0, "unforwarded_records": 0}
_INTERVAL_SECONDS = 15
_SAMPLES_PER_MINUTE = 60 // _INTERVAL_SECONDS
_SAMPLES_PER_DAY = 24 * 60 * _SAMPLES_PER_MINUTE


class HealthSampler(PeriodicComponent):
    """An idle server writes once a minute. During a ClickHouse outage, up to a day of samples is buffered."""

    def __init__(
        self,
        client: ClickHouseClient,
        pipeline: Pipeline,
        spool: Spool,
        public_url: str,
        get_component_status: Callable[[], Mapping[str, Any]],
        get_problems: Callable[[], Mapping[str, str]],
    ) -> None:
        super().__init__("health", _INTERVAL_SECONDS)
        self._client, self._pipeline, self._spool, self._public_url = client, pipeline, spool, public_url.rstrip("/")
        self._get_component_status, self._get_problems = get_component_status, get_problems
        self._has_sampled = False
        self._previous_counts, self._previous_time = Counter[str](), time.monotonic()
        self._pending_samples: deque[dict[str, Any]] = deque(maxlen=_SAMPLES_PER_DAY)

    def run_once(self) -> None:
        is_first_sample, self._has_sampled = not self._has_sampled, True
        self._pending_samples.append(sample := self._collect_sample())
        has_activity = any(sample[name] for name in (*_COUNTERS, "backlog"))
        if is_first_sample or has_activity or len(self._pending_samples) >= _SAMPLES_PER_MINUTE:
            self._write_samples()

    def stop(self) -> None:
        if self._has_sampled:
            self._pending_samples.append(self._collect_sample())
            self._write_samples()

    def _write_samples(self) -> None:
        with contextlib.suppress(UnavailableError):
            insert_health_samples(self._client, self._pending_samples)
            self._pending_samples.clear()

    def _collect_sample(self) -> dict[str, Any]:
        pipeline, status = self._pipeline, self._get_component_status()
        counts = Counter({name: metrics.get_counts_by_label(counter).total() for name, counter in _COUNTERS.items()})
        previous_counts, self._previous_counts = self._previous_counts, counts
        previous_time, self._previous_time = self._previous_time, time.monotonic()
        verification_problems = ["verification"] if status.get("failed_verifications") else []
        return {
            "time": datetime.now(UTC),
            "log_id": pipeline.log_id,
            "coordinator": pipeline.is_coordinator,
            "public_url": self._public_url,
            "seconds": self._previous_time - previous_time,
            **{name: counts[name] - previous_counts[name] for name in _COUNTERS},
            "backlog": pipeline.backlog,
            "settled_records": sum(map(pipeline.get_materialized_offset, pipeline.end_offsets)),
            "stale_threads": pipeline.stale_thread_count,
            "spool_bytes": self._spool.size_bytes,
            "spool_limit_bytes": self._spool.limit_bytes,
            **{name: status.get(name, default) for name, default in _STATUS_FIELD_DEFAULTS.items()},
            "problems": sorted([*self._get_problems(), *verification_problems]),
        }
