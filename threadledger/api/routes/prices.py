"""The active prices, and the models that have no price."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ServerOperator, TotalsReader
from threadledger.api.dependencies import PriceServiceDep
from threadledger.services.prices import ActivePrices, UnpricedModels, UnpricedQuery

router = APIRouter(prefix="/api/v1", tags=["prices"])


@router.get("/prices")
def get_prices(service: PriceServiceDep, _: ServerOperator) -> ActivePrices:
    return service.get_prices()


@router.get("/prices/unpriced")
def list_unpriced_models(
    service: PriceServiceDep, caller: TotalsReader, query: Annotated[UnpricedQuery, Query()]
) -> UnpricedModels:
    """List the models whose calls `cost_usd` omits, in descending order of tokens."""
    return service.list_unpriced_models(caller, query)
