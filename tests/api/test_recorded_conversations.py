"""Transcripts and /why on every recording, compared with the scenario from which it was recorded."""

import json
import re
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from tests.recorders.plan import make_plan
from tests.support import check_corpus

RECORDING_NAMES = sorted(
    path.name.removesuffix(".tar.xz") for path in (Path(__file__).parents[1] / "data/corpus").glob("*.xz")
)
LANGGRAPH_RECORDINGS = [name for name in RECORDING_NAMES if name.startswith("langgraph-")]
FRAMEWORK_RECORDINGS = [name for name in RECORDING_NAMES if not name.startswith(("langgraph-", "case-"))]
SCENARIO_TOOLS = ("lookup_order", "issue_refund")
REQUIRED_LINKS = ("request", "model_call", "prompt", "delegation")

# The five conversations of the LangGraph scenario. `>` marks a sub-agent, `!` a failure, and N is an order id.
CONVERSATION_PATTERNS = [
    r"user: Where are N(, N)+\?;calls:( lookup_order)+;(tool: lookup_order!?;){3,4}assistant: All delivered\.;"
    r"user: Email me that\.;calls: send_email;tool: send_email;assistant: The email is on its way\.;",
    r"user: Refund N\.;calls: issue_refund;(tool: issue_refund;assistant: Refunded\.;){2}",
    r"user: N is broken\.;calls: issue_refund;tool: issue_refund;assistant: Partly refunded\.;"
    r"user: Only check N\.;calls: lookup_order;tool: lookup_order;assistant: It was delivered\.;",
    r"user: Money back for N\.;calls: lookup_order;tool: lookup_order!;tool: lookup_order;calls: issue_refund;"
    r"result: [^;]*Outside the return window[^;]*;assistant: Declined\.;",
    r"user: Double charge on N\.;calls: ask_billing;>user: Was N billed twice\?;>calls: lookup_order;>tool: "
    r"lookup_order;"
    r">assistant: Yes, twice\.;tool: ask_billing;calls: issue_refund;tool: issue_refund;assistant: Refunded\.;",
]


@pytest.fixture(scope="module")
def transcripts(server, corpus):
    """For each recording, the transcript of each thread."""
    sync = Path(sys.executable).with_name("threadledger-sync")
    for name in *LANGGRAPH_RECORDINGS, *FRAMEWORK_RECORDINGS:
        check_corpus.replay_recording(server.url, corpus / name)
    for name in "langgraph-official", "langgraph-openinference":
        check_corpus.sync_checkpoints(server.url, corpus / name / "checkpoints.sqlite", sync)
    server.wait_for_backlog()
    return {
        name: {
            thread: server.get_thread(thread, "/transcript")["items"] for thread in read_expected_threads(corpus, name)
        }
        for name in (*LANGGRAPH_RECORDINGS, *FRAMEWORK_RECORDINGS)
    }


def read_expected_threads(corpus, name):
    return json.loads((corpus / name / "expected.json").read_text())["threads"]


def get_text(turn):
    return "".join(part["content"] for part in turn["parts"] if part["type"] == "text")


def get_tool_calls(turn):
    return [part for part in turn["parts"] if part["type"] == "tool_call"]


def format_outline(turns):
    def format_line(turn):
        if turn["operation"] == "execute_tool":
            return f"tool: {turn['tool']}{'!' * turn['error']}"
        if turn["role"] == "tool":
            return f"result: {turn['parts'][0]['response']}"
        return (
            "calls: " + " ".join(call["name"] for call in get_tool_calls(turn))
            if get_tool_calls(turn)
            else f"{turn['role']}: {get_text(turn)}"
        )

    lines = (">" * turn["depth"] + format_line(turn) + ";" for turn in turns if turn["role"] != "system")
    return re.sub(r"A-\d{4}", "N", "".join(lines))


def explain_turn(server, turn):
    return server.get(f"traces/{turn['trace_id']}/spans/{turn['span_id']}/why")


def find_conversation(recorded, name, index):
    return next(
        turns for turns in recorded[name].values() if re.fullmatch(CONVERSATION_PATTERNS[index], format_outline(turns))
    )


def get_tool_executions(turns, tool):
    return [turn for turn in turns if turn["operation"] == "execute_tool" and turn["tool"] == tool]


@pytest.mark.parametrize("name", FRAMEWORK_RECORDINGS)
def test_framework_transcript_matches_plan(transcripts, name):
    plan = make_plan(name, 1)
    for thread, turns in transcripts[name].items():
        planned_turns = [turn for turn in plan["turns"] if turn["thread"] == thread]
        user_texts = [get_text(turn) for turn in turns if turn["role"] == "user" and not turn["depth"]]
        assert len(user_texts) == len(planned_turns)
        assert all(turn["text"] in user_text for turn, user_text in zip(planned_turns, user_texts, strict=True))

        replies = [
            get_text(turn) for turn in turns if turn["role"] == "assistant" and not turn["depth"] and get_text(turn)
        ]
        assert replies == [f"Ticket {turn['ticket']} is settled. Anything else?" for turn in planned_turns]

        planned = [call for turn in planned_turns for step in turn["steps"] for call in step]
        requested = [call for turn in turns for call in get_tool_calls(turn)]
        assert [[call["name"], call["arguments"]] for call in requested if call["name"] in SCENARIO_TOOLS] == planned

        results = [part for turn in turns if turn["role"] == "tool" for part in turn["parts"]]
        assert sorted(part["id"] for part in results) == sorted(call["id"] for call in requested)
        for call in requested:
            if call["name"] in SCENARIO_TOOLS and [call["name"], call["arguments"]["order_id"]] != plan["fail"]:
                result = next(part["response"] for part in results if part["id"] == call["id"])
                assert call["arguments"]["order_id"] in str(result)

        roles = "".join(turn["role"][0] for turn in turns if turn["role"] != "system" and not turn["depth"])
        assert re.fullmatch("(u(at+)+a){2}", roles)
        assert turns[0]["role"] == "system" and "You help shop customers" in get_text(turns[0])


@pytest.mark.parametrize("name", LANGGRAPH_RECORDINGS)
def test_langgraph_conversations_appear_once(transcripts, name):
    outlines = [format_outline(turns) for turns in transcripts[name].values()]
    assert [sum(bool(re.fullmatch(pattern, outline)) for outline in outlines) for pattern in CONVERSATION_PATTERNS] == [
        1
    ] * 5, outlines


@pytest.mark.parametrize("name", [*LANGGRAPH_RECORDINGS, *FRAMEWORK_RECORDINGS])
def test_turns_sum_to_thread_totals(server, transcripts, corpus, name):
    for thread, turns in transcripts[name].items():
        assert (
            sum(turn["role"] == "assistant" for turn in turns)
            == read_expected_threads(corpus, name)[thread]["model_calls"]
        )
        assert sum(Decimal(turn["cost_usd"]) for turn in turns) == Decimal(server.get_thread(thread)["cost_usd"])


@pytest.mark.parametrize("name", ["langgraph-double", "crewai-openinference", "openai-sdk-otel-v2-logs"])
def test_transcript_pagination(server, transcripts, name):
    thread, all_turns = max(transcripts[name].items(), key=lambda item: len(item[1]))
    pages = [server.get_thread(thread, "/transcript", limit=1)]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(server.get_thread(thread, "/transcript", limit=1, cursor=cursor))
    assert [turn for page in pages for turn in page["items"]] == all_turns
    assert len(pages) == pages[0]["steps"]


@pytest.mark.parametrize("name", [*LANGGRAPH_RECORDINGS, *FRAMEWORK_RECORDINGS])
def test_why_links_each_tool_to_model_call(server, transcripts, corpus, name):
    """The tests above match the turns to the scenario, which requests each tool call exactly once."""
    for thread, turns in transcripts[name].items():
        tools = [turn for turn in turns if turn["operation"] == "execute_tool"]
        assert len(tools) == sum(server.get_thread(thread)["tool_calls"].values())
        for tool in tools:
            explanation, call_id = explain_turn(server, tool), tool["parts"][0]["id"]
            [(index, requested)] = [
                (index, call)
                for index, turn in enumerate(turns)
                for call in get_tool_calls(turn)
                if call["id"] == call_id
            ]
            assert explanation["model_call"]["span_id"] == turns[index]["span_id"]
            assert explanation["model_call"]["asked_for"] == requested
            assert requested["name"] == tool["tool"].lower().replace(" ", "_")
            if "order_id" in requested["arguments"] and tool["arguments"]:
                assert requested["arguments"]["order_id"] in str(tool["arguments"])
            assert explanation["model_call"]["link"]["inferred"] == (not tool["tool_call_id"])
            request = [turn for turn in turns[:index] if turn["role"] == "user" and not turn["depth"]][-1]
            assert explanation["request"]["text"] == get_text(request)
            assert len(explanation["delegations"]) == tool["depth"]
            assert not [missing for missing in explanation["missing"] if missing["link"] in REQUIRED_LINKS]


@pytest.mark.parametrize("name", ["langgraph-official", "langgraph-openinference"])
def test_why_includes_checkpoints_and_interventions(server, transcripts, corpus, name):
    first, replayed = (
        explain_turn(server, run)
        for run in get_tool_executions(find_conversation(transcripts, name, 1), "issue_refund")
    )
    expected = read_expected_threads(corpus, name)[first["thread_id"]]["tool_checkpoints"]
    assert [item["checkpoint"]["checkpoint_id"] for item in (first, replayed)] == [
        item["checkpoint_id"] for item in expected
    ]
    assert first["checkpoint_after"]["step"] == first["checkpoint"]["step"] + 1
    assert [(item["source"], item["decision"]) for item in first["approvals"]] == [("reported", "approve")]
    assert (first["attempts"], [item["span_id"] for item in replayed["attempts"]]) == ([], [first["span"]["span_id"]])
    assert [item["kind"] for item in replayed["interventions"]] == ["decision", "replay"]
    assert "repeated_side_effect" in [item["kind"] for item in replayed["findings"]]

    forked = find_conversation(transcripts, name, 2)
    edited = explain_turn(server, *get_tool_executions(forked, "issue_refund"))
    assert edited["action"]["arguments"] == edited["approvals"][0]["edited_arguments"]
    assert edited["action"]["arguments"] != edited["model_call"]["asked_for"]["arguments"]
    assert [
        item["kind"] for item in explain_turn(server, *get_tool_executions(forked, "lookup_order"))["interventions"]
    ] == ["state_edit"]

    nested = find_conversation(transcripts, name, 4)
    refund = explain_turn(server, *get_tool_executions(nested, "issue_refund"))
    assert [(item["agent"], item["model_calls"]) for item in refund["sub_agents"]] == [("billing_agent", 2)]
    assert [(item["result"], item["span"]["span_id"]) for item in refund["tool_results"]] == [
        ("Yes, twice.", get_tool_executions(nested, "ask_billing")[0]["span_id"])
    ]


def test_search_matches_escaped_text(server, transcripts):
    matches = {thread["thread_id"] for thread in server.get("threads", q="ZÜRICH", limit=1000)["items"]}
    assert matches == {thread for name in FRAMEWORK_RECORDINGS for thread in transcripts[name]}


@pytest.mark.parametrize("name", ["google-adk-2-native", "langgraph-openinference", "mcp-sdk", "strands-native"])
def test_impact_by_argument_of_tool_request(server, transcripts, name):
    thread, turns = next(
        (thread, turns) for thread, turns in transcripts[name].items() if get_tool_executions(turns, "lookup_order")
    )
    requested = next(call for turn in turns for call in get_tool_calls(turn) if call["name"] == "lookup_order")
    matches = server.get("provenance", tool="lookup_order", argument=f"order_id={requested['arguments']['order_id']}")
    expected = [
        run["span_id"] for run in get_tool_executions(turns, "lookup_order") if run["parts"][0]["id"] == requested["id"]
    ]
    assert [(item["thread_id"], [run["span_id"] for run in item["actions"]]) for item in matches["items"]] == [
        (thread, expected)
    ]
