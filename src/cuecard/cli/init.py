"""`cuecard init`: a first agent, and a scenario that checks it."""

from pathlib import Path

import click

from cuecard.cli.terminal import echo, inert


@click.command("init")
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def command(folder: Path) -> None:
    """Write agent.yaml and agent.scenario.yaml, in FOLDER or here. Nothing is overwritten."""
    from cuecard.testing.starter import write_starter

    for path in write_starter(folder):
        echo(f"Wrote {inert(str(path))}")
    echo(
        f"\nNext{'' if folder == Path() else ', in that folder'}:\n"
        "  cuecard test                       check the prompt, offline\n"
        "  cuecard explain agent.yaml         see what the model is told\n"
        "  cuecard chat --agent agent.yaml    talk to it; with no API key, add --model local"
    )
