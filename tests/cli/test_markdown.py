import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from cuecard.cli.markdown import Blocks, render
from cuecard.cli.terminal import inert


def drawn(text):
    lines = render(Console(file=io.StringIO(), width=80), text)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def cut(pieces):
    blocks = Blocks()
    return [block for piece in pieces for block in blocks.feed(piece)] + [blocks.finish()]


@given(st.lists(st.sampled_from(["a", "\n", "\n\n", "```", "~~~", "  ", "- ", "b\nc"])))
def test_blocks_lose_nothing_however_the_text_arrives(pieces):
    text = "".join(pieces)
    assert cut(pieces) == cut([text]) == cut(text)
    assert "\n".join(cut(pieces)) == text


def test_a_fence_and_a_list_item_stay_whole():
    fence, item = "````\na\n\n```\n\nb\n````\n", "1. a\n\n   b\n"
    assert cut([f"{fence}\n{item}\nEnd\n"]) == [fence, item, "End\n"]


def test_what_is_redrawn_is_bounded():
    for text in ("```py\n" + "x = 1\n" * 50_000, "word " * 100_000):
        blocks = Blocks()
        assert [
            block for at in range(0, len(text), 7) for block in blocks.feed(text[at : at + 7])
        ] == []
        assert len(blocks.tail()) < 4000
        assert blocks.tail().startswith("```py") == text.startswith("```py")


def test_nothing_of_the_answer_is_dropped_or_obeyed():
    assert drawn("**A** List<T> [red]b[/red] &#27;\nnext") == [
        "A List<T> [red]b[/red] &#27;",
        "next",
    ]
    assert drawn("[1]: https://example.com") == ["[1]: https://example.com"]
    assert drawn('{"glob": "*a*\\\\"}') == ['{"glob": "*a*\\\\"}']


@pytest.mark.parametrize(
    "text",
    [
        f"| a | b |\n|---|---|\n| 1 | https://example.com/{'x' * 80}/end |",
        "| a | b |\n|---|---|\n| 1 | `x | end` |",
        "".join(f"{'  ' * depth}- item\n" for depth in range(12)) + "  " * 12 + "- end",
        "![chart](https://example.com/end)",
    ],
)
def test_a_block_that_would_lose_words_is_shown_as_it_is(text):
    assert "end" in "".join(drawn(text))


def test_tables_and_code_are_formatted():
    assert "|" not in "".join(drawn("| a | b |\n|---|---|\n| 1 | 2 |"))
    assert [line.strip() for line in drawn("```python\nx = 1\n```")] == ["x = 1"]


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_inert_text_has_no_control_characters(text):
    assert all(letter.isprintable() or letter in "\n\t\xa0\xad" for letter in inert(text))
