"""Says whether one version is better than another, from their pass rates on the same cases.

The unit is the case: its repeats are averaged first, so they can never stand in for more cases.
The risk of a false verdict is split in two. A betting test, which stays valid however often it
is looked at, may stop a run early. A sign-flip test, which is sharper, is made once at the end.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, variance
from typing import Literal

from msgspec import Struct

Verdict = Literal["better", "worse", "undecided"]
Interval = tuple[float, float]

RISK = 0.05  # of any false verdict in one run, however many versions and models it has
_EARLY_SHARE = 0.3  # leaves enough that six cases fixed and none broken is a verdict
_STAKES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.97)  # shares of its wealth that each bettor stakes
_MOST_EXACT = 150  # cases that differ; beyond them the normal curve is as good
_POWER = 0.8  # the chance of a verdict that `more_cases` aims for
_NORMAL = NormalDist()


class Difference(Struct, frozen=True):
    """The new version's pass rate less the old one's."""

    verdict: Verdict
    mean: float
    interval: Interval
    cases: int
    more_cases: int | None = None  # if undecided; `None` if there is no difference to pursue


class PairedTest:
    """Takes each case's difference, from -1 to 1, in an order that does not depend on them."""

    def __init__(self, comparisons: int = 1, repeat: int = 1) -> None:
        self.risk, self.repeat = RISK / comparisons, repeat
        self.differences: list[float] = []
        self.sure: Verdict | None = None  # once the betting test has decided
        self._counts: Counter[float] = Counter()

    def add(self, difference: float) -> None:
        self.differences.append(difference)
        self._counts[difference] += 1
        if difference and not self.sure:
            side = math.copysign(1, difference)
            if _log_wealth(self._counts, lambda d: side * d) >= _bar(self.risk * _EARLY_SHARE):
                self.sure = "better" if side > 0 else "worse"

    def result(self, *, complete: bool) -> Difference:
        """`complete` says that every case was played, so that the final test may be made."""
        values, risk = self.differences, self.risk * (1 - _EARLY_SHARE)
        if not values:
            return Difference("undecided", 0.0, (-1.0, 1.0), 0)
        mean = fmean(values)
        verdict: Verdict = "undecided"
        if not complete:
            verdict = self.sure or verdict
            low, high = anytime_interval([(d + 1) / 2 for d in values], self.risk)
            low, high = 2 * low - 1, 2 * high - 1
        else:
            if sign_flip_p(values, self.repeat) <= risk:
                verdict = "better" if mean > 0 else "worse"
            # One case each way is added, so that cases that all agree still leave some doubt.
            padded = [*values, -1.0, 1.0]
            reach = _z(risk) * math.sqrt(variance(padded) / len(padded))
            low, high = max(-1.0, fmean(padded) - reach), min(1.0, fmean(padded) + reach)
        if verdict != "undecided":
            low, high = (max(low, 0.0), high) if verdict == "better" else (low, min(high, 0.0))
            return Difference(verdict, mean, (low, high), len(values))
        interval = min(low, 0.0), max(high, 0.0)
        return Difference(verdict, mean, interval, len(values), _more_cases(values, risk))


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    """One regression outweighs any gain, since the exit code guards against it."""
    return "worse" if "worse" in verdicts else "better" if "better" in verdicts else "undecided"


def sign_flip_p(differences: Sequence[float], repeat: int = 1) -> float:
    """How often a sum is this far from zero if each difference could as well be reversed."""
    steps = [step for d in differences if (step := round(d * repeat))]
    seen = abs(sum(steps))
    if len(steps) > _MOST_EXACT:
        return 2 * _NORMAL.cdf(-max(seen - 1, 0) / math.hypot(*steps))
    chances = {0: 1.0}
    for step in steps:
        after: dict[int, float] = {}
        for total, chance in chances.items():
            for reached in (total - step, total + step):
                after[reached] = after.get(reached, 0.0) + chance / 2
        chances = after
    return sum([chance for total, chance in chances.items() if abs(total) >= seen])


def rate_interval(rates: Sequence[float]) -> Interval:
    """Wilson's 95% interval for the mean of the cases' pass rates."""
    if not rates:
        return 0.0, 1.0
    rate, weight = fmean(rates), _z(RISK) ** 2 / len(rates)
    middle = rate + weight / 2
    reach = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return max(0.0, (middle - reach) / (1 + weight)), min(1.0, (middle + reach) / (1 + weight))


def anytime_interval(rates: Sequence[float], risk: float = RISK) -> Interval:
    """For a run that stopped early: the means that nobody could have won by betting against."""
    if not rates:
        return 0.0, 1.0

    def lowest(counts: Counter[float]) -> float:
        refuted, plausible = 0.0, 1.0
        for _ in range(20):
            mean = (refuted + plausible) / 2
            if _log_wealth(counts, lambda rate, mean=mean: rate / mean - 1) >= _bar(risk):  # type: ignore[misc]
                refuted = mean
            else:
                plausible = mean
        return refuted

    return lowest(Counter(rates)), 1 - lowest(Counter([1 - rate for rate in rates]))


def _log_wealth(counts: Counter[float], payoff: Callable[[float], float]) -> float:
    """Of bettors who began with 1 in all. A payoff is -1 at worst, and 0 on average if fair."""
    payoffs = [(payoff(value), times) for value, times in counts.items()]
    logs = [sum([times * math.log1p(stake * won) for won, times in payoffs]) for stake in _STAKES]
    top = max(logs)
    return top + math.log(fmean([math.exp(log - top) for log in logs]))


def _bar(risk: float) -> float:
    """A fair game ever multiplies wealth by N with a chance of 1/N at most. There are two sides."""
    return math.log(2 / risk)


def _z(risk: float) -> float:
    return _NORMAL.inv_cdf(1 - risk / 2)


def _more_cases(values: Sequence[float], risk: float) -> int | None:
    """How many more it would take, if the difference seen so far is the true one."""
    mean, square = fmean(values), fmean([d * d for d in values])
    if abs(mean) < 1e-9:
        return None
    spread = math.sqrt(max(square - mean**2, 0.0))
    needed = ((_z(risk) * math.sqrt(square) + _NORMAL.inv_cdf(_POWER) * spread) / mean) ** 2
    fewest = math.ceil(_bar(risk) / math.log(2)) * len(values) / sum(map(bool, values))
    more = max(math.ceil(max(needed, fewest)) - len(values), 1)
    unit: int = 10 ** max(len(str(more)) - 2, 0)
    return math.ceil(more / unit) * unit
