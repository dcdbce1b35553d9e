"""Links users to threads and spans after the records that named them have lost their identifiers or expired.

A link contains a user only as a keyed digest, and a thread id only as a hash.
"""

import hashlib
import hmac
import re
from collections.abc import Collection, Iterator
from itertools import batched
from typing import NamedTuple

import orjson
import polars as pl

from threadledger.processors.content import evaluations
from threadledger.records.attested.erasure import IdentityLinks
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.packing import FIELD_DELIMITER, PERSONAL_RESOURCE, VALUE_DELIMITER
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries

THREAD_KEY = "@thread"
"""In `IdentityLink.identities`, the hash of the thread id that the span itself named."""
OWN_USER_KEY = "@user"
"""A user attribute that was declared after the record was stored, and so is not in its personal part."""
REVIEWER_KEY = "threadledger.review.reviewer"

_MAX_LINKS_PER_RECORD = 2_000
# Many users share a role or a process. The approval gate needs a voter's names to prevent duplicate votes.
_NON_IDENTIFYING_KEY_PATTERN = re.compile(r"names|user_digest|process\..*|.*\.(roles?|scope)")


class IdentityLink(NamedTuple):
    """Ids are hex. Those of the span are empty in a link to a thread alone."""

    thread_hash: str
    trace_id: str
    span_id: str
    parent_span_id: str
    identities: tuple[tuple[str, str], ...]
    """Pairs of an attribute key and the digest of its value."""


def normalize_user(user: str) -> str:
    """E-mail addresses are case-insensitive. Other ids are compared exactly."""
    return user.strip().lower() if "@" in user else user


def compute_user_digest(digest_key: bytes, tenant: str, user: str) -> str:
    return hmac.digest(digest_key, f"erased user\0{tenant}\0{normalize_user(user)}".encode(), "sha256").hex()


def hash_thread_id(thread_id: str) -> str:
    """Return the value that `resolve_thread_hashes` computes in SQL."""
    return hashlib.sha256(thread_id.encode()).hexdigest()[:32]


def parse_identifiers(personal: bytes) -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each attribute in a personal part that identifies someone."""
    for field in personal.split(FIELD_DELIMITER)[1:]:
        key, _, value = (token.decode(errors="replace") for token in field.partition(VALUE_DELIMITER))
        values = orjson.loads(value[1:]) if key == PERSONAL_RESOURCE else {key: value[1:]}
        yield from (
            (name, str(text)) for name, text in values.items() if not _NON_IDENTIFYING_KEY_PATTERN.fullmatch(name)
        )


def extract_identities(digest_key: bytes, tenant: str, personal: bytes, own_user: str = "") -> list[tuple[str, str]]:
    """Return the key and the digest of each of a record's identifiers."""
    pairs = list(parse_identifiers(personal))
    if own_user and all(value != own_user for _, value in pairs):
        pairs.append((OWN_USER_KEY, own_user))
    return [(key, compute_user_digest(digest_key, tenant, value)) for key, value in pairs if value]


def build_links(digest_key: bytes, tenant: str, rows: pl.DataFrame, trace_ids: Collection[bytes]) -> set[IdentityLink]:
    """Return the links that replace `rows`: to their spans within `trace_ids`, and elsewhere to their threads alone."""
    has_span = pl.col("trace_id").is_in(list(set(trace_ids) - {EMPTY_TRACE_ID}))
    distinct_rows = (
        rows.filter(pl.col("thread_id") != "", pl.col("name") != evaluations.EVENT_NAME)
        .select(
            "thread_id",
            pl.when(has_span).then(pl.col("trace_id", "span_id", "parent_span_id")),
            "personal",
            "own_user",
            own_thread_id=pl.when(has_span & pl.col("is_span")).then("own_thread_id"),
        )
        .unique()
    )
    identities_by_part = {
        part: [pair for pair in extract_identities(digest_key, tenant, *part) if pair[0] != REVIEWER_KEY]
        for part in distinct_rows["personal", "own_user"].unique().iter_rows()
    }
    links = set()
    for thread_id, trace_id, span_id, parent_span_id, personal, own_user, own_thread_id in distinct_rows.iter_rows():
        named_thread = [(THREAD_KEY, hash_thread_id(own_thread_id))] if own_thread_id else []
        if identities := (*identities_by_part[personal, own_user], *named_thread):
            ids = (trace_id.hex(), f"{span_id:016x}", f"{parent_span_id:016x}") if trace_id else ("", "", "")
            links.add(IdentityLink._make((hash_thread_id(thread_id), *ids, identities)))
    return links


def build_records(tenant: str, links: Collection[IdentityLink]) -> Iterator[IdentityLinks]:
    for chunk in batched(sorted(links), _MAX_LINKS_PER_RECORD, strict=False):
        yield IdentityLinks(tenant=tenant, links=[(*link,) for link in chunk])


def load_links(client: ClickHouseClient, tenant: str, search_keys: Collection[str]) -> list[IdentityLink]:
    """Return the links that contain one of `search_keys`: a user digest, a thread hash or a trace id in hex."""
    documents = map(orjson.loads, erasure_queries.find_identity_links(client, tenant, search_keys))
    return [IdentityLink._make((*ids, tuple(map(tuple, identities)))) for *ids, identities in documents]
