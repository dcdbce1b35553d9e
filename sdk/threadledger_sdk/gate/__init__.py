"""The write-gate client. Unlike telemetry, it blocks the agent: an action runs only if it is allowed or approved."""

from threadledger_sdk.gate.client import Proposal, Refused
from threadledger_sdk.gate.gate import Gate
from threadledger_sdk.gate.permit import Action, Write

__all__ = ["Action", "Gate", "Proposal", "Refused", "Write"]
