"""`LocalModel`: starts the engine, and picks the way that suits the model's chat template."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from cuecard.core.events import Event
from cuecard.core.messages import ToolSpec
from cuecard.models.base import Model, Reply, Request
from cuecard.models.local import catalog, constrained, engine, menu
from cuecard.models.local.client import EngineClient

DEFAULTS: dict[str, Any] = {"max_tokens": 4096}
# As on its model card. At the engine's 0.8 it can deny having the result that it has just read.
FALLBACK_DEFAULTS = DEFAULTS | {"temperature": 0.2}
TINY_DEFAULTS: dict[str, Any] = {"max_tokens": 512, "temperature": 0.3}
TINY_EXTRA = {"repeat_penalty": 1.1}


class LocalModel(Model):
    """`spec` is empty for the default model, or `REPO`, `REPO:FILE_OR_QUANT` or a `.gguf` path."""

    def __init__(self, spec: str = "") -> None:
        self.name = f"local:{spec}" if spec else "local"
        self._spec = os.path.abspath(os.path.expanduser(spec)) if catalog.is_file(spec) else spec
        self._client: EngineClient | None = None

    def __repr__(self) -> str:
        return f"LocalModel({self._spec!r})"

    async def prepare(self) -> None:
        await self._connect()

    async def takes_late_system(self) -> bool:
        """Only where benchmarks/local_placement.py has shown it to be the better place."""
        return (await self._connect()).serving.repo == catalog.FALLBACK_REPO

    def describe_tools(self, tools: Sequence[ToolSpec], schema: dict[str, Any] | None) -> str:
        parts = []
        if tools and not self._takes_tools():
            parts = [menu.describe(tools)]
        if schema:  # the engine enforces a schema, but does not show it to the model
            parts.append(menu.answer_format(schema))
        return "\n\n".join(filter(None, parts))

    async def stream(self, request: Request) -> AsyncGenerator[str | Event | Reply, None]:
        client = await self._connect()
        request = _with_defaults(request, client.serving)
        first = Reply()
        if not client.serving.takes_tools:
            decision = constrained.Decision(client, request)
            first = await decision.make()
            if decision.lacking and not (first.calls or request.output_schema):
                # Told to ask for them, SmolLM2 refuses to help or repeats the order.
                names = " and the ".join(decision.lacking).replace("_", " ")
                yield f"Please tell me the {names}."
                yield first
                return
            request = constrained.without_tools(request)
        elif request.output_schema and request.offered:
            # A schema's grammar leaves no room for a call, so the tools get their chance first.
            pieces = [piece async for piece in client.stream(replace(request, output_schema=None))]
            first = next(piece for piece in pieces if isinstance(piece, Reply))
            request = replace(request, tools=())
        if first.calls:
            yield first
            return
        async with aclosing(client.stream(request)) as answer:
            async for piece in answer:
                if isinstance(piece, Reply):
                    piece = replace(piece, usage=piece.usage + first.usage)
                yield piece

    async def _connect(self) -> EngineClient:
        serving = await engine.start(self._spec)
        if self._client is None or self._client.serving is not serving:
            self._client = EngineClient(self.name, serving)
            self.context_window = serving.context_window
        return self._client

    def _takes_tools(self) -> bool:
        """Under `explain` nothing is loaded, so the answer is the one from the last run."""
        if self._client:
            return self._client.serving.takes_tools
        if (weights := catalog.recall(self._spec)) and weights.takes_tools is not None:
            return weights.takes_tools
        return self._spec.partition(":")[0] in ("", catalog.DEFAULT_REPO)


def _with_defaults(request: Request, serving: engine.Serving) -> Request:
    given, is_tiny = request.settings, serving.is_tiny
    defaults = FALLBACK_DEFAULTS if serving.repo == catalog.FALLBACK_REPO else DEFAULTS
    defaults = TINY_DEFAULTS if is_tiny else defaults
    unset = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    extra = TINY_EXTRA | given.extra if is_tiny else given.extra
    return replace(request, settings=replace(given, extra=extra, **unset))
