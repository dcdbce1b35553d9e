"""Runs spans through field extraction, thread assignment and call counting, with no store."""

import json
import tarfile
from functools import cache
from itertools import count
from pathlib import Path

from threadledger.processors.derivation import (
    attribute_parts,
    base_columns,
    call_counting,
    span_fields,
    thread_assignment,
)
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch
from threadledger.records.record import Kind, Record

CORPUS = Path(__file__).parents[1] / "data" / "corpus"
RECORDINGS = sorted(path.name.removesuffix(".tar.xz") for path in CORPUS.glob("*.tar.xz"))
DEFAULT_MAPPING = span_fields.AttributeMapping()
SECOND_NS = 10**9
_ids = count(1)


@cache
def load_recording(name):
    """Return the spans and the expected.json of a recording."""
    with tarfile.open(CORPUS / f"{name}.tar.xz") as archive:
        files = {Path(member.name).name: archive.extractfile(member).read() for member in archive if member.isfile()}
    bodies = [
        (body, "json" if file.endswith("json") else "protobuf")
        for file, body in sorted(files.items())
        if ".traces." in file
    ]
    batch = Batch.concat([decode_request(body, "traces", encoding).batch for body, encoding in bodies])
    return batch, json.loads(files["expected.json"])


def build_span(attributes=None, *, parent=None, trace=1, time_range=(0, 100), scope="framework", **fields):
    """Build a span record. `time_range` is in seconds."""
    return Record(
        trace_id=parent.trace_id if parent else f"{trace:032x}",
        span_id=f"{next(_ids):016x}",
        parent_span_id=parent.span_id if parent else "",
        start=int(time_range[0] * SECOND_NS),
        end=int(time_range[1] * SECOND_NS),
        source={"resource": fields.pop("resource", {}), "scope": {"name": scope}},
        attributes=attributes or {},
        **fields,
    )


def _build_operation_attributes(name, usage, fields, extra_attributes):
    fields |= dict(zip(("usage.input_tokens", "usage.output_tokens"), usage or (), strict=False))
    return {f"gen_ai.{key}": value for key, value in {"operation.name": name, **fields}.items() if value} | (
        extra_attributes or {}
    )


def build_agent_span(thread="", usage=None, *, name="", extra_attributes=None, **span_options):
    return build_span(
        _build_operation_attributes(
            "invoke_agent", usage, {"conversation.id": thread, "agent.name": name}, extra_attributes
        ),
        **span_options,
    )


def build_chat_span(
    usage=(100, 10),
    *,
    response="",
    model="gpt-4o",
    operation="chat",
    extra_attributes=None,
    time_range=(1, 2),
    **span_options,
):
    fields = {"response.id": response, "request.model": model}
    return build_span(
        _build_operation_attributes(operation, usage, fields, extra_attributes), time_range=time_range, **span_options
    )


def build_tool_span(name="lookup", *, call="", extra_attributes=None, **span_options):
    return build_span(
        _build_operation_attributes("execute_tool", None, {"tool.name": name, "tool.call.id": call}, extra_attributes),
        **span_options,
    )


def extract_fields(batch, mapping=DEFAULT_MAPPING):
    return span_fields.add_span_fields(base_columns.extract_base_fields(batch), batch, mapping)


def derive_spans(spans, mapping=DEFAULT_MAPPING):
    """Return one row for each distinct span, in input order."""
    batch = attribute_parts.add_lifted_attributes(
        (spans if isinstance(spans, Batch) else Batch.from_records(spans)).filter_by_kind(Kind.SPAN)
    )
    distinct = extract_fields(batch, mapping).unique(
        ["tenant", "trace_id", "span_id"], keep="first", maintain_order=True
    )
    return call_counting.count_calls(thread_assignment.assign_threads(distinct))


def derive_span(attributes, **fields):
    return derive_spans([build_span(attributes, **fields)]).row(0, named=True)
