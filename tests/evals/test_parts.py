import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard.core.files import Location
from cuecard.core.prompts import Section
from cuecard.evals.parts import Outline, patch, split
from cuecard.prompt.template import Template

PROMPT = """\
# Desk

Be kind, and
be brief.

Rules:
- One.
  - Deeper.
- Two.

<examples>
```
code

more code
```
</examples>

<!-- keep -->
## Safety
First rule.
Second rule.
Third rule."""


def section_of(path, text):
    lines = tuple(range(1, text.count("\n") + 2))
    return Template(text, Location(str(path), 1), lines=lines)


def test_what_counts_as_a_part():
    lines = PROMPT.split("\n")
    assert [(lines[b.rows[0]], len(b.rows), b.parent, b.marked) for b in split(PROMPT)] == [
        ("# Desk", 1, None, False),
        ("Be kind, and", 2, 0, False),
        ("Rules:", 1, 0, False),
        ("- One.", 1, 2, False),
        ("  - Deeper.", 1, 3, False),
        ("- Two.", 1, 2, False),
        ("```", 5, 0, False),
        ("## Safety", 1, 0, True),
        ("First rule.", 1, 7, True),
        ("Second rule.", 1, 7, True),
        ("Third rule.", 1, 7, True),
    ]


def test_values_of_several_lines_go_or_stay_with_their_paragraph(tmp_path):
    (path := tmp_path / "p.md").write_text(text := "Notes: {a} end\n\nKeep {b}\n\nLast")
    section = section_of(path, text).render({"a": "1\n\n2\n", "b": "3\n\n4"})
    (outline := Outline()).add(section)
    assert [part.text for part in outline.parts] == ["Notes: {a} end", "Keep {b}", "Last"]
    assert outline.shorten(section, {1}).text == "Keep 3\n\n4"


LINES = [
    "",
    "",
    "# Head",
    "Text.",
    "more",
    "- item",
    "  - deep",
    "1. x",
    "```",
    "> q",
    "List:",
    "<a>",
]


@given(st.lists(st.sampled_from(LINES), min_size=1, max_size=14), st.sets(st.integers(0, 14)))
def test_the_file_that_is_proposed_says_what_was_tested(tmp_path_factory, lines, kept):
    path = tmp_path_factory.getbasetemp() / "property.md"
    path.write_text(text := "\n".join(lines).strip())
    (outline := Outline()).add(section := section_of(path, text).render({}))
    tested = outline.shorten(section, kept)
    edits, unplaced = outline.edit(kept)
    assert not unplaced
    assert edits.get(str(path), (text, text))[1].strip() == (tested.text.strip() if tested else "")


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_the_patch_applies_to_a_file_as_it_was_saved(tmp_path, monkeypatch, mark, end):
    monkeypatch.chdir(tmp_path)
    path, text = tmp_path / "my prompt.md", "Drop {{this}}.\n\nБудь вежлив.\n\nDrop too."
    path.write_bytes((mark + text.replace("\n", end)).encode())
    (outline := Outline()).add(section_of(path, text).render({}))
    diff = "".join(patch(outline.edit({1})[0])).encode()
    subprocess.run(["git", "apply"], input=diff, check=True)
    assert path.read_bytes().decode() == f"{mark}Будь вежлив.{end}"


def test_a_python_string_keeps_its_quotes(tmp_path):
    (path := tmp_path / "a.py").write_text('POLICY = """One.\n\nTwo.\n\nThree."""\n')
    (outline := Outline()).add(Section("x", Location(str(path), 9), "One.\n\nTwo.\n\nThree."))
    assert eval(outline.edit({1})[0][str(path)][1].partition("=")[2]).strip() == "Two."


def test_text_that_is_not_in_its_file_is_never_cut_from_it(tmp_path):
    (path := tmp_path / "a.py").write_text('POLICY = "One.\\n\\n" + "Two."\n')
    (outline := Outline()).add(Section("x", source := Location(str(path), 1), "One.\n\nTwo."))
    assert outline.edit({1}) == ({str(source): ("One.\n\nTwo.\n", "Two.\n")}, [source])
