"""Finds the records that belong to the subject of an erasure or a hold: a thread or a user."""

from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.attribution import UserAttribution
from threadledger.governance.erasure.cutoff import Cutoff, mark_covered
from threadledger.governance.erasure.identity_links import (
    OWN_USER_KEY,
    IdentityLink,
    normalize_user,
)
from threadledger.governance.erasure.quoting_records import find_quoting_records
from threadledger.governance.erasure.record_graph import RecordGraph
from threadledger.governance.erasure.selection import Scope, Selection, assign_scope
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.processors.dialects import FIELD_KEYS
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries
from threadledger.storage.queries.erasure import UserFilter
from threadledger.storage.queries.records import POINTER

MIN_UNIQUE_RESPONSE_ID_LENGTH = 16
_IS_COVERED_RECORD = pl.col("seq").is_not_null() & pl.col("is_covered")


class ResolvedUser(NamedTuple):
    digests: frozenset[str]
    record_filter: UserFilter
    """Matches the records that name the user."""


class SubjectSelector:
    """Stateless. With a `cutoff`, a selection contains only the records that the erasure with that cutoff covers."""

    def __init__(self, client: ClickHouseClient, digest_key: bytes, ingest_config: IngestConfig) -> None:
        self._client, self._digest_key, self._ingest_config = client, digest_key, ingest_config

    @property
    def user_keys(self) -> list[str]:
        """The attribute keys whose value is a user id."""
        return [*FIELD_KEYS["user"], *self._ingest_config.mapping.user_attributes, OWN_USER_KEY, "user.email"]

    @property
    def thread_keys(self) -> list[str]:
        """The attribute keys whose value is a thread id."""
        return [*self._ingest_config.mapping.thread_attributes, *FIELD_KEYS["thread"]]

    def list_user_variants(self, user: str | None) -> set[str]:
        """Return the forms in which `user` may be stored, including the pseudonyms that redaction gives it."""
        if not user:
            return set()
        redactor = self._ingest_config.redactor
        variants = {
            variant for text in (user, normalize_user(user)) for variant in redactor.get_stored_id_variants(text)
        }
        return {*map(normalize_user, variants), user}

    def list_thread_variants(self, thread_id: str | None) -> set[str]:
        """Return the forms in which `thread_id` may be stored after redaction."""
        return self._ingest_config.redactor.get_stored_id_variants(thread_id) if thread_id else set()

    def compute_user_digests(self, tenant: str, user: str) -> list[str]:
        """Return the keyed digest of each variant of `user`."""
        variants = self.list_user_variants(user)
        return [identity_links.compute_user_digest(self._digest_key, tenant, variant) for variant in variants]

    def resolve_user(self, tenant: str, user: str) -> ResolvedUser:
        variants, digests = self.list_user_variants(user), frozenset(self.compute_user_digests(tenant, user))
        part_hashes = [
            part.hash
            for part in erasure_queries.search_personal_parts(self._client, tenant, variants)
            if any(
                digest in digests
                for _, digest in identity_links.extract_identities(self._digest_key, tenant, part.data)
            )
        ]
        return ResolvedUser(digests, UserFilter(part_hashes, variants))

    def count_records(self, tenant: str) -> int:
        return erasure_queries.count_records(self._client, tenant)

    def find_thread_references(self, tenant: str, thread_ids: Collection[str]) -> pl.DataFrame:
        """Return the pointers of the records that name one of `thread_ids` under any thread attribute."""
        return erasure_queries.find_records_by_attribute(self._client, tenant, self.thread_keys, thread_ids)

    def load_thread_graph(
        self, tenant: str, thread_ids: Collection[str], trace_ids: Collection[bytes] = (), cutoff: Cutoff | None = None
    ) -> RecordGraph:
        links = identity_links.load_links(self._client, tenant, [*map(identity_links.hash_thread_id, thread_ids)])
        trace_ids = [*trace_ids, *_list_trace_ids(links)]
        return RecordGraph(self._client, self._digest_key, tenant, thread_ids, trace_ids, cutoff=cutoff)

    def attribute_records(self, tenant: str, user: ResolvedUser, cutoff: Cutoff | None = None) -> UserAttribution:
        """Load all records of the threads in which `user` appears, and attribute them."""
        links = identity_links.load_links(self._client, tenant, user.digests)

        def build_attribution(thread_ids: set[str]) -> UserAttribution:
            graph = RecordGraph(
                self._client, self._digest_key, tenant, thread_ids, _list_trace_ids(links), user.record_filter, cutoff
            )
            return UserAttribution(graph, user.digests, self.user_keys)

        thread_hashes = {link.thread_hash for link in links}
        linked_thread_ids = erasure_queries.resolve_thread_hashes(self._client, tenant, thread_hashes)
        attribution = build_attribution(linked_thread_ids)
        if attribution.user_threads <= linked_thread_ids:
            return attribution
        return build_attribution(linked_thread_ids | attribution.user_threads)

    def select_thread(self, tenant: str, thread_ids: Collection[str], cutoff: Cutoff | None = None) -> Selection:
        graph = self.load_thread_graph(tenant, thread_ids, cutoff=cutoff)
        is_member = graph.mark_thread_members(thread_ids)
        rows = _select_rows(graph, is_member, Scope.THREAD)
        # A span may name the user of other threads in its trace.
        shared_traces = graph.rows.filter(~is_member)["trace_id"].unique().implode()
        naming_rows = rows.filter(pl.col("trace_id").is_in(shared_traces), pl.col("personal") != b"")
        links = identity_links.build_links(self._digest_key, tenant, naming_rows, naming_rows["trace_id"])
        return Selection(self.add_related_records(tenant, rows, cutoff), [link for link in links if link.trace_id])

    def select_user(self, tenant: str, user: ResolvedUser, cutoff: Cutoff | None = None) -> Selection:
        attribution = self.attribute_records(tenant, user, cutoff)
        graph, nearest_threads = attribution.graph, attribution.nearest_threads
        exclusive_threads = list(attribution.user_threads - attribution.other_user_threads)
        shared_threads = list(attribution.user_threads & attribution.other_user_threads)
        in_exclusive_thread = graph.mark_matches(pl.col("thread_id").is_in(exclusive_threads))
        in_shared_thread = graph.mark_matches(pl.col("thread_id").is_in(shared_threads))
        is_turn = attribution.is_user_record | nearest_threads.is_in(exclusive_threads).to_numpy()
        turns = _select_rows(
            graph, is_turn & graph.mark_matches(pl.col("thread_id") != "") & ~in_exclusive_thread, Scope.TURN
        )
        rows = pl.concat(
            [
                _select_rows(graph, in_exclusive_thread, Scope.THREAD),
                turns,
                _select_rows(graph, attribution.names_user, Scope.RELATED),
            ]
        )
        naming_rows = rows.join(graph.rows.filter(attribution.names_user), POINTER, "semi")
        links = {
            link._replace(identities=tuple(pair for pair in link.identities if pair[1] in user.digests))
            for link in identity_links.build_links(self._digest_key, tenant, naming_rows, naming_rows["trace_id"])
        }
        rows = self.add_related_records(tenant, rows, cutoff)
        candidates = graph.rows.with_columns(is_other_user=attribution.is_other_user_record).filter(
            in_shared_thread, _IS_COVERED_RECORD
        )
        quoting_rows = find_quoting_records(self._client, turns, candidates.join(rows, POINTER, "anti"))
        is_quoting, is_reviewer = graph.mark_rows(quoting_rows), attribution.is_reviewer
        rows = pl.concat(
            [
                rows,
                _select_rows(graph, is_quoting & is_reviewer, Scope.RELATED),
                _select_rows(graph, is_quoting, Scope.QUOTATION),
                _select_rows(graph, is_reviewer, Scope.REVIEW),
            ]
        )
        return Selection(rows.unique(POINTER, keep="first", maintain_order=True), links, shared_threads)

    def add_related_records(self, tenant: str, rows: pl.DataFrame, cutoff: Cutoff | None = None) -> pl.DataFrame:
        """Add the log records and evaluations elsewhere that refer to a model call in `rows` by its response id."""
        rows = rows.unique(POINTER, keep="first", maintain_order=True)
        calls = rows.filter(pl.col("response_id") != "")
        if calls.is_empty():
            return rows
        related_rows = self.find_response_records(tenant, calls["response_id"].unique(), calls, cutoff)
        return pl.concat([rows, related_rows.join(rows, POINTER, "anti")])

    def find_response_records(
        self, tenant: str, response_ids: Collection[str], subject_calls: pl.DataFrame, cutoff: Cutoff | None
    ) -> pl.DataFrame:
        """Return the records that name one of `response_ids` and refer to no call outside `subject_calls`.

        Some model servers reuse response ids, and a log record may arrive before the span of its call.
        """
        references = erasure_queries.find_response_references(self._client, tenant, response_ids)
        rows = erasure_queries.load_records_by_pointer(self._client, tenant, references)
        if rows.is_empty():
            return assign_scope(rows, Scope.RELATED)
        rows = rows.with_columns(is_covered=mark_covered(self._client, tenant, rows, cutoff))
        calls = erasure_queries.load_calls(self._client, tenant, references["response_id"].unique())
        subject_keys = subject_calls["trace_id", "span_id"].unique().with_columns(is_subject_call=True)
        calls = calls.join(subject_keys, ["trace_id", "span_id"], "left").with_columns(
            pl.col("is_subject_call").fill_null(False)
        )
        references = references.join(rows.drop("response_id"), POINTER).sort("start")

        call_times = calls.select("response_id", "start", is_nearest_subject_call="is_subject_call").sort("start")
        other_calls = calls.filter(~pl.col("is_subject_call"))
        reused_ids = calls.filter(pl.col("trace_id").n_unique().over("response_id") > 1)["response_id"]
        is_long_id = pl.col("response_id").str.len_chars() >= MIN_UNIQUE_RESPONSE_ID_LENGTH
        is_unique_id = is_long_id & ~pl.col("response_id").is_in(reused_ids.implode())
        has_context = (pl.col("own_thread_id") != "") | (
            (pl.col("kind") == Kind.LOG) & ((pl.col("trace_id") != EMPTY_TRACE_ID) | (pl.col("own_user") != ""))
        )
        matches = (
            references.join(other_calls, ["response_id", "thread_id"], "anti", maintain_order="left")
            .join_asof(call_times, on="start", by="response_id", strategy="nearest", check_sortedness=False)
            .filter(
                pl.col("is_nearest_subject_call").fill_null(True),
                pl.col("is_covered") | pl.col("is_evaluation"),
                is_unique_id | ~has_context,
            )
        )
        rows = rows.join(matches, POINTER, "semi")
        if spans := rows.filter("is_span")["trace_id", "span_id"].rows():
            resends = erasure_queries.load_records_by_span(self._client, tenant, spans).filter(kind=Kind.SPAN)
            rows = pl.concat([rows.drop("is_covered"), resends]).unique(POINTER)
        return assign_scope(rows, Scope.RELATED)


def _select_rows(graph: RecordGraph, row_mask: Array, scope: Scope) -> pl.DataFrame:
    return assign_scope(graph.rows.filter(row_mask, _IS_COVERED_RECORD), scope)


def _list_trace_ids(links: Collection[IdentityLink]) -> set[bytes]:
    return {bytes.fromhex(link.trace_id) for link in links if link.trace_id}
