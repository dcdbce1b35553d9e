"""Appends link records, which order this log after other logs when the clock does not. See `record_order`."""

import threading
import time
from collections.abc import Callable

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.record_order import LINK_MARGIN_NS, LogOrder
from threadledger.records.attested.log import LogLinked
from threadledger.records.attested.registry import LINK_NAMES
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records


class LogLinker:
    def __init__(self, client: ClickHouseClient, log_id: str, append_link: Callable[[LogLinked], object]) -> None:
        self._client, self._log_id, self._append_link = client, log_id, append_link
        self._lock = threading.RLock()
        self._max_received_ns = 0
        self._pending_link: tuple[int, dict[str, int]] | None = None

    def scan_other_logs(self) -> None:
        """Read the end offsets of the other logs.

        All records that this log appends from now on are ordered after them.
        """
        max_received_ns, end_seqs = records.find_end_of_other_logs(self._client, self._log_id, self._max_received_ns)
        if not end_seqs:
            return
        log_order = LogOrder.from_records(records.load_attested_records(self._client, LINK_NAMES))
        max_time_ns = max(
            [max_received_ns, *(link.min_time_ns for link in log_order.links if link.log_id != self._log_id)]
        )
        local_link = log_order.get_link(self._log_id, MAX_TIMESTAMP_NS)
        with self._lock:
            self._max_received_ns = max_received_ns
            is_linked = local_link.min_time_ns > max_time_ns and local_link.end_seqs == end_seqs
            self._pending_link = None if is_linked else (max(max_time_ns, local_link.min_time_ns), end_seqs)

    def link_if_clock_is_behind(self) -> None:
        """Append a link record unless the clock is ahead of all other logs. Call this before each append."""
        with self._lock:
            if (pending_link := self._pending_link) is None or time.time_ns() > pending_link[0]:
                return
            self._pending_link = None  # `append_link` calls this method again
            try:
                self._append_link(LogLinked(min_time_ns=pending_link[0] + LINK_MARGIN_NS, end_seqs=pending_link[1]))
            except BaseException:
                self._pending_link = pending_link
                raise
