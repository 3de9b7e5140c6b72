from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cuecard import Agent, Runner
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.models import Model, Reply
from cuecard.prompt.changes import compare, review


class Quiet(Model):
    def __init__(self, late):
        self.late = late

    async def takes_late_system(self):
        return self.late

    async def stream(self, request):
        yield "Fine."
        yield Reply()


async def reviewed(instruction, states, *, late=True, **options):
    runner = Runner(Agent("a", instruction), model=Quiet(late))
    for state in states:
        await runner.run("Hi", session_id="s", state=state, **options)
    return review(await runner.session_service.get_calls(app_name="a", session_id="s"))


def prompt(*lines, **fields):
    return Prompt((Section("instruction", "a.md:1", "\n".join(lines)),), **fields)


def causes(reviews):
    return [one.broke and one.broke.cause for one in reviews]


async def test_a_line_breaks_the_cache_until_it_is_late_and_again_when_it_moves_back():
    lines = [f"It is {n}." + " Really." * 25 for n in range(4)]  # too large to move at once
    reviews = await reviewed("Fixed.\n{line}", [{"line": lines[min(n, 3)]} for n in range(40)])
    assert causes(reviews)[:4] == [None, "changed", "moved_late", None]
    assert reviews[2].broke.line.text == lines[1]
    changes = [(change.kind, change.text) for change in reviews[3].changes]
    assert changes == [("removed", lines[2]), ("added", lines[3])]
    assert [line.text for line in reviews[3].late] == [lines[3]]
    [back] = [one for one in reviews[4:] if one.broke]
    assert (back.broke.cause, back.broke.line.text, back.late) == ("moved_back", lines[3], [])


async def test_without_a_late_message_each_change_breaks_it():
    reviews = await reviewed("It is {n}.", [{"n": 0}, {"n": 1}, {"n": 2}], late=False)
    assert [one.broke and one.broke.line.text for one in reviews] == [None, "It is 1.", "It is 2."]


async def test_one_off_text_is_never_shown():
    reviews = await reviewed("Pin {temp:n}.", [{"temp:n": 71}, {"temp:n": 72}], late=False)
    assert (causes(reviews), reviews[1].changes) == ([None, "unseen"], [])
    states = [{"temp:n": 71, "n": n} for n in range(3)]
    reviews = await reviewed("Pin {temp:n}.\nIt is {n}.", states, suffix="Secret.")
    assert [line.text for line in reviews[2].late] == ["It is 2.", "[one-off text, not stored]"]


def test_a_call_is_compared_with_the_last_good_one_of_its_agent():
    first = CallRecord(1, prompt("A", agent="a"), "m", 0)
    kept = replace(first, head="kept")
    calls = [
        first,
        replace(first, prompt=prompt("B", agent="b")),
        replace(kept, model="other", error="down"),
        replace(kept, prompt=prompt("A", agent="a", tools=("t",))),
    ]
    reviews = review(calls)
    assert [one.against for one in reviews] == [None, None, 1, 1]
    assert causes(reviews) == [None, "agent", "model", "tools"]
    assert reviews[3].tools_added == ["t"]


lines = st.lists(st.sampled_from("abcdef"), max_size=12)


@given(lines, lines)
def test_the_changes_lead_from_one_prompt_to_the_other(old, new):
    changes = compare(prompt(*old), prompt(*new))
    removed, added = (Counter(c.text for c in changes if c.kind == k) for k in ("removed", "added"))
    assert Counter(old) - removed + added == Counter(new)
    assert bool(changes) == (old != new)


def test_large_prompts():
    old = [f"line {n}" for n in range(30_000)]
    new = [text + "!" * (n % 2) for n, text in enumerate(old)]
    assert len(compare(prompt(*old), prompt(*new))) == 30_000
    assert compare(prompt(*old), prompt(*reversed(old)))
