"""Lists and counts findings."""

from pydantic import BaseModel, Field

from threadledger.errors import NotFoundError
from threadledger.governance.auth.identity import Identity
from threadledger.processors.derivation.findings import FindingKind, Severity
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.services.models.filters import HistoryQuery, load_history_page
from threadledger.services.models.pagination import Page
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import history


class FindingQuery(HistoryQuery):
    kind: list[FindingKind] = Field(default=[])
    severity: list[Severity] = Field(default=[])
    agent: str | None = None


class FindingCount(BaseModel):
    kind: FindingKind
    severity: Severity
    findings: int
    threads: int


class FindingSummary(BaseModel):
    findings: int
    items: list[FindingCount] = Field(description="The most frequent first")


class FindingService:
    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client

    def list_findings(self, caller: Identity, query: FindingQuery) -> Page[Finding]:
        """Return one page of findings, newest first."""
        rows, cursor = load_history_page(self._client, "findings", caller.tenant, query)
        return Page(items=list(map(Finding.from_row, rows)), next_cursor=cursor)

    def count_findings(self, caller: Identity, query: FindingQuery) -> FindingSummary:
        counts = [FindingCount(**row) for row in history.count_findings(self._client, query.to_filter(caller.tenant))]
        return FindingSummary(findings=sum(count.findings for count in counts), items=counts)

    def get_finding(self, caller: Identity, finding_id: str) -> Finding:
        row_filter = history.HistoryFilter(caller.tenant, column_values={"finding_id": [finding_id]})
        if rows := history.list_history_rows(self._client, "findings", row_filter, None, 1):
            return Finding.from_row(rows[0])
        raise NotFoundError(f"no finding has the id {finding_id[:64]!r}; a late record may have cleared it")
