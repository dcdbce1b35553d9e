"""Writes a thread's evidence file, and seals a record of the export."""

import contextlib
import hashlib
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO

import orjson
import polars as pl

from threadledger.errors import ConflictError, UnavailableError
from threadledger.ledger.deletion_records import DeletionIndex
from threadledger.ledger.evidence import format, report, summary
from threadledger.ledger.removals import list_removals
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import Seal
from threadledger.ledger.verification.completeness import CompletenessCheck
from threadledger.ledger.verification.failures import VerificationExtent, VerificationFailure, VerificationFailureStore
from threadledger.ledger.verification.record_check import ProvenRows, RecordCheck, to_pointers
from threadledger.ledger.verification.violations import ViolationCollector, build_thread_not_found_error
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock, Reader
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.content.timeline import Timeline
from threadledger.processors.derivation.derive import Frames
from threadledger.processors.pricing import Prices
from threadledger.records.attested import registry
from threadledger.records.attested.base import Actor
from threadledger.records.attested.config import MappingVersion, PricesVersion
from threadledger.records.attested.exports import EvidenceExported
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows, provenance
from threadledger.storage.queries.seals import SealRow

_SEAL_WAIT_TIMEOUT_SECONDS = 10
_SEAL_POLL_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class EvidenceRequest:
    tenant: str
    thread_id: str
    actor: Actor
    includes_prices_file: bool
    """Only for an operator. The rates that the thread was charged at are always included."""
    includes_removal_details: bool
    """Whether the summary and the report contain the actor and reason of each erasure."""


class _VerificationError(Exception):
    def __init__(self, violations: ViolationCollector) -> None:
        self.violations = violations


class _EvidenceArchive:
    """An evidence file that is being written, with the digests of its members and the violations found so far."""

    def __init__(self, zip_file: zipfile.ZipFile, tenant: str) -> None:
        self._zip_file = zip_file
        self.violations = ViolationCollector(tenant)
        self.digests: dict[str, str] = {}
        self.counts = Counter[str]()
        self.pointers: set[tuple[str, int]] = set()

    def add_member(self, name: str, chunks: Iterable[bytes]) -> None:
        digest, entry = hashlib.sha256(), zipfile.ZipInfo(name, time.gmtime()[:6])
        entry.compress_type = zipfile.ZIP_DEFLATED
        with self._zip_file.open(entry, "w", force_zip64=name == format.RECORDS) as member:
            for chunk in chunks:
                digest.update(chunk)
                member.write(chunk)
        self.digests[name] = digest.hexdigest()

    def add_records(self, proven_rows: ProvenRows) -> None:
        self.add_member(format.RECORDS, self._encode_records(proven_rows))

    def raise_if_failed(self) -> None:
        if self.violations.listed:
            raise _VerificationError(self.violations)

    def _encode_records(self, proven_rows: ProvenRows) -> Iterator[bytes]:
        for packed, paths in proven_rows:
            for line in () if self.violations.listed else format.encode_lines(packed, paths):
                self.counts.update(records=1, erased=format.is_erased(line))
                self.pointers.add((line["log_id"], int(line["seq"])))
                yield orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


class EvidenceWriter:
    def __init__(
        self,
        *,
        client: ClickHouseClient,
        pipeline: Pipeline,
        audit_log: AuditLog,
        materializer: Materializer,
        sealer: Sealer,
        failures: VerificationFailureStore,
        maintenance_lock: MaintenanceLock,
        apply_deletions: Callable[[], object],
    ) -> None:
        """`apply_deletions` completes pending erasures and expiries. It is called under `maintenance_lock`."""
        self._client, self._pipeline, self._audit_log, self._materializer = client, pipeline, audit_log, materializer
        self._sealer, self._failures = sealer, failures
        self._maintenance_lock, self._apply_deletions = maintenance_lock, apply_deletions

    def write_evidence(self, request: EvidenceRequest) -> IO[bytes]:
        """Return the archive as an open temporary file. Raise ConflictError if the thread fails verification."""
        self._pipeline.require_coordinator()
        try:
            return self._maintenance_lock.run_reader(
                self._apply_deletions, lambda reader: self._write_file(request, reader)
            )
        except _VerificationError as error:
            extent = VerificationExtent(thread=(request.tenant, request.thread_id))
            self._failures.add_failure(VerificationFailure(extent=extent, problem_counts=error.violations.counts))
            cause = error.violations.listed[0].message
            raise ConflictError(
                f"this thread does not verify, so no evidence was exported: {cause}. Run `threadledger verify`"
            ) from None

    def _write_file(self, request: EvidenceRequest, reader: Reader) -> IO[bytes]:
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            with zipfile.ZipFile(file, "w") as zip_file:
                archive = _EvidenceArchive(zip_file, request.tenant)
                self._add_thread(archive, request)
                reader.raise_if_preempted()
                self._add_statement(archive, request)
            reader.raise_if_preempted()
            on_error.pop_all()
        file.seek(0)
        return file

    def _add_thread(self, archive: _EvidenceArchive, request: EvidenceRequest) -> None:
        """Add the records, their seals, the summary and the report."""
        frames, timeline, prices = self._load_verified_rows(archive, request)
        pointers = pl.concat(frames[table]["log_id", "seq"] for table in ("spans", "events")).unique()
        attested = self._audit_log.load_records([*registry.DERIVATION_NAMES, *registry.DELETION_NAMES])
        deletions, policies = DeletionIndex(attested), summary.select_applied_policies(frames, attested)
        latest_by_name = {record.name: record for record in attested}
        config_names = [MappingVersion.NAME, *([PricesVersion.NAME] if request.includes_prices_file else [])]
        config_pointers = to_pointers([*policies, *filter(None, map(latest_by_name.get, config_names))])

        deletion_log_ids = {deletion.record.log_id for deletion in deletions.deletions}
        seal_rows = self._wait_for_seals(pl.concat([pointers, config_pointers]), deletion_log_ids)
        check = RecordCheck(self._client, _parse_seals(seal_rows), deletions, archive.violations)
        thread_rows = check.check_thread(request.tenant, request.thread_id, pointers)
        archive.add_records(chain(thread_rows, check.check_records(config_pointers)))
        self._check_completeness(archive, request, pointers, deletions)

        included_log_ids = {log_id for log_id, _ in archive.pointers}
        seal_rows = [row for row in seal_rows if row.log_id in included_log_ids]
        seal_entries = [{"note": row.note, "public_key": row.public_key} for row in seal_rows]
        archive.add_member(format.SEALS, [orjson.dumps(seal_entries)])

        included_deletions = [
            deletion
            for deletion in deletions.deletions
            if (deletion.record.log_id, deletion.record.seq) in archive.pointers
        ]
        removals = list_removals(included_deletions, request.tenant, include_details=request.includes_removal_details)
        thread_summary = summary.build_summary(frames, prices, policies)
        thread_summary["removals"] = [removal.model_dump() for removal in removals]
        archive.add_member(format.SUMMARY, [summary.to_json(thread_summary)])

        key = str(self._sealer.keyring.public_key)
        page = report.render_report(
            thread_summary, timeline, counts=archive.counts, actor=request.actor["actor"], key=key, seals=seal_rows
        )
        archive.add_member(format.REPORT, [page.encode()])

    def _load_verified_rows(
        self, archive: _EvidenceArchive, request: EvidenceRequest
    ) -> tuple[Frames, Timeline, Prices]:
        """Return a consistent snapshot of the thread's derived rows, after checking them against its records."""
        thread_key = pl.DataFrame({"tenant": [request.tenant], "thread_id": [request.thread_id]})
        self._pipeline.drain()
        with self._materializer.pause():
            archive.violations.add_differences(ConsistencyChecker(self._materializer).find_differences(thread_key))
            archive.raise_if_failed()
            if not (thread := provenance.find_thread(self._client, request.tenant, request.thread_id)):
                deletions = DeletionIndex(self._audit_log.load_records(registry.DELETION_NAMES))
                self._check_completeness(archive, request, to_pointers([]), deletions)
                raise build_thread_not_found_error(request.thread_id)
            thread_rows = derived_rows.read_threads(self._client, thread_key)
            frames = derived_rows.load_thread_rows(self._client, thread_rows, trust_counts=True)
            return frames, thread.load_timeline(), self._materializer.config.prices

    def _check_completeness(
        self, archive: _EvidenceArchive, request: EvidenceRequest, pointers: pl.DataFrame, deletions: DeletionIndex
    ) -> None:
        """Use the seals in the data directory, which a rollback of the database does not change."""
        self._pipeline.flush()
        self._sealer.refresh_other_logs()
        trusted_seals = _parse_seals([*self._sealer.other_logs.latest.values(), self._sealer.seal()])
        check = CompletenessCheck(
            self._client, self._audit_log, self._materializer, trusted_seals, deletions, archive.violations
        )
        check.check_thread(request.tenant, request.thread_id, pointers)
        archive.raise_if_failed()

    def _wait_for_seals(self, pointers: pl.DataFrame, other_log_ids: set[str]) -> list[SealRow]:
        """Return seals that cover `pointers`, and the latest seals of `other_log_ids`.

        Each receiver seals its own log, so the newest records of another receiver may not be sealed yet.
        """
        last_seqs = dict.fromkeys(other_log_ids, -1) | dict(pointers.group_by("log_id").max().iter_rows())
        rows, deadline = [], time.monotonic() + _SEAL_WAIT_TIMEOUT_SECONDS
        for log_id, last_seq in sorted(last_seqs.items()):
            while (row := self._sealer.find_latest_seal(log_id)) and row.size <= last_seq:
                if time.monotonic() > deadline:
                    raise UnavailableError(f"the receiver of log {log_id} has not sealed all of this thread yet")
                time.sleep(_SEAL_POLL_INTERVAL_SECONDS)
            if row:
                rows.append(row)
        return rows

    def _add_statement(self, archive: _EvidenceArchive, request: EvidenceRequest) -> None:
        """Append and seal a record with the digests of all members, and add it with its inclusion proof."""
        export = self._audit_log.append(
            EvidenceExported(
                tenant=request.tenant,
                **request.actor,
                thread_id=request.thread_id,
                record_count=archive.counts["records"],
                file_digests=dict(archive.digests),
            )
        )
        self._pipeline.flush()
        seal = Seal.parse(self._sealer.seal().note)
        check = RecordCheck(self._client, {seal.log_id: seal}, DeletionIndex([]), archive.violations)
        proven_rows = check.check_records(to_pointers([export.stored]))
        lines = [line for packed, paths in proven_rows for line in format.encode_lines(packed, paths)]
        if not lines:
            archive.violations.add_for_log("removed", seal.log_id, "the record of this export cannot be proved")
        archive.raise_if_failed()
        handovers = self._sealer.keyring.handovers
        statement = {"format": format.FORMAT, "record": lines[0], "seal": str(seal), "handovers": handovers}
        archive.add_member(format.STATEMENT, [orjson.dumps(statement)])


def _parse_seals(rows: Iterable[SealRow]) -> dict[str, Seal]:
    return {row.log_id: Seal.parse(row.note) for row in rows}
