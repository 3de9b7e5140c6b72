"""Conversations with llama.cpp's server, through each of its three APIs, and with Ollama.

SmolLM2-135M answers, so these tests look at what the server took in and never at wording.
"""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from cuecard import Agent, Runner
from cuecard.core.errors import ContextOverflowError, ModelError
from cuecard.core.messages import AssistantMessage, ToolCall, ToolResult, ToolSpec, UserMessage
from cuecard.models import (
    AnthropicModel,
    ChatModel,
    ModelSettings,
    OllamaModel,
    Profile,
    ResponsesModel,
)
from tests.models.helpers import ask
from tests.programs import program

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
SHORT = ModelSettings(max_tokens=6, temperature=0)
TOO_LONG = [UserMessage("one two " * CONTEXT), AssistantMessage("Yes."), UserMessage("Hello")]
PING = ToolSpec("ping", "Ping.", {"type": "object", "properties": {}})
# The model's own template has no tools.
JINJA = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- if loop.first and tools %}{{ tools | tojson }}{% endif %}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
MODELFILE = '''FROM {weights}
PARAMETER num_thread 1
PARAMETER stop <|im_end|>
TEMPLATE """{{{{ range .Tools }}}}{{{{ . }}}}{{{{ end }}}}
{{{{- range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}{{{{ range .ToolCalls }}}}<tool_call>
{{"name": "{{{{ .Function.Name }}}}", "arguments": {{{{ .Function.Arguments }}}}}}
</tool_call>{{{{ end }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def weights():
    from cuecard.models.local.download import find_weights

    return find_weights(SMALLEST).path


@contextmanager
def started(command, ready, log, env=None):
    with log.open("w") as output:
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
    try:
        while True:
            assert server.poll() is None, log.read_text()
            with suppress(OSError), build_opener(ProxyHandler({})).open(ready):
                break
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    server, folder, port = program("llama-server"), tmp_path_factory.mktemp("llama"), free_port()
    command = [server, "-m", weights(), "--host", "127.0.0.1", "--port", port, "--no-warmup"]
    command += ["-t", 1, "-np", 1, "-c", CONTEXT, "--jinja", "--chat-template", JINJA]
    with started(command, f"http://127.0.0.1:{port}/health", folder / "log"):
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """With a model made from a file, and its cloud off, so that it asks no registry."""
    server, home, port = program("ollama"), tmp_path_factory.mktemp("ollama"), free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    (home / "Modelfile").write_text(MODELFILE.format(weights=weights()))
    with started([server, "serve"], f"http://127.0.0.1:{port}", home / "log", env):
        subprocess.run([server, "create", "smol"], cwd=home, env=env, check=True)
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(params=[ChatModel, ResponsesModel, AnthropicModel, OllamaModel])
def model(request):
    url = request.getfixturevalue("ollama" if request.param is OllamaModel else "llama_cpp")
    return request.param("smol", base_url=url)


async def test_a_conversation_of_several_turns(model):
    runner, sent = Runner(Agent("guide", "Be brief.", model=model, settings=SHORT)), []
    for text in ("Name a fruit.", "Name a city.", "Name a colour."):
        turn = await runner.run_turn(text, session_id="s")
        assert turn.output.strip() and 0 < turn.usage.output <= 6
        sent.append(turn.usage)
    assert sent[0].input + 10 < sent[1].input < sent[2].input - 10
    assert isinstance(model, OllamaModel) or sent[2].cache_read >= sent[1].input


async def test_a_call_and_its_result_reach_the_model(model):
    history = [UserMessage("Ping."), AssistantMessage(calls=(ToolCall("c1", "ping", "{}"),))]
    counts = []
    for result in ("pong", "pong" + " one" * 20):
        messages = [*history, ToolResult("c1", "ping", result)]
        counts.append((await ask(model, messages, tools=[PING], settings=SHORT))[1].usage.input)
    assert counts[1] - counts[0] == 20


async def test_a_reply_that_is_cut_off_says_so(model):
    _, reply = await ask(model, "Tell a long story.", settings=ModelSettings(max_tokens=2, seed=1))
    assert reply.truncated


async def test_history_that_does_not_fit_is_never_dropped(model):
    with pytest.raises(ContextOverflowError):
        await ask(model, TOO_LONG, settings=SHORT)


async def test_the_size_of_the_context_is_learned(llama_cpp, ollama):
    larger = OllamaModel("smol", base_url=ollama, profile=Profile(context_window=768))
    models = [ChatModel("smol", base_url=llama_cpp), OllamaModel("smol", base_url=ollama), larger]
    for model in models:
        await model.prepare()
    assert [model.context_window for model in models] == [CONTEXT, CONTEXT, 768]
    assert not any(model.profile.images for model in models)
    with pytest.raises(ModelError, match="ollama pull absent"):
        await ask(OllamaModel("absent", base_url=ollama))
