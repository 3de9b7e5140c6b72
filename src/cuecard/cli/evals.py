"""What `cuecard compare` and `cuecard trim` share: flags, the progress bar, and the report."""

import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cuecard.cli.terminal import count, echo, inert, note, print_json, styled
from cuecard.core.errors import ConfigError

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from cuecard.evals.job import Progress
    from cuecard.evals.pages import Block
    from cuecard.evals.players import Estimate
    from cuecard.evals.results import Findings

Found = TypeVar("Found", bound="Findings")
OUTPUT = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)
_POSITIVE = click.FloatRange(0, min_open=True)
_MOST_CASES = 5  # of those fixed, and of those broken
_LOG_SECONDS = 15  # between lines of progress, where there is no terminal
_STYLES: dict[str, dict[str, Any]] = {
    "plain": {},
    "good": {"fg": "green"},
    "bad": {"fg": "red"},
    "unsure": {"fg": "yellow"},
    "faint": {"dim": True},
}


def _flag(*names: str, **settings: Any) -> Any:
    return click.option(*names, **settings, is_flag=None if "metavar" in settings else True)


_FLAGS = [
    _flag(
        "--on",
        metavar="PATH",
        type=click.Path(exists=True),
        multiple=True,
        help="Scenario files or folders. By default, this folder. Repeatable.",
    ),
    _flag("--repeat", metavar="N", type=click.IntRange(1, 1000), default=1, help="Runs of each."),
    _flag("--judge", metavar="NAME", help="The model for rubrics and simulated users."),
    _flag(
        "-j",
        "--jobs",
        metavar="N",
        type=click.IntRange(1, 1000),
        default=4,
        help="Runs at once (4).",
    ),
    _flag("--budget", metavar="DOLLARS", type=_POSITIVE, help="Stop before spending more."),
    _flag("--max-calls", metavar="N", type=click.IntRange(1), help="Stop before more model calls."),
    _flag("--rpm", metavar="N", type=_POSITIVE, help="The most calls a minute to each model."),
    _flag("--dry-run", help="Only say what it would cost."),
    _flag(
        "--cache",
        metavar="resume|keep|fresh",
        type=click.Choice(["resume", "keep", "fresh"]),
        default="resume",
        help="Save replies until the run is complete, keep them after it, or drop those saved.",
    ),
    _flag("--html", metavar="FILE", type=OUTPUT, help="Write the report as one HTML file."),
    _flag("--markdown", help="Print Markdown, for a pull request."),
]


def eval_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


class _DryRunError(Exception):
    """The estimate was all that was wanted."""


class _Meter:
    """Says what a job will cost, and then how far it is."""

    def __init__(self, dry_run: bool, as_json: bool, caveat: str) -> None:
        self.dry_run, self.as_json, self.caveat = dry_run, as_json, caveat
        self.total, self.paid, self._logged = 0, False, time.monotonic()
        self._bar: Bar | None = None

    def estimate(self, estimate: "Estimate") -> None:
        from cuecard.evals.results import dollars

        cost = "at no known price" if estimate.cost is None else dollars(estimate.cost)
        text = (
            f"{count(estimate.runs, 'run')}: about {count(estimate.calls, 'model call')} and "
            f"{estimate.tokens:,} tokens, {cost}. {self.caveat}"
        ).rstrip()
        if self.dry_run:
            raise _DryRunError(estimate if self.as_json else text)
        note(text)
        self.total = estimate.runs

    def progress(self, progress: "Progress") -> None:
        self.paid = bool(progress.calls or progress.reused)
        spent = f"${progress.spent:.4f}" if progress.spent else ""
        total = max(self.total, progress.runs)
        if sys.stderr.isatty():
            bar = self._bar or self._start()  # only now: a model that is loading draws its own
            bar.update(bar.task_ids[0], completed=progress.runs, total=total, description=spent)
        elif time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            note(f"{progress.runs:,}/{total:,} runs {spent}".rstrip())

    def _start(self) -> "Bar":
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "runs {task.description}"
        clock, console = progress.TimeRemainingColumn(), Console(stderr=True)
        bar = self._bar = progress.Progress(*columns, clock, console=console, transient=True)
        bar.add_task("", total=self.total)
        bar.start()
        return bar

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def run_and_report(
    job: Callable[..., Awaitable[Found]], flags: Mapping[str, Any], *, as_json: bool, caveat: str
) -> Found:
    """`flags` are those of `eval_options`, and any more that `job` takes."""
    import asyncio

    settings = dict(flags)
    dry_run, html, markdown = [settings.pop(name) for name in ("dry_run", "html", "markdown")]
    if as_json and markdown:
        raise click.UsageError("Give --json or --markdown, not both.")
    meter = _Meter(dry_run, as_json, caveat)

    async def play() -> Found:
        return await job(
            on_estimate=meter.estimate, on_progress=meter.progress, on_notice=note, **settings
        )

    try:
        with redirect_stdout(sys.stderr):  # an agent's Python may print
            found = asyncio.run(play())
    except _DryRunError as said:
        (print_json if as_json else echo)(said.args[0])
        sys.exit(0)
    except BaseException:
        if meter.paid:
            note("The replies so far are saved. Run the command again to go on from here.")
        raise
    finally:
        meter.close()
    if as_json:
        print_json(found.to_json())
    elif markdown:
        echo(inert(found.to_markdown()).rstrip("\n"))
    else:
        echo(
            "\n".join([line for b in found.blocks(_MOST_CASES) for line in _lines(b)]).lstrip("\n")
        )
    if html:
        write(html, found.to_html())
    return found


def check_outputs(outputs: Mapping[str, Path | None], inputs: list[str]) -> None:
    """Before anything is paid for. `outputs` are by their flag."""
    for flag, path in outputs.items():
        if path and not path.absolute().parent.is_dir():
            raise click.UsageError(f"{flag}: there is no folder {path.parent}.")
        if path and path.exists() and any(os.path.exists(i) and path.samefile(i) for i in inputs):
            raise click.UsageError(f"{flag} would write over {path}. Give another name.")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}.") from None
    note(f"Wrote {path}.")


def _lines(block: "Block") -> Iterator[str]:
    from shutil import get_terminal_size

    from cuecard.evals import pages

    match block:
        case pages.Heading(text, _, tone):
            yield "\n" + styled(text, bold=True, **_STYLES[tone])
        case pages.Text(text, tone):
            yield "\n" * (tone in ("faint", "unsure")) + styled(text, **_STYLES[tone])
        case pages.Table(head, rows, words):
            widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
            for row in (head, *rows):
                cells = [
                    cell.ljust(width) if index < words else cell.rjust(width)
                    for index, (cell, width) in enumerate(zip(row, widths, strict=True))
                ]
                yield styled("  ".join(cells), **_STYLES["faint" if row is head else "plain"])
        case pages.Code(diff):
            for line in diff.replace("\r", "").split("\n"):
                yield styled(line, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1]))
        case pages.SideBySide(title, source, sides):
            yield f"{inert(title)}  {styled(source, dim=True)}"
            for name, tone, text in sides:
                yield styled(f"  {name}", **_STYLES[tone])
                yield from [inert(f"    {line}") for line in text.split("\n")]
        case pages.Marked(passages):
            width = max([len(passage.source) for passage in passages])
            room = max(get_terminal_size((100, 0)).columns - width - 25, 30)
            for p in passages:
                line = f"{p.label:14}  {p.source:{width}} {p.tokens:5,}  {p.excerpt(room)}"
                yield styled(line, **_STYLES[p.tone])
                if p.tone == "good":
                    yield styled(f"{'':{width + 24}}{p.remark}", dim=True)
