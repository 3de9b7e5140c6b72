"""Providers and the embedded engine, behind one small protocol."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cuecard.models.base import Model, ModelSettings, Reply, Request
from cuecard.models.names import ADAPTERS, resolve_model

if TYPE_CHECKING:
    from cuecard.models.anthropic import AnthropicModel
    from cuecard.models.chat import ChatModel, OllamaModel, OpenRouterModel
    from cuecard.models.gemini import GeminiModel
    from cuecard.models.profiles import Profile, set_profile
    from cuecard.models.responses import ResponsesModel

__all__ = [
    "AnthropicModel",
    "ChatModel",
    "GeminiModel",
    "Model",
    "ModelSettings",
    "OllamaModel",
    "OpenRouterModel",
    "Profile",
    "Reply",
    "Request",
    "ResponsesModel",
    "resolve_model",
    "set_profile",
]
_HOMES = {"Profile": "profiles", "set_profile": "profiles", **dict(ADAPTERS.values())}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
