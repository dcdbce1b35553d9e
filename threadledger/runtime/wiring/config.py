"""Builds the components that record and apply the policy, the prices and the attribute mapping."""

import logging
from functools import partial

from threadledger.governance.approvals.gate import LocalApprovalGate
from threadledger.governance.auth.identity import POLICY_FILE_IDENTITY, SERVER_IDENTITY
from threadledger.governance.budget_monitor import BudgetMonitor
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.governance.config.config_follower import ConfigFollower
from threadledger.governance.config.mapping import record_mapping
from threadledger.governance.config.policy_reloader import PolicyReloader
from threadledger.governance.config.prices_reloader import PricesReloader
from threadledger.runtime.component_group import StartupTask, StatusProvider
from threadledger.runtime.wiring.core import Core

log = logging.getLogger(__name__)


def build_active_policy(core: Core) -> ActivePolicy:
    if core.is_serving and core.is_coordinator:
        core.components.add(StartupTask(partial(record_mapping, core.audit_log, core.ingest_config.mapping)))
    return core.components.add(ActivePolicy(core.audit_log, core.ingest_config, is_shared=not core.client.is_embedded))


def add_config_status(core: Core) -> None:
    """Provide the default status fields. A reloader that is added later overrides its own fields."""
    defaults = dict.fromkeys(("policy_error", "policy_proposal", "prices_error"))
    core.components.add(StatusProvider(lambda: {**defaults, "prices_version": core.materializer.config.prices.version}))


def add_coordinator_config(core: Core, active_policy: ActivePolicy, gate: LocalApprovalGate) -> None:
    settings, components = core.settings, core.components
    if settings.policy:
        components.add(
            PolicyReloader(settings.policy, active_policy, partial(gate.change_policy, POLICY_FILE_IDENTITY))
        )
    else:
        components.add(StartupTask(partial(active_policy.activate_default, SERVER_IDENTITY.actor)))
    if settings.prices:
        components.add(PricesReloader(settings.prices, core.audit_log))
    components.add(
        BudgetMonitor(core.client, core.audit_log, core.pipeline, active_policy, lambda: core.materializer.config)
    )


def add_receiver_config(core: Core, active_policy: ActivePolicy) -> None:
    if core.settings.policy:
        log.warning("--policy is ignored here: this receiver follows the coordinator's policy")
    if core.settings.prices:
        log.warning("--prices is ignored here: the coordinator sets prices")
    core.components.add(ConfigFollower(active_policy, lambda: core.materializer.config))
