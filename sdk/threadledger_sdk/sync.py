"""`threadledger-sync`: copies checkpoint metadata from a LangGraph store to threadledger. It only reads the store."""

import argparse
import contextlib
import gc
import hashlib
import json
import logging
import math
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadledger_sdk import events
from threadledger_sdk.connection import Connection
from threadledger_sdk.delivery import (
    ConfigurationError,
    DeliveryError,
    RequestRejectedError,
    log,
    post_otlp,
    send_with_bisection,
)
from threadledger_sdk.events import Event
from threadledger_sdk.paths import compute_destination_id, create_private_directory, get_state_directory

if TYPE_CHECKING:
    from threadledger_sdk.langgraph.stores import Bookmark, CheckpointStore

_TARGET_REQUEST_BYTES = 2 << 20
_MAX_RECENT_HASHES = 100_000
_RETRY_TIMEOUT_SECONDS = 30
_SERVER_ID_HEADER = "Threadledger-Log"


class StoreSynchronizer:
    """Keeps one bookmark per source, server and API key, and advances it only after the server's acknowledgement."""

    def __init__(
        self, store: CheckpointStore, connection: Connection, state_dir: Path | None, send_values: bool
    ) -> None:
        self._store, self._connection, self._send_values = store, connection, send_values
        state_id = hashlib.sha256(
            f"{store.name} {compute_destination_id(connection)} {send_values}".encode()
        ).hexdigest()[:32]
        try:
            self._state_path: Path | None = (
                state_dir or create_private_directory(get_state_directory("sync"))
            ) / f"{state_id}.json"
        except (OSError, RuntimeError) as error:
            self._state_path = None
            log.warning(
                ("cannot create the state directory (%s); the next run will start from the beginning. Set --state-dir"),
                error,
            )
        self._state: dict[str, Any] = {"server": "", "bookmark": {}}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._state |= json.loads(self._state_path.read_text()) if self._state_path else {}
        self._recent_hashes: set[int] = set()
        self._previous_hashes: set[int] = set()
        self.skipped_count = 0

    def reset_progress(self) -> None:
        self._state["bookmark"], self._recent_hashes, self._previous_hashes = {}, set(), set()

    def run(self) -> int:
        """Send all changes once, and return the number of checkpoints with new events.

        The next request is encoded while the previous one is in flight.
        """
        server_id = self._post_with_retries(b"")
        if server_id != self._state["server"]:
            self._state["server"] = server_id
            self.reset_progress()
        total_count = 0
        pending_send: Future[None] | None = None
        try:
            with ThreadPoolExecutor(1) as executor:
                for batch, checkpoint_count, bookmark in self._read_batches():
                    body = events.encode_events(batch)
                    if pending_send:
                        pending_send.result()
                    pending_send = executor.submit(self._deliver_batch, batch, body, bookmark)
                    total_count += checkpoint_count
                if pending_send:
                    pending_send.result()
        except BaseException:
            self._recent_hashes, self._previous_hashes = set(), set()
            raise
        return total_count

    def _read_batches(self) -> Iterator[tuple[list[Event], int, Bookmark | None]]:
        from threadledger_sdk.langgraph import event_builder

        batch: list[Event] = []
        size_bytes = checkpoint_count = 0
        bookmark = None
        for item in self._store.read_changes(self._state["bookmark"]):
            if isinstance(item, dict):
                bookmark = item
                continue
            try:
                new_events = list(
                    filter(
                        self._register_event,
                        event_builder.build_stored_events(item.checkpoint, item.writes, self._send_values),
                    )
                )
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                self.skipped_count += 1
                log.warning(
                    "skipped checkpoint %s of thread %s: %r", item.checkpoint.id, item.checkpoint.thread_id, error
                )
                continue
            batch += new_events
            checkpoint_count += bool(new_events)
            size_bytes += sum(
                500 + sum(len(value) for value in event.attributes.values() if type(value) is str)
                for event in new_events
            )
            if size_bytes >= _TARGET_REQUEST_BYTES:
                yield batch, checkpoint_count, bookmark
                batch, size_bytes, checkpoint_count, bookmark = [], 0, 0, None
        if batch or bookmark:
            yield batch, checkpoint_count, bookmark

    def _register_event(self, event: Event) -> bool:
        """Return False if `event` was sent recently. A late write causes its entire checkpoint to be read again."""
        event_hash = hash((event.name, *event.attributes.values()))
        is_new = event_hash not in self._recent_hashes and event_hash not in self._previous_hashes
        if len(self._recent_hashes) >= _MAX_RECENT_HASHES:
            self._recent_hashes, self._previous_hashes = set(), self._recent_hashes
        self._recent_hashes.add(event_hash)
        return is_new

    def _deliver_batch(self, batch: list[Event], body: bytes, bookmark: Bookmark | None) -> None:
        """Send `batch`, whose encoding is `body`, and then save `bookmark`."""

        def send_events(subset: list[Event]) -> None:
            self._post_with_retries(body if subset is batch else events.encode_events(subset))

        if batch:
            send_with_bisection(batch, send_events, self._skip_event)
        if bookmark:
            self._state["bookmark"] = bookmark
            self._save_state()

    def _skip_event(self, event: Event, error: Exception) -> None:
        self.skipped_count += 1
        log.warning("skipped an event of checkpoint %s: %s", event.attributes[events.CHECKPOINT_ID], error)

    def _post_with_retries(self, body: bytes) -> str:
        """Post `body`, retrying while the server reports overload. Return the server's id."""
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return post_otlp(self._connection, "logs", body).headers.get(_SERVER_ID_HEADER, "")
            except DeliveryError as error:
                if not body or isinstance(error, ConfigurationError) or error.__cause__ or time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def _save_state(self) -> None:
        if not self._state_path:
            return
        try:
            self._state_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            temp_path = self._state_path.with_suffix(f".{os.getpid()}")
            temp_path.write_text(json.dumps(self._state))
            temp_path.replace(self._state_path)
        except OSError as error:
            self._state_path = None
            log.warning(
                "cannot save the bookmark (%s); the next run will resend these checkpoints. Set --state-dir", error
            )


def open_store(source: str) -> CheckpointStore:
    if match := re.match(r"postgres(?:ql)?(?:\+\w+)?://", source, re.IGNORECASE):
        from threadledger_sdk.langgraph.postgres import PostgresStore

        return PostgresStore("postgresql://" + source[match.end() :])
    from threadledger_sdk.langgraph.sqlite import SqliteStore

    return SqliteStore(Path(source.removeprefix("sqlite:///")).expanduser())


def _parse_seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number of seconds")
    return seconds


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="threadledger-sync",
        description="Send the checkpoints in a LangGraph store to threadledger. The store is only read.",
    )
    parser.add_argument("source", metavar="SOURCE", help="a SQLite file or a postgresql:// URL")
    parser.add_argument("--url", help="server URL (default: THREADLEDGER_URL, or http://127.0.0.1:4318)")
    parser.add_argument("--api-key", help="API key with the ingest permission (default: THREADLEDGER_API_KEY)")
    parser.add_argument(
        "--follow", action="store_true", help="poll for new rows, and retry if the store or server fails"
    )
    parser.add_argument("--interval", type=_parse_seconds, default=2, help="poll interval in seconds (default: 2)")
    parser.add_argument("--send-values", action="store_true", help="also send the state itself, not only its digests")
    parser.add_argument(
        "--from-start", action="store_true", help="resend all checkpoints; the server deduplicates them"
    )
    parser.add_argument(
        "--state-dir", type=Path, help="directory for bookmarks (default: $XDG_STATE_HOME/threadledger/sync)"
    )
    return parser


def _follow_store(synchronizer: StoreSynchronizer, interval: float) -> None:
    from threadledger_sdk.langgraph.stores import StoreUnavailableError

    last_error = ""
    while True:
        try:
            if count := synchronizer.run():
                print(f"sent {count} checkpoints", flush=True)
            last_error = ""
        except ConfigurationError:
            raise
        except (DeliveryError, StoreUnavailableError) as error:
            if str(error) != last_error:
                log.warning("%s; retrying", last_error := str(error))
        time.sleep(interval)


def main() -> None:
    options = _build_parser().parse_args()
    logging.basicConfig(format="threadledger-sync: %(message)s")
    gc.set_threshold(100_000)  # a batch holds many objects and no cycles
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from threadledger_sdk.langgraph.stores import StoreError
    except ImportError as error:
        sys.exit(f"threadledger-sync: {error}. Install the SDK with its extra: threadledger-sdk[langgraph]")
    try:
        connection = Connection.from_environment(options.url, options.api_key)
        synchronizer = StoreSynchronizer(open_store(options.source), connection, options.state_dir, options.send_values)
        if options.from_start:
            synchronizer.reset_progress()
        if options.follow:
            _follow_store(synchronizer, options.interval)
        print(f"sent {synchronizer.run()} checkpoints")
        if synchronizer.skipped_count:
            sys.exit(f"threadledger-sync: {synchronizer.skipped_count} checkpoints or events were skipped; see above")
    except (StoreError, DeliveryError, RequestRejectedError, ValueError) as error:
        sys.exit(f"threadledger-sync: {error}")
    except KeyboardInterrupt:
        sys.exit(0 if options.follow else 130)


if __name__ == "__main__":
    main()
