"""Connects to ClickHouse at startup, with retries."""

import logging
import math
from collections.abc import Callable

from threadledger.common.retry import Backoff, call_with_retries
from threadledger.errors import UnavailableError
from threadledger.records.attested.config import PolicyVersion
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.coordinator_lock import CoordinatorLock
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.queries import records
from threadledger.storage.schema.derived_tables import are_tables_current
from threadledger.storage.schema.migrator import apply_migrations

log = logging.getLogger(__name__)

_CONNECT_BACKOFF = Backoff(initial_seconds=0.1, max_seconds=0.5)


class DatabaseOpener:
    def __init__(self, client: ClickHouseClient, coordinator_lock: CoordinatorLock, *, is_coordinator: bool) -> None:
        self._client, self._coordinator_lock, self._is_coordinator = client, coordinator_lock, is_coordinator

    def open(self, *, should_wait: bool, on_unavailable: Callable[[], object] | None = None) -> None:
        """Connect and migrate the schema. With `should_wait`, retry transient errors without a timeout.

        `on_unavailable` is called once, before the first retry.
        """

        def report_first_failure(error: Exception, failure_count: int) -> None:
            if failure_count == 1:
                log.warning("%s; waiting", error)
                if on_unavailable:
                    on_unavailable()

        call_with_retries(
            self._connect,
            is_retryable=self._is_transient,
            backoff=_CONNECT_BACKOFF,
            max_attempts=math.inf if should_wait else 1,
            before_retry=report_first_failure,
        )

    def _connect(self) -> None:
        self._client.open()
        apply_migrations(self._client)
        if self._is_coordinator:
            return
        self._coordinator_lock.check_receiver_key()
        # Without the policy, this receiver would store values that the coordinator's rules redact.
        if not (are_tables_current(self._client) and records.load_attested_records(self._client, [PolicyVersion.NAME])):
            raise UnavailableError("the coordinator has not stored this version's tables and its policy yet")

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, ClickHouseError):
            return error.is_transient and not self._client.is_embedded
        return isinstance(error, UnavailableError)
