import inspect
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cuecard import Agent, Runner
from cuecard.core.messages import ToolSpec
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.models import Model, Reply
from cuecard.prompt.changes import compare, review


class Quiet(Model):
    async def takes_late_system(self):
        return True

    async def stream(self, request):
        yield "Fine."
        yield Reply()


async def reviewed(agent, states, **options):
    runner = Runner(agent, model=Quiet())
    for state in states:
        await runner.run("Hi", session_id="s", state=state, **options)
    return review(await runner.session_service.get_calls(app_name="a", session_id="s"))


def prompt(*lines, **fields):
    return Prompt((Section("instruction", "a.md:1", "\n".join(lines)),), **fields)


async def test_a_change_cites_its_own_line_and_says_when_it_is_late():
    agent = Agent("a", "Fixed.", guidance="""Be quick.
It is {n}.""", placement="late")  # fmt: skip
    here = inspect.currentframe().f_lineno
    _, second = await reviewed(agent, [{"n": 1}, {"n": 2}])
    assert [(c.kind, c.text) for c in second.changes] == [
        ("removed", "It is 1."),
        ("added", "It is 2."),
    ]
    assert second.changes[1].source.endswith(f"test_changes.py:{here - 1}")
    assert [line.text for line in second.late] == ["Be quick.", "It is 2."]


async def test_one_off_text_is_never_shown():
    states = [{"temp:n": "Plugh"}, {"temp:n": "Xyzzy"}]
    agent = Agent("a", guidance="Pin {temp:n}.", placement="late")
    _, second = await reviewed(agent, states, suffix="Secret.")
    assert second.changes == []
    assert [line.text for line in second.late] == [
        "Pin [temp:n, not stored].",
        "[one-off text, not stored]",
    ]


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
    assert [(c.section, c.text) for c in reviews[2].changes] == [("model", "m"), ("model", "other")]
    assert reviews[3].tools_added == ["t"]


lines = st.lists(st.sampled_from("abcdef"), max_size=12)


@given(lines, lines)
def test_the_changes_lead_from_one_prompt_to_the_other(old, new):
    changes = compare(prompt(*old), prompt(*new))
    removed, added = (Counter(c.text for c in changes if c.kind == k) for k in ("removed", "added"))
    assert Counter(old) - removed + added == Counter(new)
    assert bool(changes) == (old != new)


def marked(change):
    return [change.text[start:end] for start, end in change.words]


def test_the_words_of_an_edited_line_are_marked():
    old = prompt("Gone for good", "Refund up to 50 EUR, never more.", "丁寧に答えてください")
    new = prompt("Refund up to 500 EUR, or a bit more.", "Brand new", "簡潔に答えてください")
    gone, was, now, fresh, polite, brief = compare(old, new)
    assert (marked(was), marked(now)) == (["50", "never"], ["500", "or a bit"])
    assert (marked(polite), marked(brief), gone.words, fresh.words) == (
        ["丁寧"],
        ["簡潔"],
        None,
        None,
    )


@given(st.text("ab ,", min_size=1), st.text("ab ,", min_size=1))
def test_what_is_not_marked_is_the_same_in_both_lines(old, new):
    def unmarked(change):
        inside = {at for start, end in change.words for at in range(start, end)}
        return [x for at, x in enumerate(change.text) if at not in inside and x != " "]

    if edited := [c for c in compare(prompt(old), prompt(new)) if c.words is not None]:
        assert unmarked(edited[0]) == unmarked(edited[1])


names = st.sampled_from(["a", "b", "description"])
schemas = st.recursive(
    st.fixed_dictionaries(
        {},
        optional={
            "type": st.sampled_from(["string", "object", ["string", "null"]]),
            "description": names,
            "enum": st.lists(names, max_size=2),
            "required": st.lists(names, min_size=1, max_size=1),
        },
    ),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(names, inner, min_size=1, max_size=2),
            "$defs": st.dictionaries(names, inner, min_size=1, max_size=1),
            "required": st.lists(names, min_size=1, max_size=1),
            "items": inner,
            "anyOf": st.lists(inner, max_size=2),
        },
    ),
    max_leaves=3,
)


@given(schemas, schemas)
def test_any_change_to_a_schema_shows(old, new):
    def taking(schema):
        return prompt(specs=(ToolSpec("t", "", {"properties": {"x": schema}}),))

    assert compare(taking(old), taking(new)) or old == new
    assert compare(prompt(output_schema=old), prompt(output_schema=new)) or old == new


def test_large_prompts():
    middle = " ".join([f"word{n} and" for n in range(5000)])
    _, edited = compare(prompt(f"So a {middle} b too"), prompt(f"So c {middle} d too"))
    assert marked(edited) == ["c", "d"]
    old = [f"line {n}" for n in range(30_000)]
    new = [text + "!" * (n % 2) for n, text in enumerate(old)]
    assert len(compare(prompt(*old), prompt(*new))) == 30_000
    assert compare(prompt(*old), prompt(*reversed(old)))
