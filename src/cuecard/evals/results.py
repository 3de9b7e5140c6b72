"""What the results of `compare` and `trim` share. `to_json` gives their fields as they are."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, median
from typing import Any, Self

import msgspec
from msgspec import Struct

from cuecard.evals.pages import Block, Chart, Table, Text, to_html, to_markdown
from cuecard.evals.players import Run, answered, pass_rate
from cuecard.evals.verdicts import Difference, Interval, anytime_interval, rate_interval
from cuecard.testing.results import add_costs


class Variant(Struct, frozen=True):
    """One version on one model. Counts are of runs, and leave out those that were unavailable."""

    name: str
    model: str
    passed: int
    total: int
    tokens: int  # of the agent's calls, in and out, in all runs
    cost: float | None  # US dollars for those tokens; `None` if the price is not known
    rate: float  # the mean of the cases' pass rates
    interval: Interval
    seconds: float  # of the median run
    seconds_p95: float
    unavailable: int = 0
    scores: dict[str, float] = {}  # the mean of each check function's

    @classmethod
    def of(cls, name: str, model: object, cases: Collection[list[Run]], complete: bool) -> Self:
        rates = [rate for runs in cases if (rate := pass_rate(runs)) is not None]
        runs = [run for runs in cases for run in answered(runs)]
        seconds = sorted([run.seconds for run in runs])
        checks = dict.fromkeys([check for run in runs for check in run.scores])
        return cls(
            name=name,
            model=model if isinstance(model, str) else next((r.model for r in runs if r.model), ""),
            passed=sum([run.status == "passed" for run in runs]),
            total=len(runs),
            tokens=sum([run.usage.input + run.usage.output for run in runs]),
            cost=add_costs(*[run.cost for run in runs]),
            rate=fmean(rates),
            interval=rate_interval(rates) if complete else anytime_interval(rates),
            seconds=median(seconds),
            seconds_p95=seconds[len(seconds) * 95 // 100],
            unavailable=sum(map(len, cases)) - len(runs),
            scores={c: fmean([run.scores[c] for run in runs if c in run.scores]) for c in checks},
        )


class Findings(Struct, frozen=True, kw_only=True):
    calls: int  # the model calls that were paid for, the judge's and the simulated user's included
    reused: int  # the saved replies that stood in for calls
    spent: float | None
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return data

    @abstractmethod
    def blocks(self, most_cases: int | None = None) -> Iterator[Block]:
        """The report, for any of its forms."""

    def to_markdown(self) -> str:
        """Short enough for a comment on a pull request."""
        return to_markdown(self.blocks(most_cases=10))

    def to_html(self) -> str:
        """One page that loads nothing and runs no script."""
        return to_html(self.blocks())

    def bill(self) -> str:
        spent = f", {dollars(self.spent)}" if self.spent else ""
        reused = f", and {self.reused:,} saved replies used again" if self.reused else ""
        return f"{counted(self.calls, 'model call')}{spent}{reused}."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.4f}"


def points(difference: Difference) -> str:
    low, high = difference.interval
    return f"{difference.mean * 100:+.1f} points ({low * 100:+.1f} to {high * 100:+.1f})"


def names_of(variants: Sequence[Variant]) -> list[str]:
    """With the model, where that is what tells two apart."""
    alike = len({variant.name for variant in variants}) < len(variants)
    return [f"{v.name} on {v.model}" if alike else v.name for v in variants]


def variants_table(variants: Sequence[Variant]) -> Iterator[Block]:
    columns = {
        "Version": [v.name for v in variants],
        "Model": [v.model for v in variants],
        "Passed": [f"{v.passed:,}/{v.total:,}" for v in variants],
        "Rate (95%)": [f"{v.rate:.0%} ({v.interval[0]:.0%}–{v.interval[1]:.0%})" for v in variants],
        "Tokens/run": [f"{v.tokens / v.total:,.0f}" for v in variants],
        "Cost": ["unknown" if v.cost is None else dollars(v.cost) for v in variants],
        "Time, p50/p95": [f"{v.seconds:.2f}/{v.seconds_p95:.2f} s" for v in variants],
    }
    for check in dict.fromkeys([check for v in variants for check in v.scores]):
        columns[f"{check}()"] = [
            f"{v.scores[check]:.2f}" if check in v.scores else "" for v in variants
        ]
    if all(v.cost is None for v in variants):
        del columns["Cost"]
    if len(models := set(columns["Model"])) == 1:
        del columns["Model"]
        yield Text(f"On {models.pop()}:", "faint")
    words = 1 + ("Model" in columns)
    yield Table(list(columns), list(zip(*columns.values(), strict=True)), words)
    rows = [
        (name, v.rate, *v.interval) for name, v in zip(names_of(variants), variants, strict=True)
    ]
    yield Chart("Pass rate, with its 95% interval", rows, signed=False)
