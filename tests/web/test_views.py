import html
import json
import random
import re
import time
from urllib.parse import urlencode

import pytest

from tests.support import otlp
from tests.support.identity import Caller
from tests.support.server import Server, wait_until
from tests.web import sample_data
from tests.web.page_client import PageClient, extract_hidden_fields, extract_text
from threadledger.web import urls
from threadledger.web.views.thread import SPANS_PER_PAGE

SECONDS_PER_DAY = 86_400


@pytest.fixture(scope="module")
def reviewer(site):
    return PageClient(site.url, site.reviewer.secret)


def create_tenant(site, name, *spans):
    """Create the tenant `name` with only `spans`. Return its signed-in page client and its API caller."""
    caller = Caller.create(site.server, "ingest", "read_totals", "read_content", "administer", tenant=name)
    site.server.send(otlp.encode_traces(*spans), headers=caller.headers)
    site.server.wait_for_backlog()
    return PageClient(site.url, caller.secret), caller


def test_tenant_isolation(site):
    client, _ = create_tenant(site, "other")
    for path in [*site.totals_pages, *site.content_pages, urls.build_url("/threads", q=site.span.split("/")[2])]:
        response = client.get(path)
        is_other_tenants_resource = path.startswith(("/threads/", "/traces/", "/approvals/0"))
        assert response.status_code == (404 if is_other_tenants_resource else 200), path
        assert sample_data.CONTENT_MARKER not in response.text and "gpt-4o-2024" not in response.text


def test_approver_is_redirected_to_the_inbox(site):
    client = PageClient(site.url, Caller.create_person(site.server, "bo").secret)
    inbox = client.get("/")
    assert inbox.url.path == "/approvals" and 'href="/threads' not in inbox.text
    assert {client.get(path).status_code for path in (site.thread, site.span, "/costs", "/ledger")} == {403}


def test_security_headers(site, reviewer):
    for path in "/sign-in", "/ledger", "/no-such-page", "/threads/no-such-thread":
        headers = reviewer.get(path).headers
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|http|data:|\*", policy) and headers["cache-control"] == "no-store"


def test_direction_override_is_escaped(site, reviewer):
    for path in site.totals_pages + site.content_pages:
        outside_fields = re.sub(r'<textarea.*?</textarea>| value="[^"]*"', "", reviewer.get(path).text, flags=re.S)
        assert "\u202e" not in outside_fields, path
    assert 'value="a\u202eb"' in reviewer.get("/threads", params={"q": "a\u202eb"}).text


def test_overview_totals_and_unpriced_calls(site):
    previous_week_ns = time.time_ns() - 8 * SECONDS_PER_DAY * sample_data.NS_PER_SECOND
    calls = [otlp.build_chat_span(thread=f"t{number}") for number in range(3)]
    other_calls = [
        otlp.build_chat_span(thread="odd", model="custom-model"),
        otlp.build_chat_span(thread="old", start=previous_week_ns, tokens=(2000, 200)),
    ]
    client, _ = create_tenant(site, "overview", *calls, *other_calls)
    assert "Spend $0.0175" in client.get_text("/")
    week_text = client.get_text("/", period="7d")
    assert "Spend $0.0105 +50% from the previous period" in week_text
    assert "Unpriced calls 1 Excluded" in week_text and "Models with no price custom-model 1 call" in week_text
    assert "Most expensive threads All threads t0 1 call $0.0035" in week_text
    assert re.search("Ledger sealed (just now|1 min ago)", week_text)


def test_chart_columns_sum_to_the_total(site):
    rng, now = random.Random(8), time.time_ns()
    ages = [rng.uniform(60, days * SECONDS_PER_DAY) for days in (0.9, 6, 80, 500, 1500) for _ in range(6)]
    calls = [
        otlp.build_chat_span(
            {"user.id": f"u{index % 8}"},
            thread=f"t{index}",
            tokens=(0, 10**6),
            start=now - int(age * sample_data.NS_PER_SECOND),
        )
        for index, age in enumerate(ages)
    ]
    client, _ = create_tenant(site, "chart", *calls)
    since = time.strftime("%F", time.gmtime(time.time() - 600 * SECONDS_PER_DAY))
    for unit, period in (
        ("hour", "period=24h"),
        ("day", "period=90d"),
        ("week", f"from={since}"),
        ("month", "period=all"),
    ):
        response = client.get(f"/costs?by=user&{period}")
        tooltips = [
            re.findall(r"\$([\d.]+)", tooltip) for tooltip in re.findall('data-tooltip="([^"]*)"', response.text)
        ]
        total = re.search(r"Spend \$([\d.]+)", extract_text(response))[1]
        assert (
            f"Spend by {unit}" in response.text and sum(float(tooltip[0]) for tooltip in tooltips) == float(total) > 0
        )
        assert all(float(tooltip[0]) == sum(map(float, tooltip[1:])) for tooltip in tooltips)


def test_chart_tolerates_clock_skew(site):
    start_times = (time.time_ns() - 60 * sample_data.NS_PER_SECOND, 1, 7 * 10**18)
    client, _ = create_tenant(
        site, "clocks", *(otlp.build_chat_span(thread=f"t{start}", start=start) for start in start_times)
    )
    for period in "24h", "30d", "all":
        tooltips = re.findall('data-tooltip="([^"]*)"', client.get("/", params={"period": period}).text)
        assert len(tooltips) <= 120 and "$0.0035" in tooltips[-1] + tooltips[-2]


def test_thread_search_and_filters(site, reviewer):
    for query in {"q": "count TO"}, {"q": "long"}, {"agent": "support", "state": ""}, {"error": "false"}:
        page_text = reviewer.get_text("/threads", **query)
        assert "Count to 130. long · support" in page_text and sample_data.CONTENT_MARKER not in page_text
    for query in {"q": site.span.split("/")[2]}, {"tool": sample_data.TOOL}, {"finding": "true"}:
        page_text = reviewer.get_text("/threads", **query)
        assert f"{sample_data.CONTENT_MARKER} request" in page_text and "Count to" not in page_text
    assert "No thread matches" in reviewer.get_text("/threads", q="absent")


def test_first_message_from_a_log_record(site):
    call = otlp.build_chat_span(thread="t")
    client, caller = create_tenant(site, "logs", call)
    log = otlp.build_log("gen_ai.user.message", span=call, body={"content": "Where is my parcel?"})
    site.server.send(otlp.encode_logs(log), "logs", caller.headers)
    site.server.wait_for_backlog()
    assert "Where is my parcel? t · shop" in client.get_text("/threads")


def test_thread_list_pagination(site):
    client, _ = create_tenant(
        site, "many", *(otlp.build_chat_span(thread=f"t{index}", tokens=(index, 1)) for index in range(70))
    )
    path, pages = "/threads?sort=cost", []
    while path:
        page = client.get(html.unescape(path)).text
        pages.append(re.findall(r'href="/threads/t(\d+)"', page))
        path = next(iter(re.findall('rel="next" href="([^"]*)"', page)), None)
    assert [len(page_numbers) for page_numbers in pages] == [30, 30, 10]
    assert [int(number) for page_numbers in pages for number in page_numbers] == list(range(69, -1, -1))


def test_turn_url_selects_its_page(site, reviewer):
    spans = site.reviewer.get("threads/long/spans", operation="chat", limit=200)["items"]
    page = reviewer.get(urls.build_turn_url("long", spans[99]["span_id"]))
    assert f'id="s-{spans[99]["span_id"]}"' in page.text
    assert "Steps 61 to 120 of 130" in extract_text(page) and "Reply 100. $0.2510" in extract_text(page)


def test_partial_and_unpriced_costs_are_marked(site):
    step = {"gen_ai.conversation.id": "odd", "gen_ai.agent.checkpoint.id": "c"}
    call = otlp.build_chat_span(step, model="custom-model")
    client, caller = create_tenant(
        site, "partial", call, *sample_data.build_conversation("long", "Count.", call_count=SPANS_PER_PAGE)
    )
    site.server.send(otlp.encode_logs(otlp.build_log("gen_ai.agent.checkpointed", step)), "logs", caller.headers)
    site.server.wait_for_backlog()
    checkpoint = client.get_text("/threads/odd/checkpoint", id="c")
    assert "Cost from here unpriced" in checkpoint and "chat custom-model unpriced" in checkpoint
    first = client.get("/threads/long/spans")
    last = client.get(html.unescape(re.search('rel="next" href="([^"]*)"', first.text)[1]))
    assert all("count only those on this one" in extract_text(page) for page in (first, last))


def test_long_history_is_truncated(site):
    history = [
        {"role": ("user", "assistant")[index % 2], "parts": [sample_data.build_text_part(f"Line {index}.")]}
        for index in range(3001)
    ]
    client, _ = create_tenant(
        site, "long-history", otlp.build_chat_span({"gen_ai.input.messages": json.dumps(history)}, thread="t")
    )
    page = client.get("/threads/t")
    assert len(page.content) < 50_000 and "earlier messages" in page.text and "Line 3000." in page.text


def test_corpus_pages_render(site, corpus):
    caller = Caller.create(site.server, "ingest", "read_totals", "read_content", tenant="recordings")
    for name in "langgraph-openinference", "pydantic-ai-anthropic", "openai-sdk-otel-v2-logs", "case-odd-text":
        for file in sorted((corpus / name).glob("*.pb")):
            site.server.send(file.read_bytes(), file.name.split(".")[-2], caller.headers)
    site.server.wait_for_backlog()
    client, explained_count = PageClient(site.url, caller.secret), 0
    for path in re.findall('href="(/threads/[^"]*)"', client.get("/threads").text)[::3]:
        transcript = client.get(html.unescape(path)).raise_for_status().text
        for span in re.findall('href="(/traces/[^"]*)/why"', transcript)[-2:-1]:
            assert "Why did" in client.get_text(f"{span}/why") and "Record" in client.get_text(span)
            explained_count += 1
    assert explained_count >= 3


def test_erased_thread_shows_cost_without_content(site):
    client, caller = create_tenant(site, "erasing", *sample_data.build_conversation("held", "Keep this."))
    tool = sample_data.send_markup_thread(site.server, caller.headers)
    proposal = caller.propose(sample_data.build_proposal(), thread_id=sample_data.THREAD)
    caller.call_api("POST", "holds", {"thread_id": "held", "reason": sample_data.build_name("dispute")}, 201)
    caller.call_api(
        "POST",
        "erasures",
        {"thread_id": sample_data.THREAD, "reason": sample_data.build_name("request"), "dry_run": False},
    )
    site.server.wait_for_backlog()
    span = f"/traces/{tool.trace_id.hex()}/spans/{tool.span_id.hex()}"
    thread_paths = [site.thread + suffix for suffix in ("", "/checkpoints", "/approvals")]
    other_paths = [
        "/threads",
        span,
        f"{span}/why",
        site.content_pages[2],
        f"/approvals/{proposal['id']}",
        "/ledger/audit",
    ]
    for path in thread_paths + other_paths:
        page_text = client.get_text(path)
        assert sample_data.CONTENT_MARKER not in page_text and sample_data.build_name("user") not in page_text, path
        assert path not in thread_paths or ("Erased on" in page_text and "Cost $0.0035" in page_text)
    assert client.get_text(f"{span}/why").count("Erased on") == 1
    ledger = client.get_text("/ledger")
    assert sample_data.build_name("dispute") in ledger and sample_data.build_name("request") in ledger
    verdict = extract_text(client.submit_form(site.thread, "/ledger"))
    assert "Intact This thread" in verdict and "Authorized deletions" in verdict


def test_edit_preserves_types_and_invalid_input(site, reviewer):
    proposal = site.agent.propose(sample_data.build_proposal())
    path, form = f"/approvals/{proposal['id']}", {"decision": "edit", "comment": "Less the voucher"}
    names = {label: f"argument-{index}" for index, label in enumerate(proposal["arguments"])}
    for invalid_value in "six hundred", "1,20", "NaN":
        response = reviewer.submit_form(path, **form, **{names["amount"]: invalid_value})
        assert (
            response.status_code == 400
            and "Amount must be a number, such as 1200.5 or 1,200.50. Nothing" in extract_text(response)
        )
        assert f'value="{invalid_value}"' in response.text and "Less the voucher" in response.text
    reviewer.submit_form(path, **form, **{names["amount"]: "630.5", names["urgent"]: "false", "after-0": "007"})
    edited = site.agent.reload_proposal(proposal)
    assert edited["arguments"] == proposal["arguments"] | {"amount": 630.5, "urgent": False}
    assert (edited["state"], edited["write"]["after"]) == ("approved", "007")


def test_history_shows_edited_values_first(site, reviewer):
    write = {"target": "orders/7", "before": 0, "after": 690, "after_argument": "amount"}
    proposal = site.agent.propose({"tool": "tool pay", "arguments": {"amount": 690}, "write": write})
    path = f"/approvals/{proposal['id']}"
    assert re.search(r'<label>Amount\s*<input name="after-0"', reviewer.get(path).text)
    reviewer.submit_form(path, decision="edit", **{"after-0": "630"})
    site.server.wait_for_backlog()
    page_text = reviewer.get_text("/approvals/history", tool="tool pay")
    assert re.search(
        r"Approved tool pay \(amount: 630\) .* Edited .* had asked for tool pay \(amount: 690\)", page_text
    )


@pytest.mark.parametrize(("decision", "state"), [("reject", "rejected"), ("respond", "responded")])
def test_decision_comment_reaches_the_agent(site, reviewer, decision, state):
    proposal = site.agent.propose(sample_data.build_proposal())
    reviewer.submit_form(f"/approvals/{proposal['id']}", decision=decision, comment="No.\r\nAsk again.")
    decided = site.agent.reload_proposal(proposal)
    assert (decided["state"], decided["decisions"][0]["comment"]) == (state, "No.\nAsk again.")


def test_vote_with_outdated_digest_is_rejected(site, reviewer):
    proposal = site.agent.propose(sample_data.build_proposal())
    path = f"/approvals/{proposal['id']}"
    response = reviewer.post(
        path, data=extract_hidden_fields(reviewer.get(path)) | {"decision": "approve", "digest": "earlier"}
    )
    assert response.status_code == 409 and site.agent.reload_proposal(proposal)["state"] == "pending"


def test_invalid_parameters_render_an_error_page(site, reviewer):
    rng = random.Random(8)
    names = [
        "period",
        "from",
        "to",
        "by",
        "limit",
        "sort",
        "cursor",
        "offset",
        "at",
        "trace",
        "id",
        "q",
        "kind",
        "against",
    ]
    values = ["x", "-1", "9" * 30, "\0", "2261-12-31", "1970-01-01", "é" * 300, sample_data.THREAD]
    paths = [path.partition("?")[0] for path in site.totals_pages + site.content_pages]
    for path in paths:
        query = urlencode({name: rng.choice(values) for name in rng.sample(names, 3)})
        response = reviewer.get(f"{path}?{query}")
        assert response.status_code in (200, 400, 404) and "<main" in response.text, (path, query)
    assert "before it begins" in extract_text(reviewer.get("/costs?from=2026-02-02&to=2026-01-01"))


def test_open_server_allows_reads_but_no_votes(clickhouse, tmp_path):
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url) as server:
        client = PageClient(server.url)
        server.send(otlp.encode_traces(*sample_data.build_conversation("a\nb", "Hello")))
        proposal = server.http.post("/api/v1/proposals", json={"tool": "pay", "review": True}).json()
        server.wait_for_backlog()
        assert "A decision needs a named person" in client.get_text(f"/approvals/{proposal['id']}")
        assert client.submit_form("/ledger", f"/approvals/{proposal['id']}", decision="approve").status_code == 403
        assert server.http.post("/api/v1/sign-in-links", json={}).status_code == 400
        wait_until(lambda: "Waiting for a seal 0" in client.get_text("/ledger"), poll_interval=0.2)
        assert "Intact This thread is as it was sealed" in extract_text(
            client.submit_form(urls.build_thread_url("a\nb"), "/ledger")
        )
        clickhouse.execute_sql(
            "ALTER TABLE records UPDATE name = 'other' WHERE name LIKE 'chat%' SETTINGS mutations_sync = 2"
        )
        verdict = extract_text(client.submit_form("/ledger", scope="day"))
        assert "Not intact" in verdict and "was changed" in verdict
