"""What `check` finds in a loaded agent: its tree, its models, rules, skills and placeholders."""

import asyncio
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

from cuecard.context.base import Parts
from cuecard.context.rules import Rules
from cuecard.context.skills import Skills
from cuecard.core.errors import CuecardError, did_you_mean
from cuecard.core.events import NoticeEvent
from cuecard.core.files import Diagnostic, place, read_text
from cuecard.loaders.checking import diagnose, file_and_line
from cuecard.loaders.loading import Loader
from cuecard.loaders.python import split_reference
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.team import Member, Team
from cuecard.tools.base import ToolContext

_MOST = 50  # warnings about the placeholders of one instruction
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# Braces around a name or two, which are sent as text only because of how they are spelled.
_NEAR_MISS = re.compile(
    r"(?<![${])\{(?P<double>\{)? ?(?:!@variables\.|[?$])?(?:(?P<scope>[A-Za-z]{2,7}): ?)?"
    r"(?P<key>[^\W\d]\w*+(?:[-. ]\w++){0,2}+) ?(?P<optional>\?)? ?\}(?(double)\})"
)


def inspect_file(path: str) -> tuple[list[str], list[Diagnostic]]:
    """The names of the agents, and all that is wrong. What did load is inspected too."""
    loader, found = Loader(mock_actions=True), []
    root = team = None
    try:
        root = loader.load(path)
    except CuecardError as error:
        found += diagnose(error, place(split_reference(path)[0]))
        root = loader.partial
    if root:
        try:
            team = Team(root)
        except CuecardError as error:
            found += diagnose(error, root.source)
    members = team.members if team else {}
    found += loader.warnings
    templates = {m.config.append: m.template for m in members.values() if m.template}
    uses = Counter([p.key for template in templates.values() for p in template.placeholders])
    with asyncio.Runner() as loop:
        for member in members.values():
            found += _placeholders(member, uses)
            found += loop.run(_parts(member))
    files = {file: rank for rank, file in enumerate(dict.fromkeys(d.file for d in found))}
    return list(members), sorted(
        set(found), key=lambda d: (files[d.file], d.line, d.column, d.message)
    )


async def _parts(member: Member) -> list[Diagnostic]:
    agent, context, found = member.agent, ToolContext(explaining=True), []
    for name in [model for model in (agent.model, agent.fallback_model) if isinstance(model, str)]:
        try:
            member.team.model(name)
        except CuecardError as error:
            found.append(Diagnostic(*_locate(name, agent.source), "error", str(error)))
    try:
        _ = member.output
        for problem in _server_problems(agent):
            found += diagnose(problem, agent.source, "warning")
    except CuecardError as error:
        found += diagnose(error, agent.source)
    for kind, paths in ((Rules, agent.rules), (Skills, agent.skills)):
        try:
            if paths:
                await kind(paths).contribute(context, Parts())
        except CuecardError as error:
            found += diagnose(error, agent.source)
    for event in context.events:
        if isinstance(event, NoticeEvent):
            found += diagnose(event.message, agent.source, "warning")
    if member.parent and member.parent.agent.auto_transfer and not agent.description:
        problem = f"'{agent.name}' has no description, so the model cannot tell when to pick it."
        found += diagnose(problem, agent.source, "warning")
    return found


def _server_problems(agent: Agent) -> list[str]:
    """Reads how its MCP servers are named, and starts none."""
    if not (agent.mcp_servers or agent.prompt_server):
        return []
    from cuecard.context.mcp.config import read_server, read_servers

    servers = read_servers(agent.mcp_servers or {})
    servers += [read_server(agent.prompt_server)] if agent.prompt_server else []
    return [problem for server in servers for problem in server.problems]


def _placeholders(member: Member, uses: Counter[str]) -> Iterator[Diagnostic]:
    config = member.config
    problems: Iterator[tuple[str, str]]
    if config.replace is not None:
        why = "is not filled in, since 'replace' is sent as it is."
        unfilled = Template(config.replace).placeholders
        problems = ((f"{{{p.key}{'?' * p.optional}}}", why) for p in unfilled)
    elif isinstance(config.append, str):
        problems = _mistyped(config.append, uses, member.team.variables)
    else:
        return
    for written, problem in islice(problems, _MOST):
        yield Diagnostic(*_locate(written, config.source), "warning", f"{written} {problem}")


def _mistyped(
    text: str, uses: Counter[str], declared: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each placeholder as written, with what is odd about it."""
    matches = {found[0]: found for found in _NEAR_MISS.finditer(_CODE.sub("", text))}
    for written, found in islice(matches.items(), 20 * _MOST):
        if used := Template(written).placeholders:
            key = used[0].key
            likelier = [*declared, *[other for other in uses if uses[other] > uses[key]]]
            if key not in declared and (hint := did_you_mean(key, _alike(key, likelier))):
                yield written, f"is not declared, but is very like another key.{hint}"
        elif not (found["double"] and Template(written[1:-1]).placeholders):  # an escape
            scope = get_close_matches((found["scope"] or "").lower(), ("app", "user", "temp"), 1)
            if found["scope"] and not scope:
                continue  # more likely CSS, or an example of a format
            key = ":".join([*scope, re.sub("[- ]", "_", found["key"])])
            yield written, f"is sent as it is. Did you mean {{{key}{found['optional'] or ''}}}?"


def _alike(key: str, others: list[str]) -> list[str]:
    """Those that differ from `key` as a slip of the fingers would, and not by a number."""
    letters = Counter(key.casefold())
    return [
        other
        for other in others
        if len(key) > 3
        and abs(len(other) - len(key)) < 2
        and not key[-1].isdigit()
        and (letters - Counter(other.casefold())).total() < 2
    ]


def _locate(written: str, source: str) -> tuple[str, int, int]:
    """Its first place in the file from `source` on, or failing that anywhere in it."""
    file, start = file_and_line(source)
    with suppress(CuecardError):
        lines = list(enumerate(read_text(file).split("\n"), 1))
        for number, line in lines[start - 1 :] + lines:
            if written in line:
                return file, number, line.index(written) + 1
    return file, start, 1
