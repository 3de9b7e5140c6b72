"""OpenTelemetry GenAI spans, for programs that have set OpenTelemetry up. They hold no text."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from cuecard.core.messages import Usage

_NOTHING = nullcontext()


class Tracer:
    """The spans of one turn. Parents are explicit, since the caller's code runs between events."""

    def __init__(self) -> None:
        # A program that never imported OpenTelemetry has no exporter, and should not pay for it.
        self._api: Any = sys.modules.get("opentelemetry.trace")
        self._parent: Any = None

    def turn(self, agent: str, session_id: str) -> AbstractContextManager[Any]:
        attributes = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": session_id}
        return self._span("invoke_agent", agent, attributes) if self._api else _NOTHING

    def model(self, name: str) -> AbstractContextManager[Any]:
        if not self._api:
            return _NOTHING
        provider, _, model = name.partition(":")
        known = {"openai-chat": "openai", "gemini": "gcp.gemini"}
        attributes = {
            "gen_ai.provider.name": known.get(provider, provider),
            "gen_ai.request.model": model or name,
        }
        return self._span("chat", model or name, attributes)

    def tool(self, name: str, call_id: str) -> AbstractContextManager[Any]:
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        return self._span("execute_tool", name, attributes) if self._api else _NOTHING

    @contextmanager
    def _span(self, operation: str, subject: str, attributes: dict[str, str]) -> Iterator[Any]:
        api = self._api
        span = api.get_tracer("cuecard").start_span(
            f"{operation} {subject}",
            self._parent,
            api.SpanKind.CLIENT if operation == "chat" else api.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
        )
        self._parent = self._parent or api.set_span_in_context(span)
        # No event is emitted while a tool runs, so its span can be the current one.
        current = api.use_span(span, record_exception=False, set_status_on_exception=False)
        try:
            with current if operation == "execute_tool" else _NOTHING:
                yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(api.StatusCode.ERROR)
            raise
        finally:
            span.end()


def record_usage(span: Any, usage: Usage) -> None:
    if span:
        span.set_attributes(
            {
                "gen_ai.usage.input_tokens": usage.input,
                "gen_ai.usage.output_tokens": usage.output,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
            }
        )
