"""The receipt of an erasure: what it removes, what stays in the store, and which copies exist elsewhere."""

from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

import polars as pl
from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.erasure.selection import HAS_ERASABLE_PART, Scope
from threadledger.pipeline.audit_log import AuditLog
from threadledger.records.attested.exports import BackupTaken, DataExported, EvidenceExported
from threadledger.records.packing import ERASABLE_PARTS, Part
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import deletions as deletion_queries
from threadledger.storage.queries import erasure as erasure_queries
from threadledger.storage.queries.records import POINTER

_ALWAYS_RETAINED = (
    "Thread, trace and span ids, times, names of spans, tools, agents and models, numbers, usage and cost, and"
    " resource attributes such as host names, with any personal data that a sender put into them.",
    "Findings and policy verdicts, and who approved or administered something, in the records of their acts.",
    "Whatever happens after the erasure, including any history that the agent repeats in a new call.",
)


class Receipt(BaseModel):
    id: str | None = Field(description="The id of the attested erasure. Null for a dry run")
    dry_run: bool
    threads: list[str]
    records: int = Field(description="Records that lose content or identifiers")
    records_by_reason: dict[Scope, int] = Field(
        description="`thread`: in a thread that is erased entirely. `own_turn`: the user's, in a shared thread."
        " `quotation`: another user's, and repeats the user's words. `related`: elsewhere, and names the user or an"
        " erased response. `review`: names the user as its reviewer"
    )
    bytes: int
    shared_threads: list[str] = Field(description="Those of `threads` in which other users' turns are retained")
    held_threads: dict[str, str] = Field(description="Threads with records under a legal hold, and its id")
    remains: list[str] = Field(description="The data that this store retains")
    out_of_reach: list[str] = Field(description="Copies that this store cannot erase")


class ReceiptBuilder:
    def __init__(self, client: ClickHouseClient, audit_log: AuditLog, forward_url: str | None) -> None:
        self._client, self._audit_log, self._forward_url = client, audit_log, forward_url

    def build_receipt(
        self, tenant: str, rows: pl.DataFrame, shared_threads: Collection[str], user_variants: Collection[str]
    ) -> Receipt:
        """Return the receipt of a dry run over `rows`, which have the columns `scope` and `hold`."""
        held_rows = rows.drop_nulls("hold").filter(pl.col("thread_id") != "")
        held_threads = dict(held_rows["thread_id", "hold"].sort("thread_id", "hold").rows())
        rows = rows.filter(pl.col("hold").is_null())
        threads = sorted(rows.filter(pl.col("scope").is_in([Scope.THREAD, Scope.TURN]))["thread_id"].unique())
        rows = rows.filter(HAS_ERASABLE_PART)
        rows = rows.join(erasure_queries.load_part_sizes(self._client, rows), POINTER)
        byte_count = sum(rows.filter(_loses_part(part))[f"{part.column}_bytes"].sum() for part in ERASABLE_PARTS)
        shared_threads = sorted(set(shared_threads) & set(threads))
        retained = list(_ALWAYS_RETAINED)
        if shared_threads:
            retained.append(
                f"In {len(shared_threads)} shared threads, the turns that neither name the user nor repeat their words."
            )
        if review_count := rows.filter(scope=Scope.REVIEW).height:
            retained.append(
                f"The decisions and comments of {review_count} reviews that the user gave in other threads."
            )
        if user_variants:
            retained += self._describe_mentions(tenant, rows, user_variants)
        return Receipt(
            id=None,
            dry_run=True,
            threads=threads,
            records=rows.height,
            records_by_reason=dict(rows["scope"].value_counts().sort("scope").rows()),
            bytes=int(byte_count),
            shared_threads=shared_threads,
            held_threads=held_threads,
            remains=retained,
            out_of_reach=list(self._describe_external_copies(tenant, {*threads, *held_threads})),
        )

    def _describe_mentions(self, tenant: str, rows: pl.DataFrame, user_variants: Collection[str]) -> Iterator[str]:
        """Describe the records that will still contain one of `user_variants` once `rows` are erased."""
        mentions = erasure_queries.find_mentions(self._client, tenant, user_variants)
        mentions = mentions.join(rows[[*POINTER, "scope"]], POINTER, "left")
        in_retained_content = pl.col("in_content") & _loses_part(Part.CONTENT).ne_missing(True)
        in_retained_identifier = pl.col("in_personal") & _loses_part(Part.PERSONAL).ne_missing(True)
        for location, condition in {
            "a thread id, a name, a resource or an administrative record": pl.col("in_envelope"),
            "content that is not the user's or is under a hold": in_retained_content,
            "an identifier of someone else, of an act or under a hold": in_retained_identifier,
        }.items():
            if record_count := mentions.filter(condition).height:
                yield f"{record_count} records that still contain the text of the user's id in {location}."

    def _describe_external_copies(self, tenant: str, thread_ids: Collection[str]) -> Iterator[str]:
        records = self._audit_log.query(BackupTaken, EvidenceExported, DataExported)
        backup_times = [ns_to_datetime(record.stored.received) for record in records if isinstance(record, BackupTaken)]
        last_backup = f", the last at {backup_times[-1]:%Y-%m-%d %H:%M} UTC" if backup_times else ""
        yield f"Backups: {len(backup_times)} taken by threadledger{last_backup}, and any of the disk or of ClickHouse."

        records = [record for record in records if record.tenant == tenant]
        actors = [
            record.actor
            for record in records
            if isinstance(record, EvidenceExported) and record.thread_id in thread_ids
        ]
        actor_list = f", by {', '.join(sorted(set(actors)))}" if actors else ""
        yield f"Evidence files: {len(actors)} made of these threads{actor_list}."
        yield f"Exports: {sum(isinstance(record, DataExported) for record in records)} made in this tenant."

        location = f" at {hostname}" if (hostname := urlsplit(self._forward_url or "").hostname) else ""
        yield (
            f"Forwarded copies{location}, webhook messages,"
            " and what the agent, its checkpointer and any collector keep."
        )
        if not self._client.is_embedded:
            yield "The ClickHouse server's own logs, which may quote what people searched for."
        if part_count := deletion_queries.count_detached_parts(self._client):
            yield f"{part_count} corrupt parts that ClickHouse has detached. See its table system.detached_parts."


def _loses_part(part: Part) -> pl.Expr:
    return pl.col("scope").is_in([scope.value for scope in Scope if part in scope.parts])
