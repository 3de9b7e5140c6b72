"""Names, keys, addresses, profiles and prices."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
from aiohttp import web

from cuecard.core.errors import ConfigError, LayoutRejectedError, ModelUnavailableError
from cuecard.core.messages import Usage
from cuecard.core.prices import cost_of
from cuecard.models import ChatModel, Profile, profiles, resolve_model, set_profile
from cuecard.models.names import DEFAULTS
from tests.models.helpers import KEY, MODELS, ask, serving
from tests.models.strict import StrictProvider

VARIABLES = {  # a name: its address, its key, and the header that carries the key
    "openai-chat:gpt-4o": ("OPENAI_BASE_URL", "OPENAI_API_KEY", "authorization"),
    "openai:gpt-4o": ("OPENAI_BASE_URL", "OPENAI_API_KEY", "authorization"),
    "anthropic:claude-opus-5-6": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "x-api-key"),
    "gemini:gemini-3.8-flash": ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_API_KEY", "x-goog-api-key"),
    "openrouter:a/b": ("OPENROUTER_BASE_URL", "OPENROUTER_API_KEY", "authorization"),
    "groq:a": ("GROQ_BASE_URL", "GROQ_API_KEY", "authorization"),
    "deepseek:a": ("DEEPSEEK_BASE_URL", "DEEPSEEK_API_KEY", "authorization"),
    "mistral:a": ("MISTRAL_BASE_URL", "MISTRAL_API_KEY", "authorization"),
    "xai:a": ("XAI_BASE_URL", "XAI_API_KEY", "authorization"),
    "ollama:a:b": ("OLLAMA_HOST", "OLLAMA_API_KEY", "authorization"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_full_name(name):
    model = resolve_model(f" {name} ")
    assert model.name == name and resolve_model(model) is model


def test_the_environment_chooses(monkeypatch):
    with pytest.raises(ConfigError, match="--model local"):
        resolve_model(None)
    for variable in reversed(DEFAULTS):
        monkeypatch.setenv(variable, KEY)
        assert resolve_model(None).name == DEFAULTS[variable]
    monkeypatch.setenv("CUECARD_MODEL", "ollama:x")
    assert resolve_model(None).name == "ollama:x"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("gpt-4o", "'openai:gpt-4o'"),
        ("anthropic/claude-opus-5", "'anthropic:claude-opus-5'"),
        ("antropic:x", "'anthropic:x'"),
        ("google:gemini-4-neon", "'gemini:gemini-4-neon'"),
        ("ollama/qwen3", "'ollama:qwen3'"),
        ("locl", "'local'"),
        ("tiny.gguf", "'local:tiny.gguf'"),
        ("qwen3:8b", "PROVIDER:NAME"),
        ("openai", "openai:NAME"),
        (4, "not int"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(name, hint):
    with pytest.raises(ConfigError, match=hint):
        resolve_model(name)


def test_making_a_model_imports_little():
    program = f"""
import sys, cuecard.models as models
assert not any(name.endswith((".chat", ".remote")) for name in sys.modules)
for name in {[*MODELS, "local"]}:
    models.resolve_model(name)
assert not sys.modules.keys() & {{"aiohttp", "genai_prices", "xllamacpp"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", list(VARIABLES)[:-1])
def test_a_missing_key_is_named_when_it_is_first_needed(name):
    model = resolve_model(name)
    with pytest.raises(ConfigError, match=r"needs an API key\. Set \w+_API_KEY"):
        model._endpoint_at("")  # what a call does first; no test may reach a real provider


@pytest.mark.parametrize("name", VARIABLES)
async def test_each_provider_gets_its_own_key_and_no_other(monkeypatch, name):
    address, key, header = VARIABLES[name]
    for _, variable, _ in VARIABLES.values():
        monkeypatch.setenv(variable, f"{variable}-value\n")
    strict = StrictProvider()
    async with serving(strict.handle) as url, serving(strict.handle) as elsewhere:
        path = "" if name.startswith(("anthropic", "gemini", "ollama")) else "/v1"
        monkeypatch.setenv(address, f"{url}{path}/")
        await ask(model := resolve_model(name))
        moved = type(model.provider)(base_url=model.base_url.replace(url, elsewhere))
        await ask(type(model)(name, provider=moved))
    own, other = (seen.headers for seen in strict.seen)
    assert own[header].endswith(f"{key}-value") and str(own).count("-value") == 1
    assert "-value" not in str(other)


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:1"},
        {"base_url": "http://[secret"},
        {"base_url": "http://me:secret@127.0.0.1:1"},
        {"base_url": "http://127.0.0.1:1", "api_key": "secret\r\nx: y"},
        {"base_url": "http://127.0.0.1:1", "api_key": "“secret”"},
    ],
)
async def test_a_bad_address_or_key_is_refused_without_showing_it(options):
    with pytest.raises(ConfigError) as raised:
        await ask(ChatModel("m", **options))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/v1/", "https://box/v1"),
    ],
)
def test_ollama_host(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_model("ollama:x").base_url == url


@pytest.mark.parametrize(
    ("name", "late", "bound"),
    [
        ("anthropic:claude-opus-4-8", True, False),
        ("anthropic:claude-opus-5", True, False),
        ("anthropic:claude-fable-5-2", True, True),
        ("anthropic:claude-opus-5-5", True, True),
        ("anthropic:claude-sonnet-5", False, False),
        ("anthropic:claude-sonnet-5-5", False, True),
        ("anthropic:claude-sonnet-5-6", True, True),
        ("anthropic:claude-haiku-5-5", False, True),
        ("anthropic:claude-opus-4-5-20251101", False, False),
        ("anthropic:claude-opus-7", False, True),
    ],
)
async def test_claude_profiles(name, late, bound):
    model = resolve_model(name)
    assert (await model.takes_late_system(), model.profile.bound_thinking) == (late, bound)


@pytest.mark.parametrize(
    "name",
    [
        "bedrock:us.anthropic.claude-sonnet-4-6-v1:0",
        "vertex:claude-sonnet-4-6@20260217",
        "openrouter:anthropic/claude-sonnet-4.6",
        "openai-chat:bedrock/global.anthropic.claude-sonnet-4-6",
        "azure:Claude-Sonnet-4-6",
    ],
)
def test_a_model_is_known_whoever_hosts_it(monkeypatch, name):
    monkeypatch.setattr(profiles, "PROFILES", [])
    set_profile("claude-sonnet-4-6", max_tokens=7)
    profile = resolve_model(name).profile
    assert (profile.context_window, profile.max_tokens) == (1_000_000, 7)
    assert "xhigh" not in profile.efforts


async def test_only_evidence_turns_the_late_message_on():
    known = "openai:gpt-4.1 azure:gpt-6-luna openrouter:openai/o3 vertex:claude-opus-5"
    others = """openai:gpt-6.1-sol openai:gpt-6.2-sol azure:gpt-6.1-sol groq:openai/gpt-oss-20b
    openai-chat:claude-opus-5 mistral:mistral-large bedrock:openai.gpt-5.6-luna openai:o4-mini"""
    names = f"{known} {others}".split()
    assert [n for n in names if await resolve_model(n).takes_late_system()] == known.split()


async def test_a_user_overrides_the_table(monkeypatch):
    monkeypatch.setattr(profiles, "PROFILES", profiles.PROFILES.copy())
    assert resolve_model("openai-chat:unknown").profile == Profile()
    set_profile("ollama:Qwen*", late_system=True, context_window=4096)
    model = resolve_model("ollama:qwen3")
    assert await model.takes_late_system() and model.context_window == 4096
    with pytest.raises(ConfigError, match="Did you mean 'late_system'"):
        set_profile("*", late_sistem=True)
    with pytest.raises(ConfigError, match="context_window"):
        set_profile("*", context_window="big")


@pytest.mark.parametrize(
    ("order", "kept"), [([0, 1, 2, 3, 4], True), ([0, 1, 2, 3], False), ([0, 4, 1, 2, 3], False)]
)
async def test_a_template_that_keeps_a_late_message_only_allows_one(order, kept):
    paths = []

    async def engine(request):
        paths.append(request.path)
        if request.path == "/props":
            return web.json_response({"default_generation_settings": {"n_ctx": 2048}})
        if request.path == "/v1/chat/completions":
            return web.json_response({"choices": [{"message": {"content": "Hi"}}]})
        messages = (await request.json())["messages"]
        return web.json_response({"prompt": " ".join(messages[at]["content"] for at in order)})

    async with serving(engine) as url:
        model = ChatModel("m", base_url=f"{url}/v1")
        for _ in range(2):
            await model.prepare()
            with nullcontext() if kept else pytest.raises(LayoutRejectedError):
                await ask(model, late="Late")
            assert (await model.takes_late_system(), model.context_window) == (False, 2048)
    assert paths == ["/props", "/apply-template", *["/v1/chat/completions"] * 2 * kept]


async def test_llama_cpp_is_asked_again_if_it_was_still_loading():
    loading = True

    async def engine(request):
        if loading:
            return web.json_response({"error": {"message": "Loading model"}}, status=503)
        size = {"default_generation_settings": {"n_ctx": 2048}}
        return web.json_response({"prompt": await request.text(), **size})

    async with serving(engine) as url:
        model = ChatModel("m", base_url=url)
        await model.prepare()
        with pytest.raises(ModelUnavailableError):
            await ask(model)
        loading = False
        await model.prepare()
        assert model.context_window == 2048


@pytest.mark.parametrize(
    "body", ["[]", "{", "null", '{"default_generation_settings": {"n_ctx": []}}']
)
async def test_asking_another_server_fails_nothing(body):
    async def other(request):
        return web.Response(text=body, content_type="application/json")

    async with serving(other) as url:
        model = ChatModel("m", base_url=url)
        await model.prepare()
        assert (await model.takes_late_system(), model.context_window) == (False, None)


def test_cost(monkeypatch):
    million = Usage(1_000_000, 1_000_000)
    assert cost_of("openai-chat:gpt-4o-mini", million) == pytest.approx(0.75)
    assert cost_of("openai:gpt-4o-mini", Usage(1_000_000, 0, 1_000_000)) == pytest.approx(0.075)
    assert all(cost_of(name, million) for name in DEFAULTS.values() if "auto" not in name)
    for unknown in ("openai:nothing-known", "ollama:gpt-4o-mini", "local", "custom"):
        assert cost_of(unknown, million) is None
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert cost_of("openai:gpt-4o-mini", million) is None


def test_context_windows_agree_with_the_price_list():
    from genai_prices.data_snapshot import get_snapshot

    listed = next(p.models for p in get_snapshot().providers if p.id == "anthropic")
    windows = {m.id: m.context_window for m in listed if m.context_window}
    assert len(windows) > 20
    assert {name: resolve_model(f"anthropic:{name}").context_window for name in windows} == windows
