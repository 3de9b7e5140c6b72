import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from typing import Literal
from urllib.parse import urlsplit

import msgspec
import pytest

from cuecard import Agent, ModelSettings, Runner
from cuecard.core.errors import ConfigError, ModelError
from cuecard.models.local import LocalModel, engine

pytestmark = pytest.mark.usefixtures("hub")
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
BRIEF = ModelSettings(max_tokens=4)


def test_making_and_explaining_start_and_import_nothing_heavy(hub):
    code = """
import asyncio, sys
from cuecard import Agent, Runner
from cuecard.models.local import engine
prompt = asyncio.run(Runner(Agent(name="a", output_type=int), model="local").explain())
assert "tool_format" in [section.name for section in prompt.sections]
assert not engine._engines
assert not {"xllamacpp", "huggingface_hub", "gguf", "numpy", "aiohttp"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert hub.requests == []


async def test_one_engine_per_model_on_loopback_behind_a_key(tool_gguf, capfd):
    first, second = await asyncio.gather(*(engine.start(str(tool_gguf)) for _ in range(2)))
    assert first is second and first.key not in repr(first)
    url = urlsplit(first.address)
    assert url.hostname == "127.0.0.1"
    connection = HTTPConnection(url.netloc)
    connection.request("POST", "/v1/chat/completions", "{}")
    assert connection.getresponse().status == 401
    connection.close()
    assert capfd.readouterr() == ("", "")


def test_a_file_anywhere_serves_many_event_loops_and_outlives_a_crash(
    tool_gguf, tmp_path, monkeypatch
):
    shutil.copy(tool_gguf, tmp_path / "my modèle.GGUF")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUECARD_LOCAL_CONTEXT", "512")
    model = LocalModel("my modèle.GGUF")
    runner = Runner(Agent(name="a", model=model, settings=BRIEF))
    assert runner.run_sync("Hi") and runner.run_sync("Hi")
    assert model.context_window == 512
    [running] = engine._engines.values()
    running.process.kill()
    assert runner.run_sync("Hi")


async def test_a_template_with_tools_gets_them_itself_and_a_schema_still_holds(tool_gguf):
    class Verdict(msgspec.Struct):
        ok: Literal["yes", "no"]

    def ping(host: str) -> str:
        """Check a host."""
        return "up"

    async def tokens(tools):
        runner = Runner(Agent(name="a", tools=tools, settings=BRIEF), model=name)
        used = [e.usage.input async for e in runner.stream("Hi") if e.type == "usage"]
        assert "tool_format" not in [s.name for s in (await runner.explain()).sections]
        return used[0]

    name = f"local:{tool_gguf}"
    assert await tokens([ping]) > await tokens([]) + 20
    settings = ModelSettings(max_tokens=200, seed=1)
    agent = Agent(name="a", tools=[ping], output_type=Verdict, settings=settings)
    events = [event async for event in Runner(agent, model=name).stream("Hi")]
    assert [type(event.value) for event in events if event.type == "output"] == [Verdict]


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("gone.gguf", None, "gone.gguf: there is no such file"),
        ("page.gguf", b"<html></html>", r"page.gguf: cannot be loaded \(.*magic"),
        ("not a name", None, "neither a hub repository"),
    ],
)
async def test_a_bad_name_or_file_gets_one_message(
    spec, content, message, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / spec).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        await LocalModel(spec).prepare()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        ("raise ModuleNotFoundError(name='xllamacpp')", ConfigError, r"pip install '\.\[local\]'"),
        ("raise ImportError('libgomp.so.1: cannot open')", ConfigError, "apt install libgomp1"),
        pytest.param("signal.raise_signal(signal.SIGILL)", ConfigError, "AVX2", marks=posix),
        ("os._exit(9)", ModelError, "exit code 9"),
    ],
)
async def test_an_engine_that_cannot_run_says_why_before_any_download(
    module, error, message, hub, tmp_path, monkeypatch, capfd
):
    (tmp_path / "xllamacpp.py").write_text(f"import os, signal\n{module}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)  # for a core dump
    with pytest.raises(error, match=message):
        await LocalModel().prepare()
    assert hub.requests == [] and capfd.readouterr() == ("", "")


async def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("CUECARD_LOCAL_THREADS", "many")
    with pytest.raises(ConfigError, match="CUECARD_LOCAL_THREADS is 'many'"):
        await LocalModel().prepare()


@posix
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_the_engine_ends_with_its_program_in_mid_answer(tool_gguf, how):
    code = """
import asyncio, sys
from cuecard import Agent, Runner
from cuecard.models.local import engine
async def main():
    address = (await engine.start(sys.argv[1])).address
    while True:
        async for event in Runner(Agent(name="a"), model=f"local:{sys.argv[1]}").stream("Hi"):
            print(address, flush=True)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""
    command = [sys.executable, "-W", "error", "-c", code, str(tool_gguf)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as program:
        url = urlsplit(program.stdout.readline().strip())
        program.send_signal(getattr(signal, how))
        assert program.communicate()[1] == ""
    with pytest.raises(ConnectionError):
        for _ in range(600):
            socket.create_connection((url.hostname, url.port)).close()
            time.sleep(0.05)
