"""Convert the steps of a conversation into the spans and checkpoint events that an instrumented agent would send."""

import hashlib
import random
import uuid
from dataclasses import dataclass
from typing import Any

import orjson

from threadledger.demo.agents import ARTICLES, EMBEDDING_MODEL, TRIAGE, AgentProfile, ModelProfile
from threadledger.records.record import Kind, Record

SECOND_NS = 10**9
_SPAN_KIND_INTERNAL, _SPAN_KIND_CLIENT, _STATUS_ERROR = 1, 3, 2
_CACHE_TTL_SECONDS, _CACHE_BLOCK_TOKENS = 300, 128
_RATE_LIMIT_PROBABILITY = 0.015

ChatMessage = dict[str, Any]
Failure = tuple[str, str]
"""The error type and the error message."""


def _to_json(value: Any) -> str:
    return orjson.dumps(value).decode()


def _build_text_message(role: str, text: str) -> ChatMessage:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


@dataclass(frozen=True)
class SimulatedToolCall:
    id: str
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class SimulatedCheckpoint:
    id: str
    step: int
    messages: tuple[ChatMessage, ...]
    task: dict[str, str]


class TraceBuilder:
    """Builds the records of one thread.

    `add_user_message` starts a run and `add_response` ends it. Each step advances `clock_ns`.
    """

    def __init__(self, thread_id: str, agent: AgentProfile, user: str, clock_ns: int, rng: random.Random) -> None:
        self.thread_id, self.agent, self.user, self.clock_ns, self.rng = thread_id, agent, user, clock_ns, rng
        self.model = agent.model
        self.records: list[Record] = []
        self.state: dict[str, Any] = {}
        self.checkpoint = SimulatedCheckpoint("", -2, (), {})
        self._messages: list[ChatMessage] = []
        self._simulated_tokens = agent.prompt_tokens
        self._cached_tokens, self._cached_at_ns = 0, 0
        self._checkpoint_source = "input"
        self._run_span, self._response_span = Record(), Record()
        self._resource = {
            "resource": {"service.name": agent.service, "deployment.environment.name": "production"},
            "scope": {"name": "threadledger.demo"},
        }

    def advance_clock(self, min_seconds: float, max_seconds: float) -> None:
        self.clock_ns += int(self.rng.uniform(min_seconds, max_seconds) * SECOND_NS)

    def add_user_message(self, text: str) -> None:
        if self._messages:
            self.advance_clock(15, 140)
        self._messages.append(_build_text_message("user", text))
        self._checkpoint_source = "input"
        self._start_run()

    def invoke_triage_agent(self, queue: str, urgency: str = "normal") -> None:
        """Delegate the request to a sub-agent within the current run."""
        self._write_checkpoint("triage")
        span = self._start_span(
            f"invoke_agent {TRIAGE.name}",
            self._run_span,
            self._build_agent_attributes(TRIAGE) | self._build_checkpoint_attributes(),
        )
        response = _build_text_message("assistant", _to_json({"queue": queue, "urgency": urgency}))
        input_tokens = TRIAGE.prompt_tokens + self.rng.randint(20, 90)
        self._add_chat_span(span, TRIAGE, TRIAGE.model, response, input_tokens, 0, self._build_checkpoint_attributes())
        self._end_span(span)
        self._end_task("finished", {})

    def add_response(self, text: str) -> SimulatedCheckpoint:
        """Add the final response and end the run. Return the checkpoint from which the model was called."""
        self._run_model_step(_build_text_message("assistant", text))
        input_checkpoint = self.checkpoint
        self._write_checkpoint(None)
        self._end_span(self._run_span)
        return input_checkpoint

    def request_tool(self, tool: str, **arguments: Any) -> SimulatedToolCall:
        """Add a model call that requests `tool`, without executing the tool."""
        call = SimulatedToolCall(f"call_{self._generate_hex(10)}", tool, arguments)
        part = {"type": "tool_call", "id": call.id, "name": tool, "arguments": arguments}
        self._run_model_step({"role": "assistant", "parts": [part]})
        self._write_checkpoint("tools", call)
        return call

    def execute_tool(self, call: SimulatedToolCall, result: Any, extra_tokens: int = 150) -> Record:
        """Execute `call`. `extra_tokens` simulates the size of the part of `result` that the demo omits."""
        span = self._start_tool_span(call)
        self.advance_clock(0.08, 0.7)
        return self._end_tool_span(span, call, result, extra_tokens)

    def fail_tool(self, call: SimulatedToolCall, failure: Failure) -> None:
        span = self._start_tool_span(call)
        self.advance_clock(2, 5)
        self._end_span(span, failure)
        self.advance_clock(0.5, 2)

    def fail_run(self, failure: Failure) -> None:
        self._end_task("failed", {"threadledger.task.error": failure[1]})
        self._end_span(self._run_span, failure)

    def call_tool(self, tool: str, result: Any, extra_tokens: int = 150, **arguments: Any) -> Record:
        return self.execute_tool(self.request_tool(tool, **arguments), result, extra_tokens)

    def search_articles(self, query: str, *articles: str) -> None:
        call = self.request_tool("search_help", query=query)
        span = self._start_tool_span(call)
        usage = {"gen_ai.usage.input_tokens": len(query) // 4 + 2}
        embedding = self._start_span(
            f"embeddings {EMBEDDING_MODEL.name}",
            span,
            self._build_model_attributes("embeddings", EMBEDDING_MODEL) | usage,
        )
        self.advance_clock(0.06, 0.2)
        self._end_span(embedding)
        documents = [
            {
                "id": f"help/{name}",
                "score": round(self.rng.uniform(0.86, 0.94) - rank / 8, 2),
                "content": ARTICLES[name],
            }
            for rank, name in enumerate(articles)
        ]
        attributes = {
            "gen_ai.operation.name": "retrieval",
            "gen_ai.data_source.id": "help-centre",
            "gen_ai.retrieval.query.text": query,
            "gen_ai.retrieval.documents": _to_json(documents),
        }
        retrieval = self._start_span("retrieval help-centre", span, attributes)
        self.advance_clock(0.02, 0.12)
        self._end_span(retrieval)
        self._end_tool_span(span, call, [document["content"] for document in documents], 900)

    def pause_run(self, call: SimulatedToolCall, is_gated: bool = False) -> None:
        """End the run with an interrupt that awaits a human review."""
        interrupt_value = {"tool": call.tool, "args": call.arguments}
        attributes = {"threadledger.interrupt.id": call.id, "threadledger.interrupt.value": _to_json(interrupt_value)}
        self._add_checkpoint_event(
            "gen_ai.agent.paused",
            self._build_pause_attributes(call, is_gated) | self._build_tool_attributes(call) | attributes,
        )
        self._end_span(self._run_span)

    def resume_run(self, call: SimulatedToolCall, review: dict[str, str] | None = None, is_gated: bool = False) -> None:
        self._start_run()
        attributes = {f"threadledger.review.{name}": value for name, value in (review or {}).items()}
        self._add_checkpoint_event("gen_ai.agent.resumed", self._build_pause_attributes(call, is_gated) | attributes)
        self.advance_clock(0.01, 0.03)

    def reject_tool(self, call: SimulatedToolCall, reason: str) -> None:
        """Return the reviewer's `reason` to the model instead of a tool result."""
        self._add_tool_result(call, reason)

    def restore_checkpoint(
        self, checkpoint: SimulatedCheckpoint, call: SimulatedToolCall | None = None, **edits: Any
    ) -> None:
        """Start a run from an earlier `checkpoint`, either replaying `call` or applying `edits` to the state."""
        self.checkpoint, self._messages = checkpoint, list(checkpoint.messages)
        self._checkpoint_source = "update" if edits else "fork"
        self.state |= edits
        self._start_run()
        if call:
            self._write_checkpoint("tools", call)

    def add_evaluation(self, score: float, explanation: str) -> None:
        """Add an evaluation of the last response."""
        result = {
            "name": "helpfulness",
            "score.value": score,
            "score.label": "pass" if score >= 0.6 else "fail",
            "explanation": explanation,
        }
        attributes = {f"gen_ai.evaluation.{name}": value for name, value in result.items()}
        self._add_log_record("gen_ai.evaluation.result", attributes, self._response_span)

    def _generate_hex(self, size: int) -> str:
        return self.rng.randbytes(size).hex()

    def _start_span(
        self, name: str, parent: Record | None, attributes: dict[str, Any], kind: int = _SPAN_KIND_INTERNAL
    ) -> Record:
        self.advance_clock(0.001, 0.006)
        return Record(
            trace_id=parent.trace_id if parent else self._generate_hex(16),
            span_id=self._generate_hex(8),
            parent_span_id=parent.span_id if parent else "",
            name=name,
            start=self.clock_ns,
            span_kind=kind,
            source=self._resource,
            attributes=attributes,
        )

    def _end_span(self, span: Record, failure: Failure | None = None) -> None:
        self.advance_clock(0.001, 0.004)
        span.end = self.clock_ns
        if failure:
            span.status = _STATUS_ERROR
            span.attributes |= {"error.type": failure[0], "@status.message": failure[1]}
        self.records.append(span)

    def _start_run(self) -> None:
        attributes = self._build_agent_attributes(self.agent) | {
            "gen_ai.conversation.id": self.thread_id,
            "user.id": self.user,
        }
        self._run_span = self._start_span(f"invoke_agent {self.agent.name}", None, attributes)

    def _build_agent_attributes(self, agent: AgentProfile) -> dict[str, Any]:
        return {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent.name,
            "gen_ai.agent.version": agent.version,
        }

    def _build_model_attributes(self, operation: str, model: ModelProfile) -> dict[str, Any]:
        return {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": model.provider,
            "gen_ai.request.model": model.name,
        }

    def _build_tool_attributes(self, call: SimulatedToolCall) -> dict[str, Any]:
        return {
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": _to_json(call.arguments),
        }

    def _build_pause_attributes(self, call: SimulatedToolCall, is_gated: bool) -> dict[str, Any]:
        pause = {
            "threadledger.pause.id": call.id,
            "threadledger.pause.position": 0,
            "threadledger.review.gated": is_gated,
        }
        return pause | self.checkpoint.task

    def _build_checkpoint_attributes(self) -> dict[str, Any]:
        return {"gen_ai.agent.checkpoint.id": self.checkpoint.id} | self.checkpoint.task if self.checkpoint.id else {}

    def _run_model_step(self, response: ChatMessage) -> None:
        self._write_checkpoint("model")
        if self.rng.random() < _RATE_LIMIT_PROBABILITY:
            attributes = self._build_model_attributes("chat", self.model) | self._build_checkpoint_attributes()
            failed_span = self._start_span(f"chat {self.model.name}", self._run_span, attributes, _SPAN_KIND_CLIENT)
            self.advance_clock(0.1, 0.3)
            self._end_span(failed_span, ("RateLimitError", "429: rate limit reached; try again in 2 s"))
            self.advance_clock(2, 2.5)
        input_tokens = self._simulated_tokens + len(_to_json(self._messages)) // 4
        is_cache_warm = self.clock_ns - self._cached_at_ns < _CACHE_TTL_SECONDS * SECOND_NS
        shared_prefix_tokens = (
            self.agent.prompt_tokens if self.rng.random() < 0.6 else 0
        )  # another thread has warmed the prefix
        cached_tokens = (
            min(self._cached_tokens if is_cache_warm else shared_prefix_tokens, input_tokens)
            // _CACHE_BLOCK_TOKENS
            * _CACHE_BLOCK_TOKENS
            * self.model.has_prompt_cache
        )
        self._response_span = self._add_chat_span(
            self._run_span,
            self.agent,
            self.model,
            response,
            input_tokens,
            cached_tokens,
            self._build_checkpoint_attributes(),
        )
        self._cached_tokens, self._cached_at_ns = input_tokens, self.clock_ns
        self._messages.append(response)
        self._end_task(
            "finished", {"threadledger.task.response_ids": [self._response_span.attributes["gen_ai.response.id"]]}
        )

    def _add_chat_span(
        self,
        parent: Record,
        agent: AgentProfile,
        model: ModelProfile,
        response: ChatMessage,
        input_tokens: int,
        cached_tokens: int,
        extra_attributes: dict[str, Any],
    ) -> Record:
        reasoning_tokens = self.rng.randint(80, 120 + input_tokens // 12) * model.has_reasoning
        output_tokens = len(_to_json(response)) // 4 + reasoning_tokens
        finish_reason = "tool_call" if response["parts"][0]["type"] == "tool_call" else "stop"
        usage = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read.input_tokens": cached_tokens,
            "cache_creation.input_tokens": input_tokens - cached_tokens if model.provider == "anthropic" else 0,
            "reasoning.output_tokens": reasoning_tokens,
        }
        attributes = {
            **self._build_model_attributes("chat", model),
            **{f"gen_ai.usage.{name}": count for name, count in usage.items() if count},
            "gen_ai.response.model": model.response_name or model.name,
            "gen_ai.response.id": f"resp_{self._generate_hex(12)}",
            "gen_ai.system_instructions": _to_json([{"type": "text", "content": agent.instructions}]),
            "gen_ai.input.messages": _to_json(self._messages),
            "gen_ai.output.messages": _to_json([response | {"finish_reason": finish_reason}]),
        }
        span = self._start_span(f"chat {model.name}", parent, attributes | extra_attributes, _SPAN_KIND_CLIENT)
        self.clock_ns += int((self.rng.lognormvariate(-0.8, 0.5) + output_tokens / model.tokens_per_second) * SECOND_NS)
        self._end_span(span)
        return span

    def _start_tool_span(self, call: SimulatedToolCall) -> Record:
        attributes = (
            {"gen_ai.operation.name": "execute_tool"}
            | self._build_tool_attributes(call)
            | self._build_checkpoint_attributes()
        )
        return self._start_span(f"execute_tool {call.tool}", self._run_span, attributes)

    def _end_tool_span(self, span: Record, call: SimulatedToolCall, result: Any, extra_tokens: int) -> Record:
        span.attributes["gen_ai.tool.call.result"] = _to_json(result)
        self._end_span(span)
        self._simulated_tokens += extra_tokens
        self._add_tool_result(call, result)
        return span

    def _add_tool_result(self, call: SimulatedToolCall, result: Any) -> None:
        part = {"type": "tool_call_response", "id": call.id, "response": result}
        self._messages.append({"role": "tool", "parts": [part]})
        self._end_task("finished", {"threadledger.task.tool_call_ids": [call.id]})

    def _write_checkpoint(self, node: str | None, call: SimulatedToolCall | None = None) -> None:
        """Write the checkpoint from which `node` runs, or the final checkpoint of a run if `node` is None."""
        if not self.agent.has_checkpoints:
            return
        self.advance_clock(0.002, 0.008)
        parent, call_ids = self.checkpoint, [call.id] if call else []
        checkpoint_id, task_id = (str(uuid.UUID(self._generate_hex(16))) for _ in range(2))
        task = {"threadledger.task.id": task_id, "threadledger.task.node": node} if node else {}
        self.checkpoint = SimulatedCheckpoint(checkpoint_id, parent.step + 1, tuple(self._messages), task)
        values = {"messages": self._messages} | self.state
        channels = {name: orjson.dumps(value) for name, value in values.items()}
        state = orjson.dumps(values)
        fields = {
            "parent_id": parent.id,
            "step": self.checkpoint.step,
            "source": self._checkpoint_source,
            "changed": _to_json(list(self.state) if self._checkpoint_source == "update" else ["messages"]),
            "tasks": _to_json([{"id": task_id, "node": node, "tool_call_ids": call_ids}] if node else []),
            "tool_call_ids": _to_json(call_ids),
            "size": len(state),
            "digest": hashlib.sha256(state).hexdigest(),
            "channels": _to_json(
                [
                    {"name": name, "digest": hashlib.sha256(value).hexdigest(), "size": len(value)}
                    for name, value in channels.items()
                ]
            ),
        } | ({"has_values": True, "values": state.decode()} if self.state else {})
        attributes = {f"threadledger.checkpoint.{name}": value for name, value in fields.items()}
        self._add_checkpoint_event("gen_ai.agent.checkpointed", attributes)
        self._checkpoint_source = "loop"

    def _end_task(self, status: str, extra_attributes: dict[str, Any]) -> None:
        self._add_checkpoint_event(
            "threadledger.task.ended", self.checkpoint.task | {"threadledger.task.status": status} | extra_attributes
        )

    def _add_checkpoint_event(self, name: str, attributes: dict[str, Any]) -> None:
        if self.agent.has_checkpoints:
            self._add_log_record(name, attributes | {"gen_ai.agent.checkpoint.id": self.checkpoint.id}, Record())

    def _add_log_record(self, name: str, attributes: dict[str, Any], span: Record) -> None:
        attributes["gen_ai.conversation.id"] = self.thread_id
        ids = span.trace_id, span.span_id
        self.records.append(
            Record(Kind.LOG, *ids, "", name, self.clock_ns, self.clock_ns, source=self._resource, attributes=attributes)
        )
