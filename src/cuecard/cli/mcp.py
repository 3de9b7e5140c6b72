"""`cuecard mcp`: the presets and a folder of templates, as MCP prompts; and signing in."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cuecard.cli.terminal import note
from cuecard.core.errors import ConfigError, needs_extra

if TYPE_CHECKING:
    from cuecard.context.mcp.config import Server


@click.command("mcp")
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="Serve streamable HTTP to this machine, instead of stdio. 0 picks a free port.",
)
@click.option("--login", metavar="SERVER", help="Sign in, in the browser. Nothing is served.")
@click.option("--logout", metavar="SERVER", help="Forget and revoke a sign-in.")
def command(folder: Path | None, port: int | None, login: str | None, logout: str | None) -> None:
    """Serve the presets and the templates in FOLDER as MCP prompts, or sign in to a server.

    A template is a .md or .txt file. Each {{slot}} in it is an argument.
    SERVER is a URL, or a JSON file or agent file that names servers.

    \b
      cuecard run "Hello" --prompt-server "cuecard mcp prompts"
      cuecard mcp --login https://mcp.example.com/mcp
    """
    import asyncio
    import socket

    if named := login or logout:
        if folder or port is not None or (login and logout):
            raise click.UsageError("--login and --logout each stand alone.")
        return asyncio.run(_sign(named, out=not login))
    with needs_extra("mcp", "cuecard mcp"):
        from cuecard.context.mcp.serving import PromptService

    service, listener = PromptService(folder), None
    if port is not None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            raise ConfigError(f"Port {port} is taken or not allowed. Choose another.") from None
        note(f"Serving prompts at http://127.0.0.1:{listener.getsockname()[1]}/mcp")
    return asyncio.run(service.serve(listener))


async def _sign(named: str, *, out: bool) -> None:
    with needs_extra("mcp", "cuecard mcp"):
        from cuecard.context.mcp.oauth import can_sign_in, sign_in, sign_out

    servers = {s.address: s for s in _servers(named) if can_sign_in(s.address)}
    if not servers:
        raise ConfigError(f"{named}: names no server with a URL and without a token of its own.")
    failures = []
    for server in servers.values():
        try:
            await (sign_out if out else sign_in)(server)
            note(f"Signed {'out of' if out else 'in to'} '{server.name}'.")
        except ConfigError as error:
            failures.append(str(error))
    if failures:
        raise ConfigError("\n".join(failures))


def _servers(named: str) -> "list[Server]":
    from cuecard import Runner, load_agent
    from cuecard.context.mcp.config import read_server, read_servers

    if "://" in named:
        return [read_server(named)]
    if named.lower().endswith(".json"):
        return read_servers(named)
    agents = Runner(load_agent(named)).agents.values()
    servers = [server for agent in agents for server in read_servers(agent.mcp_servers or {})]
    return servers + [read_server(agent.prompt_server) for agent in agents if agent.prompt_server]
