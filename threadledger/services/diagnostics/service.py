"""Runs the checks of `threadledger doctor`."""

from datetime import datetime

from pydantic import BaseModel, Field

from threadledger.common.timestamps import DAY_NS, datetime_to_ns, ns_to_datetime
from threadledger.governance.auth.identity import Identity
from threadledger.services.diagnostics.checks import Check
from threadledger.services.diagnostics.server_checks import check_server
from threadledger.services.diagnostics.traffic_checks import check_traffic
from threadledger.services.models.filters import Timestamp
from threadledger.services.status import StatusService
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import diagnostics

_STATUS_ORDER = ("ok", "note", "problem")


class DiagnosticsQuery(BaseModel):
    since: Timestamp | None = None
    service: str | None = None


class DiagnosticsReport(BaseModel):
    since: datetime = Field(description="Spans that arrived before this time were not checked")
    problems: int
    checks: list[Check] = Field(description="Passed checks first, then notes, then problems")


class DiagnosticsService:
    def __init__(self, client: ClickHouseClient, status_service: StatusService) -> None:
        self._client = client
        self._status_service = status_service

    def run_checks(self, caller: Identity, query: DiagnosticsQuery) -> DiagnosticsReport:
        """Check the spans that arrived since `query.since`, by default in the 24 hours up to the latest arrival."""
        last_arrival_ns = diagnostics.get_last_arrival_ns(self._client, caller.tenant, query.service)
        since_ns = max(datetime_to_ns(query.since) if query.since else last_arrival_ns - DAY_NS, 0)
        traffic = diagnostics.TrafficReader(self._client, caller.tenant, since_ns, query.service, last_arrival_ns)
        all_checks = (*check_traffic(traffic), *check_server(self._status_service.get_status(caller)))
        checks = [check for check in all_checks if check.summary]
        checks.sort(key=lambda check: _STATUS_ORDER.index(check.status))
        problem_count = sum(check.status == "problem" for check in checks)
        return DiagnosticsReport(since=query.since or ns_to_datetime(since_ns), problems=problem_count, checks=checks)
