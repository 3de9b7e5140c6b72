"""What `trim` keeps of planted prompts of 40 parts, and how many runs it takes.

Five needs are planted: three single parts, two parts of which either will do, and two that only
work together. A simulated model passes a case at one rate if its need is met, and else at another.
Leaving each part out in turn takes 41 runs of each case, and would drop both of the either-or pair.

    python benchmarks/trim_search.py [--trials 100]
"""

import argparse
import asyncio
import random
from statistics import fmean

from cuecard.evals.search import Search

PARTS = 40


async def simulate(rng, cases, met, unmet, repeat=1):
    """Whether all needs were kept, the share of the rest dropped, and the share of runs."""
    a, b, c, either, other, first, second = rng.sample(range(PARTS), 7)
    needs = [[{a}], [{b}], [{c}], [{either}, {other}], [{first, second}]]
    runs = 0

    def is_met(need, parts):
        return any(enough <= parts for enough in need)

    async def play(parts, case):
        nonlocal runs
        runs += 1
        return rng.random() < (met if is_met(needs[case % len(needs)], parts) else unmet)

    search = Search([None] * PARTS, cases, play, repeat=repeat)
    for case in range(cases):  # `trim` begins so, to see the prompt
        for _ in range(repeat):
            search.note(search.whole, case, await play(search.whole, case))
    await search.run()
    kept = search.proposal
    complete = all(is_met(need, kept) for need in needs)
    spare = kept - {a, b, c, first, second, min(kept & {either, other}, default=None)}
    return complete, 1 - len(spare) / (PARTS - 6), runs / ((PARTS + 1) * cases * repeat)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials, rng = parser.parse_args().trials, random.Random(1)
    print("cases  met unmet repeats  kept all needed  rest dropped  runs, of leave-one-out's")
    for cases, met, unmet, repeat in [
        (5, 1, 0, 1),
        (20, 1, 0, 1),
        (5, 0.95, 0.05, 1),
        (20, 0.95, 0.05, 1),
        (20, 0.9, 0.2, 1),
        (50, 0.9, 0.2, 1),
        (20, 0.8, 0.4, 1),
        (20, 0.8, 0.4, 3),
    ]:
        runs = [await simulate(rng, cases, met, unmet, repeat) for _ in range(trials)]
        complete, dropped, share = map(fmean, zip(*runs, strict=True))
        print(
            f"{cases:5} {met:4.0%} {unmet:5.0%} {repeat:7} {complete:16.1%} {dropped:13.1%} "
            f"{share:5.0%}"
        )


if __name__ == "__main__":
    asyncio.run(main())
