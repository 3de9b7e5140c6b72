"""From an agent and a caller's own history to the arguments of an official SDK."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, Unpack

from msgspec.structs import replace

from cuecard.core.messages import AssistantMessage
from cuecard.engine.adapters import Adapter, adapter_for
from cuecard.engine.calls import Memo, Options, checked, compose_call, place, team_for
from cuecard.engine.history import (
    HistoryReader,
    as_json,
    items_of,
    listed,
    tool_from,
    without_marks,
)
from cuecard.extensions.base import ModelCall
from cuecard.models.base import Model, ModelSettings
from cuecard.runtime.agent import AnyAgent, PathLike
from cuecard.runtime.completion import request_for


class PromptEngine:
    """Builds an agent's requests, for any number of conversations. You send them.

    engine = PromptEngine("support.md", model="anthropic:claude-sonnet-5-6")
    history, memo = [{"role": "user", "content": "Hello"}], {}
    reply = client.messages.create(**engine.request_sync(history, memo, state={"name": "Ada"}))
    """

    def __init__(self, agent: AnyAgent | PathLike, model: str | Model | None = None) -> None:
        self._team = team_for(agent, model)
        self._adapter_for = cache(adapter_for)  # each learns from all conversations what to mark
        self._readers = cache(HistoryReader)

    def request_sync(
        self,
        history: Iterable[Any],
        memo: dict[str, Any],
        *,
        tools: Sequence[Any] = (),
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """`request` for code that is not async."""
        from cuecard.runtime.blocking import run_blocking

        return run_blocking(self.request(history, memo, tools=tools, **options))

    async def request(
        self,
        history: Iterable[Any],
        memo: dict[str, Any],
        *,
        tools: Sequence[Any] = (),
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """The keyword arguments of the SDK's `create`, for the call that follows `history`.

        `memo` starts as an empty dict. The engine notes in it how each call was laid out, so keep
        it with the history. `history` and `tools` are in the SDK's form, and are not changed.
        """
        options, earlier = checked(options), Memo.read(memo)
        given = [{"role": "user", "content": history}] if isinstance(history, str) else history
        items = listed(given, "history")
        own_tools = [as_json(t, f"tools[{n}]") for n, t in enumerate(listed(tools or (), "tools"))]
        speaker = self._team[options.get("agent", self._team.root.name)]
        first = self._reader(self._adapter_for(speaker.model), speaker.settings, escape=False)
        messages = first.read(items)
        actor, composed = await compose_call(self._team, messages, options)

        model, prompt = self._adapter_for(actor.model), composed.prompt
        if _is_marked(model, actor.settings):
            own_tools = [*map(without_marks, own_tools)]
        reader = self._reader(model, actor.settings, escape=actor.member.placement == "user")
        messages = messages if reader is first else reader.read(items)
        # A reply that is to be continued comes after all that its first call was sent.
        begun = items_of(last) if isinstance(last := messages[-1], AssistantMessage) else []
        messages = messages[:-1] if begun else messages
        specs = [tool.spec for tool in composed.tools.values()]
        if own_tools:  # an allowed list cannot name every kind, so the withheld are left out
            specs = [*prompt.specs, *map(tool_from, own_tools)]
            prompt = replace(prompt, specs=tuple(specs), tools=tuple([s.name for s in specs]))
        call = ModelCall(model, prompt, messages, specs, actor.settings)
        placed = await place(actor, call, earlier)

        if earlier.model != model.name:
            earlier.model, earlier.bindings = model.name, {}
        arguments = model.arguments(request_for(actor, call, placed), earlier.bindings)
        arguments[model.history_field] += deepcopy(begun)
        memo.clear()
        memo.update(earlier.to_json())
        return arguments

    def _reader(self, model: Adapter, settings: ModelSettings, *, escape: bool) -> HistoryReader:
        return self._readers(model.api, _is_marked(model, settings), escape)


def _is_marked(model: Adapter, settings: ModelSettings) -> bool:
    """Whether the engine sets cache marks, and so takes out the caller's."""
    return bool(model.profile.breakpoints) and settings.cache != "off"
