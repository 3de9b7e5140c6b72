"""`cuecard compare`: is the new version of an agent better than the old one?"""

import sys
from functools import partial
from typing import Any

import click

from cuecard.cli.evals import check_outputs, eval_options, run_and_report
from cuecard.cli.options import Options, shared_options


@click.command("compare")
@click.argument(
    "versions", nargs=-1, required=True, metavar="OLD NEW...", type=click.Path(readable=False)
)
@click.option("-m", "--model", "models", metavar="NAME", multiple=True, help="Repeatable.")
@click.option("--all", "play_all", is_flag=True, help="Play every case, even once it is sure.")
@eval_options
@shared_options("deps", "json")
def command(
    versions: tuple[str, ...],
    models: tuple[str, ...],
    play_all: bool,
    options: Options,
    **flags: Any,
) -> None:
    """Play versions of an agent on the same cases, and say whether NEW is better than OLD.

    Each is an agent file, a plain .md or .txt prompt, or REVISION:FILE in git. OLD can also be
    just a revision. With one version and several models, the models are compared. It exits with
    1 if a version is worse, or if the run could not be finished.

    \b
      cuecard compare main agent.yaml
      cuecard compare old.md new.md --on cases --repeat 3 --html report.html
      cuecard compare prompt.txt -m openai:gpt-6.1-sol -m anthropic:claude-sonnet-5-6
    """
    models = tuple(dict.fromkeys(models))
    if len(versions) < 2 and len(models) < 2:
        raise click.UsageError("Give OLD and NEW, or one version and two models.")
    flags["on_inputs"] = partial(check_outputs, {"--html": flags["html"]})

    from cuecard.evals.comparing import compare

    job = partial(compare, *versions, models=models, stop_early=not play_all, deps=options.deps)
    caveat = "" if play_all else "It stops early once the verdict is sure."
    found = run_and_report(job, flags, as_json=options.json, caveat=caveat)
    sys.exit(int(found.verdict == "worse" or not found.finished))
