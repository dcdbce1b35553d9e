"""Spans, transcripts, search and provenance on synthetic threads, for cases that no recording contains."""

import itertools
import json
import random
import time
import uuid

import pytest

from tests.support import otlp
from tests.support.server import Server
from threadledger.storage.queries.provenance import MAX_NEARBY_SPANS

SECOND_NS = 10**9
DOCUMENT_TEXT = "Refunds are possible within thirty days of delivery."


class ThreadBuilder:
    """Builds one thread, with one span per second."""

    def __init__(self, server):
        self.server, self.thread, self.spans = server, f"a/{uuid.uuid4()}", []
        self.clock = itertools.count(time.time_ns() - 10_000 * SECOND_NS, SECOND_NS)
        self.root = None

    def add_span(self, build, *args, **options):
        span_options = {"parent": self.root, "start": next(self.clock), "seconds": 0.5} | options
        self.spans.append(build(*args, thread=self.thread, **span_options))
        return self.spans[-1]

    def start_turn(self, attrs=None):
        self.root = self.add_span(otlp.build_agent_span, "support", attrs, parent=None, seconds=60)
        return self.root

    def add_chat(self, messages=None, reply=None, attrs=None, **options):
        content = {"gen_ai.input.messages": messages, "gen_ai.output.messages": reply and [reply]}
        attributes = {key: json.dumps(value) for key, value in content.items() if value}
        return self.add_span(otlp.build_chat_span, attributes | (attrs or {}), **options)

    def add_tool(self, name="refund", call_id=None, arguments=None, attrs=None, **options):
        tool_attributes = {
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": arguments and json.dumps(arguments),
        }
        return self.add_span(
            otlp.build_tool_span,
            name,
            {key: value for key, value in tool_attributes.items() if value} | (attrs or {}),
            **options,
        )

    def add_retrieval(self, documents, operation="retrieval", key="gen_ai.retrieval.documents"):
        return self.add_span(
            otlp.build_span, operation, {"gen_ai.operation.name": operation, key: json.dumps(documents)}
        )

    def send(self, *logs, **options):
        self.server.send(otlp.encode_traces(*self.spans, **options))
        if logs:
            self.server.send(otlp.encode_logs(*logs), "logs")
        self.spans = []
        self.server.wait_for_backlog()

    def get_span(self, span, suffix=""):
        return self.server.get(f"traces/{span.trace_id.hex()}/spans/{span.span_id.hex()}{suffix}")

    def get_turns(self, **params):
        return self.server.get_thread(self.thread, "/transcript", **params)["items"]

    def get_messages(self):
        return [(turn["role"], *(part.get("content") for part in turn["parts"])) for turn in self.get_turns()]

    def matches_search(self, **params):
        return self.thread in [item["thread_id"] for item in self.server.get("threads", limit=1000, **params)["items"]]


@pytest.fixture
def builder(shared_server):
    thread_builder = ThreadBuilder(shared_server)
    thread_builder.start_turn()
    return thread_builder


def build_user_message(text):
    return {"role": "user", "parts": [{"type": "text", "content": text}]}


def build_reply(text):
    return build_user_message(text) | {"role": "assistant"}


def build_tool_request(*calls):
    return {
        "role": "assistant",
        "parts": [
            {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls
        ],
    }


def get_span_ids(steps):
    return [bytes.fromhex(step["span_id"]) for step in steps]


def get_missing_links(explanation):
    return {missing["link"]: missing["reason"] for missing in explanation["missing"]}


def test_span_detail_round_trip(builder):
    attrs = {"count": 3, "@events": "mine", "raw": b"\x00\xff", "ratio": float("nan"), "nested": {"a": [1, "b"]}}
    event = {"name": "retry", "time_unix_nano": 5 * SECOND_NS, "attributes": otlp.build_attributes({"n": 2})}
    link = {"trace_id": b"\1" * 16, "span_id": b"\2" * 8}
    call = builder.add_chat([build_user_message("Hi")], None, attrs, events=[event], links=[link], error="overloaded")
    builder.send(
        otlp.build_log("note", {"k": "v"}, span=call, body="written"), resource={"service.name": "shop", "user.id": "u"}
    )
    span = builder.get_span(call)
    assert {key: span["attributes"][key] for key in attrs} == attrs | {
        "raw": {"@bytes": "AP8="},
        "ratio": {"@double": "nan"},
    }
    assert (span["resource"], span["scope"]["name"]) == ({"service.name": "shop", "user.id": "u"}, "test")
    assert span["events"] == [{"name": "retry", "time": "1970-01-01T00:00:05Z", "attributes": {"n": 2}}]
    assert span["links"] == [{"trace_id": "01" * 16, "span_id": "02" * 8, "attributes": {}}]
    assert [(log["name"], log["body"], log["attributes"]) for log in span["logs"]] == [("note", "written", {"k": "v"})]
    assert (span["status_message"], span["cost_usd"], span["thread_id"]) == ("overloaded", "0.0035", builder.thread)
    assert span["content"]["input_messages"] == [build_user_message("Hi")]


def test_span_lists_redacted_kinds(builder):
    tool = builder.add_tool(arguments={"password": "correct horse battery"})
    builder.send()
    span = builder.get_span(tool)
    assert span["redacted"] and "horse" not in json.dumps(span)


def test_why_in_very_long_thread(builder):
    builder.start_turn()
    builder.clock = itertools.count(next(builder.clock), SECOND_NS // 10)
    for _ in range(MAX_NEARBY_SPANS + 50):
        builder.add_span(otlp.build_span, "poll")
    builder.start_turn()
    builder.add_chat([build_user_message("Refund it.")], build_tool_request(("c1", "refund", {})))
    tool = builder.add_tool(call_id="c1")
    builder.send()
    assert builder.get_span(tool, "/why")["request"]["text"] == "Refund it."


def test_why_in_trace_with_two_threads(shared_server):
    root, builders = otlp.build_span("batch"), [ThreadBuilder(shared_server) for _ in range(2)]
    for builder in builders:
        builder.root = builder.add_span(otlp.build_agent_span, parent=root)
        builder.add_chat([build_user_message(builder.thread)], build_tool_request(("c1", "refund", {})))
    tools = [builder.add_tool(call_id="c1") for builder in builders]
    shared_server.send(otlp.encode_traces(root, *builders[0].spans, *builders[1].spans))
    shared_server.wait_for_backlog()
    assert [builders[0].get_span(tool, "/why")["request"]["text"] for tool in tools] == [
        item.thread for item in builders
    ]


def test_python_repr_arguments_match_json(builder):
    arguments = {"order": "it's A-1", "amount": 60, "rush": True, "note": None}
    handler = {"input_str": repr(arguments), "kwargs": {}}
    builder.add_chat([build_user_message("Refund it")], build_tool_request(("", "refund", repr(arguments))))
    tools = [
        builder.add_tool(attrs={"gen_ai.tool.call.arguments": repr(arguments)}),
        builder.add_tool(attrs={"traceloop.span.kind": "tool", "traceloop.entity.input": json.dumps(handler)}),
        builder.add_tool(arguments=arguments),
    ]
    builder.send()
    spans = list(map(builder.get_span, tools))
    assert [span["content"]["arguments"] for span in spans] == [arguments] * 3
    assert len({span["action_digest"] for span in spans}) == 1
    assert builder.get_span(tools[0], "/why")["model_call"]["link"]["by"] == "name_and_arguments"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        (f"traces/{'a' * 32}/spans/{'b' * 16}/why", 404),
        (f"traces/nonsense/spans/{'b' * 16}", 400),
        ("threads/absent/transcript", 404),
        ("evaluations?cursor=x", 400),
        ("provenance", 400),
        ("provenance?tool=a&document=b", 400),
        ("provenance?tool=a&argument=b", 400),
        ("threads?attribute=b", 400),
        (f"threads?q={'x' * 201}", 400),
    ],
)
def test_invalid_request_rejected(shared_server, path, status):
    assert shared_server.http.get(f"/api/v1/{path}").status_code in ((400, 422) if status == 400 else (status,))


@pytest.mark.parametrize("seed", range(6))
def test_transcript_shows_each_message_once(builder, seed):
    """Messages repeat, calls fail and are retried, and the history is complete, truncated or absent."""
    rng, history, expected = random.Random(seed), [], []
    window = [None, 4, 1][seed % 3]
    for _ in range(12):
        builder.start_turn()
        request_text, reply_text = rng.choice(["yes", "no"]), rng.choice(["Sure?", "Done."])
        history.append(build_user_message(request_text))
        messages = history[-window:] if window else list(history)
        expected.append(("user", request_text))
        if rng.random() < 0.3:
            builder.add_chat(messages, error="overloaded")
            expected.append(("assistant",))
        builder.add_chat(messages, build_reply(reply_text))
        history.append(build_reply(reply_text))
        expected.append(("assistant", reply_text))
    rng.shuffle(builder.spans)
    builder.send()
    assert builder.get_messages() == expected


@pytest.mark.parametrize("padding", [10, 9000, 40_000])
def test_transcript_with_long_history(builder, padding):
    history = [build_user_message("Be brief." + " " * padding) | {"role": "system"}]
    for index in range(4):
        decoy = {"role": "assistant", "parts": [{"type": "text", "content": "not a message"}]}
        history += [
            build_user_message(f"ask {index}" + " " * 9000),
            build_user_message("and") | {"quoted": [decoy] * 3},
        ]
        builder.add_chat(history, build_reply(f"answer {index}"))
        history.append(build_reply(f"answer {index}"))
    builder.send()
    expected = [text for index in range(4) for text in (f"ask {index}", "and", f"answer {index}")]
    assert [text.strip() for _, text in builder.get_messages()] == ["Be brief.", *expected]


def test_unreported_messages_marked_as_history(builder):
    history = [build_user_message("one"), build_reply("two"), build_user_message("three")]
    builder.add_chat(history, build_reply("four"))
    builder.start_turn()
    builder.add_chat(
        [
            *history,
            build_reply("four"),
            build_user_message("five"),
            build_reply("a colleague"),
            build_user_message("seven"),
        ],
        build_reply("eight"),
    )
    builder.send()
    assert [text for _, text in builder.get_messages()] == [
        "one",
        "two",
        "three",
        "four",
        "five",
        "a colleague",
        "seven",
        "eight",
    ]
    assert [turn["from_history"] for turn in builder.get_turns()] == [True, True, False, False] * 2
    assert len(builder.get_turns(offset=-1)) == 4


def test_transcript_from_agent_content(builder):
    builder.start_turn(
        {
            "gen_ai.input.messages": json.dumps([build_user_message("Hi")]),
            "gen_ai.output.messages": json.dumps([build_reply("Bye")]),
        }
    )
    builder.add_chat(), builder.add_chat()
    builder.send()
    assert builder.get_messages() == [("user", "Hi"), ("assistant",), ("assistant", "Bye")]


def test_why_without_content_infers_model_call(builder):
    builder.add_chat()
    earlier, call, tool = builder.add_tool("lookup", "c0"), builder.add_chat(), builder.add_tool(call_id="c1")
    builder.add_chat()
    builder.send()
    explanation = builder.get_span(tool, "/why")
    assert get_span_ids([explanation["model_call"]]) == [call.span_id]
    assert (explanation["model_call"]["link"]["by"], explanation["model_call"]["link"]["inferred"]) == ("time", True)
    assert get_span_ids(result["span"] for result in explanation["tool_results"]) == [earlier.span_id]
    assert {"request", "prompt", "checkpoint", "idempotency_key", "agent_version"} <= get_missing_links(
        explanation
    ).keys()


def test_unrequested_tool_has_no_model_call(builder):
    builder.add_chat([build_user_message("Refund")], build_tool_request(("c1", "refund", {"n": 1})))
    requested, unrequested = builder.add_tool(arguments={"n": 1}), builder.add_tool(arguments={"n": 1})
    builder.send()
    assert builder.get_span(requested, "/why")["model_call"]["link"]["by"] == "name_and_arguments"
    explanation = builder.get_span(unrequested, "/why")
    assert (explanation["model_call"], explanation["request"]["text"]) == (None, "Refund")
    assert "by itself" in get_missing_links(explanation)["model_call"]
    assert get_span_ids(explanation["attempts"]) == [requested.span_id]


def test_concurrent_calls_matched_by_arguments(builder):
    start_ns = next(builder.clock)
    first = builder.add_chat(
        [build_user_message("a")],
        build_tool_request(("", "refund", {"n": 1}), ("", "mail", {"to": "x"})),
        start=start_ns,
    )
    builder.add_chat(
        [build_user_message("b")],
        build_tool_request(("", "refund", {"n": 2}), ("", "mail", {"to": "x"})),
        start=start_ns + 1,
    )
    refund, mail = builder.add_tool(arguments={"n": 1}), builder.add_tool("mail", arguments={"to": "x"})
    builder.send()
    assert get_span_ids([builder.get_span(refund, "/why")["model_call"]]) == [first.span_id]
    assert get_missing_links(builder.get_span(mail, "/why"))["model_call"].startswith("Unresolved")


def test_reused_and_generated_call_ids_resolve(builder):
    pairs = []
    for index, request_id, span_call_id in (
        (1, "call_0", "call_0"),
        (2, "call_0", "call_0"),
        (3, "", "adk-1"),
        (4, "c4", "own-4"),
    ):
        pairs.append(
            (
                builder.add_chat([build_user_message("go")], build_tool_request((request_id, "refund", {"n": index}))),
                builder.add_tool("refund", span_call_id, {"n": index}),
            )
        )
    builder.send()
    explanations = [builder.get_span(tool, "/why") for _, tool in pairs]
    assert get_span_ids(explanation["model_call"] for explanation in explanations) == [
        call.span_id for call, _ in pairs
    ]
    assert [explanation["attempts"] for explanation in explanations] == [[]] * 4


def test_why_for_child_of_tool_span(builder):
    version = str(uuid.uuid4())
    builder.start_turn({"gen_ai.agent.version": version, "gen_ai.workflow.version": "w7"})
    failed = builder.add_chat([build_user_message("Refund")], error="overloaded")
    prompt = {"gen_ai.prompt.name": "desk", "gen_ai.prompt.version": version, "gen_ai.request.temperature": 0.2}
    call = builder.add_chat([build_user_message("Refund")], build_tool_request(("c1", "refund", {})), prompt)
    tool = builder.add_tool(call_id="c1", arguments={"idempotency_key": "pay-17"})
    request = builder.add_span(otlp.build_span, "POST /refunds", parent=tool)
    builder.send()
    explanation = builder.get_span(request, "/why")
    assert get_span_ids([explanation["action"], explanation["model_call"]]) == [tool.span_id, call.span_id]
    assert (explanation["idempotency_key"], explanation["model_call"]["content"]["parameters"]["temperature"]) == (
        "pay-17",
        0.2,
    )
    assert [explanation["versions"][f"{kind}_version"] for kind in ("agent", "workflow", "prompt")] == [
        version,
        "w7",
        version,
    ]
    assert explanation["policy"]["action_digest"] == builder.get_span(tool)["action_digest"]
    assert get_span_ids(builder.get_span(call, "/why")["attempts"]) == [failed.span_id]
    for parameter in "agent_version", "prompt_version":
        [impact] = builder.server.get("provenance", **{parameter: version})["items"]
        assert (impact["thread_id"], get_span_ids(impact["actions"])) == (builder.thread, [tool.span_id])


def test_parent_cycle_terminates(builder):
    first, second = builder.add_tool("a"), builder.add_tool("b")
    first.parent_span_id, second.parent_span_id = second.span_id, first.span_id
    builder.send()
    assert sorted(turn["tool"] for turn in builder.get_turns()) == ["a", "b"]
    assert builder.get_span(first, "/why")["model_call"] is None


def test_document_and_memory_provenance(builder):
    used, unused, id_only, memory = (str(uuid.uuid4()) for _ in range(4))
    search = builder.add_retrieval(
        [{"id": used, "content": DOCUMENT_TEXT}, {"id": unused, "content": "Opening hours"}, {"id": id_only}]
    )
    builder.add_retrieval([{"id": memory, "content": "Prefers vouchers"}], "search_memory", "gen_ai.memory.records")
    query = build_user_message(f"{DOCUMENT_TEXT}\nPrefers vouchers\n" + "x" * 30)
    call = builder.add_chat([query], build_tool_request(("c1", "refund", {})))
    tool = builder.add_tool(call_id="c1")
    builder.start_turn()
    builder.add_chat([build_user_message("Something else")], build_tool_request(("c2", "mail", {})))
    builder.add_tool("mail", "c2")
    builder.send()

    context = builder.get_span(call, "/context")
    assert {item["id"]: item["in_prompt"] for item in context["documents"]} == {
        used: True,
        unused: False,
        id_only: None,
        memory: True,
    }
    shares = {item["kind"]: (item["share"], item["tokens"]) for item in context["shares"]}
    assert (context["estimated"], shares["retrieval"], shares["request"]) == (True, (0.68, 680), (0.32, 320))

    def get_impacted_ids(**query):
        [impact] = builder.server.get("provenance", **query)["items"]
        return get_span_ids(impact["model_calls"]), get_span_ids(impact["actions"])

    assert (
        get_impacted_ids(document=used)
        == get_impacted_ids(document=id_only)
        == get_impacted_ids(memory=memory)
        == ([call.span_id], [tool.span_id])
    )
    assert get_impacted_ids(document=unused) == ([], [])
    assert get_span_ids(builder.server.get("provenance", document=unused)["items"][0]["sources"]) == [search.span_id]
    assert builder.server.get("provenance", document=used[:-1])["items"] == []


def test_reported_shares_not_estimated(builder):
    call = builder.add_chat(
        attrs={"threadledger.context.history_tokens": 750, "threadledger.context.retrieval_tokens": 250}
    )
    builder.send()
    context = builder.get_span(call, "/context")
    assert not context["estimated"]
    assert {item["kind"]: item["share"] for item in context["shares"] if item["tokens"]} == {
        "history": 0.75,
        "retrieval": 0.25,
    }


def test_impact_by_nested_and_numeric_arguments(shared_server):
    name, builders = f"pay-{uuid.uuid4()}", [ThreadBuilder(shared_server) for _ in range(3)]
    for builder, amount in zip(builders, (500, 500.0, 5000), strict=True):
        builder.add_tool(name, arguments={"amount": amount, "to": {"cities": ["Zürich", "Bern"]}})
        builder.send()
    query = {"tool": name, "argument": ["amount=500.0", "to.cities=Zürich"], "limit": 1}
    pages = [shared_server.get("provenance", **query)]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(shared_server.get("provenance", **query, cursor=cursor))
    assert [item["thread_id"] for page in pages for item in page["items"]] == [builders[1].thread, builders[0].thread]


def test_evaluations_attach_to_span_and_thread(builder):
    response = str(uuid.uuid4())
    call = builder.add_chat([build_user_message("Hi")], build_reply("Hello"), {"gen_ai.response.id": response})

    def build_attributes(name, **extra_attributes):
        return {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.value": 0.5} | extra_attributes

    call.events.add(
        name="gen_ai.evaluation.result", time_unix_nano=1, attributes=otlp.build_attributes(build_attributes("on span"))
    )
    builder.send(
        otlp.build_log("gen_ai.evaluation.result", build_attributes("by span id"), span=call),
        otlp.build_log("gen_ai.evaluation.result", build_attributes(response, **{"gen_ai.response.id": response})),
        otlp.build_log("gen_ai.evaluation.result", build_attributes("of the run"), span=builder.root),
    )
    assert [item["name"] for item in builder.get_span(call)["evaluations"]] == ["on span", "by span id", response]
    assert [item["score"] for item in builder.get_turns()[-1]["evaluations"]] == [0.5] * 4
    [late] = builder.server.get("evaluations", name=response)["items"]
    assert (late["thread_id"], get_span_ids([late])) == (builder.thread, [call.span_id])
    page = builder.server.get("evaluations", thread_id=builder.thread, limit=3)
    next_page = builder.server.get("evaluations", thread_id=builder.thread, cursor=page["next_cursor"])
    assert [item["name"] for item in page["items"] + next_page["items"]] == [
        "of the run",
        response,
        "by span id",
        "on span",
    ]


def test_evaluation_with_reused_response_id(builder):
    other_builder, response = ThreadBuilder(builder.server), {"gen_ai.response.id": str(uuid.uuid4())}
    builder.add_chat(attrs=response)
    builder.send()
    call = other_builder.add_chat(attrs=response)
    other_builder.send(
        otlp.build_log("gen_ai.evaluation.result", {"gen_ai.evaluation.name": "tone"} | response, span=call)
    )
    counts = [
        len(thread_builder.server.get("evaluations", thread_id=thread_builder.thread)["items"])
        for thread_builder in (builder, other_builder)
    ]
    assert counts == [0, 1]


@pytest.mark.parametrize("replies", [[[1], [2], [3]], [[1, 2, 3]]], ids=["sequential", "parallel"])
def test_why_with_reused_call_id(builder, replies):
    history, tools = [build_user_message("Refund three orders")], []
    for orders in replies:
        request = build_tool_request(*(("call_0", "refund", {"order": order}) for order in orders))
        builder.add_chat(history, request)
        tools += [builder.add_tool("refund", "call_0", {"order": order}) for order in orders]
        parts = [{"type": "tool_call_response", "id": "call_0", "response": f"refunded {order}"} for order in orders]
        history = [*history, request, {"role": "tool", "parts": parts}]
    last_call = builder.add_chat(history, build_reply("Done"))
    builder.send()
    explanation = builder.get_span(last_call, "/why")
    assert get_span_ids(result["span"] for result in explanation["tool_results"]) == [tool.span_id for tool in tools]
    explanation = builder.get_span(tools[-1], "/why")
    assert explanation["model_call"]["asked_for"]["arguments"] == {"order": 3}
    assert explanation["attempts"] == []


def test_thread_search_by_text(builder):
    marker = uuid.uuid4().hex[:8]
    message_text = f'{marker} Ärger 😀 "a\\b"\n(100%) привет'
    builder.add_chat([build_user_message(json.dumps({"note": message_text}))])
    builder.send(otlp.build_log("gen_ai.user.message", span=builder.root, body={"content": f"logged-{marker}"}))
    for text in f"{marker} äRGER 😀", '"a\\b" (100%) ПРИВЕТ', f"LOGGED-{marker}":
        assert builder.matches_search(q=text), text
    for text in f"{marker} Arger", f"{marker}.*", "gen_ai.input.messages", "' OR 1=1 --":
        assert not builder.matches_search(q=text), text


def test_thread_search_by_fields_and_attributes(builder):
    builder.add_chat(attrs={"user.id": "kim", "plan": "gold=1", "seats": 12})
    builder.add_tool(error="down")
    builder.send(resource={"region": "eu", "shard": 7})
    criteria = {"user": "kim", "agent": "support", "model": "gpt-4o-2024-08-06", "tool": "refund", "error": True}
    assert builder.matches_search(
        **criteria, attribute=["plan=gold=1", "seats=12", "region=eu", "shard=7", "user.id=kim"]
    )
    for key in criteria:
        assert not builder.matches_search(**{key: "false"})
    for pair in "plan=gold", "seats=1", "absent=", "lan=gold=1":
        assert not builder.matches_search(attribute=pair)


def test_why_includes_approval_and_policy(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("name: desk\nrules:\n  - {name: refunds, tools: refund, approval: {roles: finance}}\n")
    with Server(tmp_path / "data", "--policy", policy) as server:
        server.http.headers["Authorization"] = f"Bearer {server.token}"

        def post_json(path, body, key=server.token):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.post(f"/api/v1/{path}", json=body, headers=headers).raise_for_status().json()

        key = post_json("keys", {"name": "lead", "person": "lead", "permissions": ["approve"], "roles": ["finance"]})
        builder, action = ThreadBuilder(server), {"tool": "refund", "arguments": {"n": 1}, "call_id": "c1"}
        proposal = post_json("proposals", action | {"thread_id": builder.thread})
        post_json(
            f"proposals/{proposal['id']}/decisions",
            {"decision": "approve", "digest": proposal["digest"]},
            key["secret"],
        )
        approved = builder.add_tool("refund", "c1", {"n": 1}, start=time.time_ns())
        unapproved = builder.add_tool("refund", "c2", {"n": 2}, start=time.time_ns())
        builder.send()

        explanation = builder.get_span(approved, "/why")
        [approval] = explanation["approvals"]
        assert (approval["source"], approval["approvers"]) == ("attested", [{"name": "lead", "role": "finance"}])
        assert (explanation["policy"]["policy_version"], explanation["policy"]["policy_rule"]) == (
            proposal["policy_version"],
            "refunds",
        )
        assert explanation["findings"] == []
        explanation = builder.get_span(unapproved, "/why")
        assert (explanation["approvals"], [item["kind"] for item in explanation["findings"]]) == (
            [],
            ["unapproved_action"],
        )
        assert "approval" in get_missing_links(explanation)


def test_why_reports_unknown_price_as_null(server):
    root = otlp.build_agent_span(thread="unpriced why", start=10**18, seconds=9)
    helper = otlp.build_agent_span("helper", parent=root, start=10**18 + 1)
    earlier = otlp.build_chat_span(model="our-own-model", parent=helper, start=10**18 + 2)
    call = otlp.build_chat_span(model="our-own-model", tokens=(7, 7), parent=root, start=10**18 + 3 * 10**9)
    server.send(otlp.encode_traces(root, helper, earlier, call))
    explanation = server.wait_for_backlog().get(f"traces/{call.trace_id.hex()}/spans/{call.span_id.hex()}/why")
    assert explanation["model_call"]["cost_usd"] is None
    assert [(sub_agent["agent"], sub_agent["unpriced_calls"]) for sub_agent in explanation["sub_agents"]] == [
        ("helper", 1)
    ]
