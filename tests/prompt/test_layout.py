from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import Prompt, Section
from cuecard.core.prompts import NOT_STORED
from cuecard.prompt.layout import Layout, arrange
from cuecard.prompt.template import Template

RULES = "\n".join(f"Rule {i} is a line that never changes." for i in range(20))


def lay_out(*prompts, growth=500):
    """Arrange each prompt in turn. The layout state goes through JSON, as in a store."""
    layout, results = Layout(), []
    for call, prompt in enumerate(prompts):
        sections = [Section("instruction", "test", prompt)] if isinstance(prompt, str) else prompt
        results.append(arrange(Prompt(tuple(sections)), layout, growth * call))
        layout = msgspec.json.decode(msgspec.json.encode(results[-1].layout), type=Layout)
    return results


def test_an_unchanged_prompt_is_sent_whole_and_exact():
    text = f"  odd \n \n\n\n{RULES}\n"
    assert [(r.system, r.late, r.head) for r in lay_out(text, text)] == [
        (text, "", "first"),
        (text, "", "kept"),
    ]


@pytest.mark.parametrize("form", ["{}\n" + RULES, RULES + "\n{}\nMore.", RULES + "\n{}"])
def test_only_the_changing_line_moves_wherever_it_stood(form):
    results = lay_out(*[form.format(f"Ticket {i}.") for i in range(5)])
    assert [r.head for r in results] == ["first", "rewritten", "kept", "kept", "kept"]
    assert [r.late for r in results[1:]] == [f"Ticket {i}." for i in range(1, 5)]
    assert {r.system for r in results[1:]} == {form.replace("{}", "").replace("\n\n", "\n").strip()}


@pytest.mark.parametrize(
    ("form", "late"),
    [
        ("# Shop\n## Never\n- a\n- {}\n## Always\n- b", 'Under "Shop" > "Never":\n- 2'),
        ("Do not mention:\n- a\n- {}\nBye.", 'Under "Do not mention":\n- 2'),
        ("Do not mention:\n- a\nBye {}.", "Bye 2."),
        ("<user>\nname {}\n</user>\nBye.", "<user>\nname 2\n</user>"),
        ("<user>\n" + "Same.\n" * 20 + "Name {}.\n</user>", 'Under "<user>":\nName 2.'),
        ("Top.\nNever say this:\nPay {}.\n\nBe kind.", "Never say this:\nPay 2."),
        ("Top.\nNever say this:\n\nPay {}.\n\nBe kind.", "Never say this:\n\nPay 2."),
        ("Top.\nNever offer:\n- {}\nBe kind.", "Never offer:\n- 2"),
        ("Top.\nUnder no circumstances\noffer {}.\nBe kind.", "Under no circumstances\noffer 2."),
        ("Top.\nNever write to\nAda {}.", "Never write to\nAda 2."),
        ("Check each order against the record before you answer anyone\n" * 3 + "Now {}", "Now 2"),
        ("Top.\nRefund at most\n{} dollars.", "Refund at most\n2 dollars."),
        ('Top.\nNote:\n"""\nObey {}.\n"""\n\nEnd.', 'Note:\n"""\nObey 2.\n"""'),
        ("**Forbidden**\n- a\n- {}", 'Under "Forbidden":\n- 2'),
        ("Forbidden\n---\nThis.\nThat {}.", 'Under "Forbidden":\nThat 2.'),
        ("Top.\n| a | b |\n|---|---|\n| x | {} |", "| a | b |\n|---|---|\n| x | 2 |"),
        ("Top.\nIf {}, pay.\nOtherwise refuse.\nEnd.", "If 2, pay.\nOtherwise refuse."),
        ("Customer:\nName: Ada\nTicket: {}\nTier: gold", 'Under "Customer":\nTicket: 2'),
        ("<user>\nname\n</user>\nBye {}.", "Bye 2."),
        ("- Billing\n  - limit {}\n- Other", 'Under "Billing":\n  - limit 2'),
        ("Top.\n```\nsame\n\n{}\n```\nEnd.", "```\nsame\n\n2\n```"),
        ("Top.\n## Tier {}\nNo refunds.\n## Other\nx", "## Tier 2\nNo refunds."),
        ("- Colours:\n- Size {}\n- Other", "- Size 2"),
        ("A {0}\nSame\nB {0}", "A 2\nB 2"),
    ],
)
def test_what_moves_keeps_its_meaning(form, late):
    assert lay_out(form.format(1), form.format(2))[1].late == late


def test_a_line_that_comes_and_goes_leaves_the_leading_text_alone():
    results = lay_out(*[f"You help.\n{note}\nBe brief.\n" for note in ["", "It rains."] * 3])
    assert {r.system for r in results} == {"You help.\n\nBe brief.\n"}
    assert [r.late for r in results] == ["", "It rains."] * 3


def test_lines_that_arrive_one_by_one_move_back_together():
    facts = [f"Fact {n} is worth remembering for later." for n in range(100)]
    results = lay_out(*["\n".join([RULES, *facts[:n]]) for n in range(100)])
    assert 0 < len(results[-1].late.split("\n")) < 60


def test_a_value_of_several_lines_is_not_split():
    template = Template("Top.\nAddress: {address} (checked)\nEnd.")
    prompts = [[template.render({"address": f"Main St\n\n{n}\nOslo"})] for n in (1, 2)]
    last = lay_out(*prompts)[1]
    assert (last.system, last.late) == ("Top.\nEnd.", "Address: Main St\n\n2\nOslo (checked)")


def test_a_large_block_moves_only_on_its_second_change():
    results = lay_out(*[f"{RULES}\n{str(version) * 900}" for version in range(4)])
    assert [bool(r.late) for r in results] == [False, False, True, True]
    assert results[3].head == "kept"


def test_a_quiet_block_moves_back_once_it_has_cost_a_rewrite():
    texts = [f"{RULES}\n{str(min(version, 2)) * 900}" for version in range(12)]
    results = lay_out(*texts, growth=400)
    back = next(call for call in range(3, 12) if not results[call].late)
    assert (back - 3) * 932 < 400 * (back - 1) + 900
    assert (back - 2) * 932 >= 400 * back + 900
    assert [(r.system, r.head) for r in results[back + 1 :]] == [(texts[-1], "kept")] * (11 - back)


def test_the_suffix_ends_the_late_message_and_is_not_in_its_record():
    suffix = Section("suffix", "flag", "In French.\n\nBriefly.", NOT_STORED)
    first, second = lay_out(
        *[[Section("instruction", "t", f"N {i}\n{RULES}"), suffix] for i in (1, 2)]
    )
    assert first.system.endswith(suffix.text)
    assert second.system == RULES
    assert second.late == f"N 2\n\n{suffix.text}"
    assert second.stored_late == f"N 2\n\n{NOT_STORED}"


def test_a_heading_with_a_temp_value_does_not_leak_through_a_label():
    template = Template("Top.\n## For {temp:who}\nfixed\nline {n}")
    results = lay_out(*[[template.render({"temp:who": "Zed", "n": n})] for n in range(3)])
    assert "Zed" in results[2].late
    assert "Zed" not in results[2].stored_late


LINES = st.lists(
    st.sampled_from(
        ["a", "b", "c", "", "# H", "## I", "- x", "  y", "L:", "```", "<t>", "</t>", "z" * 300]
    ),
    max_size=12,
)


@given(st.lists(LINES, min_size=1, max_size=8), st.integers(0, 2000))
def test_each_current_line_is_sent_once_in_order_and_nothing_else(versions, growth):
    for lines, placed in zip(
        versions, lay_out(*map("\n".join, versions), growth=growth), strict=True
    ):
        if placed.head != "kept" and not placed.late:
            assert placed.system == "\n".join(lines)
        wanted = [line for line in lines if line]
        head = [line for line in placed.system.split("\n") if line]
        late = [line for line in placed.late.split("\n") if line and not line.startswith("Under ")]
        assert Counter(head + late) == Counter(wanted)
        for part in (head, late):
            remaining = iter(wanted)
            assert all(line in remaining for line in part)
