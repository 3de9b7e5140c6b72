"""Signing in to a server on loopback. The SDK's own server side checks PKCE, codes and tokens."""

import asyncio
import json
import secrets
import socket
import threading
import time
import urllib.request
import webbrowser

import pytest
import uvicorn
from click.testing import CliRunner
from mcp.server import MCPServer
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken
from starlette.responses import JSONResponse

from cuecard.cli.mcp import command
from cuecard.context import McpError
from cuecard.context.mcp import disconnect
from cuecard.testing import call
from tests.context.helpers import Run


class Issuer:
    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.visits = 0

    def issue(self, client_id):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = AccessToken(token=access, client_id=client_id, scopes=[])
        self.refresh[refresh] = RefreshToken(token=refresh, client_id=client_id, scopes=[])
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.visits += 1
        given = params.model_dump(exclude={"state", "scopes"})
        code = secrets.token_hex()
        self.codes[code] = AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 60, client_id=client.client_id, **given
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def exchange_authorization_code(self, client, *_):
        return self.issue(client.client_id)

    exchange_refresh_token = exchange_authorization_code

    async def load_access_token(self, token):
        return self.access.get(token)


@pytest.fixture
def bank(project, monkeypatch):
    listener, issuer = socket.create_server(("127.0.0.1", 0)), Issuer()
    issuer.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    issuer.url = f"{issuer.origin}/mcp"
    settings = AuthSettings(
        issuer_url=issuer.origin,
        resource_server_url=issuer.url,
        validate_token_resource=False,
        client_registration_options=ClientRegistrationOptions(enabled=True),
    )
    server = MCPServer("bank", auth_server_provider=issuer, auth=settings, log_level="CRITICAL")
    server.tool(name="balance")(lambda: "42")
    app = server.streamable_http_app()

    async def with_client_credentials(scope, receive, send):  # which the SDK's server lacks
        basic = dict(scope.get("headers", ())).get(b"authorization")
        if scope.get("path") == "/token" and basic == b"Basic Ym90OnMzY3JldC1zM2NyZXQ=":
            return await JSONResponse(issuer.issue("bot").model_dump())(scope, receive, send)
        return await app(scope, receive, send)

    config = uvicorn.Config(with_client_credentials, log_config=None, timeout_graceful_shutdown=1)
    serving = uvicorn.Server(config)
    thread = threading.Thread(target=serving.run, args=([listener],), daemon=True)
    thread.start()
    monkeypatch.setenv("CUECARD_HOME", str(project / "home"))
    monkeypatch.setattr(webbrowser, "open", lambda url: bool(urllib.request.urlopen(url).read()))
    yield issuer
    disconnect()
    serving.should_exit = True
    thread.join()


async def balance(entry):
    (result,) = (await Run(call("balance"), "ok", mcp_servers={"bank": entry}).say()).results
    return result.result


async def cli(*arguments):
    done = await asyncio.to_thread(CliRunner().invoke, command, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output


async def test_one_sign_in_serves_later_runs_and_is_renewed(bank, project):
    with pytest.raises(McpError, match="cuecard mcp --login"):
        await balance(bank.url)
    assert bank.visits == 0  # a run opens no browser

    (project / "agent.yaml").write_text(f"mcp_servers: {json.dumps({'bank': bank.url})}")
    await cli("--login", "agent.yaml")
    assert await balance(bank.url) == "42"
    assert not any(file.stat().st_mode & 0o077 for file in project.glob("home/mcp-oauth/*"))

    bank.access.clear()
    assert await balance(bank.url) == "42"
    disconnect()
    assert (await balance(bank.url), bank.visits) == ("42", 1)

    await cli("--logout", bank.url)
    refused = await balance(bank.url)
    assert "cuecard mcp --login" in refused
    assert "effects" not in refused


async def test_a_program_signs_in_with_its_own_credentials(bank, monkeypatch):
    oauth = {"grant": "client_credentials", "client_id": "bot", "client_secret": "${BANK_SECRET}"}
    entry = {"url": bank.url, "oauth": oauth | {"issuer": bank.origin}}
    monkeypatch.setenv("BANK_SECRET", "s3cret-s3cret")
    assert await balance(entry) == "42"
    monkeypatch.setenv("BANK_SECRET", "wrong-wrong")
    with pytest.raises(McpError) as caught:
        await balance(entry)
    assert "wrong-wrong" not in str(caught.value)
