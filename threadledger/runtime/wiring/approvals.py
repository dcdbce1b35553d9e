"""Builds the approval gate on the coordinator, and a proxy for it on a receiver."""

from threadledger.governance.approvals.gate import LocalApprovalGate
from threadledger.governance.approvals.gate_proxy import ApprovalGateProxy
from threadledger.governance.approvals.proposal_cache import ProposalCache
from threadledger.governance.approvals.proposal_writer import ProposalWriter
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.runtime.wiring.core import Core
from threadledger.runtime.wiring.erasure import ErasureComponents


def build_gate(
    core: Core, active_policy: ActivePolicy, erasure: ErasureComponents
) -> LocalApprovalGate | ApprovalGateProxy:
    if coordinator_url := core.settings.coordinator_url:
        return core.components.add(ApprovalGateProxy(coordinator_url, core.settings.coordinator_key))
    gate = core.components.add(build_local_gate(core, active_policy))
    erasure.listeners.append(gate.reload_proposals)
    return gate


def build_local_gate(core: Core, active_policy: ActivePolicy) -> LocalApprovalGate:
    cache = ProposalCache(core.client, core.pipeline.flush)
    writer = ProposalWriter(core.audit_log, cache, core.ingest_config, core.digest_key)
    return LocalApprovalGate(cache, writer, active_policy, core.digest_key)
