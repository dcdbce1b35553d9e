"""Seeded agent traffic in the OpenTelemetry GenAI conventions, with its expected totals.

    python workload.py OUT_DIR --spans 100000 --shape content --seed 1

writes OUT_DIR/000001.traces.pb ... and OUT_DIR/expected.json. Needs opentelemetry-proto.

Shapes: `lean` has no message content; `content` repeats the growing history in every model
call, as instrumented agents do. As in real traffic, most traces cross requests, children
precede their parents, and a third of the threads have a conversation id only on the root span.
"""

import argparse
import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

MODELS = [("openai", "gpt-4o-2024-08-06"), ("openai", "gpt-4o-mini"), ("anthropic", "claude-sonnet-4-5")]
TOOLS = ["lookup_order", "search_docs", "issue_refund", "send_email", "execute_sql"]
AGENTS = ["support", "billing", "research"]
CONCURRENT_THREAD_COUNT = 256
TURN_GAP_NS = 20_000_000


class TextGenerator:
    """Generates Zipf-distributed random words, which compress about as well as English."""

    def __init__(self, rng: random.Random) -> None:
        letters = "eeeeetttaaaooiinnsshhrrddlcumwfgypbvk"
        vocabulary = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(8000)]
        self._words = rng.choices(vocabulary, [1 / rank for rank in range(1, 8001)], k=4_000_000)
        self._rng = rng

    def __call__(self, min_words: int, max_words: int) -> str:
        start = self._rng.randrange(len(self._words) - max_words)
        return " ".join(self._words[start : start + self._rng.randint(min_words, max_words)])


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        any_value = target.attributes.add(key=key).value
        if isinstance(value, int):
            any_value.int_value = value
        elif isinstance(value, float):
            any_value.double_value = value
        elif isinstance(value, list):
            for item in value:
                any_value.array_value.values.add(string_value=item)
        else:
            any_value.string_value = value


class Workload:
    """`generate_requests()` yields OTLP bodies. `threads` and `span_count` are the expected totals of those bodies."""

    def __init__(self, seed: int, shape: str, start_ns: int | None = None) -> None:
        self.threads: dict[str, dict[str, Any]] = {}
        self.span_count = 0
        self._is_stopped = False
        self._rng = random.Random(seed)
        self._has_content = shape == "content"
        self._generate_text = TextGenerator(self._rng) if self._has_content else lambda min_words, max_words: ""
        self._instructions = {agent: self._generate_text(120, 200) for agent in AGENTS}
        self._now_ns = start_ns or time.time_ns() - 6 * 3600 * 10**9

    def generate_requests(self, span_count: int, batch_size: int = 512) -> Iterator[bytes]:
        stream = self._interleave_spans(span_count)
        while chunk := list(itertools.islice(stream, batch_size)):
            request = ExportTraceServiceRequest()
            resource = request.resource_spans.add()
            _set_attributes(
                resource.resource,
                {
                    "service.name": "agent-fleet",
                    "service.version": "2.4.1",
                    "deployment.environment.name": "production",
                    "telemetry.sdk.language": "python",
                },
            )
            scope = resource.scope_spans.add()
            scope.scope.name = "workload"
            scope.spans.extend(chunk)
            yield request.SerializeToString()

    def stop_generating(self) -> None:
        """Make `generate_requests()` return after it has yielded the turns in progress."""
        self._is_stopped = True

    def _interleave_spans(self, span_count: int) -> Iterator[Span]:
        threads = [self._generate_turns() for _ in range(CONCURRENT_THREAD_COUNT)]
        unsent: list[list[Span]] = [[] for _ in threads]
        while self.span_count < span_count and not self._is_stopped:
            index = self._rng.randrange(CONCURRENT_THREAD_COUNT)
            if unsent[index]:
                yield unsent[index].pop(0)
            elif turn := next(threads[index], None):
                self.span_count += len(turn)
                unsent[index] = turn
            else:
                threads[index] = self._generate_turns()
        yield from itertools.chain.from_iterable(unsent)

    def _generate_turns(self) -> Iterator[list[Span]]:
        rng = self._rng
        thread_id = f"thread-{rng.getrandbits(64):016x}"
        expected = self.threads[thread_id] = {
            "spans": 0,
            "model_calls": 0,
            "input_tokens": 0,
            "cached_input_tokens": 0,
            "output_tokens": 0,
            "tool_calls": Counter(),
        }
        agent, user = rng.choice(AGENTS), f"user-{rng.randrange(5000)}"
        common_attributes = {} if rng.random() < 1 / 3 else {"gen_ai.conversation.id": thread_id}
        history: list[dict[str, Any]] = []
        for _ in range(rng.randint(1, 5)):
            self._now_ns += TURN_GAP_NS
            trace_id, root_id, clock_ns = rng.randbytes(16), rng.randbytes(8), self._now_ns
            turn: list[Span] = []

            def add_span(name: str, attributes: dict[str, Any]) -> None:
                nonlocal clock_ns
                span = Span(
                    trace_id=trace_id,
                    span_id=rng.randbytes(8),
                    parent_span_id=root_id,
                    name=name,
                    kind=Span.SPAN_KIND_CLIENT,
                    start_time_unix_nano=clock_ns,
                )
                clock_ns += rng.randint(5 * 10**6, 2 * 10**9)
                span.end_time_unix_nano = clock_ns
                _set_attributes(span, common_attributes | attributes)
                turn.append(span)

            user_text = self._generate_text(10, 40)
            if rng.random() < 0.1:
                user_text += f" reach me at {user}@example.com"
            history.append({"role": "user", "parts": [{"type": "text", "content": user_text}]})
            usage: Counter[str] = Counter()
            for remaining_tool_calls in range(rng.randint(0, 3), -1, -1):
                call = {
                    "type": "tool_call",
                    "id": f"call_{rng.getrandbits(64):016x}",
                    "name": rng.choice(TOOLS),
                    "arguments": {"query": self._generate_text(3, 10)},
                }
                part = call if remaining_tool_calls else {"type": "text", "content": self._generate_text(30, 120)}
                add_span(*self._build_chat_span(agent, history, part, usage))
                history.append({"role": "assistant", "parts": [part]})
                if remaining_tool_calls:
                    add_span(*self._build_tool_span(call, history))
                    expected["tool_calls"][call["name"]] += 1

            root = Span(
                trace_id=trace_id,
                span_id=root_id,
                name=f"invoke_agent {agent}",
                kind=Span.SPAN_KIND_INTERNAL,
                start_time_unix_nano=self._now_ns,
                end_time_unix_nano=clock_ns,
            )
            _set_attributes(
                root,
                {
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.agent.name": agent,
                    "gen_ai.conversation.id": thread_id,
                    "user.id": user,
                    "gen_ai.usage.input_tokens": usage["input_tokens"],
                    "gen_ai.usage.output_tokens": usage["output_tokens"],
                },
            )
            turn.append(root)
            for key, amount in (usage + Counter(spans=len(turn))).items():
                expected[key] += amount
            yield turn

    def _build_chat_span(
        self, agent: str, history: list[Any], part: dict[str, Any], usage: Counter[str]
    ) -> tuple[str, dict[str, Any]]:
        rng = self._rng
        provider, model = rng.choice(MODELS)
        input_tokens, output_tokens = 300 + 90 * len(history) + rng.randrange(90), rng.randint(20, 400)
        cached_tokens = rng.choice([0, input_tokens // 2])
        usage.update(
            model_calls=1, input_tokens=input_tokens, cached_input_tokens=cached_tokens, output_tokens=output_tokens
        )
        reason = "stop" if part["type"] == "text" else "tool_call"
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.request.temperature": 0.2,
            "gen_ai.response.id": f"resp_{rng.getrandbits(96):024x}",
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": input_tokens,
            "gen_ai.usage.cache_read.input_tokens": cached_tokens,
            "gen_ai.usage.output_tokens": output_tokens,
        }
        if self._has_content:
            attributes |= {
                "gen_ai.system_instructions": json.dumps([{"type": "text", "content": self._instructions[agent]}]),
                "gen_ai.input.messages": json.dumps(history),
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [part], "finish_reason": reason}]),
            }
        return f"chat {model}", attributes

    def _build_tool_span(self, call: dict[str, Any], history: list[Any]) -> tuple[str, dict[str, Any]]:
        result = self._generate_text(20, 100)
        history.append(
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": call["id"], "response": result}]}
        )
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call["name"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call["id"],
        }
        if self._has_content:
            attributes |= {
                "gen_ai.tool.call.arguments": json.dumps(call["arguments"]),
                "gen_ai.tool.call.result": result,
            }
        return f"execute_tool {call['name']}", attributes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--spans", type=int, default=100_000)
    parser.add_argument("--shape", choices=["lean", "content"], default="content")
    parser.add_argument("--batch", type=int, default=512, help="spans per request")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    workload, total_bytes = Workload(args.seed, args.shape), 0
    for index, body in enumerate(workload.generate_requests(args.spans, args.batch), start=1):
        total_bytes += (args.out / f"{index:06}.traces.pb").write_bytes(body)
    (args.out / "expected.json").write_text(json.dumps({"spans": workload.span_count, "threads": workload.threads}))
    bytes_per_span = total_bytes // workload.span_count
    print(f"{workload.span_count} spans, {len(workload.threads)} threads, {bytes_per_span} bytes per span")


if __name__ == "__main__":
    main()
