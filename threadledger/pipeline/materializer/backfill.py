"""Rederives history under the current configuration, one task at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from threadledger.pipeline.materializer.log_consumer import LogConsumer
from threadledger.pipeline.materializer.progress_update import ProgressUpdate, get_config_hash, get_mapping_hash
from threadledger.pipeline.materializer.retry_scheduler import DerivationTask, RetryScheduler
from threadledger.pipeline.materializer.row_keys import THREAD_KEY
from threadledger.pipeline.materializer.writer import DerivedTableWriter
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.storage.queries import derived_rows, volumes
from threadledger.storage.queries.filters import ThreadFilter, UnassignedEventFilter

BACKFILL_BATCH_RECORDS = 20_000


class Backfiller:
    def __init__(self, writer: DerivedTableWriter, log_consumer: LogConsumer) -> None:
        self._writer, self._log_consumer = writer, log_consumer
        self.reset()

    @property
    def stale_thread_count(self) -> int:
        """An estimate. It is at least 1 until the backfill has succeeded for all threads."""
        if self._writer.progress.config_hash == get_config_hash(self._log_consumer.config):
            return 0
        return max(self._unscheduled_thread_count + self.scheduler.key_count, 1)

    def reset(self) -> None:
        self.scheduler = RetryScheduler(self._writer.discard_failed_commit)
        self._config: DerivationConfig | None = None
        self._tasks: Iterator[DerivationTask] = iter(())
        self._unscheduled_thread_count = 0

    def run_next_task(self, *, start_round: bool = False) -> bool:
        """Run one task, and return whether another may be due. `start_round` also retries the tasks that failed."""
        if not self.stale_thread_count:
            return False
        with self._writer.acquire():
            if self._config is not (config := self._log_consumer.config):
                self.reset()
                self._config, self._tasks = config, self._generate_tasks(config)
            if self.scheduler.run_due_task(start_round=start_round):
                return True
            self._config = None  # an exception closes the generator, so the next call must restart it
            task, self._config = next(self._tasks, None), config
            if task:
                self.scheduler.add_task(task)
                return True
            if not self.scheduler.key_count:
                self._writer.commit_progress(config, ProgressUpdate(is_backfill_complete=True))
                self.reset()
            elif self.scheduler.key_count != self._writer.progress.failed_backfill_count:
                self._writer.commit_progress(config, ProgressUpdate(failed_backfill_count=self.scheduler.key_count))
            return config is not self._log_consumer.config

    def _generate_tasks(self, config: DerivationConfig) -> Iterator[DerivationTask]:
        writer, client, stale_filter = self._writer, self._writer.client, ThreadFilter(stale_under=config)

        def derive_volume(keys: pl.DataFrame) -> None:
            # The volume may have been reopened since the task was created.
            writer.rederive_closed_volumes(volumes.list_closed_volumes(client, ThreadFilter(keys=keys)), config)

        def derive_events(event_filter: UnassignedEventFilter, pointers: pl.DataFrame) -> None:
            writer.rederive_unassigned_events(replace(event_filter, pointers=pointers), config)

        self._unscheduled_thread_count = derived_rows.count_threads(client, stale_filter)
        thread_filter = replace(stale_filter, treat_split_as_stale=True)
        for threads in derived_rows.iter_thread_batches(client, thread_filter, BACKFILL_BATCH_RECORDS):
            self._unscheduled_thread_count = max(self._unscheduled_thread_count - threads.height, 0)
            yield DerivationTask(partial(writer.rederive_threads, config=config), threads[THREAD_KEY])
        self._unscheduled_thread_count = 0
        for volume in volumes.list_closed_volumes(client, stale_filter):
            yield DerivationTask(derive_volume, pl.DataFrame({"volume": [volume]}))
        if writer.progress.mapping_hash != get_mapping_hash(config):
            for event_filter in derived_rows.split_event_filter(
                client, UnassignedEventFilter(), BACKFILL_BATCH_RECORDS
            ):
                if (pointers := derived_rows.list_unassigned_event_pointers(client, event_filter)).height:
                    yield DerivationTask(partial(derive_events, event_filter), pointers)
