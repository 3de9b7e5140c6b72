import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.verdicts import simulate
from cuecard.evals.verdicts import (
    PairedTest,
    anytime_interval,
    overall,
    rate_interval,
    sign_flip_p,
)


def result(differences, comparisons=1, repeat=1, complete=True):
    test = PairedTest(comparisons, repeat)
    for difference in differences:
        test.add(difference)
    return test.result(complete=complete)


def test_six_fixed_cases_are_a_verdict_and_five_are_not():
    assert result([1] * 6 + [0] * 20).verdict == "better"
    assert result([-1] * 6).verdict == "worse"
    assert (result([1] * 5).verdict, result([1] * 5).more_cases) == ("undecided", 1)


def test_more_comparisons_ask_for_more_evidence():
    assert result([1] * 6, comparisons=6).verdict == "undecided"


def test_a_run_that_was_cut_short_gets_no_final_test():
    assert result([1] * 6, complete=False).verdict == "undecided"
    assert result([1] * 12, complete=False).verdict == "better"


def test_a_regression_outweighs_a_gain():
    assert overall(["better", "worse"]) == "worse"
    assert overall(["better", "undecided"]) == "better"


@given(st.lists(st.integers(-3, 3), max_size=8))
def test_the_p_value_is_that_of_trying_every_sign(steps):
    flips = list(itertools.product((-1, 1), repeat=len(steps)))
    far = [abs(sum(map(int.__mul__, signs, steps))) >= abs(sum(steps)) for signs in flips]
    assert sign_flip_p([step / 3 for step in steps], 3) == pytest.approx(sum(far) / len(flips))


def test_published_values():
    """Newcombe (1998) gives Wilson's interval for 81 of 263. The other is a binomial tail."""
    assert rate_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert sign_flip_p([1] * 115 + [-1] * 85) == pytest.approx(0.0400, abs=5e-4)


@given(st.lists(st.sampled_from([-1, -0.5, 0, 0.5, 1, 1]), min_size=1, max_size=40), st.booleans())
def test_the_interval_holds_the_mean_and_agrees_with_the_verdict(differences, complete):
    found = result(differences, repeat=2, complete=complete)
    low, high = found.interval
    assert -1 <= low <= found.mean <= high <= 1
    assert found.verdict != "undecided" or low <= 0 <= high


def test_the_interval_of_an_early_stop_is_wider():
    rates = [1, 1, 1, 0] * 10
    (low, high), (fixed_low, fixed_high) = anytime_interval(rates), rate_interval(rates)
    assert low < fixed_low < 0.75 < fixed_high < high


def test_the_cases_that_it_asks_for_are_enough():
    seen = [1] * 6 + [-1] * 2 + [0] * 32
    total, rng = len(seen) + result(seen).more_cases, random.Random(0)
    verdicts = [result(rng.choices(seen, k=total)).verdict for _ in range(200)]
    assert 0.65 < verdicts.count("better") / 200 < 0.9


@pytest.mark.parametrize(("versions", "cases", "repeat"), [(2, 100, 1), (2, 8, 20), (4, 40, 1)])
def test_equal_prompts_rarely_get_a_verdict(versions, cases, repeat):
    rng = random.Random(0)
    verdicts = [simulate(rng, [0.7] * versions, cases, repeat)[0] for _ in range(400)]
    assert verdicts.count("undecided") >= 380


def test_a_clear_difference_takes_under_half_the_calls():
    rng = random.Random(0)
    verdicts, shares = zip(*[simulate(rng, [0.6, 0.85], 200) for _ in range(50)], strict=True)
    assert set(verdicts) == {"better"}
    assert sum(shares) / 50 < 0.5
