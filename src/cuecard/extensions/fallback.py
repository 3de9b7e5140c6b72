"""Another model, for when an agent's own is down. `Agent(fallback_model=...)` adds this."""

from contextlib import aclosing
from functools import cached_property

from msgspec.structs import replace

from cuecard.core.errors import ModelUnavailableError, QuotaError
from cuecard.core.events import NoticeEvent
from cuecard.extensions.base import CallModel, Extension, ModelCall, ModelStream
from cuecard.models import resolve_model
from cuecard.models.base import Model
from cuecard.tools.base import ToolContext


class Fallback(Extension):
    """Takes over for the rest of a turn, once the retries are used up. Several make a chain."""

    def __init__(self, model: str | Model) -> None:
        self._given = model

    @cached_property
    def model(self) -> Model:
        return self._given if isinstance(self._given, Model) else resolve_model(self._given)

    async def wrap_model(
        self, ctx: ToolContext, call: ModelCall, proceed: CallModel
    ) -> ModelStream:
        failed, has_spoken = ctx.stored("failed models", list[str], lasts="turn"), False
        if call.model.name not in failed:
            try:
                async with aclosing(proceed(call)) as stream:
                    async for piece in stream:
                        has_spoken = has_spoken or isinstance(piece, str)
                        yield piece
                return
            except (ModelUnavailableError, QuotaError) as error:
                if has_spoken or call.model is self.model:
                    raise
                failed.append(call.model.name)
                text = f"{self.model.name} takes over from {call.model.name}: {error.storable}"
                yield NoticeEvent(ctx.agent_name, "fallback", text)
        async with aclosing(proceed(replace(call, model=self.model))) as stream:
            async for piece in stream:
                yield piece
