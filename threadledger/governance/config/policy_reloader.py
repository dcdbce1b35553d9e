"""Submits each version of the file named by `--policy`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadledger.governance.approvals.models import Proposal, State
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.governance.config.file_watcher import ConfigFileWatcher

log = logging.getLogger(__name__)


class PolicyReloader(ConfigFileWatcher):
    def __init__(
        self, path: Path, active_policy: ActivePolicy, submit_policy: Callable[[str], Proposal | None]
    ) -> None:
        """`submit_policy` returns None if it activated the text, or else the proposal that needs approval."""
        super().__init__("policyfile", path, "policy file")
        self._active_policy, self._submit_policy = active_policy, submit_policy
        self._proposal: dict[str, str] | None = None

    def get_status(self) -> dict[str, Any]:
        return {"policy_error": self.error, "policy_proposal": None if self.error else self._proposal}

    def apply_text(self, text: str) -> None:
        if (proposal := self._submit_policy(text)) is None:
            log.info("policy %s is active", self._active_policy.current.version)
        elif not self._proposal or self._proposal["id"] != proposal.id:
            log.warning("%s is not active: its proposal %s is %s", self.path, proposal.id, proposal.state)
        self._proposal = {"id": proposal.id, "state": proposal.state.value} if proposal else None

    def has_recorded_version(self) -> bool:
        return bool(self._active_policy.records)

    def is_change_pending(self) -> bool:
        return self._proposal is not None and self._proposal["state"] in (State.PENDING, State.APPROVED)
