"""Builds the exporters that the settings enable."""

from threadledger.errors import BadInput
from threadledger.exporters.health_samples import HealthSampler
from threadledger.exporters.otlp_forwarder import ForwardingTarget, OtlpForwarder
from threadledger.exporters.sql_views import ViewPublisher
from threadledger.exporters.webhook import WebhookConfig, WebhookNotifier
from threadledger.governance.approvals.gate import LocalApprovalGate
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.runtime.wiring.core import Core


def add_coordinator_exporters(core: Core, gate: LocalApprovalGate) -> None:
    settings, components = core.settings, core.components
    if settings.webhook_url:
        config = WebhookConfig(
            url=settings.webhook_url,
            secret=settings.webhook_secret,
            grace_seconds=settings.webhook_grace,
            public_url=settings.public_url or "",
            state_directory=settings.data_dir,
        )
        components.add(WebhookNotifier(config, core.client, gate.list_pending_proposals, Finding.from_row))
    if settings.forward_url:
        target = ForwardingTarget(settings.forward_url, settings.forward_header)
        components.add(OtlpForwarder(target, core.client, core.pipeline, settings.data_dir))
    if not core.client.is_embedded:  # no SQL client can connect to the embedded engine
        components.add(ViewPublisher(core.client, core.pipeline))
        _add_health_sampler(core)


def add_receiver_exporters(core: Core) -> None:
    if core.settings.forward_url:
        raise BadInput("pass --forward-url to the coordinator, which forwards for all receivers")
    _add_health_sampler(core)


def _add_health_sampler(core: Core) -> None:
    public_url, components = core.settings.public_url or "", core.components
    components.add(
        HealthSampler(core.client, core.pipeline, core.spool, public_url, components.get_status, core.get_problems)
    )
