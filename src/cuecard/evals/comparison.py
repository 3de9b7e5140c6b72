"""What `compare` found, and its report."""

from collections.abc import Iterator

from msgspec import Struct

from cuecard.evals.pages import Block, Chart, Code, Heading, SideBySide, Text, Tone
from cuecard.evals.results import Findings, Variant, counted, names_of, points, variants_table
from cuecard.evals.verdicts import Difference, Verdict

_TONES: dict[Verdict, Tone] = {"better": "good", "worse": "bad", "undecided": "unsure"}
_SHORT = 500  # characters of a message, where not every case is shown either
_SHORT_DIFF = 40  # lines


class Side(Struct, frozen=True):
    """How one version did on one case, with one of its runs."""

    passed: int
    total: int
    transcript: list[tuple[str, str]]  # what the user said, and the reply
    problems: list[str]


class CaseChange(Struct, frozen=True):
    name: str
    source: str
    old: Side
    new: Side
    prompt_change: tuple[str, ...]  # the lines that these two runs were told differently

    @property
    def size(self) -> float:
        return abs(self.new.passed / self.new.total - self.old.passed / self.old.total)


class Pair(Struct, frozen=True):
    """One variant against its baseline. `old` and `new` are indexes into `variants`."""

    old: int
    new: int
    difference: Difference
    prompt_change: tuple[str, ...]  # the commonest among the cases
    fixed: list[CaseChange]
    broke: list[CaseChange]


class Comparison(Findings, frozen=True):
    verdict: Verdict
    variants: list[Variant]
    pairs: list[Pair]
    cases: int
    played: int  # fewer than `cases` if it stopped early
    repeat: int
    stopped: str  # what ended it before a verdict, if anything did

    @property
    def finished(self) -> bool:
        return not self.stopped

    def blocks(self, most_cases: int | None = None) -> Iterator[Block]:
        names, several = names_of(self.variants), len(self.pairs) > 1
        titles = [f"{names[pair.new]} against {names[pair.old]}" for pair in self.pairs]
        agreeing = sum([pair.difference.verdict == self.verdict for pair in self.pairs])
        subject = f"{agreeing} of {len(self.pairs)} comparisons" if several else titles[0]
        yield Heading(f"{self.verdict.capitalize()}: {subject}", 1, _TONES[self.verdict])
        for pair in self.pairs:
            sentence = self._sentence(pair.difference, names[pair.old], names[pair.new])
            yield Text(sentence, _TONES[pair.difference.verdict] if several else "plain")
        if self.stopped:
            yield Text(f"Not finished. {self.stopped} Run it again to go on from here.", "unsure")
        yield from [Text(note, "unsure") for note in self.notes]
        yield from variants_table(self.variants)
        rows = [(names[p.new], p.difference.mean, *p.difference.interval) for p in self.pairs]
        yield Chart("Change in pass rate, case by case", rows, signed=True)
        for title, pair in zip(titles, self.pairs, strict=True):
            if several:
                yield Heading(title, 2)
            yield from _details(pair, names[pair.old], names[pair.new], 2 + several, most_cases)
        runs = counted(self.repeat, "run")
        early = self.finished and self.played < self.cases
        yield Text(
            f"{self.played:,} of {counted(self.cases, 'case')}, {runs} each. "
            + "It stopped once the verdict was sure, so other cases may have changed too. " * early
            + self.bill(),
            "faint",
        )

    def _sentence(self, difference: Difference, old: str, new: str) -> str:
        size = f"{points(difference)} over {counted(difference.cases, 'case')}"
        if difference.verdict != "undecided":
            return f"{new} is {difference.verdict} than {old}: {size}."
        if difference.more_cases is None:
            return f"{new} passes as often as {old}: {size}. More cases would narrow that range."
        return (
            f"{new} differs from {old} by {size}, which could be luck. If the difference is real, "
            f"it would take about {counted(difference.more_cases, 'more case')} to show it."
        )


def _details(pair: Pair, old: str, new: str, level: int, most: int | None) -> Iterator[Block]:
    def diff(lines: tuple[str, ...]) -> Code:
        if most and len(lines) > _SHORT_DIFF:
            lines = (*lines[:_SHORT_DIFF], f"and {len(lines) - _SHORT_DIFF:,} more lines")
        return Code("\n".join([_cut(line, most) for line in lines]))

    yield Heading("The change in the prompt", level)
    yield diff(pair.prompt_change) if pair.prompt_change else Text("None.", "faint")
    for word, cases in (("Broke", pair.broke), ("Fixed", pair.fixed)):
        if cases:
            tone: Tone = "bad" if word == "Broke" else "good"
            yield Heading(f"{word}: {counted(len(cases), 'case')}", level, tone)
        for case in cases[:most]:
            sides = [_side(old, case.old, most), _side(new, case.new, most)]
            yield SideBySide(_cut(case.name, most), case.source, sides)
            if case.prompt_change != pair.prompt_change:
                yield Text("The change that this case saw:", "faint")
                yield diff(case.prompt_change) if case.prompt_change else Text("None.", "faint")
        if most and len(cases) > most:
            yield Text(f"And {len(cases) - most:,} more, which --html and --json show.", "faint")


def _side(name: str, side: Side, most: int | None) -> tuple[str, Tone, str]:
    said = [
        line for user, reply in side.transcript for line in (f"user: {user}", f"reply: {reply}")
    ]
    lines = [*said[-4 if most else 0 :], *side.problems[:most]]
    tone: Tone = "bad" if side.problems else "good"
    title = f"{name}: passed {side.passed} of {side.total}"
    return title, tone, "\n".join([_cut(line, most) for line in lines])


def _cut(text: str, short: int | None) -> str:
    return f"{text[:_SHORT]}…" if short and len(text) > _SHORT else text
