"""Sends OTLP requests and maps their responses to exceptions."""

import logging
from collections.abc import Callable

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from threadledger_sdk.connection import Connection, Response, ServerUnreachableError

log = logging.getLogger("threadledger")


class DeliveryError(Exception):
    """Delivery failed, but the records are valid and can be retried."""


class ConfigurationError(DeliveryError):
    """A retry can succeed only after the URL or API key is corrected."""


class RequestRejectedError(Exception):
    """The server rejected the request permanently."""


def post_otlp(connection: Connection, signal: str, body: bytes) -> Response:
    try:
        response = connection.send_request("POST", f"/v1/{signal}", body, content_type="application/x-protobuf")
    except ServerUnreachableError as error:
        raise DeliveryError(str(error)) from error
    if response.status == 200:
        _check_partial_success(connection, response)
        return response
    detail = "".join(filter(str.isprintable, response.body[:300].decode(errors="ignore")))
    message = f"{connection.url} returned HTTP {response.status}: {detail}"
    if response.status in (400, 413):
        raise RequestRejectedError(message)
    if response.status in (401, 403):
        raise ConfigurationError(f"{message} (THREADLEDGER_API_KEY must have the ingest permission)")
    raise (
        DeliveryError(message)
        if response.status >= 500 or response.status in (408, 429)
        else ConfigurationError(message)
    )


def send_with_bisection[T](
    items: list[T], send_items: Callable[[list[T]], object], handle_rejection: Callable[[T, Exception], None]
) -> None:
    """Send `items` in order, bisecting each rejected batch. Pass each item rejected alone to `handle_rejection`."""
    try:
        send_items(items)
    except (RequestRejectedError, DecodeError) as error:
        if midpoint := len(items) // 2:
            send_with_bisection(items[:midpoint], send_items, handle_rejection)
            send_with_bisection(items[midpoint:], send_items, handle_rejection)
        else:
            handle_rejection(items[0], error)


def _check_partial_success(connection: Connection, response: Response) -> None:
    try:
        partial_success = ExportLogsServiceResponse.FromString(
            response.body
        ).partial_success  # traces use the same field numbers
    except DecodeError:
        raise ConfigurationError(f"{connection.url} returned a body that is not an OTLP response") from None
    if partial_success.rejected_log_records:
        log.warning(
            "the server rejected %d records: %s", partial_success.rejected_log_records, partial_success.error_message
        )
