"""Encode records as OTLP protobuf or JSON. Decoding the result yields the same records."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

import orjson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic.alias_generators import to_camel

from threadledger.receiver.decode_result import Encoding, Signal
from threadledger.records.record import BYTES_KEY, DOUBLE_KEY, Kind, Record

SIGNALS: dict[Kind, Signal] = {Kind.SPAN: "traces", Kind.LOG: "logs"}

MessageFields = dict[str, Any]
_to_camel_case = cache(to_camel)


def encode_request(records: Sequence[Record], signal: Signal, encoding: Encoding = "protobuf") -> bytes:
    """Encode `records`, all of `signal`, as one request, in order. Omit the attributes that threadledger added."""
    if encoding == "json":
        return orjson.dumps(_JsonBuilder().build_request(records, signal))
    request_class = ExportTraceServiceRequest if signal == "traces" else ExportLogsServiceRequest
    return request_class(**_ProtobufBuilder().build_request(records, signal)).SerializeToString()


def encode_requests(records: Iterable[Record], encoding: Encoding = "protobuf") -> Iterator[tuple[Signal, bytes]]:
    """Yield one request for the spans and one for the log records, if any.

    Skip attested records, which are not OTLP.
    """
    records = list(records)
    for kind, signal in SIGNALS.items():
        if signal_records := [record for record in records if record.kind == kind]:
            yield signal, encode_request(signal_records, signal, encoding)


class _ProtobufBuilder:
    """Builds the keyword arguments of the generated protobuf classes."""

    def build_request(self, records: Sequence[Record], signal: Signal) -> MessageFields:
        field_suffix, records_field, build_record = (
            ("spans", "spans", self._build_span) if signal == "traces" else ("logs", "log_records", self._build_log)
        )
        resources = []
        for source, group in groupby(records, lambda record: record.source):
            scope = source.get("scope", {})
            scope_group = self._build_message(
                scope=self._build_message(
                    name=scope.get("name"), version=scope.get("version"), **self._build_attribute_fields(scope)
                ),
                schema_url=scope.get("schema_url"),
                **{records_field: [build_record(record) for record in group]},
            )
            resource = self._build_message(
                entity_refs=[self._build_message(**entity) for entity in source.get("entities", ())],
                **self._build_attribute_fields(source, "resource"),
            )
            resources.append(
                self._build_message(
                    resource=resource, schema_url=source.get("schema_url"), **{f"scope_{field_suffix}": [scope_group]}
                )
            )
        return self._build_message(**{f"resource_{field_suffix}": resources})

    def _build_span(self, record: Record) -> MessageFields:
        get_attribute = record.attributes.get
        return self._build_message(
            **self._build_common_fields(record),
            parent_span_id=self._encode_id(record.parent_span_id),
            trace_state=get_attribute("@trace_state"),
            name=record.name,
            kind=record.span_kind,
            start_time_unix_nano=self._encode_int64(record.start),
            end_time_unix_nano=self._encode_int64(record.end),
            status=self._build_message(code=record.status, message=get_attribute("@status.message")),
            events=[self._build_event(event) for event in get_attribute("@events", ())],
            links=[self._build_link(link) for link in get_attribute("@links", ())],
            dropped_events_count=get_attribute("@dropped", {}).get("events"),
            dropped_links_count=get_attribute("@dropped", {}).get("links"),
        )

    def _build_log(self, record: Record) -> MessageFields:
        get_attribute = record.attributes.get
        return self._build_message(
            **self._build_common_fields(record),
            event_name=record.name,
            time_unix_nano=self._encode_int64(record.start),
            observed_time_unix_nano=self._encode_int64(record.end),
            severity_number=record.span_kind,
            severity_text=get_attribute("@severity_text"),
            body=self._build_any_value(get_attribute("@body")),
        )

    def _build_common_fields(self, record: Record) -> MessageFields:
        client_attributes = {
            key.removeprefix("@"): value
            for key, value in record.attributes.items()
            if key[:1] != "@" or key[:2] == "@@"
        }
        return {
            "trace_id": self._encode_id(record.trace_id),
            "span_id": self._encode_id(record.span_id),
            "flags": record.flags,
            "attributes": self._build_key_values(client_attributes),
            "dropped_attributes_count": record.attributes.get("@dropped", {}).get("attributes"),
        }

    def _build_event(self, event: MessageFields) -> MessageFields:
        return self._build_message(
            name=event["name"], time_unix_nano=self._encode_int64(event["time"]), **self._build_attribute_fields(event)
        )

    def _build_link(self, link: MessageFields) -> MessageFields:
        ids = {name: self._encode_id(link[name]) for name in ("trace_id", "span_id")}
        state, flags = link.get("trace_state"), link.get("flags")
        return self._build_message(**ids, trace_state=state, flags=flags, **self._build_attribute_fields(link))

    def _build_attribute_fields(self, parent: MessageFields, key: str = "attributes") -> MessageFields:
        return {
            "attributes": self._build_key_values(parent.get(key, {})),
            "dropped_attributes_count": parent.get("dropped"),
        }

    def _build_key_values(self, attributes: MessageFields) -> list[MessageFields]:
        return [{"key": key, "value": self._build_any_value(value)} for key, value in attributes.items()]

    def _build_any_value(self, value: Any) -> MessageFields:
        match value:
            case str():
                return {self._encode_field_name("string_value"): value}
            case bool():
                return {self._encode_field_name("bool_value"): value}
            case int():
                return {self._encode_field_name("int_value"): self._encode_int64(value)}
            case float():
                return {self._encode_field_name("double_value"): self._encode_double(value)}
            case bytes():
                return {self._encode_field_name("bytes_value"): self._encode_bytes(value)}
            case list():
                return {
                    self._encode_field_name("array_value"): {
                        "values": [self._build_any_value(element) for element in value]
                    }
                }
            case dict() if (scalar := _unwrap_scalar(value)) is not None:
                return self._build_any_value(scalar)
            case dict():
                return {self._encode_field_name("kvlist_value"): {"values": self._build_key_values(value)}}
        return {}

    def _build_message(self, **fields: Any) -> MessageFields:
        return {self._encode_field_name(name): value for name, value in fields.items() if value}

    def _encode_field_name(self, name: str) -> str:
        return name

    def _encode_id(self, hex_id: str) -> Any:
        return bytes.fromhex(hex_id)

    def _encode_int64(self, number: int) -> Any:
        return number

    def _encode_double(self, number: float) -> Any:
        return number

    def _encode_bytes(self, data: bytes) -> Any:
        return data


class _JsonBuilder(_ProtobufBuilder):
    """Builds OTLP JSON: camelCase names, hex ids, and strings for values that a JSON number cannot represent."""

    def _encode_field_name(self, name: str) -> str:
        return _to_camel_case(name)

    def _encode_id(self, hex_id: str) -> Any:
        return hex_id

    def _encode_int64(self, number: int) -> Any:
        return str(number)

    def _encode_double(self, number: float) -> Any:
        return number if math.isfinite(number) else {"inf": "Infinity", "-inf": "-Infinity"}.get(repr(number), "NaN")

    def _encode_bytes(self, data: bytes) -> Any:
        return base64.b64encode(data).decode()


def _unwrap_scalar(value: MessageFields) -> bytes | float | None:
    """Return the bytes or non-finite float that the map `value` wraps, or None if it is an ordinary map."""
    if len(value) == 1 and value.get(DOUBLE_KEY) in ("inf", "-inf", "nan"):
        return float(value[DOUBLE_KEY])
    if len(value) == 1 and isinstance(text := value.get(BYTES_KEY), str):
        with suppress(ValueError):
            return data if base64.b64encode(data := base64.b64decode(text)).decode() == text else None
    return None
