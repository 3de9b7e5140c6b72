"""Finds the few parts of a prompt that cases need, when any one run may be luck.

The search begins with nothing, and adds a part only for cases that fail without it. To find that
part it asks how much of the prompt, read from the top, those cases need, which takes about log2
of the number of parts in runs. Of two parts that say the same, it so finds the first and never
needs the second, where leaving each out in turn would drop both.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import accumulate
from statistics import fmean

from msgspec import Struct

from cuecard.evals.verdicts import sign_flip_p

Parts = frozenset[int]
Play = Callable[[Parts, int], Awaitable[bool]]  # whether a case passes with only these parts
Rates = tuple[float, float]  # of passing, with the part that is sought and without it

_SURE = 0.95
_DISMISSED = 0.93  # the chance that nothing is missing, at which a failure counts as luck
_UNPROVEN = 0.1  # and at which a hunt that has used up its runs adds no part
_ROUNDS = 4  # of confirmation
_WORRYING = 0.2  # a two-sided p-value at which a loss in the confirmation is looked into
_MOST_RUNS = 60  # in the hunt for one part
_MOST_RUNS_SPREAD = 600  # and for one whose effect is spread thinly over the cases
# What one case's rates are taken to be before it is played: mostly steady, sometimes not.
_STEADY = {0.99: 8.0, 0.85: 3.0, 0.5: 1.0, 0.15: 3.0, 0.01: 8.0}
_SPREAD = dict.fromkeys([step / 20 for step in range(1, 20)] + [0.01, 0.99], 1.0)


class Effect(Struct, frozen=True):
    """What the cases that need a part did with it and without it, as passes and runs."""

    cases: tuple[int, ...]
    having: tuple[int, int]
    lacking: tuple[int, int]


class Confirmation(Struct, frozen=True):
    """Runs of the whole prompt and of the proposal that had no say in choosing the proposal."""

    parts: Parts  # of the proposal
    whole: dict[int, list[bool]]
    proposal: dict[int, list[bool]]
    held: bool


class Search:
    """`parents` gives the part that each cannot stand without, such as its heading."""

    def __init__(
        self,
        parents: Sequence[int | None],
        cases: int,
        play: Play,
        *,
        keep: Parts = frozenset(),
        repeat: int = 1,
    ) -> None:
        self.parents, self.cases, self.play = parents, range(cases), play
        self.keep, self.repeat = keep, repeat
        self.whole = frozenset(range(len(parents)))
        self.needed: dict[int, Effect] = {}
        self._results: list[dict[Parts, list[bool]]] = [defaultdict(list) for _ in self.cases]
        self._noisy = False  # some case has both passed and failed on one prompt

    @property
    def proposal(self) -> Parts:
        return self._with_parents(self.keep.union(self.needed))

    def note(self, parts: Parts, case: int, passed: bool) -> None:
        results = self._results[case][parts]
        self._noisy |= (not passed) in results
        results.append(passed)

    async def run(self) -> Confirmation:
        await self._sweep()
        for _ in range(_ROUNDS):
            found = self.proposal
            await self._prune()
            await self._settle()
            if self.proposal - found:
                await self._prune()
            proposal = self.proposal
            times = max(self.repeat, 1 + self._noisy)
            whole, short = await asyncio.gather(
                self._play_all(self.whole, self.cases, times),
                self._play_all(proposal, self.cases, times),
            )
            losses = {c: fmean(whole[c]) - fmean(short[c]) for c in self.cases}
            for case in self.cases:
                if losses[case] > 0:
                    await self._hunt([case])
            lost = sum(losses.values()) > 0
            chance = sign_flip_p(list(losses.values()), times) if lost else 1.0
            if self.proposal == proposal and chance <= _WORRYING:
                await self._hunt([case for case in self.cases if self._ever_passed(case)])
            if self.proposal == proposal and chance > _WORRYING / 4:
                return Confirmation(proposal, whole, short, True)
        return Confirmation(proposal, whole, short, False)

    def _with_parents(self, parts: Parts) -> Parts:
        found = set(parts)
        for part in range(len(self.parents) - 1, -1, -1):  # a parent comes before its children
            if part in found and (parent := self.parents[part]) is not None:
                found.add(parent)
        return frozenset(found)

    def _ever_passed(self, case: int) -> bool:
        return any(map(any, self._results[case].values()))

    async def _play(self, parts: Parts, case: int) -> bool:
        self.note(parts, case, passed := await self.play(parts, case))
        return passed

    async def _play_all(
        self, parts: Parts, cases: Sequence[int], times: int = 1
    ) -> dict[int, list[bool]]:
        order = [case for case in cases for _ in range(times)]
        played = await asyncio.gather(*[self._play(parts, case) for case in order])
        results = defaultdict(list)
        for case, passed in zip(order, played, strict=True):
            results[case].append(passed)
        return dict(results)

    async def _sweep(self) -> None:
        """Play each case on the proposal, and add what a failing one needs."""
        waiting, size = list(self.cases), 1
        while waiting:
            before, batch, waiting = self.proposal, waiting[:size], waiting[size:]
            results = await self._play_all(before, batch)
            for case in [case for case in results if not results[case][0]]:
                if self.proposal != before and await self._play(self.proposal, case):
                    continue
                while await self._hunt([case]) and not await self._play(self.proposal, case):
                    pass
            size = size * 2 if self.proposal == before else 1  # results go stale as it grows

    async def _settle(self) -> None:
        """Under noise a case can pass by luck, so sweep until it has happened often enough."""
        quiet = 0
        while quiet < self.repeat - 1 + self._noisy:
            before = self.proposal
            await self._sweep()
            quiet = quiet + 1 if self.proposal == before else 0

    async def _prune(self) -> None:
        """Take out a part that luck brought in, or that a later one made needless."""
        before = self.proposal
        for part, effect in list(self.needed.items()):
            without = self._with_parents(self.keep.union(self.needed) - {part})
            if part not in without and len(effect.cases) == 1:
                for _ in range(5 if self._noisy else 2):
                    if not await self._play(without, effect.cases[0]):
                        break
                else:
                    del self.needed[part]
        if self.proposal != before:
            await self._sweep()

    async def _hunt(self, cases: Sequence[int]) -> bool:
        """Add the part that these cases lack, if there is one."""
        kept = self.proposal
        if not (cases and (rest := sorted(self.whole - kept))):
            return False
        alone = len(cases) == 1
        belief = _Belief(len(rest), _STEADY if alone else _SPREAD, 0.3 if alone else 0.07)
        runs: list[tuple[int, bool]] = []
        for length, parts in ((0, kept), (len(rest), self.whole)):
            runs += [(length, passed) for case in cases for passed in self._results[case][parts]]
        for length, passed in runs:
            belief.update(length, passed)
        at_once = 1 if alone else min(len(cases), 8)
        for count in range(0, _MOST_RUNS if alone else _MOST_RUNS_SPREAD, at_once):
            chances = belief.chances()
            if chances[0] >= _DISMISSED or max(chances) >= _SURE:
                break
            length = belief.best_question()
            batch = [cases[(count + offset) % len(cases)] for offset in range(at_once)]
            for results in (await self._play_all(kept.union(rest[:length]), batch)).values():
                belief.update(length, results[0])
                runs.append((length, results[0]))
        chances = belief.chances()
        if chances[0] >= _UNPROVEN:
            return False
        enough = max(range(1, len(chances)), key=chances.__getitem__)
        having = [passed for length, passed in runs if length >= enough]
        lacking = [passed for length, passed in runs if length < enough]
        self.needed[rest[enough - 1]] = Effect(
            tuple(cases), (sum(having), len(having)), (sum(lacking), len(lacking))
        )
        return True


class _Belief:
    """How many of the remaining parts it takes to pass, with 0 for "they make no difference".

    The rates of passing are unknown too, so each length is weighed under each pair of them.
    """

    def __init__(self, parts: int, rates: Mapping[float, float], least_effect: float) -> None:
        pairs = {
            (high, low): rates[high] * rates[low]
            for high in rates
            for low in rates
            if high - low >= least_effect
        }
        each = 1 / sum(pairs.values()) / parts
        self.weights: dict[Rates, list[float]] = {
            pair: [0.0] + [weight * each] * parts for pair, weight in pairs.items()
        }
        for rate, weight in rates.items():
            self.weights[rate, rate] = [weight / sum(rates.values())] + [0.0] * parts

    def update(self, length: int, passed: bool) -> None:
        scale = 1 / sum(map(sum, self.weights.values()))
        for rates, weights in self.weights.items():
            high, low = [(rate if passed else 1 - rate) * scale for rate in rates]
            weights[: length + 1] = [weight * high for weight in weights[: length + 1]]
            weights[length + 1 :] = [weight * low for weight in weights[length + 1 :]]

    def chances(self) -> list[float]:
        return self._expected(lambda rates: 1.0)

    def best_question(self) -> int:
        """The length whose result would say the most about which length it takes."""
        chances = self.chances()

        def running(side: int) -> tuple[list[float], list[float]]:
            passes = self._expected(lambda rates: rates[side])
            doubt = [
                c * _entropy(p / c) if c else 0.0 for p, c in zip(passes, chances, strict=True)
            ]
            return list(accumulate(passes)), list(accumulate(doubt))

        (high, high_doubt), (low, low_doubt) = running(0), running(1)
        return max(
            range(len(chances)),
            key=lambda n: (
                _entropy(high[n] + low[-1] - low[n]) - high_doubt[n] - low_doubt[-1] + low_doubt[n]
            ),
        )

    def _expected(self, value: Callable[[Rates], float]) -> list[float]:
        """For each length, its chance times the mean of `value` there."""
        total = sum(map(sum, self.weights.values()))
        factors = [value(rates) / total for rates in self.weights]
        return [
            sum(map(float.__mul__, factors, column))
            for column in zip(*self.weights.values(), strict=True)
        ]


def _entropy(chance: float) -> float:
    return -sum([p * math.log(p) for p in (chance, 1 - chance) if p > 0])
