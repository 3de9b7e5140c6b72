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


class LazyGroup(click.Group):
    """A command that has only a name and a summary is imported when it is used."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not command.callback:
            command = import_module(f"{__name__}.{name}").command
        if command and all(parameter.name != "debug" for parameter in command.params):
            _debug_option(command)
        return name, command, rest

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class _Main(LazyGroup):
    """Turns whatever a command raises into one message and an exit code."""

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
    cls=_Main,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="cuecard", message="cuecard %(version)s")
@_debug_option
def main() -> None:
    """Run LLM agents on a system prompt that you can see, test and keep cached."""
