"""What `check` finds in a loaded agent: its tree, its models, rules, skills and placeholders."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice

from cuecard.context.mcp.config import read_server, read_servers
from cuecard.context.rules import Rules
from cuecard.context.skills import Skills
from cuecard.core.errors import CuecardError
from cuecard.core.events import NoticeEvent
from cuecard.core.files import Diagnostic, Location, Source, place, read_text
from cuecard.extensions.base import Parts
from cuecard.loaders.diagnostics import diagnose
from cuecard.loaders.loading import Loader
from cuecard.loaders.paths import kind_of, split_reference
from cuecard.loaders.placeholders import MOST, in_code, mistyped
from cuecard.models import resolve_model
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.literals import located
from cuecard.prompt.template import Template
from cuecard.runtime.agent import Agent
from cuecard.runtime.blocking import run_blocking
from cuecard.runtime.cache_advice import advise_template
from cuecard.runtime.runner import Runner
from cuecard.tools.base import ToolContext
from cuecard.tools.shapes import shape_of

_NO_TEMPLATE = "set 'template: false', or "


def inspect_file(path: str, run_python: bool) -> tuple[list[str], list[Diagnostic]]:
    """The names of the agents, and all that is wrong. What did load is inspected too."""
    loader = Loader(mock_actions=True, runs_python=run_python or kind_of(path) == ".py")
    found: list[Diagnostic] = []
    agents: list[Agent] = []
    try:
        root: Agent | None = loader.load(path)
    except CuecardError as error:
        found += diagnose(error, place(split_reference(path)[0]))
        root = loader.partial
    if root:
        try:
            agents = list(Runner(root).agents.values())
        except CuecardError as error:
            found += diagnose(error, root.source)
    found += loader.warnings
    places = _Places()
    declared = {key for agent in agents for key in agent.variables}
    texts = {template.text: template for agent in agents for template in _templates(agent)}
    uses = Counter([each.key for template in texts.values() for each in template.placeholders])
    for agent in agents:
        found += _texts(agent, uses, declared, places)
        found += run_blocking(_parts(agent, places))
    files = {file: rank for rank, file in enumerate(dict.fromkeys(d.file for d in found))}
    return [agent.name for agent in agents], sorted(
        set(found), key=lambda d: (files[d.file], d.line, d.column, d.message)
    )


class _Places:
    def __init__(self) -> None:
        self._lines = cache(lambda file: list(enumerate(read_text(file).split("\n"), 1)))

    def of(self, written: str, source: Source) -> tuple[str, int, int]:
        """Its first place in the file from `source` on, or failing that anywhere in it."""
        at = source if isinstance(source, Location) else Location(source)
        with suppress(CuecardError):
            lines = self._lines(at.file)
            for number, line in chain(lines[max(at.line - 1, 0) :], lines):
                if written in line:
                    return at.file, number, line.index(written) + 1
        return at.file, at.line or 1, 1


async def _parts(agent: Agent, places: _Places) -> list[Diagnostic]:
    ctx, found = ToolContext(explaining=True), []
    for name in [model for model in (agent.model, agent.fallback_model) if isinstance(model, str)]:
        try:
            resolve_model(name)
        except CuecardError as error:
            found.append(Diagnostic(*places.of(name, agent.source), "error", str(error)))
    try:
        if agent.output_type:
            shape_of(agent.output_type)
        for problem in _server_problems(agent):
            found += diagnose(problem, agent.source, "warning")
    except TypeError as error:
        found += diagnose(f"JSON cannot express this output_type: {error}", agent.source)
    except CuecardError as error:
        found += diagnose(error, agent.source)
    for kind, paths in ((Rules, agent.rules), (Skills, agent.skills)):
        try:
            if paths:
                await kind(paths).contribute(ctx, Parts())
        except CuecardError as error:
            found += diagnose(error, agent.source)
    for event in ctx.events:
        if isinstance(event, NoticeEvent):
            found += diagnose(event.message, agent.source, "warning")
    for child in agent.sub_agents:
        if agent.auto_transfer and not child.description:
            why = f"'{child.name}' has no description, so the model cannot tell when to pick it."
            found += diagnose(why, child.source, "warning")
    return found


def _server_problems(agent: Agent) -> list[str]:
    """Reads how its MCP servers are named, and starts none."""
    servers = read_servers(agent.mcp_servers or {})
    servers += [read_server(agent.prompt_server)] if agent.prompt_server else []
    return [problem for server in servers for problem in server.problems]


def _config(agent: Agent) -> SystemPromptConfig:
    given = agent.instruction
    return given if isinstance(given, SystemPromptConfig) else SystemPromptConfig(append=given)


def _templates(agent: Agent) -> Iterator[Template]:
    config = _config(agent)
    guidance = agent.guidance if isinstance(agent.guidance, list | tuple) else [agent.guidance]
    for name, text in [("instruction", config.append), *[("guidance", each) for each in guidance]]:
        if isinstance(text, str):
            yield Template(text, config.source or agent.source, name)
        elif isinstance(text, Template):
            yield text


def _texts(
    agent: Agent, uses: Counter[str], declared: Collection[str], places: _Places
) -> Iterator[Diagnostic]:
    def warning(written: str, source: Source, problem: str, code: str) -> Diagnostic:
        return Diagnostic(*places.of(written, source), "warning", f"{written} {problem}", code)

    if (config := _config(agent)).replace is not None:
        whole = Template(config.replace, config.source or agent.source, lines=config.lines)
        why = "is not filled in, since 'replace' is sent as it is."
        for insert in whole.unfilled.inserts[:MOST]:
            yield warning(insert.name, insert.source, why, "placeholder")
    for template in _templates(agent):
        unfilled = located(template.unfilled)
        for written, problem in islice(mistyped(template.text, uses, declared), MOST):
            yield warning(written, unfilled.source, problem, "placeholder")
        samples = list(islice(in_code(template, declared), MOST))
        for offset, written in samples:
            in_python = kind_of(places.of(written, unfilled.source)[0]) == ".py"
            problem = (
                "may be a sample, but is a placeholder, and a run fails unless the state has it. "
                f"Write {{{written}}}, or {'' if in_python else _NO_TEMPLATE}declare the variable."
            )
            at = unfilled.source_at(template.text.count("\n", 0, offset))
            yield warning(written, at, problem, "braces")
        if template.name == "instruction" and not samples:
            for advice in advise_template(unfilled)[:MOST]:
                at_place = places.of(advice.name, advice.source)
                yield Diagnostic(*at_place, "warning", f"{advice.problem} {advice.edit}", "cache")
