"""The flags that commands share, and the agent, runner and conversation that they describe.

@click.command()
@shared_options("agent", "model", "state")
def command(options: Options) -> None: ...
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import click

from cuecard.core.errors import SessionError

if TYPE_CHECKING:
    from cuecard.cli.approvals import Scope
    from cuecard.cli.conversation import Conversation, LocalConversation
    from cuecard.cli.view import View
    from cuecard.loaders.additions import Additions
    from cuecard.runtime.agent import AnyAgent
    from cuecard.runtime.runner import Runner
    from cuecard.sessions.base import SessionInfo, SessionService

Command = Callable[..., Any]


def read_value(text: str) -> Any:
    """JSON if it is, except that `007` and `1.10` stay text: a number must read back the same."""
    import msgspec

    with suppress(ValueError, RecursionError):
        value = msgspec.json.decode(text)
        if isinstance(value, list | dict | str) or msgspec.json.encode(value).decode() == text:
            return value
    return text


def read_state(pairs: Sequence[str]) -> dict[str, Any]:
    state = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.strip()):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        state[key.strip()] = read_value(text)
    return state


def _flag(*names: str, help: str, **settings: Any) -> Callable[[Command], Command]:
    valued = {"metavar", "type"} & settings.keys()
    return click.option(*names, help=help, **(settings if valued else {"is_flag": True} | settings))


def _only_one(_: click.Context, __: click.Parameter, values: Sequence[str]) -> str | None:
    if len(set(values)) > 1:
        raise click.BadParameter("it is given more than once, and this command takes one.")
    return values[0] if values else None


_ONCE: dict[str, Any] = {"multiple": True, "callback": _only_one}  # click would keep the last
_FILE: dict[str, Any] = {"type": click.Path(readable=False), "metavar": "FILE"}
_PATHS: dict[str, Any] = {"type": click.Path(exists=True), "multiple": True}
_FLAGS = {
    "agent": _flag("-a", "--agent", **_FILE, help="A .yaml, .md or .agent file, or file.py:name."),
    "model": _flag("-m", "--model", metavar="NAME", **_ONCE, help="PROVIDER:NAME, or local."),
    "state": _flag(
        "-s",
        "--state",
        metavar="KEY=VALUE",
        multiple=True,
        callback=lambda _context, _parameter, pairs: read_state(pairs),
        help="Set a state key, to text or JSON. Repeatable.",
    ),
    "deps": _flag(
        "--deps",
        metavar="JSON|FILE",
        **_ONCE,
        help="ctx.deps: JSON, a JSON or YAML file, or file.py:name.",
    ),
    "session": _flag("--session", metavar="ID", help="Use this session, new or stored."),
    "resume": _flag("-c", "--continue", "resume", help="Use this agent's latest session."),
    "user": _flag("--user", metavar="ID", help="Whose session and user: state it is."),
    "store": _flag(
        "--store",
        type=click.Path(readable=False),
        metavar="WHERE",
        envvar="CUECARD_STORE",
        help="A SQLite file, a postgresql:// address, or memory.",
    ),
    "append_system_prompt": _flag(
        "--append-system-prompt", metavar="TEXT|@FILE", help="A last instruction, never stored."
    ),
    "files": _flag("-f", "--file", "files", **_PATHS, help="Attach a file. Repeatable."),
    "actions": _flag("--actions", **_FILE, help="A script's actions: Python, or YAML outputs."),
    "mock_actions": _flag("--mock-actions", help="Give unbound actions sample outputs."),
    "planning": _flag("--planning", help="Plan first, and keep the plan up to date."),
    "staged": _flag("--staged", help="Reason, execute, review, then respond."),
    "skills": _flag("--skills", **_PATHS, help="A folder of skills. Repeatable."),
    "rules": _flag("--rules", **_PATHS, help="A rule file or folder. Repeatable."),
    "mcp_config": _flag(
        "--mcp-config", **_FILE, help="JSON mcpServers, in place of the agent's own."
    ),
    "prompt_server": _flag("--prompt-server", metavar="URL|COMMAND", help="Presets over MCP."),
    "placement": _flag(
        "--placement",
        type=click.Choice(["auto", "leading", "late", "user"]),
        help="The message in which changing text is sent.",
    ),
    "cache_layout": _flag(
        "--cache-layout/--no-cache-layout",
        default=True,
        help="Let a section that keeps changing follow the history. On by default.",
    ),
    "yes": _flag("-y", "--yes", help="Approve every tool call without asking."),
    "json": _flag("--json", help="Print JSON."),
}


def shared_options(*names: str, without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Add the flags with these `Options` names, or else all. The command gets `options=`."""
    chosen = [name for name in names or _FLAGS if name not in without]

    def decorate(function: Command) -> Command:
        @wraps(function)
        def command(**given: Any) -> Any:
            options = Options(**{name: given.pop(name) for name in chosen})
            if options.session and options.resume:
                raise click.UsageError("Give --session or --continue, not both.")
            if options.session == "":  # as from a variable that is not set
                raise click.UsageError("--session is empty. Give an id, or leave it out.")
            return function(options=options, **given)

        decorated: Command = command
        for name in reversed(chosen):
            decorated = _FLAGS[name](decorated)
        return decorated

    return decorate


@dataclass
class Options:
    """What the shared flags said."""

    agent: str | None = None
    model: str | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
    deps: str | None = None  # as given: `loaders.deps.load_deps` makes the value
    session: str | None = None
    resume: bool = False
    user: str | None = None
    store: str | None = None
    append_system_prompt: str | None = None
    files: Sequence[str] = ()
    actions: str | None = None
    mock_actions: bool = False
    planning: bool = False
    staged: bool = False
    skills: Sequence[str] = ()
    rules: Sequence[str] = ()
    mcp_config: str | None = None
    prompt_server: str | None = None
    placement: str | None = None
    cache_layout: bool = True
    yes: bool = False
    json: bool = False

    @cached_property
    def sessions(self) -> "SessionService":
        from cuecard.sessions import open_store

        return open_store(self.store)

    @property
    def additions(self) -> "Additions":
        import msgspec

        from cuecard.loaders.additions import Additions

        return msgspec.convert(self, Additions, from_attributes=True)

    def load(self, default: "AnyAgent | None" = None) -> "AnyAgent":
        """The agent of `--agent`, else `default`, else a plain one, with what the flags add."""
        from cuecard.loaders import load_agent
        from cuecard.runtime.agent import Agent

        if self.agent is not None:
            with redirect_stdout(sys.stderr):  # an agent's Python may print
                agent = load_agent(self.agent, actions=self.actions, mock_actions=self.mock_actions)
        elif self.actions:
            raise click.UsageError("--actions needs an agent file that is a script.")
        else:
            agent = default or Agent("assistant", source="the default agent")
        if problem := self.additions.problem_with(agent):
            raise click.UsageError(f"--{problem}")
        return self.additions.applied_to(agent)

    def runner(self, agent: "AnyAgent | None" = None, **settings: Any) -> "Runner[Any, Any]":
        """A runner for `agent` as it is, or for `load()`. `settings` are the runner's own."""
        from cuecard.loaders.additions import KeepAdditions
        from cuecard.runtime.runner import Runner

        flags: dict[str, Any] = {
            "user_id": self.user,
            "model": self.model,
            "append_system_prompt": self.append_system_prompt,
            "cache_layout": self.cache_layout,
            "extensions": [KeepAdditions(self.additions)] if self.additions.given else [],
        }
        agent = agent or self.load()
        store = settings.pop("session_service", None) or self.sessions
        return Runner(agent, session_service=store, **flags | settings)

    def find_session(self, app_name: str | None = None) -> "SessionInfo | None":
        """The stored session that `--session` or `--continue` means, whichever agent made it."""
        import asyncio

        if self.resume:
            latest = self.sessions.latest_session(app_name=app_name, user_id=self.user)
            if info := asyncio.run(latest):
                return info
            whose = f" of '{app_name}'" * bool(app_name) + f" for {self.user or 'no --user'}"
            raise SessionError(f"There is no session{whose} to continue. Leave out --continue.")
        if not self.session:
            return None
        found = asyncio.run(self.sessions.list_sessions(session_id=self.session, user_id=self.user))
        found = [info for info in found if info.user_id == self.user] or found
        found = [info for info in found if info.app_name == app_name] or found
        if len(found) > 1:
            owners = ", ".join(f"{info.app_name} ({info.user_id or 'no user'})" for info in found)
            raise SessionError(
                f"Several sessions are called '{self.session}': those of {owners}. "
                "Say which with --user, the agent's file, or --app."
            )
        return found[0] if found else None

    def stored_session(self, app_name: str | None = None) -> "SessionInfo":
        """Like `find_session`, for commands that cannot start one."""
        info = self.find_session(app_name)
        if info is None or app_name not in (None, info.app_name):
            hint = "`cuecard sessions list` shows them."
            raise SessionError(f"There is no session '{self.session}'. {hint}")
        return info

    def conversation(
        self, default: "AnyAgent | None" = None, **settings: Any
    ) -> "LocalConversation":
        """The conversation that the flags describe. `settings` are the runner's own."""
        from cuecard.cli.conversation import LocalConversation

        agent = self.load(default)
        if stored := self.find_session(settings.get("app_name") or agent.name):
            settings |= {"app_name": stored.app_name, "user_id": stored.user_id}
        runner = self.runner(agent, **settings)
        return LocalConversation(
            runner, stored.id if stored else self.session, self.state, self.files, self.deps
        )

    def view(
        self, conversation: "Conversation", *, chatting: bool, scope: "Scope | None" = None
    ) -> "View":
        """Shows the conversation as `--json`, `--yes` and the terminal call for."""
        from cuecard.cli.approvals import Approvals
        from cuecard.cli.view import JsonView, View

        kind = JsonView if self.json else View
        on_terminal = sys.stdout.isatty() and sys.stderr.isatty() and os.getenv("TERM") != "dumb"
        if on_terminal and not self.json:
            from cuecard.cli.live_view import LiveView

            kind = LiveView
        return kind(conversation, Approvals(yes=self.yes, scope=scope), chatting=chatting)
