"""The framework-independent write-gate API."""

import asyncio
import functools
import inspect
import itertools
import math
import time
import uuid
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

from opentelemetry import trace

from threadledger_sdk import context, telemetry
from threadledger_sdk.connection import Connection
from threadledger_sdk.gate.client import UNREACHABLE, Proposal, ProposalClient, Refused, to_json_value
from threadledger_sdk.gate.parameters import find_used_parameters
from threadledger_sdk.gate.permit import Action, Write

MAX_POLL_INTERVAL_SECONDS = 2.0
LOCAL_CALL_ID_PREFIX = "local:"  # marks a call id that appears in no model response or span


class Gate:
    """Proposes actions and waits for their approval.

    `labels`, here or on an action, are any of `thread_id`, `call_id`, `user`, `agent`, `environment`,
    `workflow_version`, `checkpoint_id`, `reason` and `review`.

    A held action waits until it is decided or expires, or for at most `timeout` seconds.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeout: float | None = None, **labels: Any
    ) -> None:
        self._connection = Connection.from_environment(url, api_key) if url or api_key else None
        self._timeout = math.inf if timeout is None else timeout
        self._labels = labels

    @property
    def client(self) -> ProposalClient:
        # Resolved lazily, because module-level decorators run before `setup`.
        return ProposalClient(self._connection or telemetry.get_connection())

    def action(self, tool: str, arguments: Mapping[str, Any] | None = None, **labels: Any) -> Action:
        """Return a sync or async context manager whose block runs only if the action is allowed or approved."""
        return Action(self, self.build_request(tool, arguments, labels))

    def write(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        target: str,
        before: Any,
        after: Any,
        after_argument: str = "",
        target_arguments: Collection[str] | None = None,
        **labels: Any,
    ) -> Write:
        """Return a context manager like `action`, whose block must call `claim` with the target's current value.

        No edit can change `target_arguments`, which select `target`. The default is all but `after_argument`.
        """
        write = {"target": target, "before": to_json_value(before), "after": after, "after_argument": after_argument}
        if target_arguments is None:
            target_arguments = [name for name in arguments or () if name != after_argument]
        write["target_arguments"] = [target_arguments] if isinstance(target_arguments, str) else list(target_arguments)
        return Write(self, self.build_request(tool, arguments, labels) | {"write": write})

    def guard[F: Callable[..., Any]](
        self,
        tool: str | None = None,
        *,
        target: str | Callable[..., str] | None = None,
        live: Callable[..., Any] | None = None,
        after: str | None = None,
        exclude: Collection[str] = (),
        **labels: Any,
    ) -> Callable[[F], F]:
        """Decorate a function, sync or async, so that it runs once, with the approved arguments.

        For a write, pass `target`, `live` (reads the target) and `after` (names the argument with the new value).
        `target`, `live` and any label can be functions, which receive the call's arguments as keywords.
        """
        if callable(tool):
            raise TypeError("guard must be called: use @gate.guard(), with parentheses")
        if len({target is None, live is None, after is None}) > 1:
            raise TypeError("a guarded write needs all of target, live and after")
        excluded = [exclude] if isinstance(exclude, str) else exclude

        def decorator(function: F) -> F:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError("cannot guard a generator, which runs lazily; use `with gate.action(...)` inside it")
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
            if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
                for name in filter(None, (*excluded, after)):
                    if name not in signature.parameters:
                        raise TypeError(f"the guarded function has no argument {name!r}")

            def create_permit(call: _BoundCall, before: Any) -> Action | Write:
                name = tool or function.__name__
                label_values = {key: call.evaluate_option(value) for key, value in labels.items()}
                if after is None:
                    return self.action(name, call.visible_arguments, **label_values)
                write = {
                    "target": call.evaluate_option(target),
                    "after": call.visible_arguments[after],
                    "after_argument": after,
                }
                write["target_arguments"] = _select_target_arguments(call.visible_arguments, after, target, live)
                return self.write(name, call.visible_arguments, before=before, **write, **label_values)

            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                call = _BoundCall(signature, args, kwargs, excluded)
                with create_permit(call, call.evaluate_option(live)) as permit:
                    try:
                        call.apply_approved_arguments(permit, target)
                    finally:  # also claim an invalid edit, so that it is recorded as failed
                        if isinstance(permit, Write):
                            permit.claim(call.evaluate_option(live))
                    result = call.call_function(function)
                    if inspect.iscoroutine(result):  # it would run after its outcome was recorded
                        result.close()
                        raise TypeError(
                            "the function returned a coroutine; apply @gate.guard() directly to the `async def`"
                        )
                    return result

            @functools.wraps(function)
            async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
                call = _BoundCall(signature, args, kwargs, excluded)
                async with create_permit(call, await _resolve_awaitable(call.evaluate_option(live))) as permit:
                    try:
                        call.apply_approved_arguments(permit, target)
                    finally:
                        if isinstance(permit, Write):
                            await permit.aclaim(await _resolve_awaitable(call.evaluate_option(live)))
                    return await call.call_function(function)

            return cast(F, async_wrapper if inspect.iscoroutinefunction(function) else wrapper)

        return decorator

    def build_request(
        self, tool: str, arguments: Mapping[str, Any] | None, labels: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Build a proposal's request body. Labels default to the current thread, checkpoint and task."""
        span_context = trace.get_current_span().get_span_context()
        defaults = {
            "thread_id": f"{span_context.trace_id:032x}" if span_context.is_valid else "",
            "call_id": uuid.uuid4().hex,
        }
        if execution := context.get_current_context():
            context_labels = {
                "thread_id": execution.thread_id,
                "checkpoint_id": execution.checkpoint_id,
                "call_id": execution.task_id,
            }
            defaults |= {name: value for name, value in context_labels.items() if value}
        defaults["call_id"] = LOCAL_CALL_ID_PREFIX + defaults["call_id"]
        explicit_labels = {name: value for name, value in {**self._labels, **labels}.items() if value is not None}
        explicit_labels = {
            name: value if isinstance(value, bool) else str(value) for name, value in explicit_labels.items()
        }
        return {**defaults, **explicit_labels, "tool": tool, "arguments": dict(arguments or {})}

    def wait_for_decision(self, proposal: Proposal) -> Proposal:
        """Wait for the decision on `proposal`. The result is still pending only if the timeout has elapsed."""
        return self.poll_proposal(proposal)

    async def wait_for_decision_async(self, proposal: Proposal) -> Proposal:
        return await self.poll_proposal_async(proposal)

    def poll_proposal(self, proposal: Proposal) -> Proposal:
        for delay_seconds in self._iter_poll_delays():
            if proposal.state != "pending":
                break
            time.sleep(delay_seconds)
            proposal = self._refresh_proposal(proposal)
        return proposal

    async def poll_proposal_async(self, proposal: Proposal) -> Proposal:
        for delay_seconds in self._iter_poll_delays():
            if proposal.state != "pending":
                break
            await asyncio.sleep(delay_seconds)
            proposal = await asyncio.to_thread(self._refresh_proposal, proposal)
        return proposal

    def _iter_poll_delays(self) -> Iterator[float]:
        deadline = time.monotonic() + self._timeout
        for delay_seconds in itertools.accumulate(itertools.repeat(0.05)):
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                return
            yield min(delay_seconds, MAX_POLL_INTERVAL_SECONDS, remaining_seconds)

    def _refresh_proposal(self, proposal: Proposal) -> Proposal:
        try:
            return self.client.get_proposal(proposal.id)
        except Refused as refusal:  # a pending proposal survives a server restart
            if refusal.reason != UNREACHABLE or time.time() >= proposal.expires:
                raise
            return proposal


class _BoundCall:
    """One call of a guarded function, with its arguments bound to parameter names."""

    def __init__(
        self, signature: inspect.Signature, args: Any, kwargs: dict[str, Any], exclude: Collection[str]
    ) -> None:
        self._bound = signature.bind(*args, **kwargs)
        self._bound.apply_defaults()
        self._var_keyword_name = next(
            (name for name, parameter in signature.parameters.items() if parameter.kind == parameter.VAR_KEYWORD), ""
        )
        self._arguments = dict(self._bound.arguments)
        self._arguments |= self._arguments.pop(self._var_keyword_name, {})
        self.visible_arguments = {
            name: value for name, value in self._arguments.items() if name not in {"self", "cls", *exclude}
        }

    def evaluate_option(self, option: Any) -> Any:
        return option(**self._arguments) if callable(option) else option

    def apply_approved_arguments(self, permit: Action | Write, target: Any) -> None:
        """Replace the arguments by those of `permit`. Excluded arguments cannot be edited."""
        hidden_arguments = {
            name: value for name, value in self._arguments.items() if name not in self.visible_arguments
        }
        declared_names = self._bound.arguments.keys() - {self._var_keyword_name}
        arguments = permit.arguments | hidden_arguments
        if declared_names - arguments.keys() or (arguments.keys() - declared_names and not self._var_keyword_name):
            raise Refused("other_values", "the edited arguments do not match the function's signature", permit.proposal)
        if callable(target) and target(**arguments) != self.evaluate_option(target):
            raise Refused("other_values", "the edited arguments refer to another target", permit.proposal)
        self._arguments = arguments
        self._bound.arguments.update({name: arguments[name] for name in declared_names})
        if self._var_keyword_name:
            self._bound.arguments[self._var_keyword_name] = {
                name: value for name, value in arguments.items() if name not in declared_names
            }

    def call_function(self, function: Callable[..., Any]) -> Any:
        return function(*self._bound.args, **self._bound.kwargs)


def _select_target_arguments(names: Collection[str], after: str, target: Any, live: Any) -> list[str]:
    """Return those of `names` that `target` or `live` uses. A callback that may read any uses all but `after`."""
    used_names: set[str] = set()
    for callback in filter(callable, (target, live)):
        parameters = find_used_parameters(callback)
        used_names |= set(names) - {after} if parameters is None else parameters
    return [name for name in names if name in used_names]


async def _resolve_awaitable(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
