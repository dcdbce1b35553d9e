"""Records each version of the file named by `--prices`. The materializer then reprices history."""

import logging
from pathlib import Path

from threadledger.governance.config.file_watcher import ConfigFileWatcher
from threadledger.pipeline.audit_log import AuditLog
from threadledger.processors.pricing import Prices
from threadledger.records.attested.config import PricesVersion

log = logging.getLogger(__name__)


class PricesReloader(ConfigFileWatcher):
    def __init__(self, path: Path, audit_log: AuditLog) -> None:
        super().__init__("pricewatch", path, "prices file")
        self._audit_log = audit_log

    def get_status(self) -> dict[str, str | None]:
        return {"prices_error": self.error}

    def apply_text(self, text: str) -> None:
        version, records = Prices.parse_and_validate(text).version, self._audit_log.query(PricesVersion)
        if version != (records[-1].version if records else Prices().version):
            self._audit_log.append(PricesVersion(text=text, version=version))
            log.info("prices file %s is active; history is being repriced", version)

    def has_recorded_version(self) -> bool:
        return bool(self._audit_log.query(PricesVersion))
