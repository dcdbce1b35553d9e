"""Reports the state of the pipeline: status, readiness and Prometheus metrics."""

import shutil
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest
from pydantic import BaseModel, ConfigDict, Field

from threadledger.common import metrics
from threadledger.common.settings import SET_ASIDE_DIRECTORY
from threadledger.errors import UnavailableError
from threadledger.governance.auth.identity import Identity
from threadledger.ledger.verification import failures
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.storage.local.spool import Spool

_VERSION = version("threadledger")
_MIN_FREE_DISK_BYTES = 2**20


class Status(BaseModel):
    """The status for any caller. Counts cover the caller's tenant since this server started."""

    backlog: int = Field(
        description="Acknowledged records and stale threads that some query does not reflect yet."
        " Without the permission `monitor` or `operate`, it is capped at 1"
    )
    stale_threads: int = Field(
        description="Threads not yet derived under the current configuration; capped like `backlog`"
    )
    refused_records: int
    refused_records_by_reason: dict[str, int]
    refused_requests_by_status: dict[str, int]
    problems: dict[str, str] = Field(description="The error of each failing worker, and of a failed verification")
    version: str


class ServerStatus(Status):
    """The status for `monitor` and `operate`. Counts cover all tenants, and other components add fields."""

    model_config = ConfigDict(extra="allow")

    spool_bytes: int
    spool_limit_bytes: int
    accepted_records: int
    set_aside_files: int = Field(description="Spool files that were corrupt, or that ClickHouse permanently rejected")
    unsettled_records: int = Field(description="Stored records for which materialization failed")
    coordinator: bool
    log_id: str


def mask_server_count(caller: Identity, count: int) -> int:
    """Cap `count`, which covers all tenants, at 1 unless `caller` may see the entire server."""
    return count if caller.has_server_access else min(count, 1)


class StatusService:
    def __init__(
        self,
        *,
        pipeline: Pipeline,
        spool: Spool,
        materializer: Materializer,
        verification_failures: failures.VerificationFailureStore,
        data_directory: Path,
        get_problems: Callable[[], Mapping[str, str]],
        get_component_status: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._pipeline = pipeline
        self._spool = spool
        self._materializer = materializer
        self._verification_failures = verification_failures
        self._data_directory = data_directory
        self._get_problems = get_problems
        self._get_component_status = get_component_status

    def poll_status(self, caller: Identity) -> ServerStatus | Status:
        """Request a flush and return the status, for clients that poll until the backlog is 0."""
        self._pipeline.request_flush()
        return self.get_status(caller)

    def get_status(self, caller: Identity) -> ServerStatus | Status:
        tenant = None if caller.has_server_access else caller.tenant
        refused_counts, problems = metrics.get_counts_by_label(metrics.REFUSED, tenant), dict(self._get_problems())
        if not caller.has_server_access:
            problems = dict.fromkeys(problems, "details require the permission `monitor` or `operate`")
        if description := self._verification_failures.describe_latest():
            problems[failures.PROBLEM_NAME] = description
        status = Status(
            backlog=mask_server_count(caller, self._pipeline.backlog),
            stale_threads=mask_server_count(caller, self._pipeline.stale_thread_count),
            refused_records=refused_counts.total(),
            refused_records_by_reason=refused_counts,
            refused_requests_by_status=metrics.get_counts_by_label(metrics.REFUSED_REQUESTS, tenant),
            problems=problems,
            version=_VERSION,
        )
        if not caller.has_server_access:
            return status
        return ServerStatus(
            **status.model_dump(),
            spool_bytes=self._spool.size_bytes,
            spool_limit_bytes=self._spool.limit_bytes,
            accepted_records=metrics.get_counts_by_label(metrics.ACCEPTED).total(),
            set_aside_files=len(list((self._data_directory / SET_ASIDE_DIRECTORY).glob("*.spool"))),
            unsettled_records=self._materializer.skipped_record_count,
            coordinator=self._pipeline.is_coordinator,
            log_id=self._pipeline.log_id,
            **self._get_component_status(),
        )

    def check_readiness(self) -> None:
        """Raise an error if the server cannot accept records. It can accept them while ClickHouse is unavailable."""
        if self._spool.size_bytes >= self._spool.limit_bytes:
            raise UnavailableError("the spool is full")
        if shutil.disk_usage(self._data_directory).free < _MIN_FREE_DISK_BYTES:
            raise UnavailableError("the disk is full")

    def render_metrics(self, caller: Identity) -> bytes:
        """Return all metrics, including the numeric status fields, in the Prometheus text format."""
        status = self.get_status(caller)
        for name, value in (status.model_dump() | {"problems": len(status.problems)}).items():
            if isinstance(value, int | float):
                metrics.STATUS.labels(name).set(value)
        return generate_latest(metrics.REGISTRY)
