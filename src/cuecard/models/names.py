"""From a name such as `anthropic:claude-sonnet-5-6` to a model."""

import os
from importlib import import_module

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.models.base import Model

_FORMATS = {  # a module of this package and its class, imported only when it is needed
    "anthropic": "AnthropicModel",
    "chat": "ChatModel",
    "converse": "ConverseModel",
    "gemini": "GeminiModel",
    "ollama": "OllamaModel",
    "responses": "ResponsesModel",
}
DEFAULTS = {  # the first of these keys that is set chooses the model
    "OPENAI_API_KEY": "openai:gpt-6.1-sol",
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-6",
    "GEMINI_API_KEY": "gemini:gemini-flash-latest",
    "GOOGLE_API_KEY": "gemini:gemini-flash-latest",
    "OPENROUTER_API_KEY": "openrouter:openrouter/auto",
}
_OTHER_NAMES = {"google": "gemini", "claude": "anthropic", "aws": "bedrock", "grok": "xai"}
_MAKERS = {"openai": ("gpt-", "o1", "o3", "o4"), "anthropic": ("claude",), "gemini": ("gemini",)}


def resolve_model(model: str | Model | None) -> Model:
    """The model for a name, or for `None` the one that the environment chooses. Offline."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str | None):
        raise ConfigError(
            "A model is a name, such as 'openai:gpt-6.1-sol', or an instance of "
            f"cuecard.models.Model, not {type(model).__name__}."
        )
    name = (model or "").strip() or _default_name()
    prefix, _, rest = name.partition(":")
    prefix, rest = prefix.strip().lower(), rest.strip()
    if prefix == "local":
        from cuecard.models.local import LocalModel

        return LocalModel(rest)
    from cuecard.models.providers import PROVIDERS

    if not (provider := PROVIDERS.get(prefix)):
        known = [*PROVIDERS, "local"]
        raise ConfigError(
            f"Unknown model '{name}'.{_suggestion(name, known)} "
            f"Write PROVIDER:NAME, where the provider is one of {', '.join(known)}."
        )
    module = "ollama" if prefix == "ollama" else provider.api_for(rest)
    kind = getattr(import_module(f"cuecard.models.{module}"), _FORMATS[module])
    made: Model = kind(rest, provider=provider())
    return made


def _default_name() -> str:
    if name := os.environ.get("CUECARD_MODEL", "").strip():
        return name
    for variable, name in DEFAULTS.items():
        if os.environ.get(variable, "").strip():
            return name
    raise ConfigError(
        "No model is chosen and no API key is set. To run a small model on this machine with no "
        "key, use --model local (in Python, model='local'). Or set CUECARD_MODEL, or one of "
        f"{', '.join(DEFAULTS)}."
    )


def _suggestion(name: str, known: list[str]) -> str:
    if name.lower().endswith(".gguf"):
        return f" Did you mean 'local:{name}'?"
    bare = name.replace(":", "/").rpartition("/")[2]  # other libraries write PROVIDER/NAME
    for prefix, starts in _MAKERS.items():
        if bare.lower().startswith(starts) and ":" not in name:
            return f" Did you mean '{prefix}:{bare}'?"
    prefix, colon, rest = name.replace("/", ":", ":" not in name).partition(":")
    prefix = _OTHER_NAMES.get(prefix.lower(), prefix)
    return did_you_mean(prefix, known).replace("'?", f"{colon}{rest}'?")
