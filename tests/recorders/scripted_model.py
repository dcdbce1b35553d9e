"""Scripted OpenAI (chat completions, responses) and Anthropic (messages) endpoints."""

import json
import random
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

SCENARIO_TOOLS = {"lookup_order", "issue_refund"}


class MockModelServer(HTTPServer):
    """`calls` is the ground truth: one entry per response."""

    def __init__(self, port, plan, seed):
        super().__init__(("127.0.0.1", port), ModelRequestHandler)
        self.rng, self.calls = random.Random(seed), []
        self.turns = [{**turn, "steps": list(turn["steps"]), "markers": [turn["ticket"]]} for turn in plan["turns"]]

    def generate_id(self, prefix):
        return f"{prefix}{self.rng.getrandbits(96):024x}"

    def generate_call(self, request, is_anthropic):
        body = json.dumps(request)
        turn = [turn for turn in self.turns if any(marker in body for marker in turn["markers"])][-1]
        available_tools = [tool.get("function", tool) for tool in request.get("tools") or []]
        delegation_tools = [tool for tool in available_tools if tool["name"] not in SCENARIO_TOOLS]
        if turn["delegate"] and delegation_tools:
            turn["delegate"] = False
            schema = delegation_tools[0].get("parameters") or delegation_tools[0].get("input_schema") or {}
            planned_calls = [
                [
                    delegation_tools[0]["name"],
                    {
                        key: "refund_agent" if key in ("agent_name", "coworker") else turn["text"]
                        for key in schema.get("required") or schema.get("properties", [])
                    },
                ]
            ]
        else:
            planned_calls = turn["steps"].pop(0) if turn["steps"] else []
        tools = [(self.generate_id("toolu_" if is_anthropic else "call_"), *call) for call in planned_calls]
        turn["markers"] += [call_id for call_id, _, _ in tools]
        randrange, call_index = self.rng.randrange, len(self.calls)
        cache_read_tokens = (
            0 if call_index % 4 == 0 else randrange(1024, 3000) if is_anthropic else 128 * randrange(8, 24)
        )
        cache_write_tokens = randrange(1024, 2000) if is_anthropic and call_index % 2 == 0 else 0
        reasoning_tokens = 0 if is_anthropic or call_index % 3 == 0 else randrange(16, 200)
        call = {
            "thread": turn["thread"],
            "model": request["model"],
            "id": self.generate_id("msg_" if is_anthropic else "resp_" if "input" in request else "chatcmpl-"),
            "input_tokens": randrange(150, 900) + cache_read_tokens + cache_write_tokens,
            "cached_input_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "output_tokens": randrange(20, 180) + reasoning_tokens,
            "reasoning_tokens": reasoning_tokens,
            "tools": tools,
            "text": None if tools else f"Ticket {turn['ticket']} is settled. Anything else?",
        }
        self.calls.append(call)
        return call


def render_chat_completion(call, request):
    usage = {
        "prompt_tokens": call["input_tokens"],
        "completion_tokens": call["output_tokens"],
        "total_tokens": call["input_tokens"] + call["output_tokens"],
        "prompt_tokens_details": {"cached_tokens": call["cached_input_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": call["reasoning_tokens"]},
    }
    tools = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for call_id, name, args in call["tools"]
    ]
    message = {"role": "assistant", "content": call["text"], **({"tool_calls": tools} if tools else {})}
    finish_reason = "tool_calls" if tools else "stop"
    common_fields = {"id": call["id"], "created": int(time.time()), "model": call["model"]}
    if not request.get("stream"):
        return {
            **common_fields,
            "object": "chat.completion",
            "usage": usage,
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        }
    for index, tool in enumerate(tools):
        tool["index"] = index
    common_fields["object"] = "chat.completion.chunk"
    return [
        {**common_fields, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**common_fields, "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        {**common_fields, "choices": [], "usage": usage},
    ]


def render_openai_response(call, request):
    output = [
        {
            "type": "function_call",
            "id": "fc_" + call_id[5:],
            "call_id": call_id,
            "name": name,
            "arguments": json.dumps(args),
            "status": "completed",
        }
        for call_id, name, args in call["tools"]
    ]
    text = {
        "type": "message",
        "id": "msg_" + call["id"][5:],
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": call["text"], "annotations": []}],
    }
    conversation = request.get("conversation")
    response = {
        "id": call["id"],
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "model": call["model"],
        "output": output or [text],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "metadata": {},
        "conversation": {"id": conversation} if isinstance(conversation, str) else conversation,
        "usage": {
            "input_tokens": call["input_tokens"],
            "output_tokens": call["output_tokens"],
            "total_tokens": call["input_tokens"] + call["output_tokens"],
            "input_tokens_details": {"cached_tokens": call["cached_input_tokens"]},
            "output_tokens_details": {"reasoning_tokens": call["reasoning_tokens"]},
        },
    }
    if not request.get("stream"):
        return response
    events = [
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}}
    ]
    for index, item in enumerate(response["output"]):
        if output:
            initial_fields, delta = (
                {"arguments": ""},
                {"type": "response.function_call_arguments.delta", "delta": item["arguments"]},
            )
        else:
            initial_fields, delta = (
                {"content": []},
                {"type": "response.output_text.delta", "delta": call["text"], "content_index": 0},
            )
        events += [
            {"type": "response.output_item.added", "output_index": index, "item": {**item, **initial_fields}},
            {**delta, "output_index": index, "item_id": item["id"]},
            {"type": "response.output_item.done", "output_index": index, "item": item},
        ]
    events.append({"type": "response.completed", "response": response})
    return [{**event, "sequence_number": sequence_number} for sequence_number, event in enumerate(events)]


def render_anthropic_message(call, request):
    cache_read_tokens, cache_write_tokens = call["cached_input_tokens"], call["cache_write_tokens"]
    usage = {
        "input_tokens": call["input_tokens"] - cache_read_tokens - cache_write_tokens,
        "cache_read_input_tokens": cache_read_tokens,
        "cache_creation_input_tokens": cache_write_tokens,
        "output_tokens": call["output_tokens"],
    }
    blocks = [{"type": "tool_use", "id": call_id, "name": name, "input": args} for call_id, name, args in call["tools"]]
    stop_fields = {"stop_reason": "tool_use" if blocks else "end_turn", "stop_sequence": None}
    blocks = blocks or [{"type": "text", "text": call["text"]}]
    common_fields = {"id": call["id"], "type": "message", "role": "assistant", "model": call["model"]}
    if not request.get("stream"):
        return {**common_fields, **stop_fields, "content": blocks, "usage": usage}
    events = [
        {"type": "message_start", "message": {**common_fields, "content": [], "usage": {**usage, "output_tokens": 1}}}
    ]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            initial_fields, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            initial_fields, delta = (
                {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        events += [
            {"type": "content_block_start", "index": index, "content_block": {**block, **initial_fields}},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    return [*events, {"type": "message_delta", "delta": stop_fields, "usage": usage}, {"type": "message_stop"}]


class ModelRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        endpoint = self.path.split("?")[0].rsplit("/", 1)[1]
        render = {
            "completions": render_chat_completion,
            "responses": render_openai_response,
            "messages": render_anthropic_message,
        }[endpoint]
        response = render(self.server.generate_call(request, render is render_anthropic_message), request)
        if isinstance(response, dict):
            content_type, body = "application/json", json.dumps(response)
        elif render is not render_chat_completion:
            content_type, body = (
                "text/event-stream",
                "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in response),
            )
        else:
            content_type, body = (
                "text/event-stream",
                "".join(f"data: {json.dumps(event)}\n\n" for event in response) + "data: [DONE]\n\n",
            )
        time.sleep(0.03)
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass
