"""The components and path parameters that handlers declare in their signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Request
from pydantic import AfterValidator

from threadledger.common.settings import Settings
from threadledger.governance.approvals.interface import ApprovalGate
from threadledger.governance.auth.authenticator import Authenticator
from threadledger.governance.erasure.erasure_index import ErasureIndexCache
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.governance.erasure.service import ErasureService
from threadledger.governance.erasure.set_aside_replay import SetAsideReplayer
from threadledger.pipeline.ingest_batcher import IngestBatcher
from threadledger.pipeline.pipeline import Pipeline
from threadledger.services.approval_history import ApprovalHistoryService
from threadledger.services.audit_trail import AuditTrailService
from threadledger.services.budgets import BudgetService
from threadledger.services.checkpoints.service import CheckpointService
from threadledger.services.diagnostics.service import DiagnosticsService
from threadledger.services.export import ExportService
from threadledger.services.findings import FindingService
from threadledger.services.ledger import LedgerService
from threadledger.services.models.filters import HEX_TRACE_ID_PATTERN
from threadledger.services.policies import PolicyService
from threadledger.services.policy_dry_run import PolicyDryRunService
from threadledger.services.prices import PriceService
from threadledger.services.provenance import ProvenanceService
from threadledger.services.spans import SpanService
from threadledger.services.status import StatusService
from threadledger.services.tail import TailService
from threadledger.services.threads import ThreadService
from threadledger.services.transcripts import TranscriptService
from threadledger.services.usage import UsageService


@dataclass(frozen=True, kw_only=True)
class AppComponents:
    """What `runtime` builds for the HTTP application. A handler receives single fields, through the aliases below."""

    settings: Settings
    authenticator: Authenticator
    gate: ApprovalGate
    pipeline: Pipeline
    batcher: IngestBatcher

    approval_history: ApprovalHistoryService
    audit_trail: AuditTrailService
    budgets: BudgetService
    checkpoints: CheckpointService
    diagnostics: DiagnosticsService
    erasure_index: ErasureIndexCache
    get_erasure_service: Callable[[], ErasureService]
    """Raises `ConflictError` on a receiver."""
    legal_holds: LegalHolds
    set_aside: SetAsideReplayer
    export: ExportService
    findings: FindingService
    ledger: LedgerService
    policies: PolicyService
    policy_dry_run: PolicyDryRunService
    prices: PriceService
    provenance: ProvenanceService
    spans: SpanService
    status: StatusService
    tail: TailService
    threads: ThreadService
    transcripts: TranscriptService
    usage: UsageService


def get_components(request: Request) -> AppComponents:
    components: AppComponents = request.app.state.components
    return components


def provide(select: Callable[[AppComponents], object]) -> Any:
    """Return a FastAPI dependency on the component that `select` returns."""

    async def get_component(request: Request) -> object:  # a coroutine avoids a dispatch to the thread pool
        return select(get_components(request))

    return Depends(get_component)


SettingsDep = Annotated[Settings, provide(lambda app: app.settings)]
AuthenticatorDep = Annotated[Authenticator, provide(lambda app: app.authenticator)]
ApprovalGateDep = Annotated[ApprovalGate, provide(lambda app: app.gate)]

ApprovalHistoryServiceDep = Annotated[ApprovalHistoryService, provide(lambda app: app.approval_history)]
AuditTrailServiceDep = Annotated[AuditTrailService, provide(lambda app: app.audit_trail)]
BudgetServiceDep = Annotated[BudgetService, provide(lambda app: app.budgets)]
CheckpointServiceDep = Annotated[CheckpointService, provide(lambda app: app.checkpoints)]
DiagnosticsServiceDep = Annotated[DiagnosticsService, provide(lambda app: app.diagnostics)]
ErasureIndexDep = Annotated[ErasureIndexCache, provide(lambda app: app.erasure_index)]
ErasureServiceDep = Annotated[ErasureService, provide(lambda app: app.get_erasure_service())]
LegalHoldsDep = Annotated[LegalHolds, provide(lambda app: app.legal_holds)]
SetAsideReplayerDep = Annotated[SetAsideReplayer, provide(lambda app: app.set_aside)]
ExportServiceDep = Annotated[ExportService, provide(lambda app: app.export)]
FindingServiceDep = Annotated[FindingService, provide(lambda app: app.findings)]
LedgerServiceDep = Annotated[LedgerService, provide(lambda app: app.ledger)]
PolicyServiceDep = Annotated[PolicyService, provide(lambda app: app.policies)]
PolicyDryRunServiceDep = Annotated[PolicyDryRunService, provide(lambda app: app.policy_dry_run)]
PriceServiceDep = Annotated[PriceService, provide(lambda app: app.prices)]
ProvenanceServiceDep = Annotated[ProvenanceService, provide(lambda app: app.provenance)]
SpanServiceDep = Annotated[SpanService, provide(lambda app: app.spans)]
StatusServiceDep = Annotated[StatusService, provide(lambda app: app.status)]
TailServiceDep = Annotated[TailService, provide(lambda app: app.tail)]
ThreadServiceDep = Annotated[ThreadService, provide(lambda app: app.threads)]
TranscriptServiceDep = Annotated[TranscriptService, provide(lambda app: app.transcripts)]
UsageServiceDep = Annotated[UsageService, provide(lambda app: app.usage)]

ThreadId = Annotated[str, Path(description="Percent-encoded, including slashes"), AfterValidator(unquote)]
TraceId = Annotated[str, Path(pattern=HEX_TRACE_ID_PATTERN)]
SpanId = Annotated[str, Path(pattern=r"^[0-9a-fA-F]{16}$")]
