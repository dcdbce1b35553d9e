"""Rejects query parameters that a route would ignore, so that a misspelled filter cannot return unfiltered results."""

from collections import Counter
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, get_origin

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params, get_validation_alias
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

# Other systems build these URLs: exporters, probes and identity providers may add parameters of their own.
_EXEMPT_PATH_PREFIXES = ("/v1/", "/healthz", "/readyz", "/sign-in", "/static/")
_MAX_REPORTED_NAME_LENGTH = 80

_parameters_by_endpoint: dict[Callable[..., Any], dict[str, bool]] = {}


def declare_query_parameters(*names: str, repeatable: Iterable[str] = ()) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads these parameters from `request.query_params`."""
    types = dict.fromkeys(names, "string") | dict.fromkeys(repeatable, "array")
    return {"parameters": [{"name": name, "in": "query", "schema": {"type": type_}} for name, type_ in types.items()]}


def get_query_parameters(route: APIRoute) -> dict[str, bool]:
    """Map the name of each query parameter of `route` to whether it may be repeated."""
    if route.endpoint not in _parameters_by_endpoint:
        other_locations = (params.Path, params.Header, params.Cookie)
        _parameters_by_endpoint[route.endpoint] = {
            get_validation_alias(field): _is_list(field.field_info.annotation)
            for field in get_flat_params(route.dependant)
            if not isinstance(field.field_info, other_locations)
        } | {
            parameter["name"]: parameter["schema"]["type"] == "array"
            for parameter in (route.openapi_extra or {}).get("parameters", ())
        }
    return _parameters_by_endpoint[route.endpoint]


def _is_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, getattr(annotation, "__args__", ())))


async def validate_query_parameters(request: Request) -> None:
    """Raise `RequestValidationError` for an unknown parameter, or for several values of a single-valued one."""
    if not request.scope["query_string"] or request.scope["path"].startswith(_EXEMPT_PATH_PREFIXES):
        return
    parameters = get_query_parameters(request.scope["route"])
    value_counts = Counter(name for name, _ in dict.fromkeys(request.query_params.multi_items()))
    for name, value_count in value_counts.items():
        if name not in parameters:
            raise _build_error(name, "extra_forbidden", f"unknown query parameter; {_suggest_names(name, parameters)}")
        if value_count > 1 and not parameters[name]:
            raise _build_error(name, "too_long", f"this query parameter takes one value, but has {value_count}")


def _suggest_names(name: str, parameters: dict[str, bool]) -> str:
    if not parameters:
        return "this route takes none"
    if matches := get_close_matches(name[:_MAX_REPORTED_NAME_LENGTH].lower(), parameters, n=1):
        return f"did you mean {matches[0]}?"
    return f"this route takes {', '.join(sorted(parameters))}"


def _build_error(name: str, error_type: str, message: str) -> RequestValidationError:
    location = ("query", name[:_MAX_REPORTED_NAME_LENGTH])
    return RequestValidationError([{"loc": location, "msg": message, "type": error_type}])
