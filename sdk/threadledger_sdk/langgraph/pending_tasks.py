"""Computes a checkpoint's pending tasks. A killed task writes no row, so its id is computed as in LangGraph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_128_hexdigest

from threadledger_sdk.langgraph.blobs import Blob, unpack_extension
from threadledger_sdk.langgraph.reviews import to_text

SENDS_CHANNEL = "__pregel_tasks"
_PULL_TRIGGER, _PUSH_TRIGGER = "__pregel_pull", "__pregel_push"
_BRANCH_PREFIX = "branch:to:"
MAX_RECENT_MESSAGES = 200  # only this many are read from the end of a message list


@dataclass(slots=True)
class TaskPlan:
    namespace: str
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    pending_tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def get_node(self, task_id: str, task_path: str) -> str:
        if task_path.startswith(f"~{_PULL_TRIGGER}, "):
            return task_path.partition(", ")[2]
        return str(self.tasks[task_id]["node"]) if task_id in self.tasks else ""

    def get_task_namespace(self, node: str) -> str:
        return f"{self.namespace}|{node}" if self.namespace else node


def is_state_channel(channel: str) -> bool:
    return not channel.startswith(("branch:", "join:", "start:", "__pregel_"))


def build_task_plan(namespace: str, checkpoint: Mapping[str, Any], step: int, channels: Mapping[str, Blob]) -> TaskPlan:
    plan = TaskPlan(namespace)
    try:
        seed = bytes.fromhex(checkpoint["id"].replace("-", ""))
    except ValueError:
        seed = b""

    def add_task(node: str, suffix: str, call_ids: list[str]) -> None:
        digits = xxh3_128_hexdigest(seed + f"{plan.get_task_namespace(node)}{step + 1}{node}{suffix}".encode())
        task_id = f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
        plan.tasks[task_id] = {"id": task_id, "node": node} | ({"tool_call_ids": call_ids} if call_ids else {})

    sends = channels[SENDS_CHANNEL].decode() if SENDS_CHANNEL in channels else None
    for index, extension in enumerate(sends if isinstance(sends, list) else []):
        if isinstance(send := unpack_extension(extension), list) and len(send) >= 2:
            add_task(str(send[0]), f"{_PUSH_TRIGGER}{index}", _extract_call_ids(send[1]))
    # LangGraph saves a join channel in the background, so it can contain nodes that finished after this checkpoint.
    pending_nodes = {task["node"] for task in plan.tasks.values()} | set(
        _iter_triggered_nodes(channels, finished_nodes=set())
    )
    for node in dict.fromkeys(
        _iter_triggered_nodes(channels, finished_nodes=set(checkpoint.get("versions_seen", ())) - pending_nodes)
    ):
        join_channels = [
            name for name in checkpoint["channel_versions"] if name[:5] == "join:" and name.endswith(f":{node}")
        ]
        add_task(
            node,
            _PULL_TRIGGER + "".join(sorted([node if node == "__start__" else _BRANCH_PREFIX + node, *join_channels])),
            [],
        )
    if plan.tasks and "messages" in channels:
        plan.pending_tool_calls = _find_pending_tool_calls(channels["messages"].decode())
    return plan


def _iter_triggered_nodes(channels: Mapping[str, Blob], finished_nodes: set[str]) -> Iterator[str]:
    for name, blob in channels.items():
        if name == "__start__":
            yield name
        elif name.startswith((_BRANCH_PREFIX, "join:")):
            value = blob.decode()
            value, is_ready = value if isinstance(value, list) and len(value) == 2 else (value, True)  # a deferred node
            if is_ready and name.startswith(_BRANCH_PREFIX):
                yield name.removeprefix(_BRANCH_PREFIX)
            elif is_ready:
                _, sources, node = name.split(":", 2)
                received_nodes = unpack_extension(value)
                if isinstance(received_nodes, list) and all(
                    source in finished_nodes and source in received_nodes for source in sources.split("+")
                ):
                    yield node


def _extract_call_ids(argument: object) -> list[str]:
    if isinstance(argument, dict):
        argument = [argument.get("tool_call", argument)]
    calls = argument if isinstance(argument, list) else []
    return [str(call["id"]) for call in calls if isinstance(call, dict) and call.get("id") and "args" in call]


def iter_recent_messages(value: object) -> Iterator[dict[str, Any]]:
    for extension in reversed(value[-MAX_RECENT_MESSAGES:] if isinstance(value, list) else [value]):
        message = unpack_extension(extension)
        if not isinstance(message, dict) or "content" not in message:
            return
        yield message


def _find_pending_tool_calls(messages: object) -> list[dict[str, Any]]:
    completed_call_ids = set[str | None]()
    for message in iter_recent_messages(messages):
        if not message.get("tool_call_id"):
            calls = calls if isinstance(calls := message.get("tool_calls"), list) else []
            return [
                call for call in calls if isinstance(call, dict) and to_text(call.get("id")) not in completed_call_ids
            ]
        completed_call_ids.add(to_text(message["tool_call_id"]))
    return []
