"""Summarizes deletion records for the API, verification reports and evidence files."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.ledger.deletion_records import DeletionRecord, merge_listed
from threadledger.records.attested.base import NAME_PREFIX
from threadledger.records.record import Record


class Removal(BaseModel):
    """An erasure request, an expiry, or a range of records that was set aside, according to its sealed records."""

    kind: str
    id: str
    time: datetime
    actor: str
    reason: str
    removes: list[str]
    threads: list[str]
    records: int | None = Field(description="Null if the records may belong to other tenants")


def list_removals(
    deletions: Iterable[DeletionRecord], tenant: str | None, *, include_details: bool = True
) -> list[Removal]:
    """Return the removals that affect `tenant`, or all if it is None.

    Without `include_details`, which needs the permission `administer`, the actor and the reason are empty.
    """
    deletions_by_id = defaultdict(list)
    for deletion in deletions:
        record = deletion.record
        if tenant is None or record.tenant in (tenant, ""):
            deletions_by_id[str(record.attributes.get("erasure") or f"{record.log_id}/{record.seq}")].append(deletion)
    removals = []
    for removal_id, group in deletions_by_id.items():
        first_record = group[0].record
        record_count = sum(end - first for ranges in merge_listed(group).values() for first, end in ranges)
        removals.append(
            Removal(
                kind=first_record.name.removeprefix(NAME_PREFIX),
                id=removal_id,
                time=ns_to_datetime(first_record.received),
                actor=_get_requester(first_record) if include_details else "",
                reason=str(first_record.attributes.get("reason", "")) if include_details else "",
                removes=sorted({part for deletion in group for part in deletion.removes}),
                threads=sorted({deletion.thread_id for deletion in group} - {""}),
                records=record_count if tenant is None or first_record.tenant else None,
            )
        )
    return removals


def _get_requester(record: Record) -> str:
    """Return the actor of the original request. The server itself writes the erasures of late records."""
    return str(record.attributes.get("asked_by") or record.attributes.get("actor", "threadledger"))
