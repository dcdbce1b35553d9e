"""A thread's checkpoint tree, with the cost of each step and branch."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from decimal import localcontext
from functools import cached_property
from typing import Any

import orjson
from pydantic import ValidationError

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput, NotFoundError
from threadledger.processors.derivation.checkpoints.event_parser import VALUES, Address
from threadledger.services.checkpoints.models import (
    Branch,
    Channel,
    Checkpoint,
    CheckpointTree,
    CheckpointWithValues,
    Pause,
    StepUsage,
)
from threadledger.services.models.pagination import decode_cursor, encode_cursor
from threadledger.services.thread_access import ThreadNotFoundError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import checkpoints, records

Row = dict[str, Any]

_BRANCH_ORIGINS = {"fork": "replay", "update": "edit", "input": "input"}
_DECIMAL_PRECISION = 60  # money amounts exceed Decimal's default precision


def get_checkpoint_key(row: Row) -> Address:
    return row["checkpoint_ns"], row["checkpoint_id"]


def sum_usage(rows: Iterable[Mapping[str, Any]]) -> StepUsage:
    """Sum the usage columns of `rows`. A row without a `spans` column counts as one span."""
    rows = list(rows)
    with localcontext(prec=_DECIMAL_PRECISION):
        return StepUsage.model_validate(
            {name: sum(row.get(name, 1) for row in rows) for name in StepUsage.model_fields}
        )


def _parse_json(value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value or None


def build_pause(review: Row, include_content: bool) -> Pause:
    times = {name: ns_to_datetime(review[name]) if review[name] else None for name in ("paused_at", "decided_at")}
    content_fields = {
        "value": _parse_json(review["value"]) if include_content else None,
        "answer": _parse_json(review["answer"]) if include_content else None,
        "reviewer": (include_content and review["reviewer"]) or None,
    }
    return Pause.model_validate(review | times | content_fields | {"decision": review["decision"] or None})


class ThreadCheckpoints:
    """One thread's checkpoints, with content only if `include_content` is set.

    Raises `ThreadNotFoundError` for an unknown thread.
    """

    def __init__(self, client: ClickHouseClient, tenant: str, thread_id: str, *, include_content: bool) -> None:
        self.client, self.tenant, self.thread_id, self.include_content = client, tenant, thread_id, include_content
        self.frame = checkpoints.load_checkpoints(client, tenant, thread_id)
        state = checkpoints.get_thread_state(client, tenant, thread_id)
        if state is None and not self.frame.height:
            raise ThreadNotFoundError(thread_id)
        self.state: Any = state or "running"
        self.rows = {get_checkpoint_key(row): row for row in self.frame.iter_rows(named=True)}
        self.children: dict[Address, list[str]] = defaultdict(list)
        for (ns, checkpoint_id), row in self.rows.items():
            if row["parent_id"]:
                self.children[ns, row["parent_id"]].append(checkpoint_id)

    def find_row(self, checkpoint_id: str, ns: str | None = None) -> Row:
        matches = [row for key, row in self.rows.items() if key[1] == checkpoint_id and ns in (None, key[0])]
        if not matches:
            raise NotFoundError(f"thread {self.thread_id!r} has no checkpoint {checkpoint_id!r}")
        if len(matches) > 1:
            raise BadInput(f"checkpoint {checkpoint_id!r} is in {len(matches)} namespaces; specify the namespace")
        return matches[0]

    def get_parent(self, row: Row) -> Row | None:
        return self.rows.get((row["checkpoint_ns"], row["parent_id"]))

    def list_callers(self, row: Row) -> list[Row]:
        """Return the calling checkpoints, innermost first. A caller's namespace is shorter, so the loop terminates."""
        callers = []
        while (caller := self.rows.get((row["caller_ns"], row["caller_id"]))) and (
            len(caller["checkpoint_ns"]) < len(row["checkpoint_ns"])
        ):
            callers.append(row := caller)
        return callers

    @cached_property
    def _steps(self) -> list[Row]:
        return checkpoints.load_step_usage(self.client, self.tenant, self.thread_id).to_dicts()

    @cached_property
    def _steps_by_checkpoint(self) -> tuple[dict[Address, list[Row]], dict[Address, list[Row]]]:
        """The steps that ran from each checkpoint, and those of the subgraphs that it called."""
        direct_steps: dict[Address, list[Row]] = defaultdict(list)
        subgraph_steps: dict[Address, list[Row]] = defaultdict(list)
        for step in self._steps:
            if row := self.rows.get(get_checkpoint_key(step)):
                direct_steps[get_checkpoint_key(row)].append(step)
                for caller in self.list_callers(row):
                    subgraph_steps[get_checkpoint_key(caller)].append(step)
        return direct_steps, subgraph_steps

    def list_called_names(self, checkpoint: Address) -> list[str]:
        """Return the tools and models that ran from `checkpoint`."""
        return sorted(
            {name for step in self._steps_by_checkpoint[0].get(checkpoint, []) for name in step["called"] if name}
        )

    def build_checkpoint(self, row: Row) -> Checkpoint:
        direct_steps, subgraph_steps = (steps.get(get_checkpoint_key(row), []) for steps in self._steps_by_checkpoint)
        has_caller = bool(row["caller_id"])
        tasks = orjson.loads(row["tasks"])
        fields = {
            **{name: row[name] or None for name in ("parent_id", "unreadable", "state")},
            **{name: row[name] if has_caller else None for name in ("caller_ns", "caller_id", "caller_task_id")},
            "children": self.children.get(get_checkpoint_key(row), []),
            "depth": len(self.list_callers(row)) or int(bool(row["checkpoint_ns"])),
            "time": ns_to_datetime(row["time"]),
            "digest": (self.include_content and row["digest"]) or None,
            "channels": parse_channels(row) if self.include_content else None,
            "tasks": [task | {"error": (self.include_content and task["error"]) or None} for task in tasks],
            "pauses": [build_pause(review, self.include_content) for review in orjson.loads(row["pauses"])],
            "spent": sum_usage(direct_steps),
            "cost_with_subgraphs_usd": sum_usage([*direct_steps, *subgraph_steps]).cost_usd,
            "write_cost_usd": row["cost_usd"],
        }
        return Checkpoint(**row | fields)

    def load_values(self, row: Row) -> Any:
        if not (self.include_content and row["has_values"]):
            return None
        matches = records.fetch_records(self.client, [row]).to_records()
        return _parse_json(matches[0].attributes.get(VALUES)) if matches else None

    def load_with_values(self, row: Row) -> CheckpointWithValues:
        return CheckpointWithValues(**dict(self.build_checkpoint(row)), values=self.load_values(row))

    def build_tree(self, limit: int = 1000, cursor: str | None = None) -> CheckpointTree:
        rows = list(self.rows.values())
        after = decode_cursor(cursor, tuple[int, str, str])
        remaining = [row for row in rows if after is None or _get_sort_key(row) > after]
        by_branch: dict[str | None, list[Row]] = defaultdict(list)
        abandoned = []
        for step in self._steps:
            result = self.rows.get((step["checkpoint_ns"], step["next_checkpoint_id"])) or self.rows.get(
                get_checkpoint_key(step)
            )
            by_branch[result["branch"] if result else None].append(step)
            if result and result["abandoned"]:
                abandoned.append(step)
        return CheckpointTree(
            thread_id=self.thread_id,
            state=self.state,
            total=len(rows),
            forks=sum(len(children) - 1 for children in self.children.values()),
            replays=sum(row["source"] == "fork" for row in rows),
            branches=self._build_branches(by_branch),
            abandoned=sum_usage(abandoned),
            outside_steps=sum_usage(by_branch[None]),
            unresolved_spans=sum(step["unresolved"] for step in self._steps),
            items=[self.build_checkpoint(row) for row in remaining[:limit]],
            next_cursor=encode_cursor(*_get_sort_key(remaining[limit - 1])) if len(remaining) > limit else None,
        )

    def _build_branches(self, steps: Mapping[str | None, list[Row]]) -> list[Branch]:
        sizes = Counter(row["branch"] for row in self.rows.values())
        first_rows = {
            row["branch"]: row for row in reversed(self.rows.values()) if row["branch"] == row["checkpoint_id"]
        }
        branches = []
        for name, first_row in sorted(first_rows.items(), key=lambda item: item[1]["time"]):
            siblings = self.children[get_checkpoint_key(parent)] if (parent := self.get_parent(first_row)) else []
            origin: Any = _BRANCH_ORIGINS.get(first_row["source"], "resume")
            branch = Branch(
                id=name,
                checkpoint_ns=first_row["checkpoint_ns"],
                forked_from=first_row["parent_id"] if siblings else None,
                origin="start" if not siblings else "original" if siblings[0] == name else origin,
                checkpoints=sizes[name],
                abandoned=first_row["abandoned"],
                spent=sum_usage(steps.get(name, [])),
            )
            branches.append(branch)
        return branches


def parse_channels(row: Row) -> list[Channel]:
    """Return the valid channels of `row`. The list comes from the client, so skip malformed entries."""
    channels = []
    for channel in orjson.loads(row["channels"]):
        with contextlib.suppress(ValidationError):
            channels.append(Channel.model_validate(channel))
    return channels


def _get_sort_key(row: Row) -> tuple[int, str, str]:
    return row["time"], row["checkpoint_id"], row["checkpoint_ns"]
