"""What each model can do, as a table that users can add to."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.models.providers import PROVIDERS, Provider


class Profile(Struct, frozen=True, kw_only=True):
    """A model's quirks. The defaults are what is safe for a model that we know nothing of."""

    late_system: bool | None = None  # obeys a system message after the history; None: unknown
    context_window: int | None = None
    max_tokens: int = 8192  # for an API that demands a limit, when the settings give none
    sampling: bool = True  # takes `temperature` and `top_p`
    stop_sequences: bool = True
    efforts: tuple[str, ...] = ()  # the values of `reasoning` that it takes, least first; (): any
    breakpoints: bool = False  # takes marks that say what to cache
    cache_key: bool = False  # takes `prompt_cache_key`
    allowed_tools: bool = False  # a tool can be withheld while the list of tools stays the same
    forced_tools: bool = True  # can be made to call a tool
    web_search: bool = False  # its provider can search the web for it
    images: bool = True
    pdfs: bool = True
    media_urls: bool = True  # its provider fetches an image or a PDF from an address
    result_media: bool = False  # a tool's result can hold them; or else a user message follows
    strict_schema: bool = False  # OpenAI and Claude: enforces an answer's schema, and is shown it
    schema_with_tools: bool = False  # Chat and Gemini: can call tools while held to a schema
    json_schema: bool = True  # Chat: takes an answer's schema, and not only a demand for JSON
    bound_thinking: bool = True  # Claude: thinking is valid only after the very same prefix
    thinking: Literal["effort", "budget"] = "effort"  # Claude and Gemini: how to ask for it
    reasons: bool = False  # Responses: reasons unasked, so there is reasoning to send back
    summaries: bool = True  # can be asked to show its reasoning
    # How reasoning can come in its text: between tags, or with only the closing one.
    think_tags: Literal["never", "both", "closing"] = "both"
    reasoning_field: str | None = None  # Chat: where reasoning goes back; None: where it came
    signed_calls: bool = False  # Chat: a call goes back with Gemini's signature
    short_ids: bool = False  # Chat: a call's id is nine letters or digits
    alternating: bool = True  # Chat: user and assistant must take turns, the user first
    plain_keys: bool = False  # a parameter's name must be ASCII letters, digits, `_`, `.` and `-`
    stream_usage: bool = True  # Chat: takes `stream_options`
    max_tokens_field: str = "max_tokens"  # Chat
    tools_stop_reasoning: bool = False  # Chat: takes tools only with reasoning off

    def nearest_effort(self, wanted: str) -> str:
        """The least effort that it takes from `wanted` up, or else its greatest."""
        if not self.efforts or wanted not in EFFORTS:
            return wanted
        enough = EFFORTS[EFFORTS.index(wanted) :]
        return next((effort for effort in self.efforts if effort in enough), self.efforts[-1])


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NO_REASONING = ("none",)
_LOW_TO_HIGH, _LOW_TO_XHIGH, _LOW_UP = EFFORTS[2:5], EFFORTS[2:6], EFFORTS[2:]

_O = "o[34] o[34]-*"
_GPT = f"gpt-4[o.]* gpt-[56]* {_O}"
_GPT_5_6 = "gpt-5.[6-9]* gpt-6*"
_GPT_ALWAYS_THINKS = "gpt-6*-astra* gpt-6.[1-9]-sol*"
_CLAUDE_5 = "claude-*[a-z]-5*"
_CLAUDE_4_5, _CLAUDE_4_6, _CLAUDE_4_7 = (f"claude-*-4-[{n}-9]* {_CLAUDE_5}" for n in (5, 6, 7))
_CLAUDE_5_5 = "claude-opus-5-[5-9]* claude-sonnet-5-[5-9]*"
_FABLE = "claude-fable-5* claude-mythos-5*"
_GEMINI_3 = "gemini-[34]* gemini-*-latest"
_AT_OPENAI = "openai/* openai-chat/* azure/*"

# Each row is (hosts, models, quirks). A host is PROVIDER/API, and a model is its `plain_name`.
# Every row that matches applies, later rows over earlier ones.
_Row = tuple[str, str, dict[str, Any]]
_MODELS: list[_Row] = [
    ("*", f"{_GPT} claude-*", {"think_tags": "never"}),
    ("*", "gpt-4o* gpt-4-turbo*", {"context_window": 128_000}),
    ("*", "gpt-4.1*", {"context_window": 1_047_576}),
    ("*", "gpt-3.5* gpt-4*", {"efforts": NO_REASONING}),
    ("*", "gpt-3.5* o3-mini* gpt-oss*", {"images": False, "pdfs": False}),
    ("*", _O, {"context_window": 200_000, "reasons": True}),
    ("*", _O, {"efforts": _LOW_TO_HIGH, "sampling": False}),
    ("*", "gpt-[56]*", {"context_window": 272_000, "reasons": True}),
    ("*", "gpt-5 gpt-5-*", {"efforts": EFFORTS[1:5]}),
    ("*", "gpt-5.* gpt-6*", {"efforts": ("none", *_LOW_TO_XHIGH)}),
    ("*", "gpt-5.1 gpt-5.1-*", {"efforts": ("none", *_LOW_TO_HIGH)}),
    ("*", "gpt-5-pro*", {"efforts": ("high",)}),
    ("*", "gpt-5.[2-5]-pro*", {"efforts": EFFORTS[3:6]}),
    ("*", "gpt-5*-chat*", {"context_window": 128_000, "reasons": False}),
    ("*", _GPT_5_6, {"context_window": 922_000}),
    ("*", _GPT_ALWAYS_THINKS, {"efforts": _LOW_TO_XHIGH, "sampling": False}),
    ("*", "gpt-oss*", {"efforts": _LOW_TO_HIGH}),
    ("*", "claude-*", {"context_window": 200_000}),
    ("*", _CLAUDE_4_5, {"max_tokens": 32_000}),
    ("*", _CLAUDE_4_6, {"context_window": 1_000_000, "efforts": ("none", *_LOW_UP)}),
    ("*", "claude-*-4-6*", {"efforts": ("none", *_LOW_TO_HIGH, "max")}),
    ("*", _CLAUDE_4_7, {"sampling": False}),
    ("*", "claude-*[a-z]-4* claude-*[a-z]-5", {"bound_thinking": False}),
    ("*", "claude-3* claude-*[a-z]-4 claude-*[a-z]-4-[0125]*", {"thinking": "budget"}),
    ("*", f"{_CLAUDE_5_5} {_FABLE}", {"efforts": _LOW_UP}),
    ("*", f"{_CLAUDE_5_5} claude-[fm]*-5-[1-9]*", {"forced_tools": False}),
    ("*", "gemini-*", {"context_window": 1_000_000, "efforts": EFFORTS[1:5]}),
    ("*", "gemini-2*", {"thinking": "budget"}),
    ("*", "gemini-3.[7-9]* gemini-3*-pro* gemini-*-latest gemini-4*", {"efforts": _LOW_TO_HIGH}),
    ("*", "gemini-4-hydrogen* gemini-4-neon*", {"efforts": _LOW_TO_XHIGH}),
    ("*", "gemma-4*", {"efforts": ("minimal", "high")}),
    ("*", "grok-*", {"stop_sequences": False}),
    ("*", "grok-4.[5-7]*", {"efforts": _LOW_TO_HIGH}),
    ("*", "*stral* mixtral* pixtral*", {"short_ids": True}),
    # Their chat templates write the opening tag, so the model's own text begins inside it.
    ("*/chat", "deepseek-r1* qwq* qwen3*-thinking* qwen3.[5-9]*", {"think_tags": "closing"}),
    ("*/chat", "minimax-m2* glm-4.7* glm-5* kimi-k2.5* olmo-3*-think*", {"think_tags": "closing"}),
    ("*", "claude-* gemini-*", {"plain_keys": True}),
]
_HOSTS: list[_Row] = [
    (f"{_AT_OPENAI} openrouter/*", _GPT, {"strict_schema": True, "schema_with_tools": True}),
    (f"{_AT_OPENAI} openrouter/*", _GPT, {"alternating": False}),
    (_AT_OPENAI, _GPT, {"cache_key": True, "allowed_tools": True}),
    (_AT_OPENAI, _GPT, {"max_tokens_field": "max_completion_tokens"}),
    (f"{_AT_OPENAI} openrouter/*", _GPT_5_6, {"breakpoints": True}),
    ("*/responses", _GPT_5_6, {"efforts": ("none", *_LOW_UP)}),
    ("*/responses", _GPT_ALWAYS_THINKS, {"efforts": _LOW_UP}),
    ("*/responses */anthropic", "*", {"result_media": True}),
    ("*/responses */anthropic */gemini openrouter/*", "*", {"web_search": True}),
    ("*/chat", "gpt-*-search*", {"web_search": True}),
    ("openai-chat/* azure/chat", "gpt-5.[4-9]* gpt-6*", {"tools_stop_reasoning": True}),
    ("*", f"{_GPT_ALWAYS_THINKS} gpt-*-pro*", {"tools_stop_reasoning": False}),
    ("*/anthropic */gemini */converse", "*", {"plain_keys": True}),
    ("*/anthropic", "*", {"breakpoints": True}),
    ("*/anthropic", _CLAUDE_4_5, {"strict_schema": True}),
    ("openrouter/*", "claude-*", {"breakpoints": True}),
    ("*/gemini", _GEMINI_3, {"allowed_tools": True, "schema_with_tools": True}),
    ("*/gemini", _GEMINI_3, {"result_media": True}),
    ("openai-chat/* vertex/chat", _GEMINI_3, {"signed_calls": True}),
    ("vertex/anthropic bedrock/* ollama/*", "*", {"media_urls": False}),
    ("bedrock/*", "*", {"web_search": False}),
    ("bedrock/*", "claude-fable-5*", {"strict_schema": False}),
    ("bedrock/converse", "nova-*", {"result_media": True}),
    ("ollama/*", "*", {"forced_tools": False, "think_tags": "both", "context_window": None}),
    ("ollama/* groq/* deepseek/* xai/chat", "*", {"pdfs": False}),
    ("groq/*", "*", {"reasoning_field": "reasoning"}),
    ("mistral/*", "*", {"short_ids": True, "stream_usage": False, "reasoning_field": ""}),
    ("deepseek/*", "*", {"json_schema": False, "reasoning_field": "reasoning_content"}),
    ("deepseek/*", "deepseek-chat deepseek-reasoner", {"images": False}),
    ("deepseek/*", "deepseek-reasoner deepseek-v4* deepseek-flash", {"forced_tools": False}),
]
# A row that says True cites evidence that the model obeys. That a server takes the message is none.
_LATE: list[_Row] = [
    # False is for a message that would be refused, dropped, ignored or moved to the front.
    ("*/gemini */converse ollama/*", "*", {"late_system": False}),
    ("*", "gpt-oss* gemini-*", {"late_system": False}),
    ("*/chat", "claude-*", {"late_system": False}),
    ("*", "claude-3* claude-*[a-z]-4* claude-sonnet-5 claude-sonnet-5-2*", {"late_system": False}),
    # Pydantic AI 2.85 records live runs, after a tool's result too: GPT-4.1 mini and GPT-6.1 Terra
    # at OpenAI, GPT-6 Luna on Azure, and GPT-4o to GPT-6.1 and o3 through OpenRouter.
    (f"{_AT_OPENAI} openrouter/*", "gpt-4[o.]* gpt-5* o3 o3-*", {"late_system": True}),
    (f"{_AT_OPENAI} openrouter/*", "gpt-6 gpt-6-* gpt-6.1*", {"late_system": True}),
    # In the same runs, GPT-6.1 Sol forgot the message once it had called a tool.
    (f"{_AT_OPENAI} openrouter/*", "gpt-6.1-sol*", {"late_system": None}),
    # Anthropic documents the feature for these, and Opus 5 and 5.5 obeyed in those runs. Sonnet 5.6
    # obeyed in 6 of 6, Sonnet 5 and 5.5 in none, and Haiku 5.5 in 12 of 64 after a tool's result.
    (
        "*/anthropic",
        f"claude-opus-4-8* claude-opus-5* {_FABLE} claude-sonnet-5-6*",
        {"late_system": True, "allowed_tools": True},
    ),
]
PROFILES: list[tuple[str, dict[str, Any]]] = []  # from `set_profile`


def set_profile(pattern: str, **quirks: Any) -> None:
    """Override fields of `Profile` for the models made from now on that fit the glob.

    It is held against the full name, and against the model's own name whoever hosts it.
    """
    for name in quirks.keys() - Profile.__struct_fields__:
        hint = did_you_mean(name, Profile.__struct_fields__)
        raise ConfigError(f"A model profile has no field '{name}'.{hint}")
    try:
        checked = convert(asdict(Profile()) | quirks, Profile)
    except ValidationError as error:
        raise ConfigError(f"The profile for '{pattern}' cannot be used: {error}.") from None
    PROFILES.append((pattern.lower(), {name: getattr(checked, name) for name in quirks}))


def profile_for(name: str, api: str = "") -> Profile:
    """The profile of PROVIDER:NAME, in the provider's usual format unless `api` is another."""
    prefix, _, model_id = name.lower().partition(":")
    host = f"{prefix}/{api or PROVIDERS.get(prefix, Provider).api_for(model_id)}"
    model = plain_name(model_id)
    quirks = dict(_known(host, model))
    for pattern, row in PROFILES:
        if _fits(name.lower(), pattern) or _fits(model, pattern):
            quirks |= row
    return Profile(**quirks)


@lru_cache
def _known(host: str, model: str) -> dict[str, Any]:
    quirks: dict[str, Any] = {}
    for hosts, models, row in (*_MODELS, *_HOSTS, *_LATE):
        if _fits(host, hosts) and _fits(model, models):
            quirks |= row
    return quirks


def plain_name(model_id: str) -> str:
    """What its maker calls a model: `us.anthropic.claude-haiku-4-5-v1:0` is `claude-haiku-4-5`."""
    name = model_id.lower().rpartition("/")[2].removeprefix("ft:")
    name = re.sub(r"^([a-z-]+\.)+(?=[a-z])", "", name)  # Bedrock's region and maker
    if name.startswith("claude"):
        return re.sub(r"(-v\d+)?([:@].*)?$", "", name).replace(".", "-")
    return name


def _fits(name: str, patterns: str) -> bool:
    # A glob is compiled only if its first letters fit: that saves 4 ms of each start.
    return any(
        name.startswith(re.split(r"[*?\[]", pattern)[0]) and fnmatchcase(name, pattern)
        for pattern in patterns.split()
    )
