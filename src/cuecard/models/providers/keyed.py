"""Providers that ask for no more than an API key."""

from collections.abc import Callable

from cuecard.models.providers.base import Provider
from cuecard.models.sse import LineParser
from cuecard.models.wire import Json


class OpenAI(Provider):
    prefix = "openai"
    api = "responses"
    default_url = "https://api.openai.com/v1"
    url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)


class OpenAIChat(OpenAI):
    """OpenAI through Chat Completions, and any server that imitates it."""

    prefix = "openai-chat"
    api = "chat"


class Anthropic(Provider):
    prefix = "anthropic"
    api = "anthropic"
    default_url = "https://api.anthropic.com"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY",)


class Gemini(Provider):
    prefix = "gemini"
    api = "gemini"
    default_url = "https://generativelanguage.googleapis.com"
    url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")


class OpenRouter(Provider):
    prefix = "openrouter"
    default_url = "https://openrouter.ai/api/v1"
    url_variable = "OPENROUTER_BASE_URL"
    key_variables = ("OPENROUTER_API_KEY",)

    def frame(self, api: str, body: Json, headers: dict[str, str]) -> None:
        super().frame(api, body, headers)
        if body.get("web_search_options") == {}:  # it has that field only for some models
            del body["web_search_options"]
            body["plugins"] = [*body.get("plugins", ()), {"id": "web"}]


class Groq(Provider):
    prefix = "groq"
    default_url = "https://api.groq.com/openai/v1"
    url_variable = "GROQ_BASE_URL"
    key_variables = ("GROQ_API_KEY",)

    def path(self, api: str, model_id: str) -> str:
        """Groq's own SDK reads the same variable, and wants it without a path."""
        return ("" if "/v1" in self.base_url else "/openai/v1") + super().path(api, model_id)


class DeepSeek(Provider):
    prefix = "deepseek"
    default_url = "https://api.deepseek.com"
    url_variable = "DEEPSEEK_BASE_URL"
    key_variables = ("DEEPSEEK_API_KEY",)


class Mistral(Provider):
    prefix = "mistral"
    default_url = "https://api.mistral.ai/v1"
    url_variable = "MISTRAL_BASE_URL"
    key_variables = ("MISTRAL_API_KEY",)

    def frame(self, api: str, body: Json, headers: dict[str, str]) -> None:
        if "seed" in body:
            body["random_seed"] = body.pop("seed")


class XAI(Provider):
    prefix = "xai"
    default_url = "https://api.x.ai/v1"
    url_variable = "XAI_BASE_URL"
    key_variables = ("XAI_API_KEY",)


class Ollama(Provider):
    prefix = "ollama"
    default_url = "http://127.0.0.1:11434/v1"
    url_variable = "OLLAMA_HOST"
    key_variables = ("OLLAMA_API_KEY",)
    needs_key = False

    def event_parser(self, content_type: str) -> Callable[[bytes], list[bytes]]:
        return LineParser().feed if "ndjson" in content_type else super().event_parser(content_type)

    def _url_from_environment(self) -> str:
        """Ollama lets its variable leave out the scheme, the port and the path."""
        url = super()._url_from_environment().rstrip("/").removesuffix("/v1")
        if "://" not in url:
            url = f"http://{url}" if ":" in url.rpartition("]")[2] else f"http://{url}:11434"
        return url.replace("//0.0.0.0", "//127.0.0.1").replace("//:", "//127.0.0.1:") + "/v1"
