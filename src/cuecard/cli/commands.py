"""The list of commands, and what becomes of their failures."""

import io
import os
import re
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from cuecard.cli import INTERRUPTED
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
    "compare": "Find out whether one version of an agent does better than another.",
    "trim": "Find the parts of a prompt that its cases do not need.",
    "doctor": "Check a model and its key with a few real calls.",
    "sessions": "List, show, export and delete stored sessions.",
    "serve": "Serve an agent over HTTP, with the inspector.",
    "mcp": "Serve prompts over MCP.",
    "init": "Start a project with an agent and a scenario.",
    "schema": "Print the JSON Schema of a file format, for editors.",
}


_debug_option = click.option(
    "--debug",
    is_flag=True,
    envvar="CUECARD_DEBUG",
    expose_value=False,
    is_eager=True,
    callback=lambda _context, _option, given: start_logging(debug=True) if given else None,
    help="Show tracebacks, and log each prompt as it is sent.",
)


class LazyGroup(click.Group):
    """A command that has only a name and a summary is imported when it is used."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not command.callback:
            command = import_module(f"cuecard.cli.{name}").command
        if command and all(parameter.name != "debug" for parameter in command.params):
            _debug_option(command)
        return name, command, rest

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class _Main(LazyGroup):
    """Turns whatever a command raises into one message and an exit code."""

    def main(self, *arguments: Any, **settings: Any) -> NoReturn:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is None:  # closed, as by >&-
                setattr(sys, name, io.StringIO())
            elif isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
        start_logging(debug=False)
        settings["standalone_mode"] = False
        try:  # click ends quietly when whoever read the output has gone
            sys.exit(super().main(*arguments, **settings))
        except click.ClickException as error:
            error.show()
            sys.exit(error.exit_code)
        except click.Abort:
            click.echo("Interrupted.", err=True)
            sys.exit(INTERRUPTED)
        except Exception as error:
            report(error)
            sys.exit(1)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for number, word in enumerate(args, 1):
            if re.search("[\ud800-\udfff]", word) and not os.path.exists(word):
                raise click.UsageError(f"Argument {number} is not UTF-8 text.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            raise click.Abort from None
        except EOFError as error:  # of a user's code, which click would take for Ctrl-D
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
def cuecard() -> None:
    """Run LLM agents on a system prompt that you can see, test and keep cached."""
