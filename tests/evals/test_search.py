import random
from statistics import fmean

import pytest

from benchmarks.trim_search import simulate
from cuecard.evals.search import Search


async def search(passes, parents=(None,) * 20, cases=3, **settings):
    async def play(parts, case):
        return passes(parts, case)

    found = Search(parents, cases, play, **settings)
    for case in range(cases):
        found.note(found.whole, case, passes(found.whole, case))
    return await found.run()


@pytest.mark.parametrize(("cases", "met", "unmet"), [(5, 1, 0), (20, 0.95, 0.05)])
async def test_planted_prompts(cases, met, unmet):
    rng = random.Random(0)
    runs = [await simulate(rng, cases, met, unmet) for _ in range(10)]
    complete, dropped, share = zip(*runs, strict=True)
    assert all(complete)
    assert min(dropped) >= 0.9
    assert fmean(share) <= 0.5


async def test_one_of_two_parts_that_say_the_same_stays():
    assert (await search(lambda parts, _: bool(parts & {4, 15}))).parts == {4}


async def test_a_part_that_a_later_one_covers_is_taken_out_again():
    found = await search(lambda parts, case: 15 in parts or (case == 0 and 4 in parts))
    assert found.parts == {15}


async def test_a_part_keeps_what_it_stands_under():
    assert (await search(lambda parts, _: 2 in parts, [None, 0, 1, 1, None])).parts == {0, 1, 2}


async def test_a_case_that_always_fails_protects_nothing():
    assert (await search(lambda parts, case: case == 0 and 7 in parts)).parts == {7}


async def test_the_confirmation_finds_what_luck_hid_from_the_search():
    luck = [True]
    found = await search(lambda parts, _: 9 in parts or bool(luck and luck.pop()), cases=1)
    assert (found.parts, found.held) == ({9}, True)


async def test_an_effect_spread_over_all_cases_is_found():
    rng = random.Random(0)
    found = await search(lambda parts, _: rng.random() < (0.9 if 11 in parts else 0.65), cases=40)
    assert 11 in found.parts
    assert len(found.parts) < 10
