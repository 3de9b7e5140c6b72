"""What each model can do, as a table that users can add to."""

from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict

from cuecard.core.errors import ConfigError, did_you_mean


class Profile(Struct, frozen=True, kw_only=True):
    """A model's quirks. The defaults are what is safe for a model that we know nothing of."""

    late_system: bool | None = None  # honours a system message after the history; None: unknown
    context_window: int | None = None
    max_tokens: int = 8192  # for an API that demands a limit, when the settings give none
    sampling: bool = True  # takes `temperature` and `top_p`
    efforts: tuple[str, ...] = ()  # the values of `reasoning` that it takes, least first; (): any
    breakpoints: bool = False  # takes marks that say what to cache
    cache_key: bool = False  # takes `prompt_cache_key`
    allowed_tools: bool = False  # a tool can be withheld while the list of tools stays the same
    strict_schema: bool = False  # OpenAI and Claude: enforces an answer's schema, and is shown it
    schema_with_tools: bool = False  # Chat and Gemini: can call tools while held to a schema
    bound_thinking: bool = True  # Claude: thinking is valid only after the very same prefix
    thinking: Literal["effort", "budget"] = "effort"  # Claude and Gemini: how to ask for it
    reasons: bool = False  # Responses: reasons unasked, so there is reasoning to send back
    alternating: bool = True  # Chat: user and assistant must take turns, the user first
    max_tokens_field: str = "max_tokens"  # Chat
    tools_stop_reasoning: bool = False  # Chat: takes tools only with reasoning off

    def nearest_effort(self, wanted: str) -> str:
        """The least effort that it takes from `wanted` up, or else its greatest."""
        if not self.efforts or wanted not in EFFORTS:
            return wanted
        enough = EFFORTS[EFFORTS.index(wanted) :]
        return next((effort for effort in self.efforts if effort in enough), self.efforts[-1])


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LOW_TO_HIGH, _LOW_UP = EFFORTS[2:5], EFFORTS[2:]
_ALWAYS_THINKS = {"efforts": _LOW_UP, "sampling": False}
_GPT = {"strict_schema": True, "schema_with_tools": True, "alternating": False}
_OPENAI = {"cache_key": True, "allowed_tools": True, "max_tokens_field": "max_completion_tokens"}
_SINCE_CLAUDE_4_5 = {"strict_schema": True, "max_tokens": 32_000}
_SINCE_CLAUDE_4_6 = {"context_window": 1_000_000, "efforts": ("none", *_LOW_UP)}
_LATE_CLAUDE = {"late_system": True, "allowed_tools": True}

# Every row with a pattern that matches the full name applies, later rows over earlier ones.
PROFILES: list[tuple[str, dict[str, Any]]] = [
    ("openai*:gpt-4[o.]* openai*:gpt-[56]* openai*:o[34] openai*:o[34]-*", _GPT | _OPENAI),
    ("openai*:gpt-4o* openai*:gpt-4-turbo*", {"context_window": 128_000}),
    ("openai*:gpt-4.1*", {"context_window": 1_047_576}),
    ("openai*:o[34] openai*:o[34]-*", {"context_window": 200_000, "reasons": True}),
    ("openai*:o[34] openai*:o[34]-*", {"efforts": _LOW_TO_HIGH, "sampling": False}),
    ("openai*:gpt-[56]*", {"context_window": 272_000, "reasons": True}),
    ("openai*:gpt-5 openai*:gpt-5-*", {"efforts": EFFORTS[1:5]}),
    ("openai*:gpt-5.* openai*:gpt-6*", {"efforts": ("none", *_LOW_UP)}),
    ("openai*:gpt-5*-chat*", {"context_window": 128_000, "reasons": False}),
    ("openai*:gpt-5.[6-9]* openai*:gpt-6*", {"context_window": 922_000, "breakpoints": True}),
    ("openai-chat:gpt-5.[6-9]* openai-chat:gpt-6*", {"tools_stop_reasoning": True}),
    ("*:gpt-6*-astra* *:gpt-6.[1-9]-sol*", _ALWAYS_THINKS | {"tools_stop_reasoning": False}),
    ("anthropic:* openrouter:anthropic/*", {"breakpoints": True}),
    ("anthropic:claude-* openrouter:anthropic/*", {"context_window": 200_000}),
    ("anthropic:claude-*-4-[5-9]* anthropic:claude-*[a-z]-5*", _SINCE_CLAUDE_4_5),
    ("anthropic:claude-*-4-[6-9]* anthropic:claude-*[a-z]-5*", _SINCE_CLAUDE_4_6),
    ("anthropic:claude-*-4-[7-9]* anthropic:claude-*[a-z]-5*", {"sampling": False}),
    ("anthropic:claude-*[a-z]-4* anthropic:claude-*[a-z]-5", {"bound_thinking": False}),
    ("anthropic:claude-*[a-z]-4-[0125]*", {"thinking": "budget"}),
    ("anthropic:claude-opus-5-[5-9]* anthropic:claude-sonnet-5-[5-9]*", _ALWAYS_THINKS),
    ("anthropic:claude-fable-5* anthropic:claude-mythos-5*", _ALWAYS_THINKS | _LATE_CLAUDE),
    ("anthropic:claude-opus-4-8* anthropic:claude-opus-5*", _LATE_CLAUDE),
    # Sonnet 5.5 and Haiku 5.5 accept one too, but can take it for the user's words or a tool's.
    ("anthropic:claude-sonnet-5-[6-9]*", _LATE_CLAUDE),
    ("gemini:*", {"efforts": EFFORTS[1:5]}),
    ("gemini:gemini-*", {"context_window": 1_000_000}),
    ("gemini:gemini-2*", {"thinking": "budget"}),
    ("gemini:gemini-[34]* gemini:*-latest", {"allowed_tools": True, "schema_with_tools": True}),
    ("gemini:gemini-3.[7-9]* gemini:gemini-3*-pro* gemini:*-latest", {"efforts": _LOW_TO_HIGH}),
    ("gemini:gemini-4*", {"efforts": _LOW_TO_HIGH}),
    ("gemini:gemini-4-hydrogen* gemini:gemini-4-neon*", {"efforts": EFFORTS[2:6]}),
    ("ollama:* openrouter:*", {"late_system": False}),
    # Pydantic AI measured that GPT-4o to GPT-6.1 and o3 obey one, also after a tool's result,
    ("open*[:/]gpt-4[o.]* open*[:/]gpt-5* open*[:/]o3 open*[:/]o3-*", {"late_system": True}),
    ("open*[:/]gpt-6 open*[:/]gpt-6-* open*[:/]gpt-6.1*", {"late_system": True}),
    # but that GPT-6.1 Sol forgot it once it had called a tool.
    ("open*[:/]gpt-6.1-sol*", {"late_system": False}),
    ("openrouter:openai/gpt-4[o.]* openrouter:openai/gpt-[56]*", _GPT),
    ("openrouter:openai/gpt-5.[6-9]* openrouter:openai/gpt-6*", {"breakpoints": True}),
]


def set_profile(pattern: str, **quirks: Any) -> None:
    """Override fields of `Profile` for models made from now on whose full name fits the glob."""
    for name in quirks.keys() - Profile.__struct_fields__:
        hint = did_you_mean(name, Profile.__struct_fields__)
        raise ConfigError(f"A model profile has no field '{name}'.{hint}")
    try:
        convert(asdict(Profile()) | quirks, Profile)
    except ValidationError as error:
        raise ConfigError(f"The profile for '{pattern}' cannot be used: {error}.") from None
    PROFILES.append((pattern.lower(), quirks))


def profile_for(name: str) -> Profile:
    quirks: dict[str, Any] = {}
    for patterns, row in PROFILES:
        if any(fnmatchcase(name.lower(), pattern) for pattern in patterns.split()):
            quirks |= row
    return Profile(**quirks)
