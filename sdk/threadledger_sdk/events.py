"""The events of docs/checkpoint-events.md, and their encoding as OTLP logs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

CHECKPOINTED = "gen_ai.agent.checkpointed"
PAUSED = "gen_ai.agent.paused"
RESUMED = "gen_ai.agent.resumed"
TASK_ENDED = "threadledger.task.ended"

THREAD_ID = "gen_ai.conversation.id"
CHECKPOINT_ID = "gen_ai.agent.checkpoint.id"
NAMESPACE = "threadledger.checkpoint.ns"
TASK_ID = "threadledger.task.id"
NODE = "threadledger.task.node"
PAUSE_ID = "threadledger.pause.id"

DECISIONS = ("approve", "edit", "reject", "respond")
MAX_VALUE_CHARS = 8 << 20  # well below the server's request size limit

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)

Attributes = dict[str, str | int | bool | None]


class Event(NamedTuple):
    name: str
    time_ns: int
    attributes: Attributes


def to_json(value: object) -> str:
    return _JSON_ENCODER.encode(value)


def build_channel_attributes(serialized_channels: Mapping[str, bytes]) -> Attributes:
    entries = [  # formatted directly: the JSON encoder's overhead exceeds the cost of the digests
        f'{{"name":{to_json(name)},"digest":"{hashlib.sha256(data).hexdigest()[:32]}","size":{len(data)}}}'
        for name, data in sorted(serialized_channels.items())
    ]
    channels = f"[{','.join(entries)}]"
    return {
        "threadledger.checkpoint.channels": channels,
        "threadledger.checkpoint.digest": hashlib.sha256(channels.encode(errors="replace")).hexdigest(),
        "threadledger.checkpoint.size": sum(map(len, serialized_channels.values())),
    }


def build_values_attributes(values_json: str) -> Attributes:
    """Return no attributes if `values_json` exceeds `MAX_VALUE_CHARS`, so that its checkpoint is still delivered."""
    is_within_limit = len(values_json) <= MAX_VALUE_CHARS
    return (
        {"threadledger.checkpoint.values": values_json, "threadledger.checkpoint.has_values": True}
        if is_within_limit
        else {}
    )


def encode_events(events: Iterable[Event]) -> bytes:
    """Serialize `events` as an OTLP logs request, omitting attributes that are None or empty."""
    request = ExportLogsServiceRequest()
    scope = request.resource_logs.add().scope_logs.add()
    scope.scope.name = "threadledger-sdk"
    for name, time_ns, attributes in events:
        add_attribute = scope.log_records.add(event_name=name, time_unix_nano=time_ns).attributes.add
        for key, value in attributes.items():
            if value is None or value == "":
                continue
            attribute = add_attribute()
            attribute.key = key
            if isinstance(value, str):
                text = value[:MAX_VALUE_CHARS]
                attribute.value.string_value = text if text.isascii() else text.encode(errors="replace").decode()
            elif isinstance(value, bool):
                attribute.value.bool_value = value
            else:
                attribute.value.int_value = value
    return request.SerializeToString()
