"""Tools that hand a conversation to another agent, for good or for one task."""

import re
from typing import Any, Unpack
from zlib import crc32

from cuecard.core.errors import ConfigError
from cuecard.core.functions import settle
from cuecard.prompt.config import noting_missed_deps
from cuecard.runtime.agent import AnyAgent, Hook
from cuecard.tools.base import Arguments, Delegate, Tool, ToolContext
from cuecard.tools.function import ToolOptions

_REQUEST = {
    "type": "object",
    "properties": {"request": {"type": "string", "description": "What to do or to find out."}},
    "required": ["request"],
}


def transfer_to(
    target: AnyAgent | str,
    /,
    *,
    on_transfer: Hook[Any] | None = None,  # runs first; if it raises, there is no transfer
    **options: Unpack[ToolOptions],
) -> Tool:
    """A tool that makes `target` the active agent. It borrows the target's description."""
    name = name_of(target)
    if not (on_transfer is None or callable(on_transfer)):
        raise ConfigError(f"The transfer to '{name}' needs a function as its on_transfer.")

    async def run(arguments: Arguments, context: ToolContext) -> str:
        if on_transfer:
            with noting_missed_deps(context):
                await settle(on_transfer(context))
        if context.outcome:  # the hook chose otherwise, as by an escalation
            return f"Not transferred to {name}: the conversation was handed on or ended."
        context.transfer(name)
        return f"Transferred to {name}."

    settings: Any = {"name": _tool_name("transfer_to_", name), **options}
    return Tool(run=run, target=target, **settings)


def delegate_to(target: AnyAgent | str, /, **options: Unpack[ToolOptions]) -> Tool:
    """A tool that runs `target` on the conversation so far, and returns its answer."""
    name = name_of(target)

    async def run(arguments: Arguments, context: ToolContext) -> None:
        context.outcome = Delegate(name, str(arguments.get("request") or ""))

    settings: Any = {"name": _tool_name("ask_", name), **options}
    return Tool(run=run, parameters=_REQUEST, target=target, delegates=True, **settings)


def name_of(target: AnyAgent | str) -> str:
    return target if isinstance(target, str) else target.name


def _tool_name(prefix: str, agent: str) -> str:
    name = prefix + re.sub(r"[^A-Za-z0-9_-]", "_", agent)
    if agent.isascii() and len(name) <= 64:
        return name
    return f"{name[:55].rstrip('_')}_{crc32(agent.encode()):08x}"  # names must stay apart
