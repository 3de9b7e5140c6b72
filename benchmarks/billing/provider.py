"""A loopback stand-in for the three APIs. It replies from a script, and bills each request."""

import itertools
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .rules import Cache, Call, Json, read_request
from .workloads import SECONDS_A_CALL, compact, now

Reply = str | tuple[str, dict[str, str]]  # an answer, or a tool call
_numbers = itertools.count(10_000)


def _openai(reply: Reply, model: str) -> Json:
    number = next(_numbers)
    item: Json = {"id": f"item_{number}", "status": "completed"}
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        item |= {"type": "message", "role": "assistant", "content": content, "id": f"msg_{number}"}
    else:
        item |= {"type": "function_call", "name": reply[0], "arguments": compact(reply[1])}
        item |= {"call_id": f"call_{number}", "id": f"fc_{number}"}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    details = {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model}
    options = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return head | options | {"status": "completed", "output": [item], "usage": usage | details}


def _anthropic(reply: Reply, model: str) -> Json:
    number = next(_numbers)
    block: Json = {"type": "text", "text": reply}
    if not isinstance(reply, str):
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": reply[0], "input": reply[1]}
    stop = "end_turn" if isinstance(reply, str) else "tool_use"
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return head | {"content": [block], "stop_reason": stop, "usage": usage}


def _google(reply: Reply, model: str) -> Json:
    part: Json = {"text": reply}
    if not isinstance(reply, str):
        part = {"functionCall": {"name": reply[0], "args": reply[1]}, "thoughtSignature": "c2ln"}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}


def _events(provider: str, whole: Json) -> Iterator[Json]:
    """The same reply as a stream."""
    if provider == "google":
        yield whole
    elif provider == "openai":
        item = whole["output"][0]
        for part in item.get("content", ()):
            yield {"type": "response.output_text.delta", "delta": part["text"]}
        yield {"type": "response.output_item.done", "item": item}
        yield {"type": "response.completed", "response": whole}
    else:
        block = whole["content"][0]
        start, delta = {"text": ""}, {"type": "text_delta", "text": block.get("text")}
        if "input" in block:
            start = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": compact(block["input"])}
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
        yield {"type": "content_block_start", "index": 0, "content_block": block | start}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        stop = {"stop_reason": whole["stop_reason"]}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 1}}
        yield {"type": "message_stop"}


class Provider(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, name: str, model: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.model, self.cache = name, model, Cache(name)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script: list[Reply] = []
        self.calls: list[Call] = []

    def __enter__(self) -> "Provider":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, body: Json) -> Json:
        self.calls.append(read_request(self.name, body))
        self.cache.bill(self.calls[-1], now.time)
        self.cache.tokens["stale"] += now.value not in self.calls[-1].text  # calls, not tokens
        now.time += SECONDS_A_CALL
        shape = {"openai": _openai, "anthropic": _anthropic, "google": _google}[self.name]
        return shape(self.script.pop(0), self.model)


class _Handler(BaseHTTPRequestHandler):
    server: Provider
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        whole, kind = self.server.answer(body), "application/json"
        content = json.dumps(whole)
        if body.get("stream") or "streamGenerateContent" in self.path:
            kind, content = "text/event-stream", ""
            for event in _events(self.server.name, whole):
                name = f"event: {event['type']}\n" if "type" in event else ""
                content += f"{name}data: {json.dumps(event)}\n\n"
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *arguments: Any) -> None:
        pass
