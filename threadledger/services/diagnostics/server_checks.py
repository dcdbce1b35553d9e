"""Checks of the server's status."""

from collections.abc import Iterator

from threadledger.common.formatting import format_one_line, pluralize
from threadledger.ledger.verification import failures
from threadledger.services.diagnostics.checks import Check, build_check
from threadledger.services.status import ServerStatus, Status

_REFUSAL_REASONS = {
    "400": "the body was not OTLP",
    "401": "no valid credential; set OTEL_EXPORTER_OTLP_HEADERS",
    "403": "the credential may not ingest",
    "408": "the client timed out while sending",
    "413": "too large; lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
    "415": "unknown content type or compression",
    "503": "the server was busy or its spool full; exporters try again",
}


def check_server(status: Status) -> Iterator[Check]:
    refused_requests = status.refused_requests_by_status
    yield build_check(
        "refusals",
        [
            *(f"{pluralize(count, 'record')}: {reason}" for reason, count in status.refused_records_by_reason.items()),
            *(
                f"{pluralize(count, 'request')}: {code}, {_REFUSAL_REASONS.get(code, 'see the log')}"
                for code, count in refused_requests.items()
            ),
        ],
        pass_summary="Nothing was refused since the server started.",
        fail_summary="The server has refused traffic since it started.",
        fix="The exporter's log has the reason for each refusal.",
        is_minor=not status.refused_records and set(refused_requests) == {"503"},
    )
    if verification_failure := status.problems.get(failures.PROBLEM_NAME):
        yield build_check(
            "verification",
            [verification_failure],
            fail_summary="A verification failed, so stored records or figures may have been changed.",
            fix="Restore a backup, or run `threadledger rebuild` if only derived tables differ. Then verify again.",
        )
    yield build_check(
        "server",
        _describe_server_errors(status),
        pass_summary="The server's background workers are healthy." if isinstance(status, ServerStatus) else "",
        fail_summary="The server needs attention.",
        fix="Its log has the cause of each.",
    )
    if status.backlog:
        summary = "Some records are not materialized yet, so these checks do not cover them."
        yield Check(name="backlog", status="note", summary=summary)


def _describe_server_errors(status: Status) -> Iterator[str]:
    for worker_name, error in status.problems.items():
        if worker_name != failures.PROBLEM_NAME:
            yield f"{worker_name}: {format_one_line(error)}"
    if not isinstance(status, ServerStatus):
        return
    if file_count := status.set_aside_files:
        yield f"{pluralize(file_count, 'file')} in set-aside/, not stored: run `threadledger set-aside replay`"
    if status.unsettled_records:
        yield f"{pluralize(status.unsettled_records, 'stored record')} could not be materialized"
    if status.spool_bytes * 2 > status.spool_limit_bytes:
        yield "the spool is more than half full"
    for name in ("policy", "prices"):
        if file_error := (status.model_extra or {}).get(f"{name}_error"):
            yield f"the {name} file was rejected: {format_one_line(file_error)}"
