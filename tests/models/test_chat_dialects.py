"""Servers that speak Chat Completions in their own way."""

import pytest

from tests.models.helpers import answering, ask, model_at
from tests.models.strict import sse


async def read(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    async with answering(sse([*chunks, {"choices": [{"finish_reason": "stop"}]}])) as url:
        return await ask(model_at(url, "openai-chat:m"))


def call(name=None, arguments=None, **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [call("a", "{}", id="1", index=0), call("b", '{"k":1}', id="2", index=0)],
        [call("a", ""), call("b", '{"k"'), call(None, ":1}")],
        [call("a", {}, id="1"), call("b", {"k": 1}, id="2")],
        [call("a", index=1), call("b", '{"k"', id="2", index=5), call("b", ":1}", id="2", index=5)],
    ],
)
async def test_calls(deltas):
    _, reply = await read(*deltas)
    assert [(call.name, call.arguments) for call in reply.calls] == [("a", "{}"), ("b", '{"k":1}')]


async def test_reasoning_is_kept_whole_and_out_of_the_answer():
    pieces = [{"text": "Let "}, {"text": "me"}, {"signature": "sig"}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **p}]} for p in pieces]
    text, reply = await read(*deltas, {"content": [{"type": "text", "text": "Hi"}]})
    whole = {"type": "reasoning.text", "index": 0, "text": "Let me", "signature": "sig"}
    assert (text, reply.native.data) == ("Hi", {"reasoning_details": [whole]})
    text, reply = await read({"reasoning_content": "Let "}, {"reasoning_content": "me"})
    assert (text, reply.native.data) == ("", {"reasoning_content": "Let me"})
