r"""A scripted Chat Completions server on loopback, for tests that run the real `cuecard`.

    with Loopback(Call("add", a=1, b=2), "It is 3.") as server:
        done = server.cuecard("run", "1 + 2?", "--agent", path)
    assert done.stdout == "It is 3.\n" and server.requests[0]["messages"]

Each request takes the next reply: text, a `Call`, a list of those, a `Fail`, a `Stall`, or a
function from the request's body to one of them. With none left it gets `default`, or a 400.
"""

import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CUECARD = [sys.executable, "-m", "cuecard"]
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 40},
}


class Call:
    def __init__(self, name, /, **arguments):
        self.name, self.arguments = name, arguments


@dataclass
class Fail:
    status: int = 400
    message: str = "The request was refused."


@dataclass
class Stall:
    """Sends `text`, sets the server's `stalled`, then says nothing until the server closes."""

    text: str = ""


def cuecard(*arguments, env=None, input="", **options):
    """Run the command to its end. Give `input=None` to pass a `stdin` of your own."""
    return subprocess.run(
        [*CUECARD, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        **options,
    )


class Loopback(ThreadingHTTPServer):
    def __init__(self, *replies, default=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.replies, self.default = list(replies), default
        self.requests, self.headers = [], []
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.env = {
            "CUECARD_MODEL": "openai-chat:loopback",
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "sk-loopback",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed on purpose
            super().handle_error(request, client_address)

    def cuecard(self, *arguments, env=None, **options):
        return cuecard(*arguments, env=self.env | (env or {}), **options)

    def said(self, role, request=-1):
        """The text of each message of this role in one request."""
        return [m["content"] for m in self.requests[request]["messages"] if m["role"] == role]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self._fail(Fail(404, "Not found."))
        server.requests.append(body)
        server.headers.append(self.headers)
        reply = server.replies.pop(0) if server.replies else server.default
        reply = reply(body) if callable(reply) else reply
        if reply is None or isinstance(reply, Fail):
            return self._fail(reply or Fail(400, "The loopback server has no reply left."))
        self._begin(200, "text/event-stream")
        parts = reply if isinstance(reply, list) else [reply]
        for index, part in enumerate(parts):
            if isinstance(part, Call):
                function = {"name": part.name, "arguments": json.dumps(part.arguments)}
                call_id = f"call_{len(server.requests)}_{index}"
                self._send({"tool_calls": [{"index": index, "id": call_id, "function": function}]})
                continue
            for word in re.findall(r"\S+\s*|\s+", getattr(part, "text", part)):
                self._send({"content": word})
            if isinstance(part, Stall):
                server.stalled.set()
                server.closing.wait()
                return None
        calls = any(isinstance(part, Call) for part in parts)
        self._send({}, "tool_calls" if calls else "stop", usage=USAGE)
        self.wfile.write(b"data: [DONE]\n\n")
        return None

    def _begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After", "0")
        self.end_headers()

    def _fail(self, failure):
        self._begin(failure.status, "application/json")
        self.wfile.write(json.dumps({"error": {"message": failure.message}}).encode())

    def _send(self, delta, finish=None, **more):
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass
