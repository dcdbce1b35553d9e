"""Decode OTLP request bodies into a record batch."""

from threadledger.receiver import json_decoder, protobuf_decoder
from threadledger.receiver.decode_result import DecodeResult, Encoding, Signal


def decode_request(body: bytes, signal: Signal, encoding: Encoding = "protobuf") -> DecodeResult:
    return decode_requests([body], signal, encoding)


def decode_requests(bodies: list[bytes], signal: Signal, encoding: Encoding) -> DecodeResult:
    """Decode `bodies` into one batch. Raise if any body is invalid or exceeds a limit."""
    return (protobuf_decoder.decode_requests if encoding == "protobuf" else json_decoder.decode_requests)(
        bodies, signal
    )
