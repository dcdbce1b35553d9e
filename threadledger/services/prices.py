"""Reports the active prices, and the models that have no price."""

from datetime import datetime

from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.auth.identity import Identity
from threadledger.pipeline.audit_log import AuditLog
from threadledger.processors.pricing import catalog
from threadledger.records.attested.config import PricesVersion
from threadledger.services.models.filters import Timestamp, to_ns_range
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import usage


class PricesFile(BaseModel):
    version: str = Field(description="As it appears in `price_source`")
    recorded: datetime
    text: str


class ActivePrices(BaseModel):
    price_list: str
    files: list[PricesFile] = Field(description="Every version of the prices file; the first is active")


class UnpricedQuery(BaseModel):
    since: Timestamp | None = None
    until: Timestamp | None = None
    limit: int = Field(default=100, ge=1, le=1000)


class UnpricedModel(BaseModel):
    provider: str
    model: str
    calls: int
    input_tokens: int
    output_tokens: int
    calls_without_usage: int = Field(description="Calls that cannot be priced because they report no token counts")
    last_seen: datetime


class UnpricedModels(BaseModel):
    items: list[UnpricedModel]


class PriceService:
    def __init__(self, client: ClickHouseClient, audit_log: AuditLog) -> None:
        self._client = client
        self._audit_log = audit_log

    def get_prices(self) -> ActivePrices:
        files = [
            PricesFile(version=record.version, recorded=ns_to_datetime(record.stored.received), text=record.text)
            for record in reversed(self._audit_log.query(PricesVersion))
        ]
        return ActivePrices(price_list=catalog.get_version(), files=files)

    def list_unpriced_models(self, caller: Identity, query: UnpricedQuery) -> UnpricedModels:
        """Return the models whose calls have no price, in descending order of tokens."""
        since_ns, until_ns = to_ns_range(query.since, query.until)
        rows = usage.list_unpriced_models(
            self._client, usage.UsageFilter(caller.tenant, since_ns=since_ns, until_ns=until_ns), query.limit
        )
        return UnpricedModels(items=[UnpricedModel(**row) for row in rows])
