"""The order in which records arrived, independent of steps of the wall clock.

Within one log it is the sequence number. Across logs it is `received`, corrected by link records: a server whose clock
is behind a record of another log attests a link before it appends anything else.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from threadledger.common.timestamps import datetime_to_ns
from threadledger.records.attested import registry
from threadledger.records.attested.log import LogLinked, StoreRestored
from threadledger.records.record import Record

LINK_MARGIN_NS = 10**6  # the logical time of a record can exceed the highest `received` by 1 ns per record

type Arrival = tuple[str, int, int]
"""The `log_id`, `seq` and `received` of a record."""


@dataclass(frozen=True)
class Link:
    """The records of `log_id` from `seq` on follow those below `end_seqs`, and sort no earlier than `min_time_ns`."""

    log_id: str
    seq: int
    min_time_ns: int
    end_seqs: dict[str, int]


@dataclass(frozen=True)
class Position:
    """The records that are known to precede or follow one record, by log id. Other logs are unordered."""

    preceding_end_seqs: dict[str, int]
    following_start_seqs: dict[str, int]


@dataclass(frozen=True)
class LogOrder:
    links: tuple[Link, ...] = ()

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> LogOrder:
        links: list[Link] = []
        for record in sorted(
            (record for record in records if record.name in registry.LINK_NAMES), key=lambda record: record.seq
        ):
            if record.name == LogLinked.NAME:
                linked = LogLinked.from_record(record)
                links.append(Link(record.log_id, record.seq, linked.min_time_ns, linked.end_seqs))
            elif all(link.log_id != record.log_id for link in links):
                # In a store from before link records, the restore record shows that the new log follows the backup.
                restored = StoreRestored.from_record(record)
                backup_time_ns = datetime_to_ns(datetime.fromisoformat(restored.backup_time))
                if record.received < backup_time_ns:
                    links.append(Link(record.log_id, record.seq, backup_time_ns + LINK_MARGIN_NS, restored.log_sizes))
        return cls(tuple(links))

    def get_link(self, log_id: str, seq: int) -> Link:
        """Return the last link of `log_id` at or before `seq`, or an empty link."""
        links = (link for link in reversed(self.links) if link.log_id == log_id and link.seq <= seq)
        return next(links, Link(log_id, 0, 0, {}))

    def get_position(self, log_id: str, seq: int) -> Position:
        following = {link.log_id: link.seq for link in reversed(self.links) if link.end_seqs.get(log_id, 0) > seq}
        return Position(self.get_link(log_id, seq).end_seqs | {log_id: seq}, following | {log_id: seq})

    def compute_logical_times(self, arrivals: Sequence[Arrival]) -> list[int]:
        """Return one time per arrival that strictly increases within each log. It is `received` on a steady clock."""
        times, previous_times = [0] * len(arrivals), dict[str, int]()
        for index in sorted(range(len(arrivals)), key=arrivals.__getitem__):
            log_id, seq, received = arrivals[index]
            min_time = max(self.get_link(log_id, seq).min_time_ns, previous_times.get(log_id, -1) + 1)
            times[index] = previous_times[log_id] = max(received, min_time)
        return times

    def build_time_expression(self) -> pl.Expr:
        """Return `received`, raised to the `min_time_ns` of each row's link. It compares rows of different logs."""
        bounds = (
            pl.when(pl.col("log_id") == link.log_id, pl.col("seq") >= link.seq).then(pl.lit(link.min_time_ns, pl.Int64))
            for link in self.links
        )
        return pl.max_horizontal("received", *bounds)


UNLINKED = LogOrder()


def sort_records(records: Iterable[Record]) -> list[Record]:
    """Return `records` oldest first. They must include the `LinkRecord` records of their logs."""
    records = sorted(records, key=lambda record: record.log_id)
    arrivals = [(record.log_id, record.seq, record.received) for record in records]
    times = LogOrder.from_records(records).compute_logical_times(arrivals)
    return [records[index] for index in sorted(range(len(records)), key=times.__getitem__)]


def sort_events(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` so that those of each thread are oldest first."""
    events = events.sort("log_id", "seq", "position")
    if events["log_id"].n_unique() <= 1:
        return events
    return events.sort(pl.col("received").cum_max().over("tenant", "thread_id", "log_id"), maintain_order=True)
