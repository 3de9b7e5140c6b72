"""Writes a stored conversation as a scenario that passes as it is."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, SessionError
from cuecard.loaders import PathLike, load_agent
from cuecard.loaders.loading import DECLARATIVE, kind_of
from cuecard.sessions.base import SessionInfo, SessionService
from cuecard.testing.checks import same
from cuecard.testing.format import ScenarioFile
from cuecard.testing.guessing import Attempt, Past
from cuecard.testing.subject import Subject


class Export(NamedTuple):
    text: str  # YAML
    warning: str  # where it is not true to the session; the text says so too


async def export_scenario(
    store: SessionService,
    info: SessionInfo,
    agent_file: PathLike,
    *,
    actions: PathLike | None = None,
    folder: PathLike | None = None,
) -> Export:
    """A session as a scenario of the agent in `agent_file`. No model and no tool is called.

    Paths are relative to `folder`, where the text will be saved. Without one they are absolute.
    """
    session = await store.get_session(**_key(info))
    if not (session and session.turns):
        raise SessionError(f"Session '{info.id}' has no turn to export.")
    agent = load_agent(agent_file, actions=actions, mock_actions=True)
    subject = Subject(agent, os.fspath(agent_file))
    past = Past(subject, session, await store.get_calls(**_key(info)))
    best = await past.best_attempt()
    if not best.turns:
        raise ConfigError(
            f"{agent_file}: session '{session.id}' cannot be played again by this agent: "
            f"{best.stopped} If the agent was edited since, give its file as it was then."
        )

    before, last = past.defaults | best.start, best.turns[-1]
    changed = {key: value for key, value in best.agreed.items() if not same(value, before.get(key))}
    file = ScenarioFile(
        agent=_path(agent_file, folder),
        actions=_path(actions, folder) if actions else None,
        mock_actions=any(script.connected for script in subject.scripts),  # a file can connect none
        name=" ".join(session.title.split()) or session.id,
        user_id=session.user_id,
        state=best.start,
        turns=[*best.turns[:-1], replace(last, expect=replace(last.expect, state=changed))],
    )
    keys = msgspec.to_builtins(file)
    keys = dict(sorted(keys.items(), key=lambda item: (item[0] != "agent", item[0] == "turns")))
    await subject.list_tools()
    warning = " ".join(_caveats(past, best))
    text = yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    comment = "".join(filter(str.isprintable, " ".join(warning.split())))
    return Export(f"# {comment}\n{text}" if warning else text, warning)


def _caveats(past: Past, best: Attempt) -> Iterator[str]:
    if best.stopped:
        yield f"Only the first {len(best.turns)} turn(s) are here: {best.stopped}"
    for user, _ in past.turns[: len(best.turns)]:
        if user.turn in past.failed:
            yield f"The model never answered {user.text!r:.40}, so an empty reply stands in."
    mocked = {name for turn in best.turns for name in turn.mocks}
    for name in sorted(mocked - past.subject.mockable.keys()):
        yield f"To mock '{name}', define it with @tool at the top of the module that calls it."


async def find_agent_file(store: SessionService, info: SessionInfo) -> str:
    """The file, among the sources of a session's prompts, whose agent has the session's name."""
    calls = await store.get_calls(**_key(info))
    sources = [s.source.rpartition(":")[0] for call in calls for s in call.prompt.sections]
    for file in dict.fromkeys([*sources, "agent.yaml"]):
        with suppress(ConfigError):
            if kind_of(file) in (*DECLARATIVE, ".agent") and load_agent(file).name == info.app_name:
                return file
    raise ConfigError(
        f"Session '{info.id}' belongs to the agent '{info.app_name}'. Give its file with --agent."
    )


def _key(info: SessionInfo) -> dict[str, Any]:
    return {"app_name": info.app_name, "user_id": info.user_id, "session_id": info.id}


def _path(path: PathLike, folder: PathLike | None) -> str:
    with suppress(ValueError):  # there is no relative path to another drive
        if folder is not None:
            return os.path.relpath(path, folder).replace(os.sep, "/")
    return os.path.abspath(path)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def text(self, text: str) -> yaml.ScalarNode:
        """Quotes what Cuecard would read as a number or a boolean, though PyYAML would not."""
        unsure = text[:1] in "-+.0123456789" or text.lower() in ("true", "false")
        printable = text.replace("\n", "").isprintable()
        style = "|" if printable and "\n" in text else '"' if unsure or not printable else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.text)
