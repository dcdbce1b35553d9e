"""Status, health probes and metrics."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from threadledger.api.authorization import AnyCaller, RequirePermission
from threadledger.api.dependencies import StatusServiceDep
from threadledger.governance.auth.identity import SERVER_WIDE_PERMISSIONS, Identity
from threadledger.services.status import ServerStatus, Status

router = APIRouter(tags=["Status"])

ServerMonitor = Annotated[Identity, Depends(RequirePermission(*sorted(SERVER_WIDE_PERMISSIONS), reads_telemetry=False))]


@router.get("/api/v1/status")
def get_status(service: StatusServiceDep, caller: AnyCaller) -> ServerStatus | Status:
    return service.poll_status(caller)


@router.get("/healthz")
async def check_liveness() -> dict[str, str]:
    """Succeed if the process responds."""
    return {"status": "ok"}


@router.get("/readyz")
async def check_readiness(service: StatusServiceDep) -> dict[str, str]:
    """Succeed if the server can accept records, which it also can while ClickHouse is unavailable."""
    service.check_readiness()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
def get_metrics(service: StatusServiceDep, caller: ServerMonitor) -> Response:
    return Response(service.render_metrics(caller), media_type=CONTENT_TYPE_PLAIN_0_0_4)
