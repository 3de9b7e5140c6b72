"""`cuecard trim`: which parts of a prompt earn their tokens?"""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cuecard.cli.evals import OUTPUT, check_outputs, eval_options, run_and_report, write
from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import warn
from cuecard.core.errors import ConfigError

if TYPE_CHECKING:
    from cuecard.evals.proposal import Trimmed


@click.command("trim")
@click.argument("agent", type=click.Path(readable=False))
@click.option(
    "--keep",
    metavar="TEXT|FILE[:LINE]",
    multiple=True,
    help="Leave the parts with this text, or at this place, alone. Repeatable.",
)
@click.option("-o", "--output", metavar="FILE", type=OUTPUT, help="Write a shorter copy of AGENT.")
@click.option("--patch", metavar="FILE", type=OUTPUT, help="Write the diff, for git apply.")
@eval_options
@shared_options("model", "deps", "json")
def command(
    agent: str, output: Path | None, patch: Path | None, options: Options, **flags: Any
) -> None:
    """Find the paragraphs, list items and rules that the cases need, and propose a shorter prompt.

    AGENT is an agent file, or a plain .md or .txt prompt. It is never changed. A part that no
    case tests shows no effect, so mark those to keep with --keep or <!-- keep -->.

    \b
      cuecard trim agent.yaml
      cuecard trim AGENTS.md --on cases -o AGENTS.short.md --html report.html
    """
    from cuecard.evals.trimming import trim
    from cuecard.loaders.python import split_reference

    file = split_reference(agent)[0]
    outputs = {"--output": output, "--patch": patch, "--html": flags["html"]}
    paths = [path.resolve() for path in outputs.values() if path]
    if len(set(paths)) < len(paths):
        raise click.UsageError("Give --output, --patch and --html a file each.")
    flags["on_inputs"] = partial(check_outputs, outputs)
    job = partial(trim, agent, model=options.model, deps=options.deps)
    caveat = "The more parts are needed, the more it takes."
    found = run_and_report(job, flags, as_json=options.json, caveat=caveat)
    if not found.confirmed:
        if output or patch:
            warn("The proposal did not hold up, so it was not written.")
        sys.exit(1)
    if patch:
        write(patch, found.diff)
    if output:
        write(output, _shorter_copy(found, file))


def _shorter_copy(found: "Trimmed", file: str) -> str:
    own = [text for name, text in found.files.items() if os.path.samefile(name, file)]
    if (found.diff or found.by_hand) and not own:
        raise ConfigError(f"None of the cuts can be made in {file} itself. See the diff.")
    if len(found.files) > 1:
        warn(f"The copy has only the cuts in {file}. For those in other files, use --patch.")
    return own[0] if own else Path(file).read_bytes().decode()
