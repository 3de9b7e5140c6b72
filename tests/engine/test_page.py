"""The examples of docs/engine.md that call a provider. tests/test_docs.py runs the others."""

import asyncio
from pathlib import Path

import openai

from tests.models.helpers import KEY
from tests.models.strict import ANSWER
from tests.test_docs import FENCE

PAGE = (Path(__file__).parents[2] / "docs/engine.md").read_text(encoding="utf-8")


async def test_the_examples_run(provider, tmp_path, monkeypatch):
    blocks = FENCE.findall(PAGE)
    (tmp_path / "desk.md").write_text(blocks[0][3], encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    claude, gpt, framework = (body for _, language, _, body in blocks if language == "py")

    await asyncio.to_thread(exec, claude, {})
    assert provider.seen[-1].instructions[0].endswith("Refund up to $50.\n\nIt is 9:00.")

    exec(gpt, names := {})
    async with openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key=KEY) as client:
        history = [{"role": "user", "content": "CALL find"}]
        assert await names["answer"](client, history, {}) == ANSWER
    assert provider.seen[-1].body["input"][-1]["output"][0]["text"] == "It is being packed."

    await asyncio.to_thread(exec, framework, {})
    assert provider.seen[-1].instructions[1:] == ["It is 9:01."]
