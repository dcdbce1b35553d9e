"""Export the demo's records to a server as OTLP over HTTP."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from threadledger.demo import schedule
from threadledger.demo.trace_builder import TraceBuilder
from threadledger.receiver.encoder import encode_requests
from threadledger.records.record import Record


class DemoClient(Protocol):
    """An API client with one credential."""

    def request(self, method: str, path: str, *, json: Any) -> Any: ...
    def get(self, path: str, **params: Any) -> Any: ...
    def post(self, path: str, body: Any = None, **params: Any) -> Any: ...
    def send_otlp(self, signal: str, body: bytes) -> None: ...


@dataclass(frozen=True)
class ExampleLink:
    name: str
    caption: str
    thread_id: str
    span: Record | None


def send_records(client: DemoClient, builders: Iterable[TraceBuilder]) -> None:
    """Send and clear the pending records of `builders`."""
    records = []
    for builder in builders:
        records += builder.records
        builder.records = []
    for signal, body in encode_requests(records):
        client.send_otlp(signal, body)


def send_incidents(client: DemoClient, seed: int) -> list[ExampleLink]:
    incidents = list(schedule.generate_incidents(seed, datetime.now(UTC)))
    send_records(client, (builder for _, builder, _ in incidents))
    return [
        ExampleLink(incident.name, incident.caption, builder.thread_id, span if isinstance(span, Record) else None)
        for incident, builder, span in incidents
    ]


def send_day(client: DemoClient, seed: int, days_ago: int) -> None:
    now = datetime.now(UTC)
    send_records(client, schedule.generate_daily_threads(seed, now.date() - timedelta(days_ago), now))
