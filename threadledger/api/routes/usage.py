"""Usage and cost totals, filtered and grouped."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import UsageServiceDep
from threadledger.api.downloads import build_table_response
from threadledger.services.usage import Usage, UsageQuery

router = APIRouter(prefix="/api/v1", tags=["usage"])


@router.get(
    "/usage", response_model=Usage, responses={200: {"content": {"text/csv": {}, "application/vnd.apache.parquet": {}}}}
)
def get_usage(
    service: UsageServiceDep, caller: TotalsReader, query: Annotated[UsageQuery, Query()]
) -> Usage | Response:
    """Return the totals of the caller's tenant. CSV and Parquet have one row for each group."""
    if query.format == "json":
        return service.get_usage(caller, query)
    return build_table_response(service.export_usage(caller, query), "usage", query.format)
