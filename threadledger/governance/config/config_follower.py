"""On a receiver, applies the policy and the attribute mapping that the coordinator records."""

from collections.abc import Callable

from threadledger.common.component import PeriodicComponent
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.processors.derivation.config import DerivationConfig


class ConfigFollower(PeriodicComponent):
    def __init__(self, active_policy: ActivePolicy, get_derivation_config: Callable[[], DerivationConfig]) -> None:
        super().__init__("policies", interval_seconds=0.5)
        self._active_policy, self._get_derivation_config = active_policy, get_derivation_config
        self._applied_config: DerivationConfig | None = None

    def run_once(self) -> None:
        if (config := self._get_derivation_config()) is not self._applied_config:
            self._active_policy.reload(config.mapping)
            self._applied_config = config
