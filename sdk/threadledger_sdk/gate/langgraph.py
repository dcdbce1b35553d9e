"""The gate in LangGraph: a held action pauses the graph, and the decision resumes it."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langgraph.types import Command, Interrupt, StateSnapshot, interrupt

from threadledger_sdk.gate.client import UNREACHABLE, Proposal, Refused
from threadledger_sdk.gate.gate import Gate
from threadledger_sdk.gate.permit import Action

APPROVAL_INTERRUPT_TYPE = "threadledger.approval"
DECISIONS = ("approve", "edit", "reject", "respond")


@dataclass
class _PendingReview:
    """A proposal that an interrupt waits for. `action` is set only for HumanInTheLoopMiddleware interrupts."""

    interrupt_id: str
    proposal: Proposal
    action: Action | None = None
    allowed_decisions: Sequence[str] = DECISIONS
    is_batched: bool = False
    is_claimed: bool = field(default=False, init=False)


class GraphGate(Gate):
    """A gate whose held actions call `interrupt()`, so the graph needs a checkpointer.

    A resume value does not approve an action: the node runs again and queries the server.
    """

    def wait_for_decision(self, proposal: Proposal) -> Proposal:
        if not proposal.was_held:
            return proposal
        value = {"type": APPROVAL_INTERRUPT_TYPE, "proposal_id": proposal.id, "tool": proposal.fields["tool"]}
        # Interrupt even if it is decided, because LangGraph matches resume values to a node's interrupts by index.
        interrupt(value | {"summary": proposal.summary})
        while proposal.state == "pending":
            interrupt(value | {"summary": proposal.summary})
        return proposal

    async def wait_for_decision_async(self, proposal: Proposal) -> Proposal:
        return self.wait_for_decision(proposal)

    def invoke(self, graph: Any, input: Any, config: Mapping[str, Any], **options: Any) -> Any:
        """Call `graph.invoke`, then `resume`."""
        result = graph.invoke(input, config, **options)
        return self._resume_graph(graph, config, result, options)

    async def ainvoke(self, graph: Any, input: Any, config: Mapping[str, Any], **options: Any) -> Any:
        result = await graph.ainvoke(input, config, **options)
        return await self._resume_graph_async(graph, config, result, options)

    def resume(self, graph: Any, config: Mapping[str, Any], **options: Any) -> Any:
        """Resume a paused thread on each decision, in this process or a later one.

        Return the last run's result, or None if nothing ran. The thread stays paused if `timeout` elapses
        or an interrupt is not an approval request.
        """
        return self._resume_graph(graph, config, None, options)

    async def aresume(self, graph: Any, config: Mapping[str, Any], **options: Any) -> Any:
        return await self._resume_graph_async(graph, config, None, options)

    def _resume_graph(self, graph: Any, config: Mapping[str, Any], result: Any, options: dict[str, Any]) -> Any:
        latest_config = _remove_checkpoint_id(config)
        while reviews := self._collect_reviews(graph.get_state(latest_config)):
            for review in reviews:
                review.proposal = self.poll_proposal(review.proposal)
            if not (resume_values := _build_resume_values(reviews)):
                break
            result = graph.invoke(Command(resume=resume_values), latest_config, **options)
            _report_outcomes(reviews, graph.get_state(latest_config))
        return result

    async def _resume_graph_async(
        self, graph: Any, config: Mapping[str, Any], result: Any, options: dict[str, Any]
    ) -> Any:
        latest_config = _remove_checkpoint_id(config)
        while reviews := await asyncio.to_thread(self._collect_reviews, await graph.aget_state(latest_config)):
            for review in reviews:
                review.proposal = await self.poll_proposal_async(review.proposal)
            if not (resume_values := await asyncio.to_thread(_build_resume_values, reviews)):
                break
            result = await graph.ainvoke(Command(resume=resume_values), latest_config, **options)
            await asyncio.to_thread(_report_outcomes, reviews, await graph.aget_state(latest_config))
        return result

    def _collect_reviews(self, state: StateSnapshot) -> list[_PendingReview]:
        calls = [call for message in _get_messages(state)[-1:] for call in getattr(message, "tool_calls", ())]
        interrupts = (task_interrupt for task in state.tasks if not task.result for task_interrupt in task.interrupts)
        return [
            review for graph_interrupt in interrupts for review in self._parse_interrupt(graph_interrupt, state, calls)
        ]

    def _parse_interrupt(
        self, graph_interrupt: Interrupt, state: StateSnapshot, calls: list[Any]
    ) -> Iterator[_PendingReview]:
        value = graph_interrupt.value if isinstance(graph_interrupt.value, dict) else {}
        if value.get("type") == APPROVAL_INTERRUPT_TYPE:
            yield _PendingReview(graph_interrupt.id, self.client.get_proposal(value["proposal_id"]))
        elif value.get("type") == "tool_approval":
            yield self._create_review(
                graph_interrupt,
                state,
                value,
                value["tool_call_id"],
                _get_allowed_decisions(graph_interrupt),
                is_batched=False,
            )
        elif "action_requests" in value and "review_configs" in value:
            for index, (action_request, review_config) in enumerate(
                zip(value["action_requests"], value["review_configs"], strict=True)
            ):
                # A batched request omits the call id, so look it up in the model's message.
                call = next(
                    (
                        call
                        for call in calls
                        if (call["name"], call["args"]) == (action_request["name"], action_request["args"])
                    ),
                    None,
                )
                call_id = calls.pop(calls.index(call))["id"] if call else f"{graph_interrupt.id}-{index}"
                yield self._create_review(
                    graph_interrupt, state, action_request, call_id, review_config["allowed_decisions"], is_batched=True
                )

    def _create_review(
        self,
        graph_interrupt: Interrupt,
        state: StateSnapshot,
        action_request: Mapping[str, Any],
        call_id: str,
        allowed_decisions: Sequence[str],
        *,
        is_batched: bool,
    ) -> _PendingReview:
        configurable = state.config["configurable"]
        # The agent requires human review, so force one even if the policy allows the tool.
        labels = {
            "thread_id": configurable["thread_id"],
            "checkpoint_id": configurable["checkpoint_id"],
            "review": True,
        }
        request = self.build_request(action_request["name"], action_request["args"], labels | {"call_id": call_id})
        return _PendingReview(
            graph_interrupt.id,
            self.client.create_proposal(request),
            Action(self, request),
            allowed_decisions,
            is_batched,
        )


def _remove_checkpoint_id(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without `checkpoint_id`. Resuming from a replay's first checkpoint would restart the replay."""
    configurable = {name: value for name, value in config["configurable"].items() if name != "checkpoint_id"}
    return {**config, "configurable": configurable}


def _get_messages(state: StateSnapshot) -> list[Any]:
    return list(state.values.get("messages", ())) if isinstance(state.values, dict) else []


def _get_allowed_decisions(graph_interrupt: Interrupt) -> Sequence[str]:
    schema = graph_interrupt.response_schema or {}
    if "discriminator" in schema:
        return list(schema["discriminator"]["mapping"])
    return [schema["properties"]["type"]["const"]] if "properties" in schema else DECISIONS


def _build_resume_values(reviews: list[_PendingReview]) -> dict[str, Any]:
    """Return the resume values of the interrupts whose proposals are all decided."""
    pending_interrupt_ids = {review.interrupt_id for review in reviews if review.proposal.state == "pending"}
    resume_values: dict[str, Any] = {}
    for review in reviews:
        if review.interrupt_id in pending_interrupt_ids:
            continue
        resume_value = {"threadledger": review.proposal.id} | (
            _build_decision(review, review.action) if review.action else {}
        )
        if review.is_batched:
            resume_values.setdefault(review.interrupt_id, {"decisions": []})["decisions"].append(resume_value)
        else:
            resume_values[review.interrupt_id] = resume_value
    return resume_values


def _build_decision(review: _PendingReview, action: Action) -> dict[str, Any]:
    """Convert the proposal's state to a middleware decision. Claim an approval before returning it."""
    proposal = review.proposal
    if proposal.state == "responded" and "respond" in review.allowed_decisions:
        return {"type": "respond", "message": proposal.comment}
    decision_type = "edit" if proposal.edited else "approve"
    try:
        proposal.require_approval()
        if decision_type not in review.allowed_decisions:
            raise Refused(
                "other_values", f"the agent does not allow the decision {decision_type!r} for this tool", proposal
            )
        action.apply_decision(proposal)
    except Refused as refusal:
        if refusal.reason == UNREACHABLE or "reject" not in review.allowed_decisions:
            raise
        return {"type": "reject", "message": str(refusal)}
    review.is_claimed = True
    edit = {"edited_action": {"name": proposal.fields["tool"], "args": action.arguments}} if proposal.edited else {}
    return {"type": decision_type, **edit}


def _report_outcomes(reviews: list[_PendingReview], state: StateSnapshot) -> None:
    """Report each claimed call's outcome from its tool message. Without a message, the outcome stays unknown."""
    results = {
        message.tool_call_id: message for message in _get_messages(state) if getattr(message, "type", "") == "tool"
    }
    for review in reviews:
        if review.action and review.is_claimed and (result := results.get(review.proposal.fields["call_id"])):
            review.action.report_outcome(str(result.content) if result.status == "error" else None)
