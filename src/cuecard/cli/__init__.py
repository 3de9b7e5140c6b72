"""The command line: a thin face. The command NAME is `command` in `cuecard/cli/NAME.py`."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from cuecard.cli.terminal import report, start_logging

# The summaries are here so that `--help` and completion import no command.
COMMANDS = {
    "run": "Answer one prompt.",
    "chat": "Talk with an agent.",
    "code": "Work on the project in this folder with a coding agent.",
    "explain": "Show the exact prompt, and where each part comes from.",
    "check": "Find the mistakes in agent files.",
    "test": "Run scenarios against an agent.",
    "diff": "Show what an edit does to the prompt.",
    "sessions": "List, show, export and delete stored sessions.",
    "serve": "Serve an agent over HTTP, with the inspector.",
    "mcp": "Serve prompts over MCP.",
    "init": "Start a project with an agent and a scenario.",
    "schema": "Print the JSON Schema of a file format, for editors.",
}
INTERRUPTED = 130  # what shells report for Ctrl-C


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True
        start_logging(debug=True)


_debug_option = click.option(
    "--debug",
    is_flag=True,
    envvar="CUECARD_DEBUG",
    expose_value=False,
    is_eager=True,
    callback=_note_debug,
    help="Show tracebacks, and log each prompt as it is sent.",
)


def _with_debug(command: click.Command) -> click.Command:
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            _with_debug(inner)
    return command if any(p.name == "debug" for p in command.params) else _debug_option(command)


class _Commands(click.Group):
    """Imports a command when it is used, and turns whatever it raises into one message."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, summary, rest = super().resolve_command(ctx, args)
        return name, summary and _with_debug(import_module(f"{__name__}.{name}").command), rest

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
        start_logging(debug=ctx.meta.get("debug", False))
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise  # click ends quietly when whoever read the output has gone
        except Exception as error:
            report(error)
            ctx.exit(1)


@click.group(
    "cuecard",
    cls=_Commands,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="cuecard", message="cuecard %(version)s")
@_debug_option
def main() -> None:
    """Run LLM agents on a system prompt that you can see, test and keep cached."""
