"""Exports stored spans and log records in the format of the Collector's file exporter."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from threadledger.governance.auth.identity import Identity
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.pipeline import Pipeline
from threadledger.receiver import encoder, file_reader
from threadledger.receiver.decode_result import Encoding, Signal
from threadledger.records.attested.exports import DataExported
from threadledger.services.models.filters import Timestamp, to_ns_range
from threadledger.services.thread_access import ThreadNotFoundError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records
from threadledger.storage.queries.export import ExportReader


class ExportQuery(BaseModel):
    format: Encoding = Field(default="json", description="JSON lines, or length-prefixed protobuf messages")
    signal: Literal[Signal, "both"] = "both"
    thread_id: list[str] = Field(default=[], max_length=100)
    since: Timestamp | None = Field(default=None, description="Records that started at or after this time")
    until: Timestamp | None = Field(default=None, description="Records that started before this time")


class RecordExport(NamedTuple):
    record_count: int
    chunks: Iterator[bytes]
    """Reads the records lazily."""


class ExportService:
    def __init__(self, client: ClickHouseClient, pipeline: Pipeline, audit_log: AuditLog) -> None:
        self._client = client
        self._pipeline = pipeline
        self._audit_log = audit_log

    def export_records(self, caller: Identity, query: ExportQuery) -> RecordExport:
        """Select the records that match `query`, and record the export in the audit log before any is read."""
        self._pipeline.flush()
        if query.thread_id:
            self._pipeline.drain()
        for thread_id in query.thread_id:
            if records.list_thread_pointers(self._client, caller.tenant, thread_id).is_empty():
                raise ThreadNotFoundError(thread_id)
        kinds = [kind for kind, signal in encoder.SIGNALS.items() if query.signal in (signal, "both")]
        reader = ExportReader(
            self._client, caller.tenant, kinds, query.thread_id, *to_ns_range(query.since, query.until)
        )
        self._audit_log.append(
            DataExported(
                tenant=caller.tenant,
                **caller.actor,
                dataset="records",
                record_count=reader.record_count,
                thread_ids=query.thread_id,
                **query.model_dump(mode="json", exclude={"thread_id"}),
            )
        )
        chunks = (
            file_reader.frame_request(body, query.format)
            for batch in reader.iterate_batches()
            for _, body in encoder.encode_requests(batch, query.format)
        )
        return RecordExport(reader.record_count, chunks)
