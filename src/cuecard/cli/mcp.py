"""`cuecard mcp`: the presets and a folder of templates, as MCP prompts."""

from pathlib import Path

import click

from cuecard.cli.terminal import note
from cuecard.core.errors import ConfigError, needs_extra


@click.command("mcp")
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="Serve streamable HTTP to this machine, instead of stdio. 0 picks a free port.",
)
def command(folder: Path | None, port: int | None) -> None:
    """Serve the presets, and the templates in FOLDER, as MCP prompts.

    A template is a .md or .txt file. Each {{slot}} in it is an argument.

    \b
      cuecard run "Hello" --prompt-server "cuecard mcp prompts"
    """
    import asyncio
    import socket

    with needs_extra("mcp", "cuecard mcp"):
        from cuecard.context.mcp.serving import PromptService

    service, listener = PromptService(folder), None
    if port is not None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            raise ConfigError(f"Port {port} is taken or not allowed. Choose another.") from None
        note(f"Serving prompts at http://127.0.0.1:{listener.getsockname()[1]}/mcp")
    asyncio.run(service.serve(listener))
