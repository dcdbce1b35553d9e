"""Finds the stored records that an erasure covers but has not removed yet."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.cutoff import MAX_DELIVERY_DELAY_NS
from threadledger.governance.erasure.erasure_index import ErasureContext, ErasureIndex
from threadledger.governance.erasure.identity_links import hash_thread_id
from threadledger.governance.erasure.selection import Scope, Selection, assign_scope
from threadledger.governance.erasure.subjects import ResolvedUser, SubjectSelector
from threadledger.ledger import deletion_records
from threadledger.records.attested.base import SeqRanges
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries
from threadledger.storage.queries.erasure import LateRecordFilter, UserFilter

type PendingSelections = Iterator[tuple[ErasureContext, Selection]]


class PendingRecordFinder:
    def __init__(self, client: ClickHouseClient, digest_key: bytes, selector: SubjectSelector) -> None:
        self._client, self._digest_key, self._selector = client, digest_key, selector

    def find_selections(self, index: ErasureIndex, ranges: SeqRanges) -> PendingSelections:
        """Yield the current selection of each erasure that a record in `ranges` may belong to."""
        late_filter = LateRecordFilter(ranges, index.latest_time_ns, MAX_DELIVERY_DELAY_NS)
        rows = erasure_queries.load_erasable_records(self._client, late_filter)
        if rows.is_empty():
            return
        yield from self._find_deferred_records(index, rows)
        erased_tenants = {context.tenant for context in index.contexts_by_id.values()}
        for tenant in set(rows.filter("is_late")["tenant"]) & erased_tenants:
            yield from self._find_late_records(index, tenant, late_filter)
        yield from self._find_resends(index, rows)
        yield from self._find_evaluations(index, ranges)

    def _find_deferred_records(self, index: ErasureIndex, rows: pl.DataFrame) -> PendingSelections:
        for deferral in index.deferrals:
            if (deferred_rows := rows.filter(deletion_records.mark_listed(rows, deferral.records))).height:
                selected_rows = self._load_rows(deferral.tenant, deferred_rows, Scope(deferral.scope))
                yield ErasureContext.from_record(deferral), Selection(selected_rows)

    def _find_resends(self, index: ErasureIndex, rows: pl.DataFrame) -> PendingSelections:
        matches = index.match_tombstones(rows).filter(
            # The erasure itself has evaluated the records that were stored at its time.
            pl.when(pl.col("log_id") == pl.col("erasure_log_id"))
            .then(pl.col("seq") >= pl.col("erasure_end_seq"))
            .otherwise((pl.col("kind") == Kind.SPAN) | (pl.col("received") >= pl.col("erasure_time_ns")))
        )
        groups = matches.partition_by("erasure_index", "is_quotation", as_dict=True)
        for (erasure_index, is_quotation), group in groups.items():
            erasure = index.erasures[erasure_index]
            selected_rows = self._load_rows(erasure.tenant, group, Scope.QUOTATION if is_quotation else Scope.RELATED)
            # Without a span id, only its thread distinguishes a log record from another with the same timestamp.
            is_resend = (pl.col("span_id") != 0) | (pl.col("thread_id") == erasure.thread_id)
            yield index.get_context(erasure), Selection(selected_rows.filter(is_resend))

    def _find_late_records(self, index: ErasureIndex, tenant: str, late_filter: LateRecordFilter) -> PendingSelections:
        assignments = erasure_queries.load_late_assignments(self._client, tenant, late_filter)
        thread_ids = {*assignments["thread_id"], *assignments["own_thread_id"]}
        search_keys = [*map(hash_thread_id, thread_ids), *assignments["trace_id"].unique().bin.encode("hex")]
        links = identity_links.load_links(self._client, tenant, search_keys)
        linked_digests = {digest for link in links for _, digest in link.identities}

        tombstones = index.tombstones.filter(tenant=tenant).join(assignments, "trace_id", "semi")
        trace_contexts = {
            index.get_context(index.erasures[erasure_index]) for erasure_index in tombstones["erasure_index"].unique()
        }
        threads_by_context = defaultdict(list)
        for (erased_tenant, thread_id), context in index.contexts_by_requested_thread.items():
            if erased_tenant == tenant and (
                thread_id in thread_ids or context in trace_contexts or hash_thread_id(thread_id) in linked_digests
            ):
                threads_by_context[context].append(thread_id)
        for context, erased_threads in threads_by_context.items():
            yield context, self._selector.select_thread(tenant, erased_threads, context.cutoff)
        if index.contexts_by_user_digest:
            yield from self._find_late_user_records(index, tenant, late_filter, linked_digests)

    def _find_late_user_records(
        self, index: ErasureIndex, tenant: str, late_filter: LateRecordFilter, linked_digests: set[str]
    ) -> PendingSelections:
        contexts = index.contexts_by_user_digest
        part_hashes: dict[ErasureContext, list[int]] = {contexts[key]: [] for key in linked_digests & contexts.keys()}
        for part in erasure_queries.load_late_personal_parts(self._client, tenant, late_filter):
            for _, digest in identity_links.extract_identities(self._digest_key, tenant, part.data):
                if digest in contexts:
                    part_hashes.setdefault(contexts[digest], []).append(part.hash)
        for context, hashes in part_hashes.items():
            user = ResolvedUser(index.user_digests_by_context[context], UserFilter(hashes))
            yield context, self._selector.select_user(tenant, user, context.cutoff)

    def _find_evaluations(self, index: ErasureIndex, ranges: SeqRanges) -> PendingSelections:
        """Find the evaluations of erased responses, which can quote them however late they are written."""
        if not index.contexts_by_response:
            return
        response_ids_by_context = defaultdict(list)
        references = erasure_queries.load_response_references(self._client, ranges)
        for tenant, response_id in references["tenant", "response_id"].unique().iter_rows():
            if context := index.contexts_by_response.get((tenant, response_id)):
                response_ids_by_context[context].append(response_id)
        for context, response_ids in response_ids_by_context.items():
            erased_calls = index.tombstones.filter(tenant=context.tenant, is_quotation=False)
            rows = self._selector.find_response_records(context.tenant, response_ids, erased_calls, context.cutoff)
            yield context, Selection(rows)

    def _load_rows(self, tenant: str, pointers: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        return assign_scope(erasure_queries.load_records_by_pointer(self._client, tenant, pointers), scope)
