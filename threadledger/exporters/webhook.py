"""Sends a signed webhook for each new finding and pending proposal, at least once, also across restarts."""

import base64
import binascii
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import httpx
import orjson
import polars as pl
from pydantic import BaseModel

from threadledger.common.atomic_file import read_or_create
from threadledger.common.component import PeriodicComponent
from threadledger.common.retry import Backoff
from threadledger.errors import BadInput
from threadledger.processors.derivation.findings import PROVISIONAL_KINDS
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.local.webhook_outbox import OutboxMessage, WebhookOutbox
from threadledger.storage.queries import derived_rows, history

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
MESSAGE_BACKOFF = Backoff(initial_seconds=1, max_seconds=300)
_ENDPOINT_BACKOFF = Backoff(initial_seconds=1, max_seconds=30)
_TOLERATED_FAILURE_COUNT = 2
"""After more consecutive failures all deliveries pause. A single message that is always refused delays no other."""
_MAX_DELIVERY_SECONDS_PER_RUN = 2
_MAX_MESSAGES_PER_RUN = 200
_FINDINGS_PAGE_SIZE = 20_000
_PROPOSAL_FIELDS = {"id", "digest", "thread_id", "tool", "rule", "roles", "quorum", "expires", "policy_version"}


class PendingProposal(Protocol):
    id: str
    digest: str
    tenant: str
    thread_id: str

    def model_dump(self, *, mode: str, include: set[str]) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class WebhookConfig:
    url: str
    secret: str | None
    """If None, a secret is generated in `state_directory`."""
    grace_seconds: float
    """The delay before a finding is sent, during which late records can clear it."""
    public_url: str
    state_directory: Path


def compute_signature(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    """Return the `webhook-signature` header, as the Standard Webhooks specification defines it."""
    return "v1," + base64.b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()


def _decode_secret(secret: str) -> bytes:
    if not secret.startswith("whsec_"):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    except binascii.Error:
        raise BadInput("a --webhook-secret that starts with whsec_ must continue in base64") from None


def _parse_url(url: str) -> httpx.URL:
    try:
        if (parsed_url := httpx.URL(url)).scheme in ("http", "https") and parsed_url.host:
            return parsed_url
    except httpx.InvalidURL:
        pass
    raise BadInput("--webhook-url must look like https://host/path")


class WebhookNotifier(PeriodicComponent):
    def __init__(
        self,
        config: WebhookConfig,
        client: ClickHouseClient,
        list_pending_proposals: Callable[[], Iterable[PendingProposal]],
        build_finding: Callable[[history.Row], BaseModel],
    ) -> None:
        super().__init__("webhooks", interval_seconds=0.5)
        self._config, self._url, self._client = config, _parse_url(config.url), client
        self._list_pending_proposals, self._build_finding = list_pending_proposals, build_finding
        self._enqueued_proposal_ids: set[str] = set()
        self._paused_until, self._failure_count, self._pending_count = 0.0, 0, 0
        self._error: str | None = None

    def start(self) -> None:
        directory = self._config.state_directory
        secret = self._config.secret or read_or_create(directory / "webhook.secret", secrets.token_hex)
        self._signing_key = _decode_secret(secret)
        self._outbox = WebhookOutbox(directory / "webhooks.sqlite")
        self._http = httpx.Client(timeout=TIMEOUT_SECONDS)
        self._pending_count = self._outbox.count_pending()
        if self._outbox.enqueued_version is None:  # findings that predate the webhook are not sent
            self._enqueue_findings(due_time=None)

    def stop(self) -> None:
        self._http.close()
        self._outbox.close()

    def get_status(self) -> dict[str, Any]:
        return {"webhook": {"waiting": self._pending_count, "error": self._error}}

    def run_once(self) -> None:
        proposals = {f"{proposal.id}-{proposal.digest[:16]}": proposal for proposal in self._list_pending_proposals()}
        self._enqueue_proposals(proposals)
        self._enqueue_findings(time.time() + self._config.grace_seconds)
        self._outbox.limit_due_times(time.time(), self._config.grace_seconds, MESSAGE_BACKOFF.max_seconds)
        if time.monotonic() >= self._paused_until:
            self._deliver_due_messages(proposals)
        self._pending_count = self._outbox.count_pending()

    def _enqueue_proposals(self, proposals: dict[str, PendingProposal]) -> None:
        messages = [
            OutboxMessage(message_id, "proposal", proposal.tenant, proposal.thread_id)
            for message_id, proposal in proposals.items()
            if message_id not in self._enqueued_proposal_ids
        ]
        self._outbox.enqueue(messages, time.time())
        self._enqueued_proposal_ids = set(proposals)

    def _enqueue_findings(self, due_time: float | None) -> None:
        start_version = self._outbox.enqueued_version or 0
        # The materializer writes its progress last, so all rows up to `committed_version` are readable.
        cursor, committed_version = (start_version, ""), derived_rows.get_max_version(self._client)
        if 0 < committed_version < start_version - 1:  # the tables were rebuilt after a backward clock step
            cursor = (0, "")
        elif committed_version < start_version:
            return
        while rows := history.list_written_findings(self._client, cursor, _FINDINGS_PAGE_SIZE):
            self._outbox.enqueue(map(_build_finding_message, rows), due_time)
            cursor = rows[-1]["version"], rows[-1]["finding_id"]
        self._outbox.enqueued_version = committed_version + 1

    def _deliver_due_messages(self, proposals: dict[str, PendingProposal]) -> None:
        messages = self._outbox.list_due_messages(time.time(), _MAX_MESSAGES_PER_RUN)
        payloads = self._load_finding_payloads([message for message in messages if message.type == "finding"])
        for message in messages:
            if proposal := proposals.get(message.id):
                payloads[message.id] = proposal.model_dump(mode="json", include=_PROPOSAL_FIELDS)
        # A finding can be missing during a rebuild. It is enqueued again when its row is rewritten.
        self._outbox.delete_messages(message for message in messages if message.id not in payloads)
        deadline = time.monotonic() + _MAX_DELIVERY_SECONDS_PER_RUN
        for message in messages:
            if message.id in payloads and self._paused_until <= time.monotonic() < deadline:
                self._record_attempt(message, self._post_message(message, payloads[message.id]))

    def _load_finding_payloads(self, messages: list[OutboxMessage]) -> dict[str, Any]:
        """Return the findings of `messages` by id, without those that a late record has cleared."""
        if not messages:
            return {}
        threads = pl.DataFrame(messages).select("tenant", "thread_id").unique()
        rows = history.list_thread_findings(self._client, threads, [message.id for message in messages])
        return {row["finding_id"]: self._build_finding(row).model_dump(mode="json") for row in rows}

    def _post_message(self, message: OutboxMessage, payload: dict[str, Any]) -> str | None:
        """Return an error message, or None on success. The URL may contain a secret, so the message omits it."""
        resource_url = f"{self._config.public_url.rstrip('/')}/api/v1/{message.type}s/{payload['id']}"
        body = orjson.dumps({"type": message.type, "tenant": message.tenant, "url": resource_url, "data": payload})
        timestamp = int(time.time())
        headers = {
            "content-type": "application/json",
            "webhook-id": message.id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": compute_signature(self._signing_key, message.id, timestamp, body),
        }
        try:
            with self._http.stream("POST", self._url, content=body, headers=headers) as response:
                return None if response.is_success else f"the receiver responded with {response.status_code}"
        except httpx.HTTPError as error:
            return f"the receiver cannot be reached ({type(error).__name__})"

    def _record_attempt(self, message: OutboxMessage, error: str | None) -> None:
        if error and error != self._error:
            log.warning("webhook: %s; retrying", error)
        self._error, self._failure_count = error, self._failure_count + 1 if error else 0
        pause_seconds = _ENDPOINT_BACKOFF.get_delay_seconds(self._failure_count - _TOLERATED_FAILURE_COUNT)
        self._paused_until = time.monotonic() + pause_seconds
        retry_time = time.time() + MESSAGE_BACKOFF.get_delay_seconds(message.attempts + 1)
        self._outbox.record_attempt(message, retry_time if error else None)


def _build_finding_message(row: history.Row) -> OutboxMessage:
    # Further records usually clear a provisional finding, so each new row version restarts the grace period.
    revision = row["version"] if row["kind"] in PROVISIONAL_KINDS else 0
    return OutboxMessage(row["finding_id"], "finding", row["tenant"], row["thread_id"], revision)
