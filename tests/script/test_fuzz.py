"""Any text gives diagnostics or an agent, and any agent's turn ends in an answer or an error."""

import asyncio
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from cuecard import CuecardError, Runner
from cuecard.script import check
from cuecard.script.compiler import compile_script
from cuecard.testing import ScriptedModel
from tests.script.helpers import EXAMPLES, call_with_samples

ORDERS = (EXAMPLES / "orders.agent").read_text()
PIECES = [
    *'"|{}()[]:,.=#@\\\t\n\r\x00\x0c\u2028\ufeff²٣ ',
    *["{!", "->", "...", "if ", "else", "not ", "with ", "run ", "set ", "to ", "    ", "None"],
    *["@outputs.total", "@utils.transition", "@topic.orders", "@connected_subagent.x", "1e9"],
]
ROWS = ORDERS.split("\n")


def survives(text):
    script = check(text)
    lines = script.source.text.split("\n")
    for found in script.diagnostics:
        assert 1 <= found.column <= len(lines[found.line - 1]) + 1
    assert script.ok == all(found.severity == "warning" for found in script.diagnostics)
    if script.ok:
        steps = [
            lambda request, n=n: (
                call_with_samples(request.offered[n % len(request.offered)])
                if request.offered and n < 4
                else "ok"
            )
            for n in (0, 0, 1, 2, 4, 4)
        ]
        agent = compile_script(script, {}, True, {})
        runner = Runner(agent, model=ScriptedModel(steps), approve=lambda _: True)
        with suppress(CuecardError):
            asyncio.run(runner.run("Hello"))


@given(st.text() | st.lists(st.sampled_from(PIECES + ROWS), max_size=60).map("".join))
def test_any_text(text):
    survives(text)


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(ORDERS)), st.integers(0, 9), st.sampled_from(PIECES)),
        max_size=4,
    )
)
def test_typing_mistakes(edits):
    text = ORDERS
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    survives(text)


@settings(max_examples=300)
@given(st.lists(st.tuples(*[st.integers(0, len(ROWS) - 1)] * 2), max_size=3))
def test_misplaced_lines(copies):
    rows = list(ROWS)
    for to, origin in copies:
        rows[to] = rows[to].removesuffix(rows[to].lstrip()) + ROWS[origin].lstrip()
    survives("\n".join(rows))
