"""Errors whose message is meant for the user.

`status` is the HTTP status; gRPC and the CLI map it to their own codes.
"""


class ThreadledgerError(Exception):
    status = 500


class BadInput(ThreadledgerError):
    status = 400


class UnauthenticatedError(ThreadledgerError):
    status = 401


class ForbiddenError(ThreadledgerError):
    status = 403


class NotFoundError(ThreadledgerError):
    status = 404


class RequestTimeoutError(ThreadledgerError):
    status = 408


class ConflictError(ThreadledgerError):
    status = 409


class TooLargeError(ThreadledgerError):
    status = 413


class UnsupportedFormatError(ThreadledgerError):
    status = 415


class UnavailableError(ThreadledgerError):
    """A temporary failure: the same request can be retried later."""

    status = 503
