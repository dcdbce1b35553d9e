"""Builds the services and the HTTP application."""

from functools import partial

from fastapi import FastAPI

from threadledger.api.app import create_app
from threadledger.api.dependencies import AppComponents
from threadledger.runtime.application import Application
from threadledger.services.approval_history import ApprovalHistoryService
from threadledger.services.audit_trail import AuditTrailService
from threadledger.services.budgets import BudgetService
from threadledger.services.checkpoints.service import CheckpointService
from threadledger.services.diagnostics.service import DiagnosticsService
from threadledger.services.export import ExportService
from threadledger.services.findings import FindingService
from threadledger.services.policies import PolicyService
from threadledger.services.policy_dry_run import PolicyDryRunService
from threadledger.services.prices import PriceService
from threadledger.services.provenance import ProvenanceService
from threadledger.services.spans import SpanService
from threadledger.services.status import StatusService
from threadledger.services.tail import TailService
from threadledger.services.thread_access import SpanLoader
from threadledger.services.threads import ThreadService
from threadledger.services.transcripts import TranscriptService
from threadledger.services.usage import UsageService
from threadledger.web.router import install_pages
from threadledger.web.sessions import Sessions


def build_http_app(application: Application) -> FastAPI:
    settings = application.core.settings
    is_https = bool(settings.tls_cert) or (settings.public_url or "").lower().startswith("https:")
    sessions = Sessions(application.authenticator, application.core.log_id, is_https=is_https)
    return create_app(settings, _build_app_components(application), partial(install_pages, sessions=sessions))


def _build_app_components(application: Application) -> AppComponents:
    core = application.core
    client, pipeline, audit_log = core.client, core.pipeline, core.audit_log
    get_erasure_time = application.erasure.index.get_erasure_time
    span_loader = SpanLoader(client, pipeline)
    status = StatusService(
        pipeline=pipeline,
        spool=core.spool,
        materializer=core.materializer,
        verification_failures=application.sealing.failures,
        data_directory=core.settings.data_dir,
        get_problems=core.get_problems,
        get_component_status=core.components.get_status,
    )
    return AppComponents(
        settings=core.settings,
        authenticator=application.authenticator,
        gate=application.gate,
        pipeline=pipeline,
        batcher=core.batcher,
        approval_history=ApprovalHistoryService(client),
        audit_trail=AuditTrailService(audit_log, pipeline),
        budgets=BudgetService(client, pipeline, application.active_policy, core.ingest_config),
        checkpoints=CheckpointService(client),
        diagnostics=DiagnosticsService(client, status),
        erasure_index=application.erasure.index,
        get_erasure_service=lambda: application.erasure.get_deletion_components().service,
        legal_holds=application.erasure.holds,
        set_aside=application.erasure.set_aside,
        export=ExportService(client, pipeline, audit_log),
        findings=FindingService(client),
        ledger=application.ledger.service,
        policies=PolicyService(application.active_policy, application.gate.change_policy),
        policy_dry_run=PolicyDryRunService(client, core.materializer),
        prices=PriceService(client, audit_log),
        provenance=ProvenanceService(client, span_loader, get_erasure_time),
        spans=SpanService(client, span_loader),
        status=status,
        tail=TailService(client),
        threads=ThreadService(client, get_erasure_time),
        transcripts=TranscriptService(client, get_erasure_time),
        usage=UsageService(client, audit_log),
    )
