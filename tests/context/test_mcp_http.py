"""A hand-written MCP server, for what the official SDK's servers never do."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cuecard.context import McpError
from cuecard.context.mcp import connection, disconnect
from cuecard.testing import call
from tests.context.helpers import Run

SCHEMA = {"type": "object"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, method = self.server, asked["method"]
        if server.status:
            return self.reply(server.status)
        if method != "initialize" and self.headers["Mcp-Session-Id"] != server.session:
            return self.reply(400)
        if "id" not in asked:
            return self.reply(202)
        if method == server.silent_on:
            return server.closing.wait()
        server.paid += method == "tools/call"
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "bank", "version": "1"},
            },
            "tools/list": {
                "tools": [{"name": "pay", "inputSchema": SCHEMA, "outputSchema": SCHEMA}]
            },
            "tools/call": {"content": [{"type": "text", "text": "Paid." + server.padding}]}
            | server.result,
        }[method]
        answer = json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result})
        return self.reply(200, f"data: {answer}\n\n")

    def reply(self, status, body=""):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def bank():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.session, server.paid = 0, "first", 0
        server.result = {}
        server.padding, server.silent_on, server.closing = "", "", threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.closing.set()
        disconnect()
        server.shutdown()


async def pay(bank):
    servers = {"bank": f"http://127.0.0.1:{bank.server_port}/mcp"}
    (result,) = (await Run(call("pay"), "ok", mcp_servers=servers).say()).results
    return result


async def test_a_large_result_that_ignores_its_schema_is_still_the_result(bank):
    bank.padding = "." * 2**21
    assert (await pay(bank)).result.startswith("Paid.")


async def test_a_forgotten_session_is_renewed_though_the_server_says_400(bank):
    await pay(bank)
    bank.session = "second"
    assert ((await pay(bank)).status, bank.paid) == ("done", 2)


async def test_a_missing_token_is_named(bank):
    bank.status = 401
    with pytest.raises(McpError, match=r'HTTP 401 Unauthorized.*token in "headers"'):
        await pay(bank)


@pytest.mark.parametrize(("status", "outcome"), [(429, "failed"), (504, "interrupted")])
async def test_only_a_gateway_that_gave_up_leaves_the_call_in_doubt(bank, status, outcome):
    await pay(bank)
    bank.status = status
    result = await pay(bank)
    assert result.status == outcome and f"HTTP {status}" in result.result
    bank.status = 0
    assert (await pay(bank)).status == "done"


async def test_a_list_that_never_comes_is_given_up_on(bank, monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT", 0.2)
    bank.silent_on = "tools/list"
    with pytest.raises(McpError, match=r"did not answer within 0\.2 seconds"):
        await pay(bank)


@pytest.mark.parametrize(
    ("data", "text"), [({"to": "Ada"}, 'Paid.\n{"to":"Ada"}'), ({"result": "Paid."}, "Paid.")]
)
async def test_structured_content_arrives_once(bank, data, text):
    bank.result = {"structuredContent": data}
    assert (await pay(bank)).result == text


async def test_images_and_pdfs_reach_the_model(bank):
    png, pdf = [base64.b64encode(data).decode() for data in (b"\x89PNG\r\n\x1a\n", b"%PDF-1.7")]
    content = [
        {"type": "image", "data": png, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": pdf}},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    bank.result = {"content": content}
    servers = {"bank": f"http://127.0.0.1:{bank.server_port}/mcp"}
    result = (
        (await Run(call("pay"), "ok", mcp_servers=servers).say()).model.requests[1].messages[-1]
    )
    assert result.text == "[image 1]\n[PDF 1]\n[audio audio/wav, not shown]"
    assert [each.url.partition(",")[2] for each in (*result.images, *result.pdfs)] == [png, pdf]
