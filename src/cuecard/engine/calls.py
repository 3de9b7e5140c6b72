"""One model call, composed and laid out by the loop's own code. No session is stored."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast, get_type_hints

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.messages import Message, UserMessage
from cuecard.extensions.base import ModelCall
from cuecard.models.base import ModelSettings
from cuecard.models.wire import Json
from cuecard.prompt.placement import Arrangement, Layout
from cuecard.runtime import rehearsal
from cuecard.runtime.agent import Agent, AnyAgent, PathLike
from cuecard.runtime.cache_advice import WasteWatcher
from cuecard.runtime.completion import lay_out, slot_of
from cuecard.runtime.compose import Composed
from cuecard.runtime.loop import work_for_caller
from cuecard.runtime.options import Policy, RunOptions, literal_suffix, log
from cuecard.runtime.run import Actor, Run, size_of
from cuecard.runtime.team import Team
from cuecard.sessions.base import SessionKey

_NEED_THE_LOOP = ("planning", "staged", "skills")
_NOT_RUN = ("check_input", "check_answer", "after_reasoning", "fallback_model")


class Options(TypedDict, total=False):
    state: Mapping[str, Any]
    deps: Any
    user_id: str
    agent: str  # the sub-agent that speaks
    suffix: str
    settings: ModelSettings


_KINDS = get_type_hints(Options) | {"state": Mapping, "deps": object}


def checked(options: Options) -> Options:
    """Without those that are None."""
    for name, value in options.items():
        if name not in _KINDS:
            raise TypeError(f"A request takes no '{name}'.{did_you_mean(name, _KINDS)}")
        if value is not None and not isinstance(value, kind := _KINDS[name]):
            raise ConfigError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}.")
    return cast(Options, {name: value for name, value in options.items() if value is not None})


class Memo(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a conversation remembers of its earlier calls."""

    layouts: dict[str, Layout] = {}
    model: str = ""
    bindings: dict[str, Json] = {}  # what that model's thinking is bound to, for each reply

    @classmethod
    def read(cls, memo: object) -> "Memo":
        try:
            return msgspec.convert(memo, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"memo must be a dict that starts empty, and that only the engine changes: {error}."
            ) from None

    def to_json(self) -> Json:
        plain: Json = msgspec.json.decode(msgspec.json.encode(self))
        return plain


def team_for(agent: AnyAgent | PathLike, model: Any = None) -> Team:
    """Says what in these agents only a runner can do."""
    if not isinstance(agent, Agent):
        from cuecard.loaders import load_agent

        agent = load_agent(agent)
    team = Team(agent, model)
    for member in team.members.values():
        who = f"{member.agent.source}: agent '{member.name}'"
        if needs := [name for name in _NEED_THE_LOOP if getattr(member.agent, name)]:
            raise ConfigError(f"{who} has {', '.join(needs)}, which only a Runner can carry out.")
        unrun = [name for name in _NOT_RUN if getattr(member.agent, name)]
        unrun += [f"the confirmation of {t.name}" for t in member.tools.values() if t.confirm]
        if unrun:
            log.warning("%s has no runner, so these are yours to do: %s.", who, ", ".join(unrun))
    return team


async def compose_call(
    team: Team, messages: Sequence[Message], options: Options
) -> tuple[Actor, Composed]:
    root = team.root.agent
    if root.deps_type not in (None, type(None)) and options.get("deps") is None:
        raise ConfigError(f"{root.source}: agent '{root.name}' has a deps_type. Pass deps=.")
    given: RunOptions = {
        "state": options.get("state"),
        "deps": options.get("deps"),
        "settings": options.get("settings"),
    }
    said = [UserMessage(m.text) if isinstance(m, UserMessage) else m for m in messages]
    policy = Policy(0, 0, None, True, None, None, (), WasteWatcher())
    key = SessionKey(root.name, options.get("user_id", ""), "")
    snapshot = rehearsal.Snapshot(said, {}, b"")
    run = Run(team, policy, key, snapshot, given, work_for_caller, listens=False)
    run.suffix = literal_suffix(options.get("suffix") or "", "this request")
    run.session.record.turn = [*map(type, said)].count(UserMessage) - 1
    actor = await rehearsal.stand_by(run, [], options.get("agent"))
    composed = await rehearsal.next_composed(actor, "reason", stay="agent" in options)
    if run.skipped:
        raise ConfigError(
            f"{actor.member.agent.source}: the prompt of '{actor.frame.agent}' depends on "
            f"{', '.join(run.skipped)}, which only a Runner can call. Pass the result in state."
        )
    return actor, composed


async def place(actor: Actor, call: ModelCall, memo: Memo) -> Arrangement:
    """Lay the call out, and note in `memo` how."""
    actor.window.layouts, actor.window.size = memo.layouts, sum(map(size_of, call.messages))
    placed = await lay_out(actor, call)
    memo.layouts[slot_of(placed.prompt)] = placed.layout
    return placed
