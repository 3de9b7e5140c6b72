"""OpenTelemetry GenAI spans, for programs that have set OpenTelemetry up. They hold no text."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from cuecard.extensions.base import CallModel, CallTool, Extension, ModelCall, ModelStream
from cuecard.models.base import Reply
from cuecard.tools.base import Arguments, Tool, ToolContext

_PROVIDERS = {"openai-chat": "openai", "gemini": "gcp.gemini"}


class Tracing(Extension):
    """The spans of one run. Parents are explicit, since the caller's code runs between events."""

    def __init__(self) -> None:
        self._turn: Context | None = None

    def wrap_turn(self, ctx: ToolContext) -> AbstractContextManager[object]:
        attributes = {"gen_ai.agent.name": ctx.agent_name, "gen_ai.conversation.id": ctx.session.id}
        return self._span("invoke_agent", ctx.agent_name, attributes)

    async def wrap_model(
        self, ctx: ToolContext, call: ModelCall, proceed: CallModel
    ) -> ModelStream:
        provider, _, model = call.model.name.partition(":")
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model or provider,
        }
        with self._span("chat", model or provider, attributes) as span:
            async with aclosing(proceed(call)) as stream:
                async for piece in stream:
                    if isinstance(piece, Reply):
                        span.set_attributes(_usage_of(piece))
                    yield piece

    async def wrap_tool(
        self, ctx: ToolContext, tool: Tool, arguments: Arguments, proceed: CallTool
    ) -> Any:
        attributes = {"gen_ai.tool.name": tool.name, "gen_ai.tool.call.id": ctx.call_id}
        with (
            self._span("execute_tool", tool.name, attributes) as span,
            # A tool has a task of its own, so its span can be the current one.
            trace.use_span(span, record_exception=False, set_status_on_exception=False),
        ):
            return await proceed(tool, arguments, ctx)

    @contextmanager
    def _span(
        self, operation: str, subject: str, attributes: dict[str, str]
    ) -> Iterator[trace.Span]:
        span = trace.get_tracer("cuecard").start_span(
            f"{operation} {subject}",
            self._turn,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
        )
        self._turn = self._turn or trace.set_span_in_context(span)
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.end()


def _usage_of(reply: Reply) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": reply.usage.input,
        "gen_ai.usage.output_tokens": reply.usage.output,
        "gen_ai.usage.cache_read.input_tokens": reply.usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write,
    }
