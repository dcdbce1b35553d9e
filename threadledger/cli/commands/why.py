"""`threadledger why`: the causes of one action, from the request to the effect."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from threadledger.cli import options, renderers, terminal
from threadledger.cli.api_client import ApiClient, ApiKey, AsJson, DataDir, Tenant, Url, build_thread_path, connect
from threadledger.cli.terminal import Json, build_text, escape_line, join_fields
from threadledger.common import formatting
from threadledger.errors import BadInput, NotFoundError

if TYPE_CHECKING:
    from rich.text import Text

_SPAN_REFERENCE = re.compile(r"(?:^|/traces/)([0-9a-f]{32})(?: |/spans/)([0-9a-f]{16})(?:/why)? ?$", re.IGNORECASE)
_MIN_PREFIX_LENGTH, _SPAN_PAGE_SIZE, _MAX_TOOL_RESULTS = 4, 5000, 5
_INTERVENTIONS = {"state_edit": "The state was edited", "replay": "The run was replayed"}

Section = tuple[str, "Text", list["Text"]]
"""A title, a headline, and details."""


def register_commands(app: typer.Typer) -> None:
    app.command("why")(explain_action)


def explain_action(
    target: Annotated[str, typer.Argument(metavar="THREAD", help="A thread's id, a trace's id, or a span's URL.")],
    step: Annotated[
        str, typer.Argument(metavar="[SPAN]", help="A span's id or its start, a call id, or a tool's name.")
    ] = "",
    full: options.Full = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Explain why an action happened. By default, the thread's last tool call."""
    with terminal.show_spinner("Finding the causes"), connect(url, data_dir, api_key, tenant) as api:
        match = _SPAN_REFERENCE.search(f"{target} {step}")
        try:
            explanation = api.get(_build_why_path(*match.groups())) if match else None
        except NotFoundError:  # a thread's id may look like a trace's
            if not step:
                raise
            explanation = None
        explanation = explanation or api.get(_build_why_path(*_find_span(api, target, step)))
    if as_json:
        terminal.print_json(explanation)
    else:
        _print_explanation(explanation, full)


def _build_why_path(trace_id: str, span_id: str) -> str:
    return f"traces/{trace_id}/spans/{span_id}/why"


def _find_span(api: ApiClient, thread_id: str, step: str) -> tuple[str, str]:
    """Return the ids of the last execution of a tool or a call, or of the only span whose id starts with `step`."""

    def list_spans(**filters: object) -> list[Json]:
        pages = api.iter_pages(f"{build_thread_path(thread_id)}/spans", _SPAN_PAGE_SIZE, **filters)
        return [span for page in pages for span in page["items"]]

    tools = list_spans(operation="execute_tool")
    if step:
        matches = [span for span in tools if step in (span["tool"], span["tool_call_id"])]
    else:
        matches = tools or list_spans(counted=True) or list_spans()
    if not matches and len(step) >= _MIN_PREFIX_LENGTH:
        matches = [span for span in list_spans() if span["span_id"].startswith(step.lower())]
        if len(matches) > 1:
            ids = ", ".join(span["span_id"] for span in matches[:5])
            raise BadInput(f"{len(matches):,} spans begin with {step}, such as {ids}; give more digits")
    if not matches:
        names = formatting.format_one_line(", ".join(sorted({span["tool"] for span in tools if span["tool"]})), 300)
        raise NotFoundError(f"this thread has no span, call or tool {step!r}" + (names and f"; its tools are {names}"))
    return matches[-1]["trace_id"], matches[-1]["span_id"]


def _print_explanation(explanation: Json, full: bool) -> None:
    from rich.table import Table
    from rich.tree import Tree

    span = explanation["span"]
    start_time = f"{terminal.parse_timestamp(span['start']):%Y-%m-%d %H:%M:%S} UTC"
    location = join_fields(explanation["thread_id"], start_time, span["span_id"], terminal.format_erasure(explanation))
    subject = escape_line(span["tool"] or span["name"] or "this span")
    tree = Tree(build_text((f"Why {subject}?", "bold"), "\n", (location, "dim")), guide_style="dim")
    sections = [
        *_build_cause_sections(explanation, full),
        *_build_control_sections(explanation, full),
        *_build_effect_sections(explanation, full),
    ]
    for title, headline, details in sections:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(width=max(len(section[0]) for section in sections), no_wrap=True)
        grid.add_column(overflow="fold")
        for index, text in enumerate(filter(None, [headline, *details])):
            grid.add_row(build_text(("" if index else title, "bold")), text)
        tree.add(grid)
    terminal.print_renderable(tree)
    if explanation["missing"] and not full:
        missing = ", ".join(gap["link"].replace("_", " ") for gap in explanation["missing"])
        terminal.print_hint(f"Not on record: {missing}. --full shows the reasons.")


def _render_source(step: Json | None, link: Json | None) -> Text:
    """Return the id of the linked span, and a note if the link is inferred."""
    inferred = f" (inferred from {link['by']})" if link and link["inferred"] else ""
    return build_text(
        (f"  {step['span_id'][: renderers.SHORT_ID_LENGTH]}" if step else "", "dim"), (inferred, "yellow")
    )


def _build_cause_sections(explanation: Json, full: bool) -> Iterator[Section]:
    if request := explanation["request"]:
        yield (
            "Request",
            build_text(renderers.truncate_text(request["text"], full), _render_source(None, request["link"])),
            [],
        )
    for item in explanation["delegations"]:
        yield (
            "Inside",
            build_text(
                renderers.render_tool_call(item["tool"], item["arguments"], full), _render_source(item, item["link"])
            ),
            [],
        )
    context_lines = [
        build_text(f"agent {escape_line(item['agent'])}", _render_source(item, item["link"]))
        for item in explanation["sub_agents"]
    ]
    results = explanation["tool_results"] if full else explanation["tool_results"][-_MAX_TOOL_RESULTS:]
    if omitted_count := explanation["earlier_tool_results"] + len(explanation["tool_results"]) - len(results):
        context_lines.append(build_text((formatting.pluralize(omitted_count, "earlier tool result"), "dim")))
    for item in results:
        result = "" if item["result"] is None else f" → {renderers.format_value(item['result'], full)}"
        context_lines.append(
            build_text((escape_line(item["tool"]), "cyan"), result, _render_source(item["span"], item["link"]))
        )
    for item in (explanation["context"] or {}).get("documents", ()):
        description = join_fields(
            f"{item['kind']} {item['id']}", item["score"] is not None and f"score {item['score']:g}"
        )
        description += " (not in the prompt)" if item["in_prompt"] is False else ""
        context_lines.append(build_text(description, _render_source(item["retrieved_by"], item["link"])))
    if context_lines:
        yield "Context", build_text(""), context_lines
    if call := explanation["model_call"]:
        tokens = f"{call['input_tokens']:,} tokens in, {call['output_tokens']:,} out"
        texts = [part for message in call["content"]["output_messages"] for part in message["parts"]]
        output_lines = [
            build_text(f"output: {renderers.truncate_text(part['content'], full)}")
            for part in texts
            if part.get("content")
        ]
        if tool_request := call["asked_for"]:
            output_lines.append(
                build_text(
                    "asked for ",
                    renderers.render_tool_call(tool_request.get("name", ""), tool_request.get("arguments"), full),
                )
            )
        headline = join_fields(call["model"] or call["name"], tokens, renderers.format_span_cost(call))
        yield "Model", build_text(headline, _render_source(call, call["link"])), output_lines


def _build_control_sections(explanation: Json, full: bool) -> Iterator[Section]:
    if checkpoint := explanation["checkpoint"]:
        step = "" if checkpoint["step"] is None else f"step {checkpoint['step']}"
        description = join_fields(
            formatting.shorten_id(checkpoint["checkpoint_id"]),
            step,
            checkpoint["node"],
            f"joined by {checkpoint['joined_by']}",
        )
        yield "Checkpoint", build_text(description, (" abandoned" * checkpoint["abandoned"], "yellow")), []
    for item in explanation["interventions"]:
        if item["checkpoint"]:
            description = f"{_INTERVENTIONS[item['kind']]} at {terminal.format_timestamp(item['time'])}"
            changed = item["kind"] == "state_edit" and ", ".join(item["checkpoint"]["changed"])
            yield "Changed", build_text((join_fields(description, changed), "yellow")), []
        elif item["approval"] not in explanation["approvals"]:
            yield (
                "Earlier",
                renderers.render_approval(item["approval"]),
                renderers.format_approval_details(item["approval"], full),
            )
    if (policy := explanation["policy"])["verdict"]:
        rule = f"by rule {policy['policy_rule']}" if policy["policy_rule"] else "by default"
        description = join_fields(
            rule, policy["risk"] and f"{policy['risk']} risk", f"version {policy['policy_version']}"
        )
        yield "Policy", build_text(terminal.render_status(policy["verdict"]), f" {description}"), []
    for item in explanation["approvals"]:
        yield "Approval", renderers.render_approval(item), renderers.format_approval_details(item, full)
    if policy["approval_state"] not in ("", "approved", "allowed"):
        yield "Approval", build_text((policy["approval_state"].replace("_", " "), "red")), []


def _build_effect_sections(explanation: Json, full: bool) -> Iterator[Section]:
    if action := explanation["action"]:
        details = (
            []
            if action["result"] is None
            else [build_text(f"returned {renderers.format_value(action['result'], full)}")]
        )
        if action["error"]:
            details.append(
                build_text(
                    (f"failed: {renderers.format_value(action['error_message'], full)}".removesuffix(": "), "red")
                )
            )
        for item in explanation["attempts"]:
            description = (
                f"also {'failed' if item['error'] else 'ran'} at "
                f"{formatting.format_time(terminal.parse_timestamp(item['start']))}"
            )
            details.append(build_text((description, "yellow"), _render_source(item, item["link"])))
        yield "Action", renderers.render_tool_call(action["tool"], action["arguments"], full), details
    for item in explanation["findings"]:
        yield "Finding", renderers.render_finding(item), []
    if full and explanation["missing"]:
        yield (
            "Missing",
            build_text(""),
            [build_text(f"{gap['link']}: {gap['reason']}") for gap in explanation["missing"]],
        )
