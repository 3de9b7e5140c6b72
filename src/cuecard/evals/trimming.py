"""`trim`: finds the parts of a prompt that its cases need, and proposes a shorter one."""

import asyncio
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ModelError
from cuecard.core.files import Location
from cuecard.core.messages import Usage
from cuecard.core.prices import cost_of
from cuecard.core.prompts import Section, estimate_tokens
from cuecard.evals.job import Job, PathLike, Settings
from cuecard.evals.parts import Outline, Part, patch
from cuecard.evals.players import Run
from cuecard.evals.proposal import Evidence, PartResult, Trimmed
from cuecard.evals.results import Variant, counted
from cuecard.evals.search import Confirmation, Parts, Search
from cuecard.evals.verdicts import PairedTest
from cuecard.extensions.base import CallModel, Extension, ModelCall, ModelStream
from cuecard.models import Model
from cuecard.runtime.agent import Agent
from cuecard.testing.versions import Version
from cuecard.tools.base import ToolContext

_USUAL_ROUNDS = 7  # runs of each case for each repeat, when a few parts are needed
_TRIES = 3  # of a run whose provider fails
_RULE = re.compile(
    r"\b(never|must|always|do not|don['’]t|refuse|forbidden|secrets?|confidential|private|privacy"
    r"|passwords?|safe(ty)?|legal|medical|emergency)\b",
    re.IGNORECASE,
)


class _Shorten(Extension):
    """Sends only the `kept` parts. With `None` it sends all, and notes the sections."""

    def __init__(self, outline: Outline, kept: Parts | None) -> None:
        self.outline, self.kept = outline, kept
        self.sections: list[Section] = []

    def wrap_model(self, ctx: ToolContext, call: ModelCall, proceed: CallModel) -> ModelStream:
        if self.kept is None:
            self.sections += call.prompt.sections
            return proceed(call)
        sections: list[Section] = []
        for section in call.prompt.sections:
            if shorter := self.outline.shorten(section, self.kept):
                sections.append(shorter)
            elif sections and sections[-1].heads:
                sections.pop()
        return proceed(replace(call, prompt=replace(call.prompt, sections=tuple(sections))))


async def trim(
    agent: PathLike | Agent,
    *,
    model: str | Model | None = None,
    keep: str | Sequence[str] = (),
    **settings: Any,
) -> Trimmed:
    """Propose a shorter prompt for an `Agent`, an agent file, or a plain .md or .txt prompt.

    `keep` names parts to leave alone: by words in them, by `FILE:LINE`, or by their file. No file
    is changed. `settings` are those of `Settings`, such as `on` and `repeat`.
    """
    label = agent.name if isinstance(agent, Agent) else os.fspath(agent)
    version = agent if isinstance(agent, Agent) else Version(label)
    async with Job("trim", {label: version}, [model], Settings(**settings)) as job:
        await job.announce(_USUAL_ROUNDS * job.settings.repeat)
        trimming = _Trimming(job, label)
        first = await trimming.play_whole()
        job.settings.on_inputs(trimming.outline.files)
        trimmed = await trimming.search(first, [keep] if isinstance(keep, str) else keep)
        job.complete = True
        return trimmed


class _Trimming:
    def __init__(self, job: Job, label: str) -> None:
        self.job, self.label, self.outline = job, label, Outline()
        self.cases: list[int] = []  # those that the provider answered
        self.runs: dict[tuple[Parts, int], list[Run]] = defaultdict(list)
        self._attempts = Counter[tuple[Parts, int]]()

    async def search(self, first: list[list[Run]], keep: Sequence[str]) -> Trimmed:
        parts = self.outline.parts
        marked = _marked(parts, keep)
        parents, repeat = [part.parent for part in parts], self.job.settings.repeat
        search = Search(parents, len(self.cases), self._play, keep=marked, repeat=repeat)
        for case, runs in enumerate(first):
            for run in runs:
                search.note(search.whole, case, run.status == "passed")
        return self._sum_up(search, await search.run())

    async def play_whole(self) -> list[list[Run]]:
        """This shows the parts too: those of every topic, rule and skill that a case reaches."""
        job, repeat = self.job, self.job.settings.repeat
        plan = [(c, n, _Shorten(self.outline, None)) for c in job.order for n in range(repeat)]
        played = await asyncio.gather(
            *[job.play(job.players[0], 0, c, n, extensions=[watcher]) for c, n, watcher in plan]
        )
        answered = defaultdict(list)
        for (case, _, watcher), run in zip(plan, played, strict=True):
            if run.status != "unavailable":
                answered[case].append(run)
                for section in watcher.sections:
                    self.outline.add(section)
        self.cases = list(answered)
        if not answered:
            raise ModelError(f"No case was answered: {played[0].problems[0]}")
        if lost := len(job.cases) - len(answered):
            job.notes.append(f"Left out {counted(lost, 'case')} on which the provider failed.")
        if not any(run.status == "passed" for run in played):
            problem = next(iter(answered.values()))[0].problems[0]
            raise ConfigError(
                f"No case passes with the whole prompt, so none can show what is needed. {problem}"
            )
        if not self.outline.parts:
            raise ConfigError(f"{self.label}: has no instruction or rule written as text to trim.")
        return list(answered.values())

    async def _play(self, kept: Parts, case: int) -> bool:
        job, shorten = self.job, _Shorten(self.outline, kept)
        self._attempts[kept, case] += 1
        attempt = sorted(kept), self._attempts[kept, case]
        for _ in range(_TRIES):
            run = await job.play(job.players[0], 0, self.cases[case], attempt, extensions=[shorten])
            if run.status != "unavailable":
                self.runs[kept, case].append(replace(run, prompts=[], transcript=[]))
                return run.status == "passed"
        raise ModelError(f"{job.cases[self.cases[case]].where}: {run.problems[0]}")

    def _sum_up(self, search: Search, confirmation: Confirmation) -> Trimmed:
        job, kept = self.job, confirmation.parts
        parts = [self._judge(search, kept, number) for number in sorted(search.whole)]
        test = PairedTest(repeat=len(confirmation.whole[0]))
        for case, passes in confirmation.whole.items():
            test.add(fmean(confirmation.proposal[case]) - fmean(passes))
        variants = [
            self._variant(self.label, search.whole, confirmation.whole),
            self._variant("the proposal", kept, confirmation.proposal),
        ]
        before = sum([part.tokens for part in parts])
        after = sum([parts[number].tokens for number in kept])
        saved = cost_of(variants[0].model, Usage(input=before - after))
        edits, unplaced = self.outline.edit(kept)
        in_files = {file: edit for file, edit in edits.items() if os.path.isfile(file)}
        if unplaced:
            places = ", ".join(map(str, unplaced))
            job.notes.append(
                f"Make the cuts at {places} by hand. That text cannot be cut line by line from its "
                "file, so a patch or a copy leaves it as it is."
            )
        if failing := sum([not any(passes) for passes in confirmation.whole.values()]):
            job.notes.append(
                f"No part is protected by the {counted(failing, 'case')} that the prompt fails."
            )
        return Trimmed(
            name=self.label,
            parts=parts,
            diff="".join(patch(in_files)),
            by_hand="".join(patch({k: v for k, v in edits.items() if k not in in_files})),
            files={file: text for file, (_, text) in in_files.items()},
            tokens_before=before,
            tokens_after=after,
            saved_per_1000_calls=saved and saved * 1000,
            confirmed=confirmation.held,
            confirmation=variants,
            difference=test.result(complete=True),
            calls=job.progress.calls,
            reused=job.progress.reused,
            spent=job.progress.spent,
            notes=job.notes,
        )

    def _variant(self, name: str, kept: Parts, results: dict[int, list[bool]]) -> Variant:
        latest = [self.runs[kept, case][-len(passes) :] for case, passes in results.items()]
        return Variant.of(name, self.job.models[0], latest, complete=True)

    def _judge(self, search: Search, kept: Parts, number: int) -> PartResult:
        part = self.outline.parts[number]
        facts = str(part.source), part.text, estimate_tokens(part.text)
        if number in search.keep:
            return PartResult(*facts, "kept", "It is marked to keep.")
        if number not in kept:
            warning = (
                "It reads like a rule, and no case tests it." if _RULE.search(part.text) else ""
            )
            return PartResult(*facts, "no effect seen", warning)
        if not (effect := search.needed.get(number)):
            return PartResult(*facts, "kept", "It introduces a part that stays.")
        names = [self.job.cases[self.cases[case]].name for case in effect.cases]
        return PartResult(*facts, "needed", "", Evidence(names, effect.having, effect.lacking))


def _marked(parts: Sequence[Part], keep: Sequence[str]) -> Parts:
    marked = {number for number, part in enumerate(parts) if part.marked}
    for wanted in keep:
        if not (found := set(_matching(parts, wanted))):
            raise ConfigError(f"No part that the cases reach matches '{wanted}', to keep it.")
        marked |= found
    for number, part in enumerate(parts):
        if part.parent in marked:
            marked.add(number)
    return frozenset(marked)


def _matching(parts: Sequence[Part], wanted: str) -> Iterator[int]:
    place = re.fullmatch(r"(.+?)(?::(\d+))?", wanted, re.DOTALL)
    file = place[1] if place and os.path.isfile(place[1]) else None
    words = " ".join(wanted.casefold().split())
    for number, part in enumerate(parts):
        if not (place and file):
            if words and words in " ".join(part.text.casefold().split()):
                yield number
        elif isinstance(source := part.source, Location) and os.path.samefile(source.file, file):
            line = int(place[2] or source.line)
            if 0 <= line - source.line <= part.text.count("\n"):
                yield number
