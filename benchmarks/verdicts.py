"""How often `compare` gives a false verdict, and how many calls stopping early saves.

Simulated models feed the test that `compare` uses. Each case has a difficulty of its own, so its
repeats are alike, as those of a real model are.

    python benchmarks/verdicts.py [--trials 2000]
"""

import argparse
import random
from statistics import fmean

from cuecard.evals.verdicts import PairedTest, overall


def simulate(rng, rates, cases, repeat=1, models=1, shared=0.5):
    """One run, as its verdict and the share of a fixed run's calls that it made.

    `rates` are the versions' pass rates. With the chance `shared`, a case is as hard for every
    version. Otherwise each version has its own luck with it, which lasts for all its repeats.
    """
    tests = [
        [PairedTest((len(rates) - 1) * models, repeat) for _ in rates[1:]] for _ in range(models)
    ]
    every = [test for row in tests for test in row]

    def chance(rate):
        return rng.betavariate(rate, 1 - rate)

    for played in range(1, cases + 1):
        for row in tests:
            if rng.random() < shared:
                hardness = rng.random()
                chances = [0.95 if hardness < (rate - 0.05) / 0.9 else 0.05 for rate in rates]
            else:
                chances = [chance(rate) for rate in rates]
            old, *new = [sum(rng.random() < p for _ in range(repeat)) for p in chances]
            for test, passes in zip(row, new, strict=True):
                test.add((passes - old) / repeat)
        if played < cases and all(test.sure for test in every):
            break
    verdicts = [test.result(complete=played == cases).verdict for test in every]
    return overall(verdicts), played / cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials, rng = parser.parse_args().trials, random.Random(1)
    print("Equal prompts, at 70%\ncases repeats versions models  false verdicts")
    for cases, repeat, versions, models in [
        (10, 20, 2, 1),
        (30, 1, 2, 1),
        (30, 5, 2, 1),
        (200, 1, 2, 1),
        (200, 3, 2, 1),
        (1000, 1, 2, 1),
        (100, 1, 4, 3),
    ]:
        runs = [simulate(rng, [0.7] * versions, cases, repeat, models) for _ in range(trials)]
        false = fmean([verdict != "undecided" for verdict, _ in runs])
        print(f"{cases:5} {repeat:7} {versions:8} {models:6}  {false:.1%}")
    print("\nA true difference\n old  new cases repeats  better  worse  calls")
    for old, new, cases, repeat in [
        (0.5, 0.9, 100, 1),
        (0.6, 0.85, 200, 1),
        (0.6, 0.85, 200, 3),
        (0.7, 0.8, 200, 1),
        (0.7, 0.8, 1000, 1),
    ]:
        runs = [simulate(rng, [old, new], cases, repeat) for _ in range(trials)]
        better, worse = [fmean([v == side for v, _ in runs]) for side in ("better", "worse")]
        calls = fmean([share for _, share in runs])
        print(
            f"{old:4.0%} {new:4.0%} {cases:5} {repeat:7}  {better:6.1%} {worse:6.1%} {calls:6.0%}"
        )


if __name__ == "__main__":
    main()
