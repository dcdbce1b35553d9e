"""Finds the records in a shared thread that repeat the messages of the user who is being erased."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from threadledger.processors.content import quotations
from threadledger.processors.content.quotations import AuthoredMessage
from threadledger.processors.content.span_content import GENERATION_OPERATIONS, ContentParser, SpanData
from threadledger.records import packing
from threadledger.records.batch import ROW_SCHEMA
from threadledger.records.packing import Part
from threadledger.records.record import BYTES, Kind, Record, from_text
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records
from threadledger.storage.queries.records import POINTER

_ATTRIBUTE_KEY_PATTERN = re.compile(rb"\xff[^\xfe]*\xfe.")

type _Call = tuple[list[Record], ContentParser]


def find_quoting_records(client: ClickHouseClient, user_rows: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `candidates` whose content repeats a message in `user_rows` of the same thread."""
    matches = [candidates.clear()]
    candidates_by_thread = candidates.filter("has_content").partition_by("thread_id", as_dict=True)
    for thread_key, user_thread_rows in user_rows.filter("has_content").partition_by("thread_id", as_dict=True).items():
        if (thread_rows := candidates_by_thread.get(thread_key)) is None:
            continue
        other_calls = _load_calls(client, thread_rows.filter("is_other_user"))
        if phrases := _build_phrases(_load_calls(client, user_thread_rows), other_calls):
            matches += [
                thread_rows.join(pointers, POINTER, "semi")
                for pointers in _search_content(client, thread_rows, phrases)
            ]
    return pl.concat(matches)


def mark_quoting_records(user_records: Sequence[Record], candidates: Sequence[Record]) -> list[bool]:
    """Return whether each of `candidates` repeats a message in `user_records`. Neither needs to be stored."""
    phrases = _build_phrases(map(_parse_call, user_records), map(_parse_call, candidates))
    if not phrases:
        return [False] * len(candidates)
    texts = [quotations.normalize_text(" ".join(map(str, record.attributes.values()))) for record in candidates]
    return pl.Series(texts, dtype=pl.String).str.contains_any(phrases).to_list()


def _parse_call(record: Record) -> _Call:
    return [record], ContentParser(GENERATION_OPERATIONS[0], [SpanData.from_records([record])])


def _build_phrases(user_calls: Iterable[_Call], other_calls: Iterable[_Call]) -> list[str]:
    messages, instructions = _extract_messages(user_calls)
    last_messages = [message for message in _extract_messages(other_calls)[0] if message.is_last]
    return list(quotations.build_search_phrases(messages, last_messages, instructions))


def _extract_messages(calls: Iterable[_Call]) -> tuple[list[AuthoredMessage], set[str]]:
    """Return the first occurrence of each new user message, and the system prompt of the earliest call with one."""
    messages: dict[tuple[str, bool], AuthoredMessage] = {}
    earliest_prompt: tuple[int, set[str]] | None = None
    for call_records, content in calls:
        first_record = call_records[0]
        for index, text in enumerate(quotations.extract_new_messages(content)):
            message = AuthoredMessage(
                text, index == 0, first_record.start, max(first_record.start, first_record.end), first_record.received
            )
            if message.start < messages.setdefault((text, message.is_last), message).start:
                messages[text, message.is_last] = message
            # A later system prompt may contain the user's earlier messages as a memory.
            if (earliest_prompt is None or first_record.start < earliest_prompt[0]) and content.system_instructions:
                earliest_prompt = (
                    first_record.start,
                    {str(part.get("content", "")) for part in content.system_instructions},
                )
    return list(messages.values()), earliest_prompt[1] if earliest_prompt else set()


def _load_calls(client: ClickHouseClient, rows: pl.DataFrame) -> Iterator[_Call]:
    """Yield each span with its log records, in bounded memory."""
    operations = {
        (row["log_id"], row["seq"]): row["operation"] for row in rows.filter(kind=Kind.SPAN).iter_rows(named=True)
    }
    for packed in records.iter_packed_at(client, rows[POINTER], records.COLUMNS_WITHOUT_PROOF):
        logs_by_span = defaultdict(list)
        for record in packing.unpack_batch(packed).to_records():
            if record.kind == Kind.SPAN:
                yield [record], ContentParser(operations[record.log_id, record.seq], [SpanData.from_records([record])])
            elif record.kind == Kind.LOG:
                logs_by_span[record.trace_id, record.span_id or record.seq].append(record)
        for logs in logs_by_span.values():
            yield logs, ContentParser(GENERATION_OPERATIONS[0], [SpanData.from_records(logs)])


def _search_content(client: ClickHouseClient, rows: pl.DataFrame, phrases: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the pointers of the records whose content contains one of `phrases`."""
    for packed in records.iter_packed_at(client, rows[POINTER], [*ROW_SCHEMA.names, Part.CONTENT.column]):
        texts = [quotations.normalize_text(_decode_content(part)) for part in packed[Part.CONTENT.column].to_pylist()]
        pointers = pl.DataFrame(packed.select(POINTER)).cast({"log_id": pl.String})
        yield pointers.filter(pl.Series(texts, dtype=pl.String).str.contains_any(phrases))


def _decode_content(part: bytes) -> str:
    """Return the values of a packed content part, with those of type bytes decoded."""
    values = zip(_ATTRIBUTE_KEY_PATTERN.findall(part), _ATTRIBUTE_KEY_PATTERN.split(part)[1:], strict=True)
    decoded = (from_text(key[-1], value.decode()) if key[-1] == BYTES else value for key, value in values)
    return " ".join(value.decode(errors="replace") if isinstance(value, bytes) else value for value in decoded)
