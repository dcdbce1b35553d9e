"""The context of a model call: its documents and memories, and the share of each kind of input."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

from threadledger.processors.content.matching import Link, build_link
from threadledger.processors.content.messages import MessagePart
from threadledger.processors.content.span_content import (
    RETRIEVAL_OPERATIONS,
    ContentParser,
    Document,
    find_last_request,
)
from threadledger.processors.content.timeline import Step, Timeline, TimelineSpan
from threadledger.processors.dialects.values import collect_texts, to_number, to_text

InputKind = Literal["instructions", "tool_definitions", "history", "request", "tool_results", "retrieval"]
INPUT_KINDS: tuple[InputKind, ...] = (
    "instructions",
    "tool_definitions",
    "history",
    "request",
    "tool_results",
    "retrieval",
)
MAX_RETRIEVALS = 50
_SAMPLE_LENGTH = 120  # characters of a document that must be in the prompt; applications truncate documents
_MIN_ID_LENGTH = 6  # a shorter id, such as "7", occurs in unrelated text


class Share(BaseModel):
    kind: InputKind
    share: float
    tokens: int | None


class ContextDocument(Document):
    """`in_prompt` is null if the prompt or the document's text was not recorded."""

    retrieved_by: Step
    in_prompt: bool | None
    link: Link


class Context(BaseModel):
    trace_id: str
    span_id: str
    input_tokens: int
    estimated: bool
    shares: list[Share]
    documents: list[ContextDocument]


def list_prior_retrievals(timeline: Timeline, call: TimelineSpan) -> list[TimelineSpan]:
    return [span for span in timeline.spans if span.operation in RETRIEVAL_OPERATIONS and span.start <= call.start][
        -MAX_RETRIEVALS:
    ]


def build_context(timeline: Timeline, call: TimelineSpan) -> Context:
    timeline.prefetch([call, *list_prior_retrievals(timeline, call)])
    content = timeline.get_content(call)
    texts = _collect_input_texts(content)
    documents = _collect_documents(timeline, call, [text for _, text in texts])
    reported_tokens = _read_reported_tokens(content)
    sizes = reported_tokens or _measure_sizes(texts, documents)
    total = sizes.total()
    scale = 1 if reported_tokens else call.input_tokens / (total or 1)
    return Context(
        trace_id=call.trace_id,
        span_id=call.span_id,
        input_tokens=call.input_tokens,
        estimated=not reported_tokens,
        shares=[
            Share(kind=kind, share=round(sizes[kind] / total, 4), tokens=round(sizes[kind] * scale) if scale else None)
            for kind in (INPUT_KINDS if total and (reported_tokens or content.has_input) else ())
        ],
        documents=documents,
    )


def _read_reported_tokens(content: ContentParser) -> Counter[InputKind]:
    tokens_by_kind = {
        kind: to_number(content.get_attribute(f"threadledger.context.{kind}_tokens")) for kind in INPUT_KINDS
    }
    return Counter({kind: int(tokens) for kind, tokens in tokens_by_kind.items() if tokens and 0 < tokens < 2**53})


def _collect_input_texts(content: ContentParser) -> list[tuple[InputKind, str]]:
    request = find_last_request(reversed(content.input_messages))
    texts: list[tuple[InputKind, str]] = [
        ("instructions", _extract_part_text(part)) for part in content.system_instructions
    ]
    texts += [("tool_definitions", to_text(tool)) for tool in content.tool_definitions]
    for message in content.input_messages:
        kind: InputKind = (
            "request" if message is request else "instructions" if message["role"] == "system" else "history"
        )
        texts += [
            ("tool_results" if "response" in part else kind, _extract_part_text(part)) for part in message["parts"]
        ]
    return texts


def _extract_part_text(part: MessagePart) -> str:
    if part["type"] == "blob":  # the base64 length does not predict the token count
        return ""
    return _collapse_whitespace(
        " ".join(collect_texts([part.get("content"), part.get("arguments"), part.get("response")]))
    )


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _build_sample(document: Document) -> str:
    return _collapse_whitespace(" ".join(collect_texts(document.content)))[:_SAMPLE_LENGTH]


def _collect_documents(timeline: Timeline, call: TimelineSpan, texts: list[str]) -> list[ContextDocument]:
    """Return the documents retrieved earlier in the trace, and those of earlier traces that are in the prompt."""
    content, prompt = timeline.get_content(call), "\n".join(texts)
    documents: dict[tuple[str, str], ContextDocument] = {}
    for source in (*list_prior_retrievals(timeline, call), call):
        for document in timeline.get_content(source).documents:
            sample = _build_sample(document)
            is_present = bool(sample and sample in prompt) or (
                len(document.id) >= _MIN_ID_LENGTH and document.id in prompt
            )
            if is_present or source.trace_id == call.trace_id:
                is_checkable = bool(sample) and content.has_input and not content.is_truncated
                documents[document.kind, document.id or sample] = ContextDocument(
                    **dict(document),
                    retrieved_by=Step(**source.get_step_fields()),
                    in_prompt=True if is_present or source is call else False if is_checkable else None,
                    link=build_link("content" if is_present else "self" if source is call else "time"),
                )
    return list(documents.values())


def _measure_sizes(texts: list[tuple[InputKind, str]], documents: list[ContextDocument]) -> Counter[InputKind]:
    """Count the characters of each input kind. A document counts as retrieval in any part of the prompt."""
    included_samples = [
        (sample, len(document.content))
        for document in documents
        if document.in_prompt and (sample := _build_sample(document))
    ]
    sizes: Counter[InputKind] = Counter()
    for kind, text in texts:
        retrieved_length = min(len(text), sum(length for sample, length in included_samples if sample in text))
        sizes["retrieval"] += retrieved_length
        sizes[kind] += len(text) - retrieved_length
    return sizes
