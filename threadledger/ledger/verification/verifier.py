"""Verifies a store: records against seals, seals against their copies, and derived rows against records."""

import contextlib
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from threadledger.common.worker import CAUGHT_EXCEPTIONS
from threadledger.errors import ThreadledgerError
from threadledger.ledger.deletion_records import DeletionIndex
from threadledger.ledger.proofs import ProofReader
from threadledger.ledger.removals import list_removals
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import PublicKey
from threadledger.ledger.verification.completeness import CompletenessCheck
from threadledger.ledger.verification.failures import VerificationFailure, VerificationFailureStore
from threadledger.ledger.verification.log_check import LogCheck
from threadledger.ledger.verification.record_check import RecordCheck, to_pointers
from threadledger.ledger.verification.report import VerificationReport, VerificationScope
from threadledger.ledger.verification.seal_check import SealCheck
from threadledger.ledger.verification.trust import TrustedState, check_trusted_state, select_latest_seals
from threadledger.ledger.verification.violations import (
    MAX_LISTED_PER_KIND,
    Violation,
    ViolationCollector,
    ViolationKind,
    build_thread_not_found_error,
)
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested import registry
from threadledger.records.attested.erasure import VerdictsRetained
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.queries import records, seals

log = logging.getLogger(__name__)

_KINDS_DETECTED_BY_COPIES = {"rewritten", "cut_off", "vanished", "seal"}


@dataclass
class _Attempt:
    """The state of one verification attempt. It is discarded if a deletion preempts the attempt."""

    scope: VerificationScope
    keys: Sequence[PublicKey]
    violations: ViolationCollector
    seal_check: SealCheck
    deletions: DeletionIndex = field(default_factory=lambda: DeletionIndex([]))
    """The sealed deletion records."""
    conflicts: list[VerificationFailure] = field(default_factory=list)
    """The failures that only the caller's key or seals reveal."""
    record_count: int = 0
    seal_count: int = 0
    thread_exists: bool = False


class Verifier:
    def __init__(
        self,
        *,
        client: ClickHouseClient,
        pipeline: Pipeline,
        audit_log: AuditLog,
        materializer: Materializer,
        sealer: Sealer,
        proofs: ProofReader,
        failures: VerificationFailureStore,
        maintenance_lock: MaintenanceLock,
        apply_deletions: Callable[[], object],
        seal_copy_destinations: Sequence[str],
    ) -> None:
        """`apply_deletions` completes pending erasures and expiries. It is called under `maintenance_lock`."""
        self._client, self._pipeline, self._audit_log, self._materializer = client, pipeline, audit_log, materializer
        self._sealer, self._proofs, self._failures = sealer, proofs, failures
        self._maintenance_lock, self._apply_deletions = maintenance_lock, apply_deletions
        self._seal_copy_destinations = seal_copy_destinations

    def verify(
        self,
        scope: VerificationScope,
        keys: Sequence[PublicKey] = (),
        copies: Iterable[str] = (),
        trusted_state: TrustedState | None = None,
        trust_current: bool = False,
    ) -> VerificationReport:
        """Verify `scope`, and record the outcome in the `VerificationFailureStore`.

        `keys` are trusted in addition to the store's keys. `copies` and `trusted_state` are the seals and the key that
        the caller saved earlier. With `trust_current`, an operator's passing run also clears all recorded conflicts.
        """
        self._pipeline.require_coordinator()
        notes, earlier_failures = list(copies), self._failures.list_failures()
        attempt = self._maintenance_lock.run_reader(
            self._apply_deletions, lambda _: self._run_attempt(scope, keys, notes, trusted_state)
        )
        report = _build_report(attempt)
        if not report.intact:
            self._record_failures(attempt)
            return report
        if scope.includes_all_tenants or not keys:  # a reader's `keys` could make a forged log pass
            self._clear_failures(attempt, earlier_failures, trust_current and scope.includes_all_tenants)
        report.earlier_failure = self._failures.describe_latest()
        return report

    def _run_attempt(
        self, scope: VerificationScope, keys: Sequence[PublicKey], copies: list[str], trusted_state: TrustedState | None
    ) -> _Attempt:
        violations = ViolationCollector(None if scope.includes_all_tenants else scope.tenant)
        seal_check = SealCheck(
            self._client, self._pipeline, self._sealer, keys, violations, is_partial=scope.is_partial
        )
        attempt = _Attempt(scope, keys, violations, seal_check)
        threads = [(scope.tenant, scope.thread_id)] if scope.thread_id else None
        with ThreadPoolExecutor(1, "verification") as executor:
            checker = ConsistencyChecker(self._materializer)
            differences = executor.submit(list, checker.find_differences(threads, scope.since, scope.until))
            with _report_read_errors(violations, "damaged", "the records and seals"):
                self._check_records(attempt, copies)
            with _report_read_errors(violations, "derived", "the derived tables"):
                violations.add_differences(differences.result())
        if trusted_state:
            with _report_read_errors(violations, "damaged", "the seals"):
                self._check_trusted_state(attempt, trusted_state)
        if scope.thread_id and not attempt.thread_exists and not violations.counts:
            raise build_thread_not_found_error(scope.thread_id)
        return attempt

    def _check_records(self, attempt: _Attempt, copies: list[str]) -> None:
        scope, seal_check = attempt.scope, attempt.seal_check
        pointers = self._load_thread_pointers(scope.tenant, scope.thread_id) if scope.thread_id else to_pointers([])
        attempt.thread_exists = not pointers.is_empty()
        seal_check.load_trusted_seals()
        seal_check.compare_server_copies(self._seal_copy_destinations)
        _compare_caller_copies(attempt, copies)
        verdict_names = [VerdictsRetained.NAME] if scope.is_period else []
        attested = self._audit_log.load_records([*registry.DELETION_NAMES, *registry.DERIVATION_NAMES, *verdict_names])
        attempt.deletions = DeletionIndex(
            record for record in attested if record.seq < seal_check.get_sealed_size(record.log_id)
        )
        record_check = RecordCheck(self._client, seal_check.trusted_seals, attempt.deletions, attempt.violations)
        if scope.thread_id:
            deque(record_check.check_thread(scope.tenant, scope.thread_id, pointers), 0)
            self._build_completeness_check(attempt).check_thread(scope.tenant, scope.thread_id, pointers)
            attempt.record_count, attempt.seal_count = record_check.record_count, pointers["log_id"].n_unique()
            attested = [record for record in attested if record.name in registry.DERIVATION_NAMES]
        else:
            self._check_logs(attempt)
        if scope.is_partial:  # it relies on configuration and deletion records outside its scope
            deque(record_check.check_records(to_pointers(attested)), 0)

    def _load_thread_pointers(self, tenant: str, thread_id: str) -> pl.DataFrame:
        self._pipeline.drain()
        pointers = records.list_thread_pointers(self._client, tenant, thread_id)
        return pointers.cast({"log_id": pl.String, "seq": pl.UInt64})

    def _check_logs(self, attempt: _Attempt) -> None:
        scope, parse_trusted_seal = attempt.scope, partial(self._sealer.parse_trusted_seal, keys=attempt.keys)
        for log_id, seal in attempt.seal_check.trusted_seals.items():
            if log_id in attempt.seal_check.missing_log_ids:
                continue
            first_seq, end_seq = 0, seal.size
            if end_seq and scope.is_period:
                first_seq, end_seq = seals.find_period_range(self._client, log_id, scope.since, scope.until, end_seq)
            log_check = LogCheck(self._client, seal, parse_trusted_seal, attempt.deletions, attempt.violations)
            log_check.check_range(first_seq, end_seq)
            attempt.record_count += log_check.record_count
            attempt.seal_count += log_check.seal_count
            if scope.is_period:
                self._build_completeness_check(attempt).check_period(log_id, scope.since, scope.until)

    def _build_completeness_check(self, attempt: _Attempt) -> CompletenessCheck:
        trusted_seals = attempt.seal_check.trusted_seals
        return CompletenessCheck(
            self._client, self._audit_log, self._materializer, trusted_seals, attempt.deletions, attempt.violations
        )

    def _check_trusted_state(self, attempt: _Attempt, trusted_state: TrustedState) -> None:
        if violations := self._find_conflicts(trusted_state):
            counts = Counter(violation.kind for violation in violations)
            attempt.conflicts.append(VerificationFailure(problem_counts=dict(counts), conflict=trusted_state))
        for violation in violations:
            attempt.violations.add(violation)

    def _find_conflicts(self, trusted_state: TrustedState) -> list[Violation]:
        violations, _ = check_trusted_state(
            trusted_state,
            lambda log_id, old_size: self._proofs.prove_consistency(log_id, old_size).model_dump(),
            lambda: self._proofs.get_ledger_status().model_dump(),
        )
        return violations

    def _record_failures(self, attempt: _Attempt) -> None:
        """Record conflicts only for an operator: anyone can sign a seal that the store contradicts."""
        counts = Counter(attempt.violations.counts)
        for conflict in attempt.conflicts:
            counts -= Counter(conflict.problem_counts)
            if attempt.scope.includes_all_tenants:
                self._failures.add_failure(conflict)
        if counts:
            self._failures.add_failure(VerificationFailure(extent=attempt.scope.extent, problem_counts=dict(counts)))

    def _clear_failures(self, attempt: _Attempt, failures: list[VerificationFailure], trust_current: bool) -> None:
        """Remove the `failures` that the passing `attempt` would have detected again."""

        def is_resolved(failure: VerificationFailure) -> bool:
            if failure.conflict:
                return trust_current or not self._find_conflicts(failure.conflict)
            if attempt.seal_check.copy_read_errors and _KINDS_DETECTED_BY_COPIES & failure.problem_counts.keys():
                return trust_current
            return attempt.scope.extent.contains(failure.extent)

        self._failures.remove_failures({failure.id for failure in failures if is_resolved(failure)})


def _compare_caller_copies(attempt: _Attempt, copies: list[str]) -> None:
    previous_counts = Counter(attempt.violations.counts)
    conflicting_seals = attempt.seal_check.compare_caller_copies(copies)
    if counts := Counter(attempt.violations.counts) - previous_counts:
        conflict = TrustedState(seals=select_latest_seals(conflicting_seals)[:MAX_LISTED_PER_KIND])
        attempt.conflicts.append(VerificationFailure(problem_counts=dict(counts), conflict=conflict))


@contextlib.contextmanager
def _report_read_errors(violations: ViolationCollector, kind: ViolationKind, subject: str) -> Iterator[None]:
    """Report an exception as a violation: edited rows can break any query or processor. Transient errors propagate."""
    try:
        yield
    except CAUGHT_EXCEPTIONS as error:
        if isinstance(error, ThreadledgerError | OSError | MemoryError) and not getattr(error, "is_corruption", False):
            raise
        log.debug("%s cannot be checked", subject, exc_info=True)
        cause = error if isinstance(error, ClickHouseError) else type(error).__name__
        violations.add(Violation(kind=kind, message=f"{subject} cannot be checked: {cause}"))


def _build_report(attempt: _Attempt) -> VerificationReport:
    scope, violations, seal_check = attempt.scope, attempt.violations, attempt.seal_check
    deletions = [
        deletion
        for deletion in attempt.deletions.deletions
        if scope.thread_id in (None, deletion.thread_id) or not deletion.record.tenant
    ]
    return VerificationReport(
        intact=not violations.counts,
        records=attempt.record_count,
        seals=attempt.seal_count,
        seal_copies=seal_check.copy_count,
        logs=len(seal_check.trusted_seals),
        unsealed_records=seal_check.unsealed_count,
        problems=violations.listed,
        problem_counts=violations.counts,
        removals=list_removals(deletions, violations.tenant, include_details=scope.includes_removal_details),
        warnings=[
            f"Seal copies could not be read, so a rollback would not be detected: {error}"
            for error in seal_check.copy_read_errors
        ],
        not_checked=scope.not_checked,
    )
