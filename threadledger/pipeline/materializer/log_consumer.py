"""Reads the logs for the materializer: their end offsets, the configuration in them, and batches of their records."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from threadledger.common.worker import CAUGHT_EXCEPTIONS
from threadledger.pipeline.materializer.errors import BatchReadError, is_transient
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import ExtractedFields
from threadledger.records import packing
from threadledger.records.attested import registry
from threadledger.records.batch import Batch
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows, records

MAX_BATCH_RECORDS = 48_000
_MAX_CACHED_RECORDS = 2 * MAX_BATCH_RECORDS
_CAPACITY_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class ConsumedBatch:
    fields: ExtractedFields
    end_offsets: dict[str, int]
    """By log id, the sequence number after the batch. It is empty if there was nothing to read."""


@dataclass(frozen=True)
class _CachedSegment:
    """The extracted fields of a spool segment that was just flushed, which saves reading its records back."""

    end_seq: int
    config: DerivationConfig
    fields: ExtractedFields


class LogConsumer:
    def __init__(self, client: ClickHouseClient) -> None:
        self.config = DerivationConfig()
        self.end_offsets: dict[str, int] = {}
        """By log id, the sequence number after the last record in ClickHouse."""
        self._client, self._condition = client, threading.Condition()
        self._cached_segments: dict[tuple[str, int], _CachedSegment] = {}  # by log id and first sequence number
        self._config_pointers: set[tuple[str, int]] = set()
        self._config_end_offsets: dict[str, int] = {}

    def reload(self) -> None:
        self.end_offsets = records.read_end_offsets_near(self._client, derived_rows.load_progress(self._client).offsets)
        self._load_config()

    def poll_end_offsets(self, *, reload_config: bool) -> None:
        """Discover the records that other receivers have written to a shared ClickHouse server."""
        end_offsets = records.read_end_offsets(self._client, self.end_offsets)
        self._advance_end_offsets(end_offsets)
        if reload_config and end_offsets != self._config_end_offsets:
            self._load_config()
            self._config_end_offsets = end_offsets

    def add_segment(
        self, log_id: str, first_seq: int, end_seq: int, batch: Batch | None, *, should_cache: bool
    ) -> None:
        """Register a flushed spool segment. `batch` has its records, or is None if not all of them were stored."""
        segment = None
        if batch is not None:
            self._detect_config_change(batch)
            if should_cache and self._cached_record_count < _MAX_CACHED_RECORDS:
                with contextlib.suppress(
                    *CAUGHT_EXCEPTIONS
                ):  # `read_batch` then reads the records, and reports the failure
                    segment = _CachedSegment(end_seq, config := self.config, ExtractedFields.from_batch(batch, config))
        with self._condition:
            if segment:
                self._cached_segments[log_id, first_seq] = segment
            self._advance_end_offsets({log_id: end_seq})

    def get_lag(self, offsets: Mapping[str, int]) -> dict[str, int]:
        """Return the count of stored records past `offsets`, for each log that has any."""
        lags = {log_id: end_seq - offsets.get(log_id, 0) for log_id, end_seq in self.end_offsets.items()}
        return {log_id: lag for log_id, lag in lags.items() if lag > 0}

    def wait_for_capacity(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._cached_record_count < MAX_BATCH_RECORDS, _CAPACITY_TIMEOUT_SECONDS)

    def read_batch(self, offsets: Mapping[str, int], batch_size: int, config: DerivationConfig) -> ConsumedBatch:
        """Return about `batch_size` records past `offsets`. Raise `BatchReadError` if one of them causes an error."""
        with self._condition:
            segments, self._cached_segments = self._cached_segments, {}
            lags = self.get_lag(offsets)
            self._condition.notify_all()
        is_full_size = batch_size == MAX_BATCH_RECORDS
        segments = {key: segment for key, segment in segments.items() if segment.config is config and is_full_size}
        chunks, end_offsets = list[ExtractedFields](), dict[str, int]()
        try:
            for log_id, lag in lags.items():
                seq = offsets.get(log_id, 0)
                log_end_seq, stop_seq = seq + lag, seq + min(lag, max(batch_size // len(lags), 1))
                while seq < stop_seq or (log_id, seq) in segments:
                    if segment := segments.pop((log_id, seq), None):
                        seq = end_offsets[log_id] = segment.end_seq
                        chunks.append(segment.fields)
                        continue
                    cached_seqs = (first for other_id, first in segments if other_id == log_id and first > seq)
                    first_seq, seq = seq, min([stop_seq, *cached_seqs])
                    end_offsets[log_id] = seq
                    chunks += (stored_chunks := self._read_range(log_id, first_seq, seq, config))
                    if not stored_chunks:  # expired records, or a forged sequence number, leave a gap of any length
                        seq = end_offsets[log_id] = records.find_next_seq(self._client, log_id, seq, log_end_seq)
                if batch_size == 1:
                    break
            return ConsumedBatch(ExtractedFields.concat(chunks), end_offsets)
        except CAUGHT_EXCEPTIONS as error:
            if is_transient(error) or not end_offsets:
                raise
            raise BatchReadError(end_offsets) from error

    def _read_range(self, log_id: str, first_seq: int, end_seq: int, config: DerivationConfig) -> list[ExtractedFields]:
        chunks = []
        for packed in records.iter_packed_range(self._client, log_id, first_seq, end_seq):
            self._detect_config_change(batch := packing.unpack_batch(packed))
            chunks.append(ExtractedFields.from_batch(batch, config))
        return chunks

    @property
    def _cached_record_count(self) -> int:
        return sum(len(segment.fields) for segment in list(self._cached_segments.values()))

    def _advance_end_offsets(self, end_offsets: Mapping[str, int]) -> None:
        with self._condition:
            self.end_offsets = self.end_offsets | {
                log_id: max(end_seq, self.end_offsets.get(log_id, 0)) for log_id, end_seq in end_offsets.items()
            }

    def _load_config(self) -> None:
        with self._condition:
            config_records = records.load_attested_records(self._client, registry.DERIVATION_NAMES)
            if (pointers := {(record.log_id, record.seq) for record in config_records}) != self._config_pointers:
                self.config, self._config_pointers = DerivationConfig.from_records(config_records), pointers

    def _detect_config_change(self, batch: Batch) -> None:
        if (batch.get_series("kind") == Kind.ATTESTED).any() and any(
            record.name in registry.DERIVATION_NAMES and (record.log_id, record.seq) not in self._config_pointers
            for record in batch.filter_by_kind(Kind.ATTESTED).to_records()
        ):
            self._load_config()
