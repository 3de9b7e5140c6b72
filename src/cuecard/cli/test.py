"""`cuecard test`: runs scenario files, and says what broke."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import echo, inert, print_json, styled, warn

if TYPE_CHECKING:
    from cuecard.testing.results import Coverage, Report, Result

_MARKS = {"passed": ("PASS ", "green"), "failed": ("FAIL ", "red"), "error": ("ERROR", "red")}
_MOST_FAILURES = 20  # that are explained in full; a dataset can have thousands
_COLOURS = {"    +": "green", "    -": "red"}


@click.command("test")
@click.argument("paths", nargs=-1, type=click.Path(exists=True), metavar="[PATH]...")
@click.option("-k", "only", default="", metavar="TEXT", help="Only names that contain TEXT.")
@click.option("--update", is_flag=True, help="Write the prompt snapshots.")
@click.option(
    "-m",
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="Ask this model. Repeat it to run on several.",
)
@click.option("--live", is_flag=True, help="Ask a real model. --model implies it.")
@click.option("--record", is_flag=True, help="Run live, and record each scenario that passes.")
@click.option("--replay", is_flag=True, help="Use the recordings, even where there is a script.")
@click.option("--judge", metavar="NAME", help="Live: the model that judges rubrics.")
@click.option("--user-model", metavar="NAME", help="Live: the model that plays simulated users.")
@click.option("--repeat", type=click.IntRange(1, 10_000), metavar="N", help="Live: runs of each.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="SHARE",
    help="Live: the share of runs that must pass.",
)
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Live: runs at once (4).")
@click.option("--coverage", is_flag=True, help="List what no scenario reached.")
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 100),
    default=0,
    metavar="PERCENT",
    help="Fail if coverage is lower.",
)
@click.option("--junit", type=click.Path(dir_okay=False), help="Write JUnit XML to this file.")
@shared_options("json")
def command(
    paths: Sequence[str],
    options: Options,
    only: str,
    update: bool,
    models: Sequence[str],
    live: bool,
    record: bool,
    replay: bool,
    coverage: bool,
    fail_under: float,
    junit: str | None,
    **live_settings: Any,
) -> None:
    """Run scenario files: those named, or every *.scenario.yaml in the folders named or this one.

    No model is called unless you ask for it.

    \b
      cuecard test
      cuecard test --update
      cuecard test --model local --repeat 5 --threshold 0.8
    """
    import asyncio

    from cuecard.testing.snapshots import write_text
    from cuecard.testing.suite import Mode, Suite

    live = live or record or bool(models)
    given = {name: value for name, value in live_settings.items() if value is not None}
    if live and replay:
        raise click.UsageError("--replay asks no model, so leave out --live, --record and --model.")
    if given and not live:
        flag = min(given).replace("_", "-")
        raise click.UsageError(f"--{flag} is for a live model. Add --live or --model.")
    if record and len(models) > 1:
        raise click.UsageError("A scenario has one recording, so give --record one --model.")
    mode: Mode = "record" if record else "live" if live else "replay" if replay else "offline"
    with redirect_stdout(sys.stderr), _progress(live) as advance:  # an agent's Python may print
        suite = Suite(
            mode=mode, model=models, update=update, only=only, on_progress=advance, **given
        )
        report = asyncio.run(suite.run(*paths))
    if options.json:
        print_json(report.to_json())
    else:
        _print(report, coverage or fail_under > 0)
    if junit:
        write_text(Path(junit), report.to_junit())
    if uncovered := report.percent_covered < fail_under:
        warn(f"Coverage is {report.percent_covered:.1f}%, which is under {fail_under:g}%.")
    sys.exit(0 if report.ok and not uncovered else 1)


@contextmanager
def _progress(live: bool) -> Iterator[Callable[[int, int], None]]:
    if not (live and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), "runs", TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, since a model that is loading draws its own

    try:
        yield advance
    finally:
        bar.stop()


def _print(report: "Report", list_unreached: bool) -> None:
    file = None
    for result in report.results:
        if result.file != file:
            echo(styled(file := result.file, bold=True))
        mark, colour = _MARKS[result.status]
        how = f"{result.mode}: {result.rate}" if result.runs > 1 else result.mode
        if result.mode in ("live", "record") and result.model:
            how += f"; {result.model}, {_spent([result])}, {result.seconds:.2f} s"
        name = inert(result.name or "none of its scenarios could run")
        remark = styled(f" ({how})", dim=True) if how not in ("file", "snapshots") else ""
        echo(f"  {styled(mark, fg=colour, bold=True)} {name}{remark}")
        for note in result.notes:
            echo(styled(f"        {note}", dim=True))
    failed = [result for result in report.results if result.status != "passed"]
    for result in failed[:_MOST_FAILURES]:
        _print_failure(result)
    if more := len(failed[_MOST_FAILURES:]):
        echo(f"\n{more} more did not pass. See one with -k TEXT, or all with --json.")
    for coverage in report.coverage if list_unreached else ():
        _print_coverage(coverage)
    words = {"passed": "passed", "failed": "failed", "error": "could not run"}
    counts = ", ".join(f"{n} {word}" for s, word in words.items() if (n := report.count(s)))
    colour = "green" if report.ok else "red"
    live = [result for result in report.results if result.mode in ("live", "record")]
    spent = f" ({_spent(live)})" if live else ""
    echo("\n" + styled(f"{counts} in {report.seconds:.2f} s", fg=colour, bold=True) + spent)


def _spent(results: Sequence["Result"]) -> str:
    tokens = sum([result.usage.input + result.usage.output for result in results])
    cost = sum([result.cost or 0 for result in results])
    known = cost and all(result.cost is not None for result in results)
    return f"{tokens:,} tokens, ${cost:.4f}" if known else f"{tokens:,} tokens"


def _print_failure(result: "Result") -> None:
    model = f" on {result.model}" if result.mode == "live" and result.model else ""
    echo("\n" + styled(f"── {result.name or result.file}{model} ──", fg="red", bold=True))
    for line in result.explanation().split("\n"):
        heading, quoted = not line.startswith(" "), line.startswith("  |")
        style = {"bold": heading and not result.error, "dim": quoted}
        echo(styled(line, fg=_COLOURS.get(line[:5]), **{k: v for k, v in style.items() if v}))


def _print_coverage(coverage: "Coverage") -> None:
    counts = ", ".join(f"{n}/{of} {kind}s" for kind, (n, of) in coverage.counts().items())
    echo(f"\n{styled(f'Coverage of {coverage.agent}:', bold=True)} {counts}")
    for kind, topic, label, source in coverage.unreached:
        what = (
            f"{topic}: {label}"
            if kind in ("guard", "condition", "action")
            else f"{topic} -> {label}"
        )
        line = f"  not reached: {kind} {what if label else topic}"
        echo(f"{inert(line)}  {styled(source, dim=True)}")
