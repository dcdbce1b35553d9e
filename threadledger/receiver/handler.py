"""The export handler that the HTTP and gRPC transports share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from google.protobuf.message import Message

from threadledger.errors import RequestTimeoutError
from threadledger.receiver import limits, responses
from threadledger.receiver.compression import decompress
from threadledger.receiver.decode_result import Encoding, Signal

AnySignal = Signal | Literal["metrics"]


@dataclass
class IngestRequest:
    body: bytes
    signal: Signal
    encoding: Encoding
    tenant: str
    compression: str = ""
    future: Future[Counter[str]] = field(default_factory=Future)  # resolves to the refusal counts by reason


class IngestQueue(Protocol):
    """The transports' interface to the pipeline, which `IngestBatcher` implements."""

    def reserve_memory(self) -> AbstractContextManager[Callable[[int], None]]: ...
    def submit(self, request: IngestRequest) -> Future[Counter[str]]: ...


async def handle_export(
    batcher: IngestQueue,
    chunks: AsyncIterable[bytes],
    signal: AnySignal,
    encoding: Encoding,
    tenant: str,
    compression: str,
) -> Message:
    """Read the body from `chunks`, and return the response after its records are synced to the spool."""
    with batcher.reserve_memory() as reserve_bytes:
        received_chunks, size = [], 0
        try:
            async with asyncio.timeout(limits.READ_TIMEOUT_SECONDS):
                async for chunk in chunks:
                    limits.check_size(size := size + len(chunk))
                    reserve_bytes(len(chunk))
                    received_chunks.append(chunk)
        except TimeoutError:
            raise RequestTimeoutError(f"the body did not arrive within {limits.READ_TIMEOUT_SECONDS} seconds") from None
        body = b"".join(received_chunks)
        received_chunks.clear()
        if signal == "metrics":
            return await asyncio.to_thread(
                lambda: responses.build_metrics_response(decompress(body, compression), encoding)
            )
        refusals = await asyncio.wrap_future(batcher.submit(IngestRequest(body, signal, encoding, tenant, compression)))
        return responses.build_export_response(signal, refusals)
