"""Resolves legal holds to the threads and records that they cover."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import polars as pl

from threadledger.governance.erasure.identity_links import normalize_user
from threadledger.governance.erasure.selection import Scope, assign_scope
from threadledger.governance.erasure.subjects import SubjectSelector
from threadledger.processors.derivation import thread_assignment
from threadledger.records.attested.holds import HoldPlaced
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.storage.queries.records import POINTER

_TRACE_ID_PATTERN = re.compile("[0-9a-f]{32}")


class SubjectCoverage(NamedTuple):
    thread_ids: set[str]
    pointers: pl.DataFrame
    joined_trace_ids: set[str]
    """Traces that are in a held thread only because they contain a duplicate report of one of its model calls."""


def find_subject_coverage(
    selector: SubjectSelector, tenant: str, thread_id: str | None, user: str | None, joined_trace_ids: Iterable[str]
) -> SubjectCoverage:
    """Return the records that name the subject, and those that are or ever were in one of its threads."""
    if user:
        attribution = selector.attribute_records(tenant, selector.resolve_user(tenant, user))
        thread_ids = attribution.user_threads
        naming_pointers = attribution.graph.rows.filter(attribution.names_user | attribution.is_reviewer)[POINTER]
    else:
        thread_ids = selector.list_thread_variants(thread_id)
        naming_pointers = selector.find_thread_references(tenant, thread_ids)
    # A trace that names no thread is its own thread, until a late span names one.
    trace_ids = [bytes.fromhex(text) for text in (*joined_trace_ids, *thread_ids) if _TRACE_ID_PATTERN.fullmatch(text)]
    graph = selector.load_thread_graph(tenant, thread_ids, trace_ids)
    is_covered = graph.mark_thread_members(thread_ids) | graph.mark_former_members(thread_ids)
    is_covered |= graph.mark_matches(pl.col("trace_id").is_in(trace_ids) & (pl.col("trace_id") != EMPTY_TRACE_ID))
    rows = assign_scope(graph.rows.filter(is_covered).drop_nulls("seq"), Scope.THREAD)
    pointers = pl.concat([naming_pointers, selector.add_related_records(tenant, rows)[POINTER]])
    joined_rows = rows.filter(thread_source=thread_assignment.CALL)
    return SubjectCoverage(thread_ids, pointers.drop_nulls().unique(), set(joined_rows["trace_id"].bin.encode("hex")))


class HoldCoverage:
    """A snapshot of what the active `holds` cover. A tenant's records are queried on first use."""

    def __init__(self, selector: SubjectSelector, holds: Sequence[HoldPlaced]) -> None:
        self._selector, self._holds = selector, holds
        self._coverage_by_hold_id: dict[str, SubjectCoverage] = {}
        self.hold_ids_by_tenant = {hold.tenant: hold.hold_id for hold in holds if hold.covers_tenant}
        self._hold_ids_by_user = {
            (hold.tenant, variant): hold.hold_id for hold in holds for variant in selector.list_user_variants(hold.user)
        }

    @property
    def has_holds(self) -> bool:
        return bool(self._holds)

    @cached_property
    def held_threads(self) -> set[tuple[str, str]]:
        """The tenant and id of each thread that is held, directly or through a user."""
        return {
            (tenant, thread_id)
            for tenant in {hold.tenant for hold in self._holds}
            for _, coverage in self._load_coverages(tenant)
            for thread_id in coverage.thread_ids
        }

    def find_thread_hold(self, tenant: str, thread_id: str) -> str | None:
        """Return the id of a hold that covers the thread or its tenant."""
        hold_ids = (hold_id for hold_id, coverage in self._load_coverages(tenant) if thread_id in coverage.thread_ids)
        return self.hold_ids_by_tenant.get(tenant) or next(hold_ids, None)

    def find_user_hold(self, tenant: str, user: str) -> str | None:
        """Return the id of a hold that names `user`."""
        return self._hold_ids_by_user.get((tenant, normalize_user(user)))

    def add_hold_ids(self, tenant: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the column `hold`: the id of a hold that covers the record, or null."""
        if tenant in self.hold_ids_by_tenant or rows.is_empty():
            return rows.with_columns(hold=pl.lit(self.hold_ids_by_tenant.get(tenant), pl.String))
        frames = [rows[POINTER].clear().with_columns(hold=pl.lit(""))]
        frames += [
            coverage.pointers.with_columns(hold=pl.lit(hold_id)) for hold_id, coverage in self._load_coverages(tenant)
        ]
        return rows.join(pl.concat(frames).unique(POINTER, keep="first"), POINTER, "left", maintain_order="left")

    def _load_coverages(self, tenant: str) -> Iterator[tuple[str, SubjectCoverage]]:
        for hold in self._holds:
            if hold.tenant == tenant and not hold.covers_tenant:
                if hold.hold_id not in self._coverage_by_hold_id:
                    self._coverage_by_hold_id[hold.hold_id] = find_subject_coverage(
                        self._selector, tenant, hold.thread_id, hold.user, hold.trace_ids or ()
                    )
                yield hold.hold_id, self._coverage_by_hold_id[hold.hold_id]
