"""`cuecard sessions export`: a stored conversation as a scenario."""

import asyncio
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import click

from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import note, warn
from cuecard.core.errors import ConfigError


@click.command("export")
@click.argument("session_id", metavar="ID")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new *.scenario.yaml to write, with paths relative to it.",
)
@click.option("--app", metavar="NAME", help="The agent's name, if several have this ID.")
@shared_options("agent", "actions", "user", "store", "skills", "rules", "mcp_config")
def command(session_id: str, output: Path | None, app: str | None, options: Options) -> None:
    """Write a session as a scenario, with its replies scripted and its tools mocked."""
    from cuecard.testing.export import export_scenario, find_agent_file
    from cuecard.testing.replies import offline_unless
    from cuecard.testing.snapshots import write_text

    if output and output.exists():
        raise ConfigError(f"{output}: is already there. Name a new file.")
    info, store = replace(options, session=session_id).stored_session(app), options.sessions
    # An agent's Python may print.
    with redirect_stdout(sys.stderr), offline_unless(live=False, whole_process=True):
        agent = options.agent or asyncio.run(find_agent_file(store, info))
        folder = output and output.parent
        text, warning = asyncio.run(
            export_scenario(
                store,
                info,
                agent,
                actions=options.actions,
                folder=folder,
                additions=options.additions,
            )
        )
    if warning:
        warn(warning)
    if output:
        write_text(output, text)
        note(f"Wrote {output}. Run it with: cuecard test {output}")
    else:
        click.echo(text, nl=False)
