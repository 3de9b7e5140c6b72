"""Providers and the embedded engine, behind one small protocol."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names
from cuecard.models.base import Model, ModelSettings, Reply, Request
from cuecard.models.names import resolve_model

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
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "anthropic": "AnthropicModel",
            "chat": "ChatModel OllamaModel OpenRouterModel",
            "gemini": "GeminiModel",
            "profiles": "Profile set_profile",
            "responses": "ResponsesModel",
        },
    )
