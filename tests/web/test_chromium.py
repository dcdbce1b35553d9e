"""The pages in a real browser. Any console error, and any request that leaves the server, fails a test."""

import re
import shutil
import uuid
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import otlp
from tests.support.identity import Caller
from tests.web import sample_data

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the browser tests need Chromium (apt install chromium)")
expect.set_options(timeout=30_000)

# Each window would render two hidden pages for its address bar, which cost several times more than a tested page.
_ADDRESS_BAR_FEATURES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup"
# Chromium reads only the last --disable-features, so Playwright's defaults are repeated here.
_NETWORK_FEATURES = "AimEnabled,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PreconnectToSearch"
_FLAKY_FEATURES = (
    "AvoidCorsURLLoaderRestartOnRedirect,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,"
    "HttpsFirstBalancedModeAutoEnable,HttpsUpgrades,PaintHolding,SuppressFullscreenFromUnfocusedView,"
    "ThirdPartyStoragePartitioning"
)


@pytest.fixture(scope="module")  # not session scope: Playwright keeps an event loop running in this thread
def browser():
    features = f"--disable-features={_ADDRESS_BAR_FEATURES},{_NETWORK_FEATURES},{_FLAKY_FEATURES}"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-software-rasterizer", features]
        )


@pytest.fixture
def page(browser, site):
    errors, allowed_prefixes = [], (f"{site.url}/", site.provider.url.replace("127.0.0.1", "localhost"))
    with browser.new_context(base_url=site.url) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: (
                (request.url.startswith(allowed_prefixes) and request.url != f"{site.url}/injected")
                or errors.append(request)
            ),
        )
        yield page
    assert not errors


def sign_in(page, caller, path="/connect"):
    """Sign in with a single-use link, as the demo does."""
    page.goto(caller.call_api("POST", "sign-in-links", {"next": path}, 201)["url"])
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def focus_with_tab(page, target):
    target.wait_for()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab does not reach {target}")


def test_navigation_from_sign_in_to_provenance(page, site):
    page.goto("/")
    page.get_by_label("API key").fill(site.reviewer.secret)
    page.get_by_role("button", name="Sign in with a key").click()
    page.get_by_role("link", name=sample_data.THREAD).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(sample_data.THREAD)
    expect(page.locator(".turn.user")).to_contain_text(sample_data.build_name("request"))
    expect(page.locator(".turn.model .turn-cost").first).to_contain_text("$0.0035")
    page.locator(".turn.tool").get_by_role("link", name="Why?").click()
    flow = page.get_by_role("list", name="From the request to the effect")
    expect(flow.locator(".label")).to_have_text(["Request", "Model", "Checkpoint", "Policy", "Approval", "Effect"])
    expect(flow).to_contain_text(f"Rejected by {sample_data.build_name('reviewer')[:60]}")
    page.get_by_role("link", name="In the transcript").click()
    expect(page.locator(".turn.tool:target")).to_be_in_viewport()

    with page.expect_download() as download:
        page.get_by_role("link", name="Evidence file").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert any(sample_data.CONTENT_MARKER.encode() in archive.read(name) for name in archive.namelist())
    page.get_by_role("button", name="Verify").click()
    expect(page.get_by_role("heading", name="Intact", exact=True)).to_be_visible()


def test_oidc_sign_in_and_approval_by_keyboard(page, site):
    proposal = site.agent.propose(sample_data.build_proposal())
    site.provider.set_user({"sub": sample_data.build_name("ada"), "roles": ["threadledger:approve", sample_data.ROLE]})
    page.goto("/approvals")
    for target in (
        page.get_by_role("link", name="Continue with single sign-on"),
        page.get_by_role("link", name="Allow"),
        page.get_by_role("link", name="Review", exact=True).first,
    ):
        focus_with_tab(page, target)
        page.keyboard.press("Enter")
    expect(page.locator(".change .after")).to_contain_text(f"{sample_data.build_name('after')} ⟨U+202E⟩")
    focus_with_tab(page, page.get_by_label("Comment"))
    page.keyboard.insert_text(sample_data.build_name("comment"))
    focus_with_tab(page, page.get_by_role("button", name="Approve", exact=True))
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Approved.")
    expect(page.locator(".votes")).to_contain_text(sample_data.build_name("comment"))
    [vote] = site.agent.reload_proposal(proposal)["decisions"]
    assert (vote["actor"], vote["comment"]) == (sample_data.build_name("ada"), sample_data.build_name("comment"))


def test_edit_preserves_unmodified_fields(page, site):
    arguments = {
        "amount": 690,
        "note": "\nfirst\r\nsecond ",
        "code": " 007",
        "more": {"a": None},
        "odd": sample_data.build_content(1),
    }
    proposal = site.agent.propose(sample_data.build_proposal(arguments=arguments))
    sign_in(page, site.reviewer, f"/approvals/{proposal['id']}")
    page.get_by_text("Edit the values").click()
    page.get_by_label("Amount").fill("630")
    page.get_by_role("button", name="Approve with these edits").click()
    expect(page.get_by_role("status")).to_contain_text("Approved.")
    edited = site.agent.reload_proposal(proposal)
    assert (edited["arguments"], edited["write"]) == (arguments | {"amount": 630}, proposal["write"])


def test_double_click_submits_once(page, site):
    proposal = site.agent.propose(sample_data.build_proposal())
    sign_in(page, site.reviewer, f"/approvals/{proposal['id']}")
    submissions = page.get_by_role("button", name="Approve", exact=True).evaluate(
        """button => {
            const submissions = [];
            addEventListener("submit", (event) => submissions.push(!event.defaultPrevented));
            button.click();
            button.click();
            return submissions;
        }"""
    )
    assert submissions == [True, False]
    expect(page.get_by_role("status")).to_contain_text("Approved.")


def test_markup_is_escaped_and_fits_mobile_width(page, site):
    sign_in(page, site.reviewer)
    reflecting_paths = ["/threads?" + "&".join(f"{name}={site.thread[9:]}" for name in ("q", "agent", "user"))]
    page.set_viewport_size({"width": 360, "height": 400})
    for path in site.totals_pages + site.content_pages + reflecting_paths:
        assert page.goto(path).ok, path
        text, injected, width = page.evaluate(
            """[document.body.textContent, window.injected || document.querySelector("[data-injected], body script"),
                document.documentElement.scrollWidth]"""
        )
        assert "<script>injected=1</script>" in text and "&#34;" not in text and "&lt;script" not in text, path
        assert not injected and width <= 360, path


@pytest.mark.parametrize("width", [700, 900])
def test_narrow_viewport_has_no_overflow(page, site, width):
    caller = Caller.create(site.server, "ingest", "read_totals", "read_content", tenant=f"window-{width}")
    site.server.send(
        otlp.encode_traces(otlp.build_chat_span(thread=(thread := str(uuid.uuid4())))), headers=caller.headers
    )
    site.server.wait_for_backlog()
    page.set_viewport_size({"width": width, "height": 600})
    sign_in(page, caller)
    code, button = (page.locator(f".code {name}").nth(1).bounding_box() for name in ("pre", "button"))
    assert code["x"] + code["width"] <= button["x"]
    for path, selector in ("/costs", ".tabs"), (f"/threads/{thread}", "h1 .truncate"):
        page.goto(path)
        assert page.locator(selector).evaluate("element => element.scrollWidth <= element.clientWidth"), path


def test_totals_reader_sees_no_content(page, site):
    sign_in(page, Caller.create(site.server, "read_totals", name="finance"), site.thread)
    expect(page.locator(".waterfall")).to_contain_text("$0.0035")
    links = set()
    for path in site.totals_pages:
        response = page.request.get(path)
        assert response.ok and sample_data.CONTENT_MARKER not in response.text(), path
        links.update(re.findall('href="([^"]*)"', response.text()))
    assert site.thread in links
    assert not [link for link in links if link.startswith(("/traces", "/approvals")) or "/evidence" in link]
    for path in [*site.content_pages, f"/api/v1{site.thread}/evidence", "/threads?attribute=a=b"]:
        response = page.request.get(path, headers={"Accept": "text/html"})
        assert response.status == 403 and sample_data.CONTENT_MARKER not in response.text(), path
    page.goto(f"/threads?q={sample_data.CONTENT_MARKER}")
    expect(page.get_by_text("No thread matches")).to_be_visible()


def test_keyboard_navigation(page, site):
    sign_in(page, site.reviewer, "/threads")
    page.keyboard.press("/")
    page.keyboard.type("count")
    with page.expect_navigation(url="**/threads?q=count"):
        page.keyboard.press("Enter")
    page.keyboard.press("j")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    focus_with_tab(page, page.locator(".step-costs a").first)
    page.keyboard.press("End")
    expect(page.locator(".tooltip")).to_contain_text("Steps 129 to 130")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator(".turn:target")).to_contain_text("Reply 130.")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Reply 121.")
    page.keyboard.press("Escape")
    expect(page.locator(".turn .author:focus")).to_be_visible()


def test_empty_store_and_live_refresh(page, site):
    caller = Caller.create(site.server, "ingest", "read_totals", "read_content", tenant="new")
    sign_in(page, caller, "/")
    page.get_by_role("link", name="Pydantic AI").click()
    expect(page.locator(".steps")).to_contain_text(f"OTEL_EXPORTER_OTLP_ENDPOINT={site.url}")
    site.server.send(
        otlp.encode_traces(*sample_data.build_conversation("first", "Anybody there?")), headers=caller.headers
    )
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.goto("/threads")
    page.get_by_role("link", name="Follow live").click()
    expect(page.get_by_role("link", name="Following")).to_be_visible()
    site.server.send(
        otlp.encode_traces(*sample_data.build_conversation("second", "And now?", age_seconds=1)), headers=caller.headers
    )
    expect(page.locator("tbody .title-row")).to_have_text(["And now?", "Anybody there?"])


def test_theme_follows_the_system_until_toggled(page, site):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    sign_in(page, site.reviewer)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    assert not is_dark()


def propose_forecast(site):
    write = {"target": "forecast/emea", "before": "1240000.00", "after": "1880000.00", "after_argument": "amount"}
    arguments = {"region": "emea", "amount": "1880000.00"}
    return site.agent.propose({"tool": "tool forecast", "arguments": arguments, "write": write})


@pytest.mark.parametrize("java_script_enabled", [True, False])
def test_approve_after_typing_runs_the_edited_amount(browser, site, java_script_enabled):
    proposal = propose_forecast(site)
    with browser.new_context(base_url=site.url, java_script_enabled=java_script_enabled) as context:
        page = context.new_page()
        sign_in(page, site.reviewer, f"/approvals/{proposal['id']}")
        page.get_by_text("Edit the values").click()
        expect(page.get_by_label("Region")).not_to_be_editable()
        page.get_by_label("Comment").fill("Too high")
        page.get_by_label("Amount").fill("1.500")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("Amount is ambiguous")
        expect(page.get_by_label("Amount")).to_have_value("1.500")
        page.get_by_label("Amount").fill("1,500,000.00")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.locator(".change .after bdi")).to_have_text(["1,500,000.00", "1,880,000.00"])
    edited = site.agent.reload_proposal(proposal)
    assert (edited["state"], edited["write"]["after"]) == ("approved", "1500000.00")
    assert [(vote["decision"], vote["comment"]) for vote in edited["decisions"]] == [("edit", "Too high")]


@pytest.mark.parametrize("cause", ["session ended", "cookie deleted", "session replaced"])
def test_vote_without_a_session_is_kept_as_a_draft(page, site, cause):
    proposal = propose_forecast(site)
    sign_in(page, site.reviewer, f"/approvals/{proposal['id']}")
    page.get_by_text("Edit the values").click()
    page.get_by_label("Amount").fill("1,500,000.00")
    page.get_by_label("Comment").fill("Too high")
    if cause == "session ended":
        page.context.add_cookies([cookie | {"value": "expired"} for cookie in page.context.cookies(site.url)])
    elif cause == "cookie deleted":
        page.context.clear_cookies()
    else:
        sign_in(page.context.new_page(), site.reviewer)
    page.get_by_role("button", name="Approve", exact=True).click()
    if cause != "session replaced":
        expect(page.get_by_role("alert")).to_contain_text("your decision was not recorded")
        page.get_by_label("API key").fill(site.reviewer.secret)
        page.get_by_role("button", name="Sign in with a key").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was recorded")
    expect(page.get_by_label("Comment")).to_have_value("Too high")
    expect(page.get_by_label("Amount")).to_have_value("1,500,000.00")
    assert site.agent.reload_proposal(proposal)["decisions"] == []
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.get_by_role("status")).to_contain_text("Approved.")
    assert site.agent.reload_proposal(proposal)["write"]["after"] == "1500000.00"
