"""Signing in to MCP servers. The SDK runs the flows; a run never opens a browser."""

from pathlib import Path

import httpx2
from mcp.client.oauth import (
    ClientCredentialsAuth,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    UserAuth,
    authorize_in_browser,
)

from cuecard.context.mcp.config import Address, OAuthEntry, Server
from cuecard.core.errors import ConfigError
from cuecard.sessions import home


def _folder() -> Path:
    return home() / "mcp-oauth"


def auth_for(address: Address) -> httpx2.Auth | None:
    """What gives a connection its tokens, and renews them."""
    oauth = address.oauth
    if oauth and oauth.grant == "client_credentials":
        return ClientCredentialsAuth(
            address.url,
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            scopes=oauth.scope.split(),
        )
    is_safe = httpx2.URL(address.url).scheme == "https" or _is_loopback(address.url)
    if can_sign_in(address) and is_safe and _folder().is_dir():
        return _user(address, opens_browser=False)
    return None


def _is_loopback(url: str) -> bool:
    return httpx2.URL(url).host in ("localhost", "127.0.0.1", "::1")


def can_sign_in(address: Address) -> bool:
    has_token = any(name.lower() == "authorization" for name, _ in address.headers)
    by_itself = address.oauth and address.oauth.grant == "client_credentials"
    return bool(address.url) and not (has_token or by_itself)


def _user(address: Address, *, opens_browser: bool) -> UserAuth:
    oauth = address.oauth or OAuthEntry()
    client = None
    if oauth.client_id:
        secret = oauth.client_secret or None
        client = RegisteredClient(
            issuer=oauth.issuer, client_id=oauth.client_id, client_secret=secret
        )
    port = oauth.callback_port
    settings = ServerSettings(
        client=client,
        scopes=oauth.scope.split() or None,
        redirect_uri=f"http://localhost:{port}/callback" if port else None,
        allow_fixed_redirect_uri=bool(port),
    )
    app = OAuthApp(
        "Cuecard",
        store=FileOAuthStore(_folder(), encryption_key=None),
        authorization_handler=authorize_in_browser if opens_browser else None,
        server_settings={address.url: settings},
    )
    return app.auth(address.url, user_id="local")


async def sign_in(server: Server) -> None:
    try:
        await _user(server.address, opens_browser=True).authorize()
    except (OAuthError, ValueError) as error:
        raise ConfigError(server.redact(f"Signing in to '{server.name}' failed: {error}")) from None


async def sign_out(server: Server) -> None:
    """Forget its tokens, and ask its authorization server to revoke them."""
    try:
        await _user(server.address, opens_browser=False).delete_tokens()
    except (OAuthError, ValueError) as error:
        raise ConfigError(
            server.redact(f"Signing out of '{server.name}' failed: {error}")
        ) from None
