"""Selects the records of a set-aside file that an erasure covers.

A record that was never stored has no derived row, so its thread and its user are resolved here, along its trace.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from threadledger.governance.erasure import quoting_records
from threadledger.governance.erasure.erasure_index import ErasureContext, ErasureIndex
from threadledger.governance.erasure.identity_links import REVIEWER_KEY, THREAD_KEY
from threadledger.governance.erasure.subjects import MIN_UNIQUE_RESPONSE_ID_LENGTH, SubjectSelector
from threadledger.records.attested.erasure import Erasure
from threadledger.records.packing import Part
from threadledger.records.record import Kind, Record

_MAX_ID_LENGTH = 1024

type _Identity = tuple[str, str]
"""An attribute key, and the digest of the user id under it."""


@dataclass
class _TraceMember:
    """A record of the file, or a stored span or identity link of the same trace."""

    span_id: str
    parent_span_id: str
    is_span: bool
    names_thread: bool = False
    in_erased_thread: bool = False
    """Whether an erasure by thread id covers it."""
    in_user_thread: bool = False
    """Whether it names a thread that was erased with its user, whom the store knew as the thread's only one."""
    identities: set[_Identity] = field(default_factory=set)
    erased_identities: set[_Identity] = field(default_factory=set)


def list_id_values(record: Record) -> set[tuple[str, str]]:
    """Return the key and the text of each attribute and resource attribute that could be an id."""
    attributes = (*record.attributes.items(), *record.source.get("resource", {}).items())
    texts = ((key, str(value)) for key, value in attributes if isinstance(value, str | int))
    return {(key, text) for key, text in texts if 0 < len(text) <= _MAX_ID_LENGTH}


class SetAsideSelector:
    def __init__(self, selector: SubjectSelector, index: ErasureIndex) -> None:
        self._selector, self._index = selector, index
        self._tombstones_by_trace: dict[tuple[str, str], dict[str, Erasure]] = defaultdict(dict)
        for erasure in index.erasures:
            for trace_id, span_ids in (erasure.spans or {}).items():
                tombstones = self._tombstones_by_trace[erasure.tenant, trace_id]
                tombstones |= {
                    span_id: erasure
                    for span_id in span_ids
                    if _lists_subject_spans(erasure) or span_id not in tombstones
                }

    def select_indices(self, records: Sequence[Record]) -> set[int]:
        """Return the indices of the `records` that belong to an erased thread or user, or repeat that user's words."""
        indices_by_trace = defaultdict(list)
        for index, record in enumerate(records):
            indices_by_trace[record.tenant, record.trace_id, 0 if record.trace_id else index].append(index)
        selected_indices = {index for index, record in enumerate(records) if self._repeats_erased_id(record)}
        user_indices: defaultdict[str, list[int]] = defaultdict(list)
        other_indices: defaultdict[str, list[int]] = defaultdict(list)
        for (tenant, trace_id, _), indices in indices_by_trace.items():
            members = [self._parse_record(records[index]) for index in indices]
            tombstones = self._tombstones_by_trace.get((tenant, trace_id), {})
            if not (tombstones or any(map(_names_erased_subject, members))):
                continue
            members += self._load_stored_members(tenant, trace_id) if trace_id else []
            thread_span_ids, user_span_ids = self._split_tombstones(tombstones)
            masks = _mark_erased_threads(members, thread_span_ids), _mark_erased_users(members, user_span_ids)
            for index, in_erased_thread, is_erased_user in zip(indices, *masks, strict=False):
                if in_erased_thread or is_erased_user:
                    selected_indices.add(index)
                (user_indices if is_erased_user else other_indices)[tenant].append(index)
        for tenant, indices in user_indices.items():
            candidates = other_indices[tenant]
            mask = quoting_records.mark_quoting_records(
                [records[index] for index in indices], [records[index] for index in candidates]
            )
            selected_indices.update(index for index, is_quoting in zip(candidates, mask, strict=True) if is_quoting)
        return selected_indices

    def _repeats_erased_id(self, record: Record) -> bool:
        """Return whether `record` has a tombstone, or names an erased response id that is too long to be reused."""
        erasure = self._tombstones_by_trace.get((record.tenant, record.trace_id), {}).get(record.span_id)
        if erasure and (record.kind == Kind.SPAN or Part.PERSONAL.column in erasure.removes):
            return True
        return any(
            len(text) >= MIN_UNIQUE_RESPONSE_ID_LENGTH and (record.tenant, text) in self._index.contexts_by_response
            for _, text in list_id_values(record)
        )

    def _split_tombstones(self, tombstones: Mapping[str, Erasure]) -> tuple[set[str], set[str]]:
        """Return the span ids that were erased with a thread, and with a user."""
        thread_span_ids, user_span_ids = set[str](), set[str]()
        for span_id, erasure in tombstones.items():
            if _lists_subject_spans(erasure):
                (user_span_ids if self._index.get_context(erasure).is_user_erasure else thread_span_ids).add(span_id)
        return thread_span_ids, user_span_ids

    def _parse_record(self, record: Record) -> _TraceMember:
        start_ns = min(record.start or record.end, record.received)  # the sender's clock may be ahead

        def is_covered_by(context: ErasureContext | None) -> bool:
            return context is not None and start_ns <= context.cutoff.time_ns

        index, thread_keys, user_keys = self._index, self._selector.thread_keys, self._selector.user_keys
        member = _TraceMember(record.span_id, record.parent_span_id, record.kind == Kind.SPAN)
        for key, text in list_id_values(record):
            member.names_thread |= key in thread_keys
            member.in_erased_thread |= is_covered_by(index.contexts_by_requested_thread.get((record.tenant, text)))
            if (context := index.contexts_by_thread.get((record.tenant, text))) and context.is_user_erasure:
                member.in_user_thread |= is_covered_by(context)
            if is_covered_by(index.find_user_context(record.tenant, text)):
                member.erased_identities.add((key, index.compute_user_digest(record.tenant, text)))
            elif key in user_keys:
                member.identities.add((key, index.compute_user_digest(record.tenant, text)))
        return member

    def _load_stored_members(self, tenant: str, trace_id: str) -> list[_TraceMember]:
        graph = self._selector.load_thread_graph(tenant, (), [bytes.fromhex(trace_id)])
        spans = graph.rows.filter("is_span", trace_id=bytes.fromhex(trace_id))
        span_rows = spans["row", "span_id", "parent_span_id", "own_thread_id"].iter_rows()
        members_by_row = {
            row: _TraceMember(f"{span_id:016x}", f"{parent_span_id:016x}", is_span=True, names_thread=bool(thread_id))
            for row, span_id, parent_span_id, thread_id in span_rows
        }
        identities = graph.identities.filter(~pl.col("key").is_in([THREAD_KEY, REVIEWER_KEY]))
        user_keys = self._selector.user_keys
        for row, key, digest in identities.join(spans, "row", "semi").iter_rows():
            if digest in self._index.contexts_by_user_digest:
                members_by_row[row].erased_identities.add((key, digest))
            elif key in user_keys:
                members_by_row[row].identities.add((key, digest))
        return list(members_by_row.values())


def _lists_subject_spans(erasure: Erasure) -> bool:
    """Return whether its spans are the subject's, as opposed to quotations or related records such as evaluations."""
    return Part.PERSONAL.column in erasure.removes and (erasure.logs is not None or erasure.before_ns is not None)


def _names_erased_subject(member: _TraceMember) -> bool:
    return member.in_erased_thread or member.in_user_thread or bool(member.erased_identities)


def _mark_erased_threads(members: Sequence[_TraceMember], erased_span_ids: set[str]) -> list[bool]:
    """Mark the members of erased threads, with their descendants, or the entire trace if it names no other thread."""
    seed_ids = erased_span_ids | {member.span_id for member in members if member.is_span and member.in_erased_thread}
    inherited = _propagate_to_descendants(members, dict.fromkeys(seed_ids, True))
    mask = [member.in_erased_thread or member.span_id in inherited for member in members]
    names_other_thread = any(
        member.names_thread and not is_marked for member, is_marked in zip(members, mask, strict=True)
    )
    return [True] * len(members) if (seed_ids or any(mask)) and not names_other_thread else mask


def _mark_erased_users(members: Sequence[_TraceMember], erased_span_ids: set[str]) -> list[bool]:
    """Mark each member by the user that it or its nearest ancestor names, or else by the only user of the trace."""
    if not (erased_span_ids or any(member.in_user_thread or member.erased_identities for member in members)):
        return [False] * len(members)
    other_identities = _find_other_identities(members)
    owners = [
        True if member.erased_identities else False if member.identities & other_identities else None
        for member in members
    ]
    owners_by_span = dict.fromkeys(erased_span_ids, True)
    for member, owner in sorted(zip(members, owners, strict=True), key=lambda pair: pair[0].is_span):
        if owner is not None and member.span_id:  # a span's identifiers take precedence over its log records'
            owners_by_span[member.span_id] = owner
    inherited = _propagate_to_descendants(members, owners_by_span)
    return [
        inherited.get(member.span_id, not other_identities) if owner is None else owner
        for member, owner in zip(members, owners, strict=True)
    ]


def _find_other_identities(members: Collection[_TraceMember]) -> set[_Identity]:
    """Return the identities of other users. As in `UserAttribution`, they exclude the erased user's aliases."""
    identities = {identity for member in members for identity in member.identities}
    erased_keys = {key for member in members for key, _ in member.erased_identities}
    alias_digests = {digest for member in members if member.erased_identities for _, digest in member.identities}
    digests_by_key = defaultdict(set)
    for key, digest in identities:
        digests_by_key[key].add(digest)
    for key, digests in digests_by_key.items():
        if erased_keys and key not in erased_keys and len(digests) == 1:
            alias_digests |= digests
    return {(key, digest) for key, digest in identities if digest not in alias_digests}


def _propagate_to_descendants(members: Collection[_TraceMember], values_by_span: Mapping[str, bool]) -> dict[str, bool]:
    """Return `values_by_span`, extended to each span with the value of its nearest ancestor that has one."""
    children_by_parent = defaultdict(list)
    for member in members:
        if member.is_span:
            children_by_parent[member.parent_span_id].append(member.span_id)
    values, stack = dict(values_by_span), list(values_by_span)
    while stack:
        parent_id = stack.pop()
        for span_id in children_by_parent[parent_id]:
            if span_id not in values:
                values[span_id] = values[parent_id]
                stack.append(span_id)
    return values
