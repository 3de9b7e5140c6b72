"""What flags such as `--skills` add to the agent of a file. A scenario file can say the same."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from cuecard.core.errors import ConfigError
from cuecard.core.prompts import Placement
from cuecard.extensions.base import Extension
from cuecard.runtime.agent import AnyAgent
from cuecard.runtime.migration import load_record
from cuecard.sessions.base import Session
from cuecard.tools.base import ToolContext

_KEY = "cuecard.additions"


class Additions(Struct, frozen=True):
    """Each field has the name of its flag, and of its key in a scenario file."""

    planning: bool = False
    staged: bool = False
    skills: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    mcp_config: str | None = None  # a file, or its JSON
    prompt_server: str | None = None
    placement: Placement | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @property
    def inline(self) -> list[str]:
        """The fields that give a server itself, and not a file. Those may hold a key."""
        is_json = (self.mcp_config or "").lstrip().startswith("{")
        return ["mcp_config"] * is_json + ["prompt_server"] * bool(self.prompt_server)

    def with_paths(self, change: Callable[[str], str]) -> Self:
        config = self.mcp_config
        return replace(
            self,
            skills=tuple(map(change, self.skills)),
            rules=tuple(map(change, self.rules)),
            mcp_config=change(config) if config and "mcp_config" not in self.inline else config,
        )

    def problem_with(self, agent: AnyAgent) -> str:
        if agent.entry and (unusable := self.given.keys() & {"planning", "staged", "skills"}):
            return f"{min(unusable)} is for the root agent, but '{agent.name}' calls no model."
        return ""

    def applied_to(self, agent: AnyAgent) -> AnyAgent:
        if not (fields := self.given):
            return agent
        if problem := self.problem_with(agent):
            raise ConfigError(problem)
        fields |= {"skills": (*agent.skills, *self.skills), "rules": (*agent.rules, *self.rules)}
        fields["mcp_servers"] = fields.pop("mcp_config", agent.mcp_servers)
        return dataclasses.replace(agent, **fields)


class KeepAdditions(Extension):
    """Stores them with each session, for its export. Of an inline server it keeps no text."""

    def __init__(self, additions: Additions) -> None:
        whole = additions.with_paths(lambda path: os.path.abspath(os.path.expanduser(path)))
        self._stored = whole.given | dict.fromkeys(whole.inline)

    @contextmanager
    def wrap_turn(self, ctx: ToolContext) -> Iterator[None]:
        ctx.stored(_KEY, dict).update(self._stored)
        yield


def additions_in(session: Session) -> tuple[Additions, list[str]]:
    """Those that `KeepAdditions` stored, and the names of those that it left out."""
    stored = load_record(session.progress, session.id, session.messages, {}).notes.get(_KEY, {})
    return msgspec.convert(stored, Additions), [name for name in stored if not stored[name]]
