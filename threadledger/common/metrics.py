"""The Prometheus metrics."""

import collections

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _create_counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"threadledger_{name}", description, labels, registry=REGISTRY)


ACCEPTED = _create_counter("accepted_records", "Records acknowledged.", "signal")
REFUSED = _create_counter("refused_records", "Records refused in an otherwise accepted request.", "reason", "tenant")
REFUSED_REQUESTS = _create_counter(
    "refused_requests", "OTLP requests refused entirely, by HTTP status.", "status", "tenant"
)
IGNORED_METRICS = _create_counter("ignored_metric_requests", "Requests with metrics, which are not stored.")
SET_ASIDE = _create_counter("set_aside_records", "Acknowledged records that could not be stored.")
FAILURES = _create_counter("failures", "Failed attempts of background work, which is retried.", "work")
COMMIT_SECONDS = Histogram(
    "threadledger_commit_seconds", "Seconds from decoding a group of requests to its fsync.", registry=REGISTRY
)
STATUS = Gauge("threadledger_status", "The numeric fields of /api/v1/status.", ["field"], registry=REGISTRY)


def get_counts_by_label(counter: Counter, tenant: str | None = None) -> collections.Counter[str]:
    """Sum `counter` by the value of its first label, for `tenant`, or for all tenants if it is None."""
    counts = collections.Counter[str]()
    for sample in (sample for metric in counter.collect() for sample in metric.samples):
        if sample.name.endswith("_total") and tenant in (None, sample.labels.get("tenant")):
            counts[next(iter(sample.labels.values()))] += int(sample.value)
    return counts
