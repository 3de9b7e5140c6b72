"""All that each topic of an agent can be told, with no model and the same on every machine."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, CuecardError
from cuecard.core.prompts import Section
from cuecard.loaders.deps import load_deps
from cuecard.prompt.config import SystemPromptConfig
from cuecard.prompt.contents import TopicPrompt
from cuecard.prompt.literals import located, with_lines
from cuecard.prompt.template import Template
from cuecard.runtime.agent import AnyAgent
from cuecard.runtime.runner import PHASES, Runner
from cuecard.script import ScriptAgent
from cuecard.testing.format import Values
from cuecard.testing.scripted import ScriptedModel
from cuecard.testing.subject import USER, named_models


async def topic_prompts(
    agent: AnyAgent,
    file: str,
    state: Values,
    deps: str | Mapping[str, Any] | None = None,
    deps_folder: str | os.PathLike[str] = "",
) -> list[TopicPrompt]:
    """For `agent`, which `file` holds. `deps` is as `load_deps` takes it."""
    runner = Runner(agent, user_id=USER, model=ScriptedModel())  # which needs no key
    given: dict[str, Any] = {
        "state": _completed(runner, state),
        "deps": await load_deps(deps, runner, deps_folder),
    }
    folder, found = Path(os.path.abspath(file)).parent, []
    models = named_models(runner.agents)
    for name, topic in runner.agents.items():
        if topic.entry:  # it calls no model
            continue
        for phase in PHASES if topic.staged else PHASES[:1]:
            try:
                prompt = await runner.explain(agent=name, phase=phase, suffix="", **given)
            except CuecardError:
                raise
            except Exception as error:
                raise ConfigError(
                    f"{topic.source}: the prompt of '{name}' cannot be built: {error!r}. "
                    "If it reads the state or deps, give it those."
                ) from error
            prompt = replace(
                prompt,
                sections=_portable(with_lines(prompt.redacted()).sections, folder),
                model=models.get(name, ""),
                messages=(),
                source=topic.source,
            )
            tools = tuple([tool.spec for tool in await runner.tools(name, **given)])
            found.append(TopicPrompt(prompt, tools, _portable(tuple(_unsent(topic)), folder)))
    return found


def _portable(sections: tuple[Section, ...], folder: Path) -> tuple[Section, ...]:
    if not folder.name:
        return sections
    return tuple(
        [replace(s, text=s.text.replace(str(folder), "[folder]"), inserts=()) for s in sections]
    )


def _unsent(agent: AnyAgent) -> Iterator[Section]:
    """What only some states or turns would show, so that an edit to it is never missed."""
    if isinstance(agent, ScriptAgent):
        yield from agent.conditions()
        yield from agent.placeholders()
    for template in _templates(agent):  # empty values give the same text, whatever their keys
        for insert in located(template.unfilled).inserts:
            if insert.name.endswith("?}"):
                yield Section("placeholder", insert.source, insert.name)
    if agent.skills or agent.rules:
        from cuecard.context.rules import Rules
        from cuecard.context.skills import Skills

        later = [*Skills(agent.skills).bodies(), *Rules(agent.rules).conditional()]
        yield from (replace(section, name=f"{section.name}_when_loaded") for section in later)
    if model := agent.fallback_model:
        name = model if isinstance(model, str) else model.name
        yield Section("fallback_model", agent.source, name)
    if agent.placement not in (None, "auto"):
        yield Section("placement", agent.source, agent.placement)


def _templates(agent: AnyAgent) -> Iterator[Template]:
    instruction = agent.instruction
    for text in (
        instruction.append if isinstance(instruction, SystemPromptConfig) else instruction,
        *agent.guidance_items,
    ):
        if isinstance(text, str | Template):
            yield Template(text, agent.source) if isinstance(text, str) else text


def _completed(runner: Runner[Any, Any], state: Values) -> Values:
    """With each key that a template needs and nothing gives, standing for itself."""
    agents, filled = runner.agents.values(), dict(state)
    given = {*state, *[key for agent in agents for key in agent.variables]}
    for template in [template for agent in agents for template in _templates(agent)]:
        for key, optional, _ in template.placeholders:
            if not optional and given.isdisjoint([key, key.partition(".")[0]]):
                filled[key] = f"{{{key}}}"
    return filled
