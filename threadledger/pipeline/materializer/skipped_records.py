"""Stored records on which a processor failed. Each is listed in `progress` until a retry derives it."""

from collections.abc import Callable

import polars as pl

from threadledger.pipeline.materializer.log_consumer import LogConsumer
from threadledger.pipeline.materializer.progress_update import ProgressUpdate
from threadledger.pipeline.materializer.retry_scheduler import DerivationTask, RetryScheduler
from threadledger.pipeline.materializer.writer import DerivedTableWriter
from threadledger.processors.derivation.derive import ExtractedFields

_POINTER_SCHEMA = {"log_id": pl.String, "seq": pl.UInt64}
_RETRY_BATCH_SIZE = 1000


class SkippedRecords:
    def __init__(self, writer: DerivedTableWriter, log_consumer: LogConsumer, on_retried: Callable[[], None]) -> None:
        self._writer, self._log_consumer, self._on_retried = writer, log_consumer, on_retried
        self.scheduler, self._config = RetryScheduler(writer.discard_failed_commit), log_consumer.config

    def reschedule_all(self) -> None:
        """Make every skipped record due now: the code or the configuration may have changed since it failed."""
        self.scheduler, self._config = RetryScheduler(self._writer.discard_failed_commit), self._log_consumer.config
        for pointers in self.get_pointers().iter_slices(_RETRY_BATCH_SIZE):
            self.scheduler.add_task(DerivationTask(self._derive_records, pointers))

    def get_pointers(self) -> pl.DataFrame:
        return pl.DataFrame(sorted(self._writer.progress.skipped_pointers), _POINTER_SCHEMA, orient="row")

    def skip_record(self, log_id: str, seq: int) -> None:
        """Advance the log's offset past this record, and list it as skipped, in one commit."""
        pointers = pl.DataFrame([(log_id, seq)], _POINTER_SCHEMA, orient="row")
        self.scheduler.add_failed_task(DerivationTask(self._derive_records, pointers, is_logged=True))
        update = ProgressUpdate(offsets={log_id: seq + 1}, skipped_pointers=frozenset([(log_id, seq)]))
        self._writer.commit_progress(self._log_consumer.config, update)

    def run_next_retry(self, *, start_round: bool = True) -> bool:
        """Run one retry, and return whether one was due."""
        if not self.scheduler.key_count:
            return False
        with self._writer.acquire():
            if self._config is not self._log_consumer.config:
                self.reschedule_all()
            return self.scheduler.run_due_task(start_round=start_round)

    def _derive_records(self, pointers: pl.DataFrame) -> None:
        config = self._log_consumer.config
        fields = ExtractedFields.concat(self._writer.create_deriver(config).load_fields(pointers))
        self._writer.add_records(fields, config, offsets={})
        self._on_retried()
        self._writer.commit_progress(config, ProgressUpdate(recovered_pointers=frozenset(pointers.iter_rows())))
