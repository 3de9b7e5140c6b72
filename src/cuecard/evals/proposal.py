"""What `trim` found, and its report."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Literal

from msgspec import Struct

from cuecard.evals.pages import Block, Code, Heading, Marked, Passage, Text, Tone
from cuecard.evals.results import Findings, Variant, counted, dollars, points, variants_table
from cuecard.evals.verdicts import Difference

_TONES: dict[str, Tone] = {"needed": "good", "kept": "plain", "no effect seen": "faint"}


class Evidence(Struct, frozen=True):
    """The search's runs of the cases that need a part, each as passes and runs."""

    cases: list[str]
    having: tuple[int, int]
    lacking: tuple[int, int]

    @property
    def effect(self) -> float:
        return self.having[0] / max(self.having[1], 1) - self.lacking[0] / max(self.lacking[1], 1)


class PartResult(Struct, frozen=True):
    source: str
    text: str
    tokens: int
    verdict: Literal["needed", "no effect seen", "kept"]
    reason: str = ""  # why it was kept, or why to think twice before dropping it
    evidence: Evidence | None = None


class Trimmed(Findings, frozen=True):
    name: str
    parts: list[PartResult]
    diff: str  # a patch for the files that hold the prompt
    by_hand: str  # a diff of the text that cannot be cut line by line from its file
    files: dict[str, str]  # the proposed text of each file that changes
    tokens_before: int  # of all parts, estimated
    tokens_after: int
    saved_per_1000_calls: float | None  # US dollars, at the price of input that is not cached
    confirmed: bool
    confirmation: list[Variant]  # the whole prompt and the proposal, on runs of their own
    difference: Difference

    def blocks(self, most_cases: int | None = None) -> Iterator[Block]:
        dropped = [part for part in self.parts if part.verdict == "no effect seen"]
        yield from self._summary(len(dropped))
        yield from [Text(note, "unsure") for note in self.notes]
        yield Heading("The prompt, by effect", 2)
        yield Marked([_passage(part) for part in self.parts])
        if dropped:
            yield Heading("The check, on runs that the search did not see", 2)
            yield from variants_table(self.confirmation)
            cases = counted(self.difference.cases, "case")
            yield Text(f"The proposal changes the rate by {points(self.difference)} over {cases}.")
            yield Heading("The proposal", 2)
            yield Code((self.diff + self.by_hand).rstrip("\n"))
            doubtful = ", ".join([part.source for part in dropped if part.reason])
            yield Text(
                '"No effect seen" is not "useless": a safety rule that no case tests looks the '
                "same. Add a case for such a part, or keep it with --keep or <!-- keep -->."
                + f" These read like rules, so look at them first: {doubtful}."
                * bool(doubtful),
                "unsure",
            )
        yield Text(self.bill(), "faint")

    def _summary(self, dropped: int) -> Iterator[Block]:
        if not dropped:
            yield Heading(f"{self.name}: nothing to trim", 1)
            return
        share = f"{dropped:,} of {counted(len(self.parts), 'part')}"
        tone: Tone = "plain" if self.confirmed else "bad"
        yield Heading(f"{self.name}: no effect seen for {share}", 1, tone)
        saved, money = self.tokens_before - self.tokens_after, self.saved_per_1000_calls
        yield Text(
            f"Without them the text goes from about {self.tokens_before:,} to "
            f"{self.tokens_after:,} tokens, which is {saved / self.tokens_before:.0%} less."
            + (f" That saves {dollars(money)} in 1,000 calls that miss the cache." if money else "")
        )
        if not self.confirmed:
            yield Text(
                "The proposal did not hold up on fresh runs, so do not use it as it is. The "
                "results are too noisy: try a higher --repeat.",
                "bad",
            )
        elif dropped == len(self.parts):
            yield Text("The cases pass with none of this text, so they do not test it.", "unsure")


def _passage(part: PartResult) -> Passage:
    remark, tone, strength = part.reason, _TONES[part.verdict], 1.0
    if evidence := part.evidence:
        first, *others = evidence.cases
        cases = shorten(first, 60) + f" and {len(others):,} more" * bool(others)
        rates = "{}/{} with it, {}/{} without".format(*evidence.having, *evidence.lacking)
        remark = f"{cases}: passed {rates}."
        strength = evidence.effect
    elif part.verdict == "no effect seen" and part.reason:
        tone = "unsure"
    return Passage(part.text, part.verdict, part.source, part.tokens, remark, tone, strength)
