"""Who serves a model: the address, the proof of identity, and how requests are wrapped."""

from cuecard.models.providers.azure import Azure
from cuecard.models.providers.base import Provider
from cuecard.models.providers.bedrock import Bedrock
from cuecard.models.providers.keyed import (
    XAI,
    Anthropic,
    DeepSeek,
    Gemini,
    Groq,
    Mistral,
    Ollama,
    OpenAI,
    OpenAIChat,
    OpenRouter,
)
from cuecard.models.providers.vertex import Vertex

__all__ = [
    "KEY_VARIABLES",
    "PROVIDERS",
    "XAI",
    "Anthropic",
    "Azure",
    "Bedrock",
    "DeepSeek",
    "Gemini",
    "Groq",
    "Mistral",
    "Ollama",
    "OpenAI",
    "OpenAIChat",
    "OpenRouter",
    "Provider",
    "Vertex",
]

_MAKERS = (OpenAI, OpenAIChat, Anthropic, Gemini, DeepSeek, Mistral, XAI)
_HOSTS = (Azure, Bedrock, Vertex, Groq, OpenRouter, Ollama)
PROVIDERS: dict[str, type[Provider]] = {kind.prefix: kind for kind in (*_MAKERS, *_HOSTS)}
KEY_VARIABLES = frozenset(name for kind in PROVIDERS.values() for name in kind.key_variables)
