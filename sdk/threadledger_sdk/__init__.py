"""Sends an agent's spans, checkpoints and human decisions to threadledger."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["checkpoint", "flush", "report_decision", "report_pause", "setup", "thread"]

if TYPE_CHECKING:
    from threadledger_sdk.api import checkpoint, report_decision, report_pause, thread
    from threadledger_sdk.telemetry import flush, setup
else:

    def __getattr__(name):
        """Import the public functions lazily, so that `threadledger-sync` does not load the OpenTelemetry SDK."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".telemetry" if name in ("flush", "setup") else ".api", __name__), name)
