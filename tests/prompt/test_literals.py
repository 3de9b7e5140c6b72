import pytest

from cuecard.core.files import Location
from cuecard.core.prompts import Section
from cuecard.prompt.literals import located
from cuecard.prompt.template import Template

SOURCE = r'''from prompts import ELSEWHERE  # it's "here"
OTHER = """Be kind.
Be slow."""
POLICY = dedent("""\
    Be kind.

    Say "hi" to {name}, not {{name}}.
    One long \
line.
    Tab\there.""")
JOINED = (
    "First half, "  # a comment
    'second half.\n'
    r"C:\new"
)
def clock(ctx):
    return f"""The time is {ctx.state["now"]}.
Be on time."""
agent = Agent("a", POLICY)
'''


@pytest.fixture
def at(tmp_path):
    (tmp_path / "a.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "prompts.py").write_text('\n\nELSEWHERE = """Far.\nAway."""')
    return Location(str(tmp_path / "a.py"), 19)


def test_a_template_finds_its_literal_and_its_placeholders_line(at):
    text = 'Be kind.\n\nSay "hi" to {name}, not {{name}}.\nOne long line.\nTab\there.'
    section = located(Template(text, at).render({"name": "A\nB"}))
    assert (section.source.line, section.lines) == (5, (5, 5, 7, 7, 8, 10))
    assert section.inserts[0].source == Location(at.file, 7)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Be kind.\nBe slow.", (2, 3)),
        ("First half, second half.\nC:\\new", (12, 14)),
        ("The time is noon.\nBe on time.", (17, 18)),
        ("Be slow.\nFrom a database.", (3, 19)),
        ("From a database.", ()),
    ],
)
def test_the_ways_to_write_a_string(at, text, lines):
    assert located(Section("instruction", at, text)).lines == lines


def test_a_text_from_an_imported_module(at):
    section = located(Section("instruction", at, "Far.\nAway."))
    assert str(section.source_at(1)) == at.file.replace("a.py", "prompts.py:4")


def test_a_file_that_is_gone_changes_nothing():
    section = Section("instruction", Location("gone.py", 1), "Hi.")
    assert located(section) is section
