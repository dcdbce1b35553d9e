"""The OTLP responses of the HTTP and gRPC transports."""

from collections import Counter

from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from threadledger.common import metrics
from threadledger.errors import ThreadledgerError
from threadledger.receiver import json_decoder, protobuf_schema
from threadledger.receiver.decode_result import Encoding, Signal

RETRY_DELAY_SECONDS = 1
_GRPC_CODES_BY_HTTP_STATUS = {
    400: code_pb2.INVALID_ARGUMENT,
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    415: code_pb2.INVALID_ARGUMENT,
}


def build_export_response(signal: Signal, refusals: Counter[str]) -> Message:
    response = ExportTraceServiceResponse() if signal == "traces" else ExportLogsServiceResponse()
    if refusals:
        setattr(
            response.partial_success,
            "rejected_spans" if signal == "traces" else "rejected_log_records",
            refusals.total(),
        )
        response.partial_success.error_message = "; ".join(f"{reason} ({count})" for reason, count in refusals.items())
    return response


def build_metrics_response(body: bytes, encoding: Encoding) -> Message:
    metrics.IGNORED_METRICS.inc()
    response = ExportMetricsServiceResponse()
    response.partial_success.rejected_data_points = (
        protobuf_schema.count_data_points if encoding == "protobuf" else json_decoder.count_data_points
    )(body)
    response.partial_success.error_message = "threadledger stores traces and logs; metrics are not stored"
    return response


def build_error_status(error: ThreadledgerError, tenant: str) -> status_pb2.Status:
    """Convert `error` to a status, which is retryable unless it is a client error.

    `tenant` is empty if authentication failed.
    """
    metrics.REFUSED_REQUESTS.labels(str(error.status), tenant).inc()
    status = status_pb2.Status(
        code=_GRPC_CODES_BY_HTTP_STATUS.get(error.status, code_pb2.UNAVAILABLE), message=str(error)
    )
    if status.code == code_pb2.UNAVAILABLE:
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_DELAY_SECONDS}))
    return status


def build_error_headers(error: ThreadledgerError) -> dict[str, str]:
    return {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_DELAY_SECONDS)}}.get(error.status, {})
