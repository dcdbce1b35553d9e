"""`threadledger approvals`: lists, shows and decides proposals."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from threadledger.cli import options, renderers, terminal
from threadledger.cli.api_client import ApiClient, ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_fields, print_table
from threadledger.cli.terminal import Json, build_text, escape_line, join_fields, render_status
from threadledger.common import formatting
from threadledger.errors import BadInput, ConflictError, ForbiddenError, NotFoundError
from threadledger.governance.approvals.edit_values import parse_edited_value

_FULL_ID_LENGTH, _MIN_ID_LENGTH, _RECENT_PROPOSAL_COUNT = 32, 6, 1000

Id = Annotated[str, typer.Argument(metavar="ID", help="As `approvals` lists it, or in full.")]


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer()
    group.callback(invoke_without_command=True)(list_proposals)
    group.command("list")(list_proposals)
    group.command("show")(show_proposal)
    group.command("approve", help="Approve a proposal.")(_build_decision_command("approve"))
    group.command("reject", help="Reject a proposal.")(_build_decision_command("reject"))
    group.command("respond", help="Give the agent the --comment in place of the tool's result.")(
        _build_decision_command("respond")
    )
    group.command("edit")(edit_proposal)
    group.command("history")(list_history)
    app.add_typer(group, name="approvals", help="List and decide pending proposals.")


def list_proposals(
    context: typer.Context,
    state: Annotated[str, typer.Option(metavar="STATE", help="Such as approved, claimed, or all.")] = "pending",
    thread: options.Thread = None,
    limit: options.Limit = 20,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """List pending proposals, newest first."""
    if command := context.invoked_subcommand:
        # An option before the subcommand would be ignored, and a vote might go to another server.
        if any(getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in context.params):
            raise BadInput(f"put the options after `{command}`")
        return
    with connect(url, data_dir, api_key, tenant) as api:
        page = api.get_items("proposals", limit, state=None if state == "all" else state, thread_id=thread)
    if as_json:
        terminal.print_json(page)
        return
    rows = (
        (
            proposal["id"][-renderers.SHORT_ID_LENGTH :],
            terminal.format_recent_time(proposal["created"]),
            render_status(proposal["state"]),
            f"{sum(vote['counts'] for vote in proposal['decisions'])} of {proposal['quorum']}"
            if proposal["quorum"]
            else "",
            proposal["thread_id"],
            proposal["tool"],
            formatting.format_one_line(proposal["summary"]),
        )
        for proposal in page["items"]
    )
    optional_columns = ["State", "Thread", "Requested"] if state != "all" else ["Thread", "Requested", "Votes"]
    print_table(("Id", "Requested", "State", "Votes", "Thread", "Tool", "Action"), rows, optional_columns)
    if not page["items"]:
        terminal.print_hint("Nothing waits for approval." if state == "pending" else "No proposal matches.")
    elif page["next_cursor"]:
        terminal.print_hint("There are more: raise --limit.")
    elif state == "pending":
        terminal.print_hint("Next: threadledger approvals show|approve|edit|reject|respond ID")


def _find_proposal(api: ApiClient, proposal_id: str) -> Json:
    """Return the proposal whose id ends with `proposal_id`. Ids begin with the time, so a short id is a suffix."""
    id_suffix = proposal_id.strip().lower()
    if len(id_suffix) < _MIN_ID_LENGTH or id_suffix.strip("0123456789abcdef"):
        raise BadInput(f"a proposal's id has at least {_MIN_ID_LENGTH} hex digits, unlike {proposal_id!r}")
    if len(id_suffix) >= _FULL_ID_LENGTH:
        return dict(api.get(f"proposals/{id_suffix}"))
    pending = [proposal for page in api.iter_pages("proposals", state="pending") for proposal in page["items"]]
    matches = [proposal for proposal in pending if proposal["id"].endswith(id_suffix)] or [
        proposal
        for proposal in api.get_items("proposals", _RECENT_PROPOSAL_COUNT)["items"]
        if proposal["id"].endswith(id_suffix)
    ]
    if len(matches) > 1:
        raise BadInput(f"several ids end with {id_suffix}: {', '.join(proposal['id'] for proposal in matches[:5])}")
    if not matches:
        raise NotFoundError(
            f"no pending or recent proposal has an id that ends with {id_suffix}; an older one needs its full id"
        )
    return dict(matches[0])


def _print_proposal(proposal: Json, stderr: bool = False) -> None:
    """Print `proposal` without truncation, because a reviewer must see all that they approve."""
    changes = [
        build_text(
            f"{escape_line(change['field'])}: " if change["field"] else "",
            (change["before"], "red"),
            " → ",
            (change["after"], "green"),
        )
        for change in proposal["changes"]
    ]
    votes = [
        join_fields(
            f"{vote['decision']} by {vote['actor']}" + (f" ({vote['role']})" if vote["role"] else ""),
            vote["decision"] == "approve" and not vote["counts"] and "no longer counts",
            vote["summary"] and f"to {vote['summary']}",
            vote["comment"] and f"“{vote['comment']}”",
        )
        for vote in proposal["decisions"]
    ]
    original = proposal["original"]
    original_changes = [
        join_fields(escape_line(change["field"]), f"{change['before']} → {change['after']}")
        for change in (original["changes"] if original else ())
    ]
    is_pending = proposal["state"] == "pending"
    requirement = (
        f"{formatting.pluralize(proposal['missing'], 'more approval')} from "
        f"{' or '.join(proposal['roles']) or 'anybody'}"
    )
    print_fields(
        [
            ("Proposal", build_text(proposal["id"], " · ", render_status(proposal["state"]))),
            ("Action", renderers.render_tool_call(proposal["tool"], proposal["arguments"], True)),
            ("Writes", proposal["write"] and escape_line(proposal["write"]["target"])),
            *(("", change) for change in changes),
            ("Original", original and renderers.render_tool_call(proposal["tool"], original["arguments"], True)),
            *(("", change) for change in original_changes),
            ("Reason", proposal["reason"]),
            (
                "Requested by",
                join_fields(
                    proposal["proposer"], proposal["user"] and f"for {proposal['user']}", proposal["thread_id"]
                ),
            ),
            ("Policy", join_fields(proposal["rule"] or "default", f"version {proposal['policy_version']}")),
            *(("Vote", vote) for vote in votes),
            (
                "Needs",
                is_pending
                and join_fields(
                    requirement,
                    f"expires {formatting.format_relative_time(terminal.parse_timestamp(proposal['expires']))}",
                ),
            ),
            ("Note", proposal["note"]),
            ("Digest", proposal["digest"]),
        ],
        stderr,
    )


def show_proposal(
    proposal_id: Id,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show a proposal's before and after, and its votes."""
    with connect(url, data_dir, api_key, tenant) as api:
        proposal = _find_proposal(api, proposal_id)
    if as_json:
        terminal.print_json(proposal)
        return
    _print_proposal(proposal)
    if proposal["state"] == "pending" and proposal["cannot_approve"]:
        terminal.print_hint(f"You cannot approve it: {proposal['cannot_approve']}")


Comment = Annotated[str, typer.Option("--comment", "-m", metavar="TEXT", help="Recorded with the decision.")]
Digest = Annotated[
    str | None, typer.Option(metavar="HEX", help="Skip the confirmation prompt, if the proposal still has this digest.")
]
Yes = Annotated[
    bool,
    typer.Option(
        "--yes", "-y", help="Skip the confirmation prompt, and decide on the current version of the proposal."
    ),
]


def _submit_decision(api: ApiClient, proposal: Json, body: Json, digest: str | None, yes: bool, as_json: bool) -> None:
    decision = body["decision"]
    if proposal["state"] != "pending" and decision != "reject":
        raise ConflictError(f"the proposal is {proposal['state']}")
    if decision == "approve" and proposal["cannot_approve"]:
        raise ForbiddenError(proposal["cannot_approve"])
    if not (yes or digest):
        if not sys.stdin.isatty():
            raise BadInput(
                "there is no terminal for a confirmation prompt; pass --digest, as `approvals show` prints it, or --yes"
            )
        _print_proposal(proposal, stderr=True)
        edits = [
            (f"New {name}", json.dumps(body[name], ensure_ascii=False))
            for name in ("arguments", "after")
            if name in body
        ]
        print_fields(edits, stderr=True)
        typer.confirm(f"\n{decision.capitalize()}?", abort=True, err=True)
    after = api.post(f"proposals/{proposal['id']}/decisions", body | {"digest": digest or proposal["digest"]})
    if as_json:
        terminal.print_json(after)
    else:
        requirement = f", and needs {formatting.pluralize(after['missing'], 'more approval')}" * (
            after["state"] == "pending"
        )
        terminal.print_line("Recorded. The proposal is ", render_status(after["state"]), f"{requirement}.")


def _build_decision_command(decision: Literal["approve", "reject", "respond"]) -> Callable[..., None]:
    def decide_proposal(
        proposal_id: Id,
        comment: Comment = "",
        digest: Digest = None,
        yes: Yes = False,
        url: Url = None,
        data_dir: DataDir = None,
        api_key: ApiKey = None,
        as_json: AsJson = False,
    ) -> None:
        if decision == "respond" and not comment.strip():
            raise BadInput("give the response as --comment")
        with connect(url, data_dir, api_key) as api:
            _submit_decision(
                api, _find_proposal(api, proposal_id), {"decision": decision, "comment": comment}, digest, yes, as_json
            )

    return decide_proposal


def edit_proposal(
    proposal_id: Id,
    set_: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change an argument. May be repeated.")
    ] = None,
    after: Annotated[str | None, typer.Option(metavar="VALUE", help="Change the value that is written.")] = None,
    comment: Comment = "",
    digest: Digest = None,
    yes: Yes = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Change a proposal and approve the result. Earlier votes no longer count."""
    if not set_ and after is None:
        raise BadInput("give --set NAME=VALUE or --after VALUE")
    with connect(url, data_dir, api_key) as api:
        proposal = _find_proposal(api, proposal_id)
        body: Json = {"decision": "edit", "comment": comment}
        for name, equals, text in (pair.partition("=") for pair in set_ or ()):
            if not equals or name not in proposal["arguments"]:
                raise BadInput(f"--set takes NAME=VALUE, where NAME is one of: {', '.join(proposal['arguments'])}")
            body.setdefault("arguments", dict(proposal["arguments"]))[name] = parse_edited_value(
                proposal["arguments"][name], text, name
            )
        if after is not None:
            if not proposal["write"]:
                raise BadInput("this proposal writes no value; change its arguments with --set")
            body["after"] = parse_edited_value(proposal["write"]["after"], after, "--after")
        _submit_decision(api, proposal, body, digest, yes, as_json)


def _build_history_rows(approval: Json) -> list[tuple[Any, ...]]:
    """Return one table row for each vote. Only the first repeats the columns of `approval`."""
    votes = [
        join_fields(renderers.format_vote(vote), vote["comment"] and f"“{formatting.format_one_line(vote['comment'])}”")
        for vote in approval["decisions"]
    ]
    first, *others = votes or [renderers.format_decisions(approval)]
    columns = (
        terminal.format_recent_time(approval["requested"]),
        approval["thread_id"],
        approval["tool"],
        render_status(approval["state"]),
    )
    return [(*columns, approval["source"], first), *(("", "", "", "", "", vote) for vote in others)]


def list_history(
    thread: options.Thread = None,
    tool: options.Tool = None,
    approver: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that this person decided.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = 20,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """List who decided what, as attested here or reported by agents."""
    with terminal.show_spinner("Looking for approvals"), connect(url, data_dir, api_key, tenant) as api:
        page = api.get_items(
            "approvals", limit, thread_id=thread, tool=tool, approver=approver, since=since, until=until
        )
    if as_json:
        terminal.print_json(page)
        return
    rows = (row for approval in page["items"] for row in _build_history_rows(approval))
    print_table(("Requested", "Thread", "Tool", "State", "Source", "Decided by"), rows, ["Source", "Requested"])
    if page["next_cursor"] or not page["items"]:
        terminal.print_hint("There are more: raise --limit." if page["items"] else "No approval matches.")
