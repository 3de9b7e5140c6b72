"""Builds the prompt and the tool list of one model call, for a run and for `explain` alike."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ConfigError
from cuecard.core.events import BranchEvent
from cuecard.core.files import Location
from cuecard.core.functions import locate, settle
from cuecard.core.prompts import NOT_STORED, SEPARATOR, Insert, Prompt, Section
from cuecard.extensions.base import Parts
from cuecard.prompt import presets
from cuecard.prompt.config import MCP_PROMPT_NAMES, PromptText, ReadonlyContext, noting_missed_deps
from cuecard.prompt.template import Template
from cuecard.runtime.context import RunContext, passing_context
from cuecard.runtime.hooks import previewing, run_hook
from cuecard.runtime.run import Actor
from cuecard.runtime.team import Text, guard_branch
from cuecard.tools.base import Outcome, Tool, Transfer

_BUILTIN = {mcp_name: name for name, mcp_name in MCP_PROMPT_NAMES.items()}
_LATER_PHASES = ("task_execution", "review", "response")
_TRANSFERS = Section(
    "sub_agents",
    Location("cuecard/runtime/compose.py"),
    "When another agent fits the request better, call its transfer tool instead of answering.",
)


class Composed(Struct):
    """What one model call is given. It is rendered once: a retry or a fallback reuses it."""

    prompt: Prompt
    tools: dict[str, Tool]  # those that are withheld too
    parts: Parts


async def compose(actor: Actor, *, stay: bool = False) -> Composed | Outcome:
    """The next call, unless its guidance leaves the agent. With `stay`, that is ignored."""
    member, context = actor.member, actor.readonly_context()
    if member.has_computed_guidance or actor.extensions:
        (guidance, parts), outcome = await run_hook(actor, partial(_gather, actor, stay))
        if outcome and _leaves(actor, outcome, stay):
            return outcome
    else:
        guidance, parts = await _guidance(actor, context), Parts()
    tools = _all_tools(actor, parts)
    offered = await _offered(actor, tools, parts)
    if actor.replacement is not None or member.config.is_replacement:
        sections = await _replacement(actor, parts)
    else:
        transfers = (
            member.agent.auto_transfer
            and parts.only is None
            and any(tool.spec.routes for tool in tools.values())
        )
        memory = await _render(actor, "memory", member.agent.memory, context)
        slots = {
            "user_instructions": await _render(actor, "instruction", member.instruction, context),
            "planning": parts.planning,
            "tools": _tool_list(tuple(offered)),
            "skills": parts.skills,
            "memory": _movable(memory, "anywhere"),
        }
        lasting = [*parts.rules, *[_TRANSFERS] * transfers, *_movable(guidance, "anywhere")]
        sections = await _preset(actor, parts, slots, lasting) + _movable(parts.context, "late")
    sections += filter(None, [actor.one_off_feedback or actor.frame.feedback])
    await actor.flush()
    prompt = Prompt(
        tuple(sections),
        tuple([tool.name for tool in offered]),
        member.name,
        actor.frame.phase,
        tuple([tool.spec for tool in offered]),
        member.output.schema if member.output and not parts.working else None,
        source=member.agent.source,
    )
    return Composed(prompt, tools, parts)


async def tools_of(actor: Actor) -> dict[str, Tool]:
    """All of the agent's tools, those of its extensions included."""
    parts = Parts()
    if actor.extensions:
        with passing_context(actor) as context:
            context.detach()  # no model call follows
            for extension in actor.extensions:
                await extension.contribute(context, parts)
    return _all_tools(actor, parts)


def _leaves(actor: Actor, outcome: Outcome, stay: bool) -> bool:
    return not stay and (isinstance(outcome, Transfer) or not actor.run.explaining)


async def _gather(actor: Actor, stay: bool, context: RunContext) -> tuple[list[Section], Parts]:
    guidance, parts = await _guidance(actor, context), Parts()
    if not (context.outcome and _leaves(actor, context.outcome, stay)):
        state = actor.session.state
        for extension in actor.extensions:
            slots = parts.rules, parts.context, parts.skills, parts.planning
            reads, sizes = state.temp_reads, [len(slot) for slot in slots]
            await extension.contribute(context, parts)
            if state.temp_reads > reads:
                for slot, size in zip(slots, sizes, strict=True):
                    slot[size:] = [replace(section, stored=NOT_STORED) for section in slot[size:]]
    return guidance, parts


async def _guidance(actor: Actor, context: ReadonlyContext) -> list[Section]:
    sections: list[Section] = []
    for text in actor.member.guidance:
        with previewing(actor):
            sections += await _render(actor, "guidance", text, context)
    return sections


def _all_tools(actor: Actor, parts: Parts) -> dict[str, Tool]:
    member = actor.member
    tools = dict(member.tools)
    for tool in parts.tools:
        if (other := tools.setdefault(tool.name, tool)) is not tool:
            raise ConfigError(
                f"{member.agent.source}: agent '{member.name}' has two tools named '{tool.name}', "
                f"from {other.source} and {tool.source}."
            )
    return tools


async def _offered(actor: Actor, tools: dict[str, Tool], parts: Parts) -> list[Tool]:
    offered, name, outbox = [], actor.frame.agent, actor.run.outbox
    for tool in tools.values():
        if tool.when:
            with noting_missed_deps(context := actor.readonly_context()):
                if not await settle(tool.when(context)):
                    continue
        if outbox.traces and (branch := guard_branch(name, tool)):
            outbox.post(BranchEvent(name, branch))
        if tool.name not in parts.hidden and (parts.only is None or tool.name in parts.only):
            offered.append(tool)
    return offered


async def _replacement(actor: Actor, parts: Parts) -> list[Section]:
    member = actor.member
    text, source, lines = member.config.replace, member.config.source, member.config.lines
    if actor.replacement is not None:
        member.check_replaceable()
        text, source, lines = actor.replacement, "messages[0]", ()
    if left_out := sorted(
        {s.name for s in parts.rules + parts.context} - {"files", "plan", "correction"}
    ):
        problem = f"its prompt is replaced, which leaves no place for: {', '.join(left_out)}."
        await actor.notice("sections_left_out", f"'{member.name}': {problem}")
    return [Section("replace", source, text, lines=lines)] if text else []


async def _render(
    actor: Actor, name: str, text: Text | None, context: ReadonlyContext
) -> list[Section]:
    if text is None:
        return []
    state = actor.session.state
    reads = state.temp_reads
    given: PromptText
    if isinstance(text, Template):
        given = text.render(state, chain([actor.member.instruction], actor.member.guidance))
        reads = state.temp_reads  # it marks its own `temp:` values
    elif callable(text):
        try:
            with noting_missed_deps(context):
                given = await settle(text(context))
        except Exception as error:
            error.add_note(f"while computing the {name} at {locate(text)}")
            raise
    else:
        given = text
    if isinstance(given, str):
        source, function = locate(text), getattr(text, "__name__", name)
        given = Section(
            name, source, given, inserts=(Insert(0, len(given), f"{function}()", source),)
        )
    sections = [given] if isinstance(given, Section) else given or []
    if not isinstance(sections, list | tuple) or not all(isinstance(s, Section) for s in sections):
        raise ConfigError(
            f"{locate(text)}: the {name} function must return text, not {given!r:.80}."
        )
    kept = [section for section in sections if section.text and not section.text.isspace()]
    return [replace(s, stored=NOT_STORED) for s in kept] if state.temp_reads > reads else kept


def _movable(sections: Sequence[Section], moves: Literal["late", "anywhere"]) -> list[Section]:
    """Each keeps its movable twin, so that what is worked out from its text is worked out once."""
    for section in sections:
        if section.moves == "never" and moves not in section.__dict__:
            section.__dict__[moves] = replace(section, moves=moves)
    return [section.__dict__.get(moves, section) for section in sections]


@lru_cache(maxsize=64)
def _tool_list(offered: tuple[Tool, ...]) -> list[Section]:
    """Without those behind a guard, whose coming and going would rewrite the leading message."""
    names = ", ".join([tool.name for tool in offered if not (tool.spec.routes or tool.when)])
    text = f"Use your tools when they help: {names}."
    return [Section("tools", "the agent's tools", text)] if names else []


def _preset_name(actor: Actor, parts: Parts) -> str:
    """A built-in preset's name, or that of an MCP prompt."""
    phase = actor.frame.phase
    default = parts.preset or phase if phase == "reason" else phase
    if not (chosen := actor.member.config.preset):
        return default
    name = _BUILTIN.get(chosen, str(chosen))
    own_phase = name if name in _LATER_PHASES else "reason"
    return name if not parts.phased or name == "minimal" or phase == own_phase else default


async def _preset(
    actor: Actor, parts: Parts, slots: presets.Slots, lasting: list[Section]
) -> list[Section]:
    member, name = actor.member, _preset_name(actor, parts)
    if not member.prompt_server:
        return presets.fill(name, member.name, slots, lasting)

    def joined(sections: Sequence[Section]) -> str:
        return SEPARATOR.join([section.text for section in sections])

    arguments = {slot: joined(sections) for slot, sections in slots.items() if slot != "planning"}
    arguments["memory"] = SEPARATOR.join(filter(None, [arguments["memory"], actor.window.summary]))
    with passing_context(actor) as context:
        arguments |= {"user_message": context.user_content, "agent_name": member.name}
        prompt_name = MCP_PROMPT_NAMES.get(name, name)
        section, used = await member.prompt_server.get(context, prompt_name, arguments)
    if any(s.stored is not None for slot in used for s in slots.get(slot, ())):
        section = replace(section, stored=NOT_STORED)
    # What the server's prompt has no argument for still follows it.
    rest = {slot: sections for slot, sections in slots.items() if slot not in used}
    return [section] * bool(section.text) + presets.fill("minimal", member.name, rest, lasting)
