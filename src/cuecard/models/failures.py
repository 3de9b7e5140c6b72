"""From a provider's error, in a response or inside a stream, to the right `ModelError`."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from cuecard.core.errors import (
    ContentRefusedError,
    ContextOverflowError,
    LayoutRejectedError,
    ModelError,
    ModelUnavailableError,
    QuotaError,
    RateLimitError,
)
from cuecard.core.messages import ToolCall
from cuecard.models.wire import json_text, new_id

# Patterns stay text, for `re` to compile at the first failure and not at every start.
_OVERFLOW = (
    r"context_length_exceeded|prompt is too long|input token count|maximum context length"
    r"|exceed_context_size|exceeds? (the )?(available )?context|context size has been exceeded"
    r"|request_too_large|maximum model length|exceeded max context|input is too long"
    r"|number of tokens allowed|reduce the length of the messages|maximum prompt length"
    r"|too large for model with"
)
_QUOTA = (
    r"insufficient_quota|billing_error|billing_hard_limit|credit.balance|credits are depleted"
    r"|perday|per-day|usage.limit|spend.limit|limit: 0\b"
)
_TEMPLATE = r"jinja|template|raise_exception|must alternate|at the beginning"
_LAYOUT = rf"\b(system|developer|roles?|clear_at|anthropic-beta|last message)\b|{_TEMPLATE}"
_QUIRKS = {  # fields of a profile, and the words of a server that refuses them
    "cache_key": r"prompt_cache_key",
    "breakpoints": r"prompt_cache_(options|breakpoint)|cache_control",
    "allowed_tools": r"allowed_?(tools|function)|tool.(choice|removal|changes)|role .system",
    "forced_tools": r"tool_?choice|forc\w+ (tool|function)",
    "json_schema": r"response.format.{0,60}(unavailable|not support|must be)"
    r"|not support.{0,40}(response.format|json_schema)",
    "stream_usage": r"stream_options|include_usage",
    "summaries": r"reasoning.summar|thinking.{0,12}display|include_?thoughts",
    "images": r"not a multi-?modal|support\w* (image input|vision)|image input is not supported"
    r"|image_url is only supported|unknown variant .image_url",
    "sampling": r"(temperature|top_p)\b.{0,60}(not support|deprecated|may only|cannot both)",
}
_REASONING = (
    r"signature|encrypted.content|thinking.{0,3} block|of type .reasoning|item .{0,14}rs_"
    r"|reasoning_?(content|details)|'reasoning.{0,3} is unsupported"
)
_FILTER = (
    r"content_filter|content_policy|invalid_prompt|moderation|content (filter|management|exists)"
    r"|data_inspection|inappropriate content|usage (polic|guideline)|prohibited_content"
)
_MEDIA = (
    r"image|\bpdf|document|\bfile\b|file_(data|url|uri)|\bmedia|mime|base64|inline_?data|vision"
    r"|multi-?modal|content\W*\]\W*type|content.{0,20}must be a string|(download|fetch)"
)
_SCHEMA = r"schema|\btools\W+\d|function_?declarations"  # these may hold any of the words above
_STATUSES = {  # an error inside a stream has a name in place of a status
    401: r"authentication|permission|invalid_api_key",
    402: r"insufficient_quota|billing",
    404: r"not_found",
    400: r"invalid|validation|content_filter|content_policy",
    429: r"rate_limit|too_many_requests|resource_exhausted|throttling",
}
_ADVICE = {
    401: "Check the API key.",
    403: "Check that these credentials may use this model.",
    404: "Check the model's name and the base address.",
}


class Rejection(Exception):
    """A provider said no. `error` is its own account: any JSON value, or plain text."""

    def __init__(self, error: Any, status: int = 0, headers: Mapping[str, str] | None = None):
        with suppress(ValueError, TypeError, RecursionError):
            error = msgspec.json.decode(error)
        if isinstance(error, list) and error:
            error = error[0]
        if isinstance(error, dict):
            error = error.get("error") or error
        if isinstance(error, bytes):
            error = error.decode(errors="replace")
        self.fields: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
        self.text = str(self.fields)[:20_000].lower()
        self.headers = headers or {}
        self.status = status or self._status()

    def _status(self) -> int:
        if re.fullmatch(r"[45][0-9][0-9]", code := str(self.fields.get("code"))):
            return int(code)
        names = " ".join(str(self.fields.get(key)) for key in ("code", "type", "status")).lower()
        return next((code for code, name in _STATUSES.items() if re.search(name, names)), 500)

    def _says(self, pattern: str) -> bool:
        return re.search(pattern, self.text) is not None

    @property
    def blames_reasoning(self) -> bool:
        return self.status == 400 and self._says(_REASONING)

    @property
    def blamed_quirks(self) -> list[str]:
        named = [quirk for quirk, words in _QUIRKS.items() if self._says(words)]
        return named if self.status in (400, 422) else []

    @property
    def wants_completion_tokens(self) -> bool:
        return self.status == 400 and self._says(r"use .{1,2}max_completion_tokens")

    @property
    def garbled_call(self) -> ToolCall | None:
        """Groq fails the request when a call does not fit its tool, and quotes the call."""
        if self.fields.get("code") != "tool_use_failed":
            return None
        written = str(self.fields.get("failed_generation"))
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            call = msgspec.json.decode(written)
            given = call["arguments"] if "arguments" in call else call["parameters"]
            text = given if isinstance(given, str) else json_text(given)
            return ToolCall(new_id(), str(call["name"]), text)
        if found := re.match(r"\s*<function=([\w.-]+)[=>\s]*", written):
            text = written[found.end() :].partition("</function")[0].rstrip("> \n")
            return ToolCall(new_id(), found[1], text)
        return None

    def to_error(self, late: bool, media: bool = False) -> ModelError:
        """The request had a system message after its history if `late`, and files if `media`."""
        status, said = self.status, self._message()
        if 300 <= status < 400:
            return ModelError(
                f"the server redirects (HTTP {status}), and a key is never sent on. "
                "Give the final address as the base address."
            )
        if self.fields.get("code") in ("tool_use_failed", "json_validate_failed"):
            return ModelUnavailableError(said, 0)  # another try may come out right
        if status == 402 or (status < 500 and self._says(_QUOTA)):
            return QuotaError(f"{said} The account is out of credit or quota.")
        if media and self.blames_media:
            return ContentRefusedError(f"{said} An image or a PDF cannot be used.")
        if status == 413 or (status != 429 and self._says(_OVERFLOW)):
            return ContextOverflowError(f"{said} The request is too large for this model.")
        if status < 500 and self._says(_FILTER):
            return declined(said)
        broken_template = status == 500 and self._says(_TEMPLATE)
        if late and (broken_template or (status in (400, 422) and self._says(_LAYOUT))):
            return LayoutRejectedError(said)
        passing = status in (408, 409, 429) or (status >= 500 and not broken_template)
        if {"true": True, "false": False}.get(self.headers.get("x-should-retry", ""), passing):
            return (RateLimitError if status == 429 else ModelUnavailableError)(said, self._delay())
        return ModelError(f"{said} {_ADVICE.get(status, '')}".rstrip())

    @property
    def blames_media(self) -> bool:
        if self.status == 500:  # llama.cpp and Ollama
            return self._says(r"image input|(decode|load|process)\w* image|image: unknown format")
        if self.status == 404:  # OpenRouter, when no host takes it
            return self._says(r"support\w* (image|file|pdf)")
        is_other = self._says(_SCHEMA) or self._says(_OVERFLOW)
        return self.status in (400, 413, 415, 422) and self._says(_MEDIA) and not is_other

    def _message(self) -> str:
        said = str(self.fields.get("message") or self.fields.get("detail") or self.fields)
        with suppress(KeyError, TypeError):
            said += f": {self.fields['metadata']['raw']}"  # OpenRouter's upstream
        return f"{' '.join(said.split()).rstrip('.')} (HTTP {self.status})."

    def _delay(self) -> float | None:
        from email.utils import parsedate_to_datetime

        after = self.headers.get("retry-after", "")
        in_body = re.search(r"retrydelay': '([\d.]+)s", self.text)  # Gemini's
        given = [
            (self.headers.get("retry-after-ms"), 1000),
            (after, 1),
            (in_body and in_body[1], 1),
        ]
        for number, per_second in given:
            if number and re.fullmatch(r"\d{1,12}(\.\d+)?", number):
                return float(number) / per_second
        with suppress(ValueError, OverflowError):
            return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
        return None


def declined(reason: str) -> ContentRefusedError:
    return ContentRefusedError(
        f"the model or its content filter declined to answer: {reason.rstrip('.')}. "
        "Reword the request, or use another model."
    )
