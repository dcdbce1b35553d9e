"""OTLP over HTTP. Errors are `google.rpc.Status` messages, so these routes authorize their caller themselves."""

from fastapi import APIRouter, Request, Response
from google.protobuf import json_format
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect

from threadledger.api.authorization import authenticate_caller
from threadledger.api.dependencies import get_components
from threadledger.errors import RequestTimeoutError, ThreadledgerError, UnsupportedFormatError
from threadledger.governance.auth.authenticator import Authenticator
from threadledger.governance.auth.identity import Permission
from threadledger.receiver import limits, responses
from threadledger.receiver.decode_result import Encoding
from threadledger.receiver.handler import AnySignal, handle_export

router = APIRouter(tags=["OTLP"])

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_ENCODINGS: dict[str, Encoding] = {_PROTOBUF: "protobuf", "application/protobuf": "protobuf", _JSON: "json"}


async def authorize_ingest(authenticator: Authenticator, authorization: str | None) -> str:
    caller = await authenticate_caller(authenticator, authorization)
    caller.require_permission(Permission.INGEST)
    return caller.tenant


@router.post("/v1/traces")
async def export_traces(request: Request) -> Response:
    return await _handle_request(request, "traces")


@router.post("/v1/logs")
async def export_logs(request: Request) -> Response:
    return await _handle_request(request, "logs")


@router.post("/v1/metrics")
async def export_metrics(request: Request) -> Response:
    """Respond that metrics are not stored."""
    return await _handle_request(request, "metrics")


async def _handle_request(request: Request, signal: AnySignal) -> Response:
    components = get_components(request)
    headers = request.headers
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    encoding, compression = _ENCODINGS.get(media_type), headers.get("content-encoding", "")
    tenant = ""
    try:
        tenant = await authorize_ingest(components.authenticator, headers.get("authorization"))
        if not encoding:
            raise UnsupportedFormatError(f"Content-Type must be {_PROTOBUF} or {_JSON}, not {media_type[:60]!r}")
        limits.check_size(int(headers.get("content-length", 0)))
        try:
            response_message = await handle_export(
                components.batcher, request.stream(), signal, encoding, tenant, compression
            )
        except ClientDisconnect:
            raise RequestTimeoutError("the client disconnected before the request body was complete") from None
        return _build_response(response_message, encoding, 200, {"Threadledger-Log": components.pipeline.log_id})
    except ThreadledgerError as error:
        return _build_response(
            responses.build_error_status(error, tenant), encoding, error.status, responses.build_error_headers(error)
        )


def _build_response(message: Message, encoding: Encoding | None, status: int, headers: dict[str, str]) -> Response:
    if encoding == "json":
        return Response(json_format.MessageToJson(message, indent=None), status, headers, _JSON)
    return Response(message.SerializeToString(), status, headers, _PROTOBUF)
