"""`cuecard check`: the mistakes in agent files."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout

import click

from cuecard.cli.terminal import count, echo, print_diagnostics, print_json, styled
from cuecard.loaders import check_file


@click.command("check")
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(files: Sequence[str], strict: bool, as_json: bool) -> None:
    """Find the mistakes in agent files, all in one pass.

    No model is called and no server is started. Python files that they name are imported.
    """
    with redirect_stdout(sys.stderr):
        reports = [check_file(file) for file in files]
    found = [diagnostic for report in reports for diagnostic in report.diagnostics]
    failed = any(not report.ok for report in reports) or (strict and bool(found))
    if as_json:
        print_json(reports)
    else:
        print_diagnostics(found := list(dict.fromkeys(found)))
        totals = Counter([diagnostic.severity for diagnostic in found])
        summary = ", ".join([count(n, kind) for kind, n in sorted(totals.items())]) or "no problems"
        colour = "red" if failed else "yellow" if found else "green"
        echo(styled(f"{count(len(files), 'file')} checked: {summary}.", fg=colour, bold=True))
    sys.exit(int(failed))
