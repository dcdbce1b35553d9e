"""Decodes LangGraph's serialized values to built-in types, without unpickling, importing or constructing objects."""

import base64
from typing import Any, NamedTuple

import orjson
import ormsgpack

_MSGPACK_OPTIONS = ormsgpack.OPT_NON_STR_KEYS
_NUMPY_CODE, _SNAPSHOT_CODE, _TRANSCRIPT_CODE = (
    6,
    7,
    8,
)  # Extension codes. Lower codes contain (module, class, arguments).
_RESERVED_CODE = 127  # Replaces negative codes, such as the timestamp's, which ormsgpack reads but cannot write.
READABLE_TYPES = ("msgpack", "json", "null", "bytes", "bytearray")
Extension = ormsgpack.Ext
"""A serialized object that LangGraph would reconstruct. `unpack_extension` decodes it on demand."""


class Blob(NamedTuple):
    type: str
    data: bytes

    @classmethod
    def from_value(cls, value: object) -> Blob:
        """Serialize a result of `decode` as LangGraph does, so that digests are equal across stores."""
        if value is None:
            return cls("null", b"")
        if isinstance(value, bytes):
            return cls("bytes", value)
        return cls("msgpack", ormsgpack.packb(value, option=_MSGPACK_OPTIONS))

    def decode(self) -> Any:
        """Return the decoded value, or None if the data is pickled, encrypted or corrupt."""
        try:
            if self.type == "msgpack":
                return ormsgpack.unpackb(self.data, ext_hook=_create_extension, option=_MSGPACK_OPTIONS)
            if self.type == "json":
                return orjson.loads(self.data)
        except ValueError, TypeError:
            return None
        return self.data if self.type in ("bytes", "bytearray") else None

    def to_json_value(self) -> Any:
        return (
            convert_to_json_value(self.decode())
            if self.type in READABLE_TYPES
            else f"<{self.type}, {len(self.data)} bytes, not opened>"
        )


def _create_extension(code: int, data: bytes) -> Extension:
    return Extension(code, data) if code >= 0 else Extension(_RESERVED_CODE, code.to_bytes(signed=True) + data)


def unpack_extension(value: object) -> Any:
    """Return an extension's fields, constructor arguments or single value. Return other values unchanged."""
    if not isinstance(value, Extension):
        return value
    code, data = ormsgpack.unpackb(ormsgpack.packb(value), ext_hook=lambda *args: args)  # Ext has no attributes
    if code == _NUMPY_CODE:
        return "<array>"
    if code == _RESERVED_CODE:
        return "<MessagePack extension>"
    payload = Blob("msgpack", data).decode()
    if code in (_SNAPSHOT_CODE, _TRANSCRIPT_CODE) or not isinstance(payload, list) or len(payload) < 3:
        return payload
    return "**********" if payload[1] in ("SecretStr", "SecretBytes", "Secret") else payload[2]


def convert_to_json_value(value: object, max_depth: int = 100) -> Any:
    """Convert `value` to JSON-serializable types."""
    if not max_depth:
        return "<nested too deeply>"
    if isinstance(value, Extension):
        return convert_to_json_value(unpack_extension(value), max_depth - 1)
    if isinstance(value, dict):
        return {
            str(convert_to_json_value(key, max_depth - 1)): convert_to_json_value(item, max_depth - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [convert_to_json_value(item, max_depth - 1) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and value - value != 0 else value  # NaN and the infinities
