"""Providers and the embedded engine, behind one small protocol."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names
from cuecard.models.base import Model, ModelSettings, Reply, Request
from cuecard.models.names import resolve_model

if TYPE_CHECKING:
    from cuecard.models.anthropic import AnthropicModel
    from cuecard.models.chat import ChatModel, OpenRouterModel
    from cuecard.models.converse import ConverseModel
    from cuecard.models.gemini import GeminiModel
    from cuecard.models.ollama import OllamaModel
    from cuecard.models.profiles import Profile, profile_for, set_profile
    from cuecard.models.responses import ResponsesModel

__all__ = [
    "AnthropicModel",
    "ChatModel",
    "ConverseModel",
    "GeminiModel",
    "Model",
    "ModelSettings",
    "OllamaModel",
    "OpenRouterModel",
    "Profile",
    "Reply",
    "Request",
    "ResponsesModel",
    "profile_for",
    "resolve_model",
    "set_profile",
]
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "anthropic": "AnthropicModel",
            "chat": "ChatModel OpenRouterModel",
            "converse": "ConverseModel",
            "gemini": "GeminiModel",
            "ollama": "OllamaModel",
            "profiles": "Profile profile_for set_profile",
            "responses": "ResponsesModel",
        },
    )
