"""`cuecard check`: the mistakes in agent files."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict, replace

from cuecard.cli.terminal import count, echo, inert, print_diagnostics, print_json, styled
from cuecard.core.errors import ConfigError, CuecardError, did_you_mean
from cuecard.loaders import check_file
from cuecard.loaders.checking import Report

if TYPE_CHECKING:
    from cuecard.script import Gate, Project, Script


@click.command("check")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--ignore", metavar="CODE", multiple=True, help="Leave out these warnings. Repeatable."
)
@click.option("--actions", metavar="FILE", help="Load a script's actions, to check names.")
@click.option("--gates", is_flag=True, help="List what holds on every way to a script's actions.")
@click.option(
    "--import",
    "run_python",
    is_flag=True,
    help="Also run the Python files that they name, to check tools and types.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    paths: Sequence[str],
    strict: bool,
    ignore: Sequence[str],
    actions: str | None,
    gates: bool,
    run_python: bool,
    as_json: bool,
) -> None:
    """Find the mistakes in agent files, all in one pass.

    A folder stands for the .agent files in it, such as the bundles of an SFDX project. No model
    is called, no server is started, and Python files that they name are only read.
    """
    files = list(dict.fromkeys([file for path in paths for file in _files_at(path)]))
    with redirect_stdout(sys.stderr):
        scripts = _scripts([file for file in files if file.lower().endswith(".agent")], actions)
        reports = [_report(file, scripts.get(file), run_python) for file in files]
    reports = _without(reports, {code for codes in ignore for code in codes.split(",")})
    found = [diagnostic for report in reports for diagnostic in report.diagnostics]
    failed = any(not report.ok for report in reports) or (strict and bool(found))
    listed = {file: _gates(script) for file, script in scripts.items()} if gates else {}
    if as_json:
        extra = {file: {"gates": list(map(_gate_json, each))} for file, each in listed.items()}
        print_json([asdict(report) | extra.get(report.file, {}) for report in reports])
    else:
        print_diagnostics(found := list(dict.fromkeys(found)))
        for gate in [gate for each in listed.values() for gate in each]:
            _print_gate(gate)
        totals = Counter([diagnostic.severity for diagnostic in found])
        summary = ", ".join([count(n, kind) for kind, n in sorted(totals.items())]) or "no problems"
        colour = "red" if failed else "yellow" if found else "green"
        echo(styled(f"{count(len(files), 'file')} checked: {summary}.", fg=colour, bold=True))
    sys.exit(int(failed))


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    from cuecard.script.project import Project, files_below

    found = [file for file in files_below(Path(path)) if file.suffix.lower() == ".agent"]
    if project := Project.around(path):
        found = list(filter(project.deploys, found)) or found
    if not found:
        raise ConfigError(
            f"There is no .agent file in '{path}'. A folder is searched only for those, so name "
            "other agent files yourself, as in: cuecard check agent.yaml"
        )
    return list(map(str, found))


def _scripts(files: Sequence[str], actions: str | None) -> dict[str, "Script"]:
    """Those that can be read. They share their project, so that it is searched once."""
    if not (files or actions):
        return {}
    from cuecard import script

    scripts, projects = {}, dict[Path, "Project"]()
    for file in files:
        if project := script.Project.around(file):
            project = projects.setdefault(project.root, project)
        try:
            scripts[file] = script.check_file(file, project)
        except CuecardError:
            continue  # `_report` meets the same error, and says it
    if actions:
        from cuecard.loaders.loading import read_actions

        if not files:
            raise click.UsageError("--actions is for .agent files, and none was named.")
        script.check_bound(list(scripts.values()), read_actions(actions))
    return scripts


def _report(file: str, script: "Script | None", run_python: bool) -> Report:
    if script is None:
        return check_file(file, run_python=run_python)
    return Report(file, script.ok, list(script.topics), script.diagnostics)


def _without(reports: list[Report], codes: set[str]) -> list[Report]:
    if not codes:
        return reports
    from cuecard.script.source import CODES

    known = {*CODES, *[found.code for report in reports for found in report.diagnostics]}
    for code in codes - known:
        echo(f"No warning has the code '{inert(code)}'.{did_you_mean(code, known)}", err=True)
    return [
        replace(
            report,
            diagnostics=[
                d for d in report.diagnostics if d.code not in codes or d.severity == "error"
            ],
        )
        for report in reports
    ]


def _gates(script: "Script") -> list["Gate"]:
    from cuecard.script import gates

    return gates(script) if script.source.runs else []


def _gate_json(gate: "Gate") -> dict[str, object]:
    return gate._asdict() | {"where": str(gate.where)}


def _print_gate(gate: "Gate") -> None:
    head = styled(f"{gate.where}: {gate.topic}.{gate.action}", bold=True)
    if gate.conditions is None:
        echo(f"{head} never runs")
    elif gate.conditions:
        echo("\n".join([f"{head} runs only when", *[f"    {inert(c)}" for c in gate.conditions]]))
    else:
        echo(f"{head} has no known gate")
