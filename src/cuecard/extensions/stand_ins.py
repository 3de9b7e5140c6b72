"""Functions in place of models and tools. `run(call_model=..., call_tool=...)` adds this."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from cuecard.core.messages import ToolSpec
from cuecard.extensions.base import CallModel, CallTool, Extension, ModelCall, ModelStream
from cuecard.models.base import Model, Request
from cuecard.tools.base import Arguments, Tool, ToolContext

ModelStandIn = Callable[[Model, Request], ModelStream]


class WrapperModel(Model):
    """Is laid out for and named like another model. Override `stream` to see its final request."""

    def __init__(self, inner: Model) -> None:
        self.inner, self.name, self.is_local_script = inner, inner.name, inner.is_local_script
        self.context_window = inner.context_window

    def stream(self, request: Request) -> ModelStream:
        return self.inner.stream(request)

    async def prepare(self) -> None:
        await self.inner.prepare()

    async def takes_late_system(self) -> bool:
        return await self.inner.takes_late_system()

    def describe_tools(self, tools: Sequence[ToolSpec], schema: dict[str, Any] | None) -> str:
        return self.inner.describe_tools(tools, schema)


class _StoodInFor(WrapperModel):
    def __init__(self, inner: Model, stand_in: ModelStandIn) -> None:
        super().__init__(inner)
        self._stand_in = stand_in

    def stream(self, request: Request) -> ModelStream:
        return self._stand_in(self.inner, request)


class StandIns(Extension):
    def __init__(self, call_model: ModelStandIn | None, call_tool: CallTool | None) -> None:
        self._call_model, self._call_tool = call_model, call_tool

    def wrap_model(self, ctx: ToolContext, call: ModelCall, proceed: CallModel) -> ModelStream:
        if self._call_model:
            call = replace(call, model=_StoodInFor(call.model, self._call_model))
        return proceed(call)

    async def wrap_tool(
        self, ctx: ToolContext, tool: Tool, arguments: Arguments, proceed: CallTool
    ) -> Any:
        return await (self._call_tool or proceed)(tool, arguments, ctx)
