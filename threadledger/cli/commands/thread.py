"""`threadledger thread`: one thread as a conversation, a tree of spans, or a tree of checkpoints."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from threadledger.cli import options, renderers, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, build_thread_path, connect
from threadledger.cli.tables import print_fields, print_table
from threadledger.cli.terminal import Json, build_text, escape_line, join_fields
from threadledger.common import formatting
from threadledger.errors import BadInput, ConflictError

if TYPE_CHECKING:
    from rich.text import Text

_MAX_INDENT_LEVELS = 12
_MAX_SUMMARY_ITEMS = 10
_SOURCES = {"input": "new input", "update": "state edited", "fork": "replay"}


def register_commands(app: typer.Typer) -> None:
    app.command("thread")(show_thread)


def show_thread(
    thread_id: Annotated[str, typer.Argument(metavar="ID", help="As `threads` lists it.")],
    spans: Annotated[bool, typer.Option("--spans", help="Show the tree of spans, which holds no content.")] = False,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Show the tree of checkpoints.")] = False,
    full: options.Full = False,
    limit: options.Limit = 200,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show one thread: its totals, findings and conversation."""
    if spans and checkpoints:
        raise BadInput("give --spans or --checkpoints, not both")
    view, path = "spans" if spans else "checkpoints" if checkpoints else "transcript", build_thread_path(thread_id)
    with terminal.show_spinner("Reading the thread"), connect(url, data_dir, api_key, tenant) as api:
        totals = api.get(path)
        can_read_content = "read_content" in api.get("whoami")["permissions"]
        if view == "transcript" and not as_json and not can_read_content:
            view = "spans"
        count = totals["approvals"] if can_read_content else 0
        approvals = api.get_items("approvals", count, thread_id=thread_id)["items"][::-1] if count else []
        findings = (
            api.get_items("findings", totals["findings"], thread_id=thread_id)["items"] if totals["findings"] else []
        )
        try:
            body = api.get_items(f"{path}/{view}", limit)
        except ConflictError:  # too long for a transcript
            body = api.get_items(f"{path}/{(view := 'spans')}", limit)
    if as_json:
        terminal.print_json({"thread": totals, "findings": findings, "approvals": approvals, view: body})
        return
    _print_totals(totals, findings, approvals)
    terminal.print_line()
    if view == "transcript":
        _print_turns(body["items"], full)
    elif view == "spans":
        _print_spans(body["items"])
    else:
        _print_checkpoints(body)
    if body["next_cursor"]:
        terminal.print_hint("The thread has more items: raise --limit.")
    if body["items"] and view != "checkpoints":
        terminal.print_hint(f"For the causes of a step: threadledger why {escape_line(shlex.quote(thread_id))} SPAN")


def _print_totals(totals: Json, findings: list[Json], approvals: list[Json]) -> None:
    duration = terminal.parse_timestamp(totals["ended"]) - terminal.parse_timestamp(totals["started"])
    tokens = f"{formatting.format_compact(totals['input_tokens'])} tokens in"
    if cached := totals["cached_input_tokens"]:
        tokens += f" ({formatting.format_percent(cached, totals['input_tokens'])} cached)"
    counts = {"model call": totals["model_calls"], "tool call": sum(totals["tool_calls"].values())}
    counts |= {noun: totals[f"{noun}s"] for noun in ("error", "checkpoint", "approval")}
    unpriced = totals["unpriced_calls"] and formatting.pluralize(totals["unpriced_calls"], "unpriced call")
    print_fields(
        [
            ("Thread", build_text(escape_line(totals["thread_id"]), " · ", terminal.render_status(totals["state"]))),
            (
                "When",
                join_fields(
                    f"{terminal.format_timestamp(totals['started'])} UTC",
                    formatting.format_duration(duration),
                    terminal.format_erasure(totals),
                ),
            ),
            (
                "Who",
                join_fields(
                    *(formatting.format_one_line(", ".join(totals[name])) for name in ("users", "agents", "services"))
                ),
            ),
            ("Work", join_fields(*(formatting.pluralize(count, noun) for noun, count in counts.items() if count))),
            (
                "Cost",
                join_fields(
                    terminal.format_cost(totals),
                    unpriced,
                    f"{tokens}, {formatting.format_compact(totals['output_tokens'])} out",
                ),
            ),
            *_build_summary_rows(
                "Approval", [renderers.render_approval(approval) for approval in approvals], "approvals history"
            ),
            *_build_summary_rows("Finding", [renderers.render_finding(finding) for finding in findings], "findings"),
        ]
    )


def _build_summary_rows(label: str, lines: list[Text], command: str) -> Iterator[tuple[str, object]]:
    yield from ((label, line) for line in lines[:_MAX_SUMMARY_ITEMS])
    if omitted_lines := lines[_MAX_SUMMARY_ITEMS:]:
        yield "", f"and {len(omitted_lines):,} more: see `threadledger {command} --thread`"


def _print_turns(turns: list[Json], full: bool) -> None:
    rows = []
    for turn in turns:
        if full or turn["role"] != "system":
            speaker = turn["agent"] if turn["role"] == "assistant" and turn["agent"] else turn["role"]
            has_span = turn["role"] == "assistant" or bool(turn["tool"])
            rows.append(
                [
                    build_text((formatting.format_time(terminal.parse_timestamp(turn["start"])), "dim")),
                    build_text((turn["span_id"][: renderers.SHORT_ID_LENGTH] if has_span else "", "dim")),
                    build_text(
                        "  " * min(turn["depth"], 3), (escape_line(formatting.format_one_line(speaker, 14)), "bold")
                    ),
                    build_text("\n").join(_render_turn_parts(turn, full)),
                    "unpriced" if turn["unpriced"] else renderers.format_span_cost(turn),
                ]
            )
    is_wide = terminal.get_console().width >= 100
    print_table(["Time", "Span", "Who", "What", "Cost"], rows, optional_columns=() if is_wide else ["Time"])
    if not rows:
        terminal.print_hint("It has no model call or tool call. --spans shows what it has.")


def _render_turn_parts(turn: Json, full: bool) -> Iterator[Text]:
    for part in turn["parts"]:
        if part["type"] == "tool_call":
            yield renderers.render_tool_call(part.get("name", ""), part.get("arguments"), full)
        elif part["type"] == "tool_call_response":
            name = escape_line(part.get("name") or turn["tool"])
            if part.get("response") is not None or not turn["error"]:
                result = "" if part.get("response") is None else f" → {renderers.format_value(part['response'], full)}"
                yield build_text(((name + result).strip(), "dim"))
        elif part["type"] in ("text", "reasoning"):
            yield build_text(
                (renderers.truncate_text(part.get("content", ""), full), "dim" if part["type"] == "reasoning" else None)
            )
        else:
            yield build_text((f"({join_fields(part['type'], part.get('mime_type'), part.get('uri'))})", "dim"))
    if turn["error"]:
        reason = renderers.format_value(turn["error_message"], full)
        yield build_text((f"{escape_line(turn['tool'] or turn['model'])} failed: {reason}".removesuffix(": "), "red"))
    elif not turn["parts"]:
        yield build_text((f"{escape_line(turn['name'])} (no content)", "dim"))
    for result in turn["evaluations"]:
        yield build_text(
            (join_fields(result["name"], str(result["score"]).replace("None", ""), result["label"]), "magenta")
        )


def _walk_tree(
    items: list[Json], key: Callable[[Json], Hashable], parent: Callable[[Json], Hashable], flatten_chains: bool = False
) -> Iterator[tuple[str, Json]]:
    """Yield each item once, after its parent, with its tree prefix.

    With `flatten_chains`, an only child is not indented.
    """
    keys, children, visited = {key(item) for item in items}, defaultdict(list), set()
    for item in items:
        children[parent(item)].append(item)
    for root in [*(item for item in items if parent(item) not in keys), *items]:  # parents may form a cycle
        stack = [("", "", root)]
        while stack:
            prefix, child_prefix, item = stack.pop()
            if key(item) not in visited:
                visited.add(key(item))
                yield prefix, item
                child_items, child_prefix = children[key(item)], child_prefix[-3 * _MAX_INDENT_LEVELS :]
                if flatten_chains and len(child_items) == 1:
                    stack.append((child_prefix, child_prefix, child_items[0]))
                    continue
                stack += [(f"{child_prefix}└─ ", f"{child_prefix}   ", child) for child in child_items[-1:]]
                stack += [(f"{child_prefix}├─ ", f"{child_prefix}│  ", child) for child in reversed(child_items[:-1])]


def _print_spans(spans: list[Json]) -> None:
    tree = _walk_tree(
        spans, lambda span: (span["trace_id"], span["span_id"]), lambda span: (span["trace_id"], span["parent_span_id"])
    )
    rows = (
        [
            build_text((formatting.format_time(terminal.parse_timestamp(span["start"])), "dim")),
            build_text((span["span_id"][: renderers.SHORT_ID_LENGTH], "dim")),
            build_text((prefix, "dim"), renderers.render_span(span)),
            formatting.format_duration(span["duration_ms"]),
            renderers.format_tokens(span),
            renderers.format_span_cost(span),
        ]
        for prefix, span in tree
    )
    print_table(["Time", "Span", "Name", "Duration", "Tokens", "Cost"], rows, optional_columns=["Time", "Tokens"])


def _print_checkpoints(tree: Json) -> None:
    if not tree["items"]:
        terminal.print_hint("It has no checkpoints. The SDK's wrapper or `threadledger-sync` sends them.")
        return

    def get_parent_key(checkpoint: Json) -> Hashable:
        return (
            (checkpoint["checkpoint_ns"], checkpoint["parent_id"])
            if checkpoint["parent_id"]
            else (checkpoint["caller_ns"], checkpoint["caller_id"])
        )

    rows = (
        [
            build_text((formatting.format_time(terminal.parse_timestamp(checkpoint["time"])), "dim")),
            build_text((escape_line(formatting.shorten_id(checkpoint["checkpoint_id"])), "dim")),
            "" if checkpoint["step"] is None else checkpoint["step"],
            build_text((prefix, "dim"), _render_checkpoint(checkpoint)),
            terminal.format_cost(checkpoint["spent"]) if checkpoint["spent"]["spans"] else "",
        ]
        for prefix, checkpoint in _walk_tree(
            tree["items"],
            lambda checkpoint: (checkpoint["checkpoint_ns"], checkpoint["checkpoint_id"]),
            get_parent_key,
            True,
        )
    )
    print_table(["Time", "Checkpoint", "Step", "Runs next", "Cost"], rows, optional_columns=["Time"])
    if tree["forks"]:
        terminal.print_line()
        terminal.print_line(
            f"{formatting.pluralize(tree['forks'], 'fork')}. Abandoned work cost "
            f"{terminal.format_cost(tree['abandoned'])}."
        )


def _render_checkpoint(checkpoint: Json) -> Text:
    nodes = formatting.format_one_line(", ".join(task["node"] for task in checkpoint["tasks"])) or "(end)"
    pauses = [
        f"{pause['tool'] or 'question'}: {'waiting' if pause['open'] else pause['decision'] or 'resumed'}"
        for pause in checkpoint["pauses"]
    ]
    notes = join_fields("subgraph" if checkpoint["depth"] else "", _SOURCES.get(checkpoint["source"]), *pauses)
    return build_text(
        (escape_line(nodes), "dim" if checkpoint["abandoned"] else None),
        (notes and f" · {notes}", "yellow"),
        (" · failed" * (checkpoint["state"] == "failed"), "red"),
        (" · abandoned" * checkpoint["abandoned"], "dim"),
    )
