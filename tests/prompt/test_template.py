import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecard import ReadonlyContext, inject_session_state
from cuecard.core.errors import MissingStateError
from cuecard.core.files import Location
from cuecard.prompt.template import Template


@pytest.mark.parametrize(
    ("text", "state", "expected"),
    [
        ("Write {{city}} literally", {}, "Write {city} literally"),
        ("{{city?}} {{user:a.b}}", {}, "{city?} {user:a.b}"),
        ('Reply as {"a": {x}}', {"x": 1}, 'Reply as {"a": 1}'),
        ("Hi {user.profile.name}", {"user": {"profile": {"name": "Ada"}}}, "Hi Ada"),
        ("{items.1.name}", {"items": [{}, {"name": "pear"}]}, "pear"),
        ("{order.total}", {"order.total": 5}, "5"),
        ("{a}", {"a": "{other}", "other": "no"}, "{other}"),
        ("[{a?}] [{b}] [{a.b?}]", {"b": None}, "[] [] []"),
        ("{app:a}{user:a}{temp:a}{a}", {"app:a": 1, "user:a": 2, "temp:a": 3, "a": 4}, "1234"),
        ("{名前} {größe}", {"名前": "花", "größe": 2.5}, "花 2.5"),
        ("{a} {b} {c}", {"a": False, "b": 0, "c": ["é"]}, 'false 0 ["é"]'),
        ("{नाम} {你好，世界}", {"नाम": 1}, "1 {你好，世界}"),
        (r"{a}", {"a": r"\1 \g<0> $&"}, r"\1 \g<0> $&"),
    ],
)
def test_fills(text, state, expected):
    assert Template(text).render(state).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "${key}",
        "${{key}}",
        "{ key }",
        "{}",
        "{{}}",
        "{0}",
        "{a:b}",
        "{a-b}",
        '{"a": {"b": 1}}',
        "{{ key }}",
        "{key",
        "a{2,3}",
    ],
)
def test_everything_else_passes_byte_for_byte(text):
    assert Template(text).render({"key": "filled"}).text == text


def test_one_message_names_every_missing_key_and_the_fixes():
    with pytest.raises(MissingStateError) as caught:
        Template("{name} {user:tier} {name} {ok?}", "a.yaml:3").render({"nmae": 1})
    message = str(caught.value)
    assert message.startswith("a.yaml:3 needs state that is not set: name, user:tier.")
    for fix in ("'nmae'", "--state name=", "{name?}", "{{name}}"):
        assert fix in message


def test_a_path_never_reaches_attributes():
    with pytest.raises(MissingStateError):
        Template("{temp:a.__class__}").render({"temp:a": object()})


def test_the_stored_text_has_a_marker_for_temp_values():
    section = Template("{a} and {temp:pin}").render({"a": "kept", "temp:pin": "4711"})
    assert section.text == "kept and 4711"
    assert section.redacted().text == "kept and [temp:pin, not stored]"


async def test_inject_session_state():
    assert await inject_session_state("Hi {a}", ReadonlyContext(state={"a": "Ada"})) == "Hi Ada"


TRICKY = st.text('{}$?:.ab \n"', max_size=30)


@given(TRICKY, TRICKY)
def test_values_are_never_scanned(a, b):
    assert Template("<{a}|{b}>").render({"a": a, "b": b}).text == f"<{a}|{b}>"


@given(TRICKY)
def test_any_text_renders_or_names_its_keys(text):
    template = Template(text)
    state = {placeholder.key: "\0" for placeholder in template.placeholders}
    rendered = template.render(state).text
    assert rendered.count("\0") == len(template.placeholders)
    if not template.placeholders and "{{" not in text:
        assert rendered == text


def test_each_line_and_value_knows_its_place():
    text = "{{a}}\nFrom {temp:a} to {b?}.\nEnd {c}"
    template = Template(text, Location("a.yaml", 3), lines=(3, 4, 6))
    section = template.render({"temp:a": "x\ny\nz", "b": "1\n2", "c": ""})
    assert section.lines == (3, 4, 4, 4, 4, 6)
    assert [(section.text[i.start : i.end], i.name, str(i.source)) for i in section.inserts] == [
        ("x\ny\nz", "{temp:a}", "a.yaml:4"),
        ("1\n2", "{b?}", "a.yaml:4"),
        ("", "{c}", "a.yaml:6"),
    ]
    with pytest.raises(MissingStateError, match=r"a\.yaml:6 needs"):
        template.render({"temp:a": 1})


@given(TRICKY, st.text("ab\n", min_size=1), st.text("ab\n", min_size=1))
def test_what_is_stored_shows_nothing_of_a_temp_value_not_even_its_size(text, one, other):
    text = f"{text} {{temp:pin}}\n{text}"
    template = Template(text, Location("a", 1), lines=tuple(range(text.count("\n") + 1)))
    state = {placeholder.key: "1\n2" for placeholder in template.placeholders}
    first, second = (template.render(state | {"temp:pin": pin}).redacted() for pin in (one, other))
    assert first == second and len(first.lines) == first.text.count("\n") + 1


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Plan: { plan }", "{plan}"),
        ("Plan: {plan }", "{plan}"),
        ("Plan: {{ plan.steps }}", "{plan.steps}"),
        ("Plan: { user:draft? }", "{user:draft?}"),
        ("{ unknown } { plan: 1 } {{plan}} ${ plan } { } {plan}", None),
        ("import { plan } from 'x'; const { plan } = props", None),
    ],
)
def test_a_placeholder_with_spaces_stays_text_but_not_silently(text, meant, caplog):
    for _ in range(2):
        sent = Template(text, "a.py:3").render({"plan": "P"}).text
    assert sent == text.replace("{{plan}} ", "\0").replace(" {plan}", " P").replace("\0", "{plan} ")
    said = f"a.py:3: {text[6:]} is sent as it is. To fill it from the state, write {meant}."
    assert caplog.messages == [said] * bool(meant)
