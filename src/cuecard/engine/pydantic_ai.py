"""An agent's prompt as a capability of Pydantic AI, which keeps its own loop, tools and marks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as theirs
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext

from cuecard.core.errors import ConfigError
from cuecard.core.functions import MaybeAwaitable, settle
from cuecard.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from cuecard.engine.calls import Memo, compose_call, place, team_for
from cuecard.extensions.base import ModelCall, ModelStream
from cuecard.models.base import Model, Request
from cuecard.models.profiles import profile_for
from cuecard.runtime.agent import AnyAgent, PathLike

# In the metadata of a request, so that they are stored with the history.
_MEMO, _HEAD = "cuecard_memo", "cuecard_head"
StateOf = Callable[[RunContext[Any]], MaybeAwaitable[Mapping[str, Any]]]


class CuecardPrompt(AbstractCapability[Any]):
    """Gives each model request the agent's current prompt. `state` fills its placeholders.

    Agent("anthropic:claude-sonnet-5-6", capabilities=[CuecardPrompt("support.md")])
    """

    def __init__(self, agent: AnyAgent | PathLike, state: StateOf | None = None) -> None:
        super().__init__()
        self._team, self._state = team_for(agent), state
        if self._team.root.placement == "user":
            raise ConfigError(
                f"{self._team.root.agent.source}: Pydantic AI would cache the tagged block of "
                "placement 'user', and never read it back. Choose another placement."
            )

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        history, parameters = request_context.messages, request_context.model_request_parameters
        state = await settle(self._state(ctx)) if self._state else {}
        messages = list(_messages(history))
        actor, composed = await compose_call(
            self._team, messages, {"state": state, "deps": ctx.deps}
        )
        offered = {*composed.prompt.tools}
        if missing := offered - {tool.name for tool in parameters.function_tools}:
            raise ConfigError(
                f"{actor.member.agent.source}: this agent has tools that the Pydantic AI agent "
                f"lacks: {', '.join(sorted(missing))}. Give them to both, or to that one alone."
            )
        memos = filter(None, [(m.metadata or {}).get(_MEMO) for m in reversed(history)])
        memo, model = Memo.read(next(memos, {})), _Described(request_context.model)
        placed = await place(
            actor, ModelCall(model, composed.prompt, messages, (), actor.settings), memo
        )

        last = history[-1]
        assert isinstance(last, theirs.ModelRequest)
        late = [theirs.SystemPromptPart(placed.late, scope="request")] if placed.late else []
        metadata = (last.metadata or {}) | {_MEMO: memo.to_json(), _HEAD: placed.head}
        history[-1] = replace(last, parts=[*last.parts, *late], metadata=metadata)
        if ctx.messages[-1] is last:
            ctx.messages[-1] = history[-1]
        if "claude" in model.name and profile_for(model.name).bound_thinking:
            history = _without_stale_thinking(history)
        sections = placed.sections_in("leading")
        leading = [theirs.InstructionPart(s.text, dynamic=s.moves != "never") for s in sections]
        parameters = replace(
            parameters,
            instruction_parts=theirs.InstructionPart.sorted(
                [*leading, *(parameters.instruction_parts or ())]
            ),
            function_tools=[
                tool
                for tool in parameters.function_tools
                if tool.name in offered or tool.name not in composed.tools
            ],
        )
        return replace(request_context, messages=history, model_request_parameters=parameters)


class _Described(Model):
    """All that placement asks of a model."""

    def __init__(self, model: Any) -> None:
        self.name = f"{model.system}:{model.model_name}"

    async def takes_late_system(self) -> bool:
        return bool(profile_for(self.name).late_system)

    def stream(self, request: Request) -> ModelStream:
        raise NotImplementedError


def _without_stale_thinking(history: list[theirs.ModelMessage]) -> list[theirs.ModelMessage]:
    """Claude refuses thinking from before the leading message last changed."""
    heads = [(message.metadata or {}).get(_HEAD, "kept") for message in history]
    changed = max([at for at, head in enumerate(heads) if head != "kept"], default=0)
    return [
        replace(m, parts=[p for p in m.parts if not isinstance(p, theirs.ThinkingPart)])
        if at < changed and isinstance(m, theirs.ModelResponse)
        else m
        for at, m in enumerate(history)
    ]


def _messages(history: Sequence[theirs.ModelMessage]) -> Iterator[Message]:
    for message in history:
        if isinstance(message, theirs.ModelResponse):
            written = [call.args_as_json_str() for call in message.tool_calls]
            yield AssistantMessage("".join([message.text or "", *written]))
            continue
        for part in message.parts:
            if isinstance(part, theirs.UserPromptPart):
                said = [part.content] if isinstance(part.content, str) else part.content
                yield UserMessage("\n".join([text for text in said if isinstance(text, str)]))
            elif isinstance(part, theirs.ToolReturnPart):
                yield ToolResult(part.tool_call_id, part.tool_name, part.model_response_str())
