"""Builds the prompt and the tool list of one model call, for a run and for `explain` alike."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from cuecard.context.base import Parts
from cuecard.core.errors import ConfigError
from cuecard.core.events import BranchEvent
from cuecard.core.functions import settle, source_of
from cuecard.core.prompts import NOT_STORED, SEPARATOR, Prompt, Section
from cuecard.models.base import Model, ModelSettings
from cuecard.prompt import presets
from cuecard.prompt.config import MCP_PROMPT_NAMES, InstructionProvider, PromptText
from cuecard.runtime import planning
from cuecard.runtime.invoking import context_for, run_hook
from cuecard.runtime.team import guard_branch
from cuecard.runtime.turn import Turn
from cuecard.tools.base import Outcome, Tool

_BUILTIN = {mcp_name: name for name, mcp_name in MCP_PROMPT_NAMES.items()}
_TRANSFERS = Section(
    "sub_agents",
    "cuecard/runtime/compose.py",
    "When another agent fits the request better, call its transfer tool instead of answering.",
)


class Step(Struct):
    """What one model call is given. It is rendered once: a retry or a fallback reuses it."""

    sections: list[Section]
    tools: dict[str, Tool]
    hidden: frozenset[str]
    schema: dict[str, object] | None
    settings: ModelSettings

    def prompt_for(self, turn: Turn, model: Model | None) -> Prompt:
        offered = [tool.spec for tool in self.tools.values() if tool.name not in self.hidden]
        sections = list(self.sections)
        if model and (text := model.describe_tools(offered, self.schema)):
            sections.append(Section("tool_format", model.name, text))
        if turn.suffix:
            sections.append(turn.suffix)
        names = tuple([spec.name for spec in offered])
        return Prompt(tuple(sections), names, turn.frame.agent, turn.frame.phase)


async def guide(turn: Turn) -> tuple[list[Section], Outcome | None]:
    """Run the agent's guidance, which may change the state or leave the agent."""
    if not (guidance := turn.member.agent.guidance):
        return [], None
    reads = turn.state.temp_reads
    text, outcome = await run_hook(turn, guidance)
    return _as_sections(text, "guidance", guidance, turn.state.temp_reads > reads), outcome


async def gather(turn: Turn) -> tuple[Parts, dict[str, Tool]]:
    """What the agent's sources add, and all of its tools in a stable order."""
    member, parts = turn.member, Parts()
    sources = member.sources
    if turn.progress.has_files:
        from cuecard.context.files import Files

        sources = [Files(summarised=turn.progress.summarised > 0), *sources]
    for source in sources:
        await source.contribute(context_for(turn), parts)
    if member.agent.planning or member.agent.staged:
        parts.tools.append(planning.plan_tool())
    tools = dict(member.tools)
    for tool in parts.tools:
        if (other := tools.setdefault(tool.name, tool)) is not tool:
            raise ConfigError(
                f"{member.agent.source}: agent '{member.name}' has two tools named '{tool.name}', "
                f"from {other.source} and {tool.source}."
            )
    return parts, tools


async def compose(turn: Turn, guidance: list[Section]) -> Step:
    member, phase = turn.member, turn.frame.phase
    parts, tools = await gather(turn)
    hidden = await _hidden(turn, tools)
    if turn.is_replaced:
        sections = _replacement(turn)
    else:
        offered = [tool for tool in tools.values() if tool.name not in hidden]
        if member.agent.auto_transfer and any(tool.spec.routes for tool in offered):
            guidance = [_TRANSFERS, *guidance]
        plan = planning.plan_of(turn)
        slots = {
            "user_instructions": await _instruction(turn),
            "planning": [presets.builtin("planning")] if plan and phase != "response" else [],
            "tools": _tool_list(offered),
            "skills": parts.skills,
            "memory": await _computed(turn, "memory", member.agent.memory),
        }
        sections = await _preset(turn, slots, parts.rules + guidance) + parts.context
        if plan:
            sections += planning.sections(plan)
    sections += filter(None, (turn.feedback, turn.correction))
    turn.correction = None
    await turn.flush()
    answers = not member.agent.staged or phase == "response"
    schema = member.output.schema if member.output and answers else None
    return Step(sections, tools, hidden, schema, member.settings)


async def _hidden(turn: Turn, tools: dict[str, Tool]) -> frozenset[str]:
    member, phase = turn.member, turn.frame.phase
    hidden = set()
    for tool in tools.values():
        if tool.when and not await settle(tool.when(turn.readonly_context(member.name))):
            hidden.add(tool.name)
        elif turn.tracing and (branch := guard_branch(member.name, tool)):
            turn.events.append(BranchEvent(member.name, branch))
    if member.agent.staged and phase != "task_execution":
        hidden |= tools.keys() - ({planning.TOOL_NAME} if phase != "response" else set())
    if planning.TOOL_NAME in tools and turn.progress.plans and not planning.plan_of(turn):
        hidden.add(planning.TOOL_NAME)
    return frozenset(hidden)


def _replacement(turn: Turn) -> list[Section]:
    config = turn.member.config
    text, source = config.replace, config.source
    if turn.replacement is not None:
        turn.member.check_replaceable()
        text, source = turn.replacement, "messages[0]"
    return [Section("replace", source, text)] if text else []


async def _instruction(turn: Turn) -> list[Section]:
    member = turn.member
    if member.template:
        section = member.template.render(turn.state)
        return [] if not section.text or section.text.isspace() else [section]
    provider = member.config.append
    if isinstance(provider, Section):
        return [provider]
    return await _computed(turn, "instruction", provider) if callable(provider) else []


async def _computed(turn: Turn, name: str, function: InstructionProvider | None) -> list[Section]:
    if function is None:
        return []
    reads = turn.state.temp_reads
    try:
        text = await settle(function(turn.readonly_context(turn.frame.agent)))
    except Exception as error:
        error.add_note(f"while computing the {name} at {source_of(function)}")
        raise
    return _as_sections(text, name, function, turn.state.temp_reads > reads)


def _as_sections(text: PromptText, name: str, function: object, one_off: bool) -> list[Section]:
    if isinstance(text, str):
        text = Section(name, source_of(function), text)
    given = [text] if isinstance(text, Section) else text or []
    if not isinstance(given, list | tuple) or not all(isinstance(s, Section) for s in given):
        raise ConfigError(
            f"{source_of(function)}: the {name} function must return text, not {text!r:.80}."
        )
    kept = [section for section in given if section.text and not section.text.isspace()]
    return [replace(section, stored=NOT_STORED) for section in kept] if one_off else kept


def _tool_list(offered: list[Tool]) -> list[Section]:
    names = ", ".join([tool.name for tool in offered if not tool.spec.routes])
    return (
        [Section("tools", "the agent's tools", f"Use your tools when they help: {names}.")]
        if names
        else []
    )


def _preset_name(turn: Turn) -> str:
    """A built-in preset's name, or that of an MCP prompt."""
    member, phase = turn.member, turn.frame.phase
    default = "rag_reason" if phase == "reason" and turn.progress.has_files else phase
    if not (chosen := member.config.preset):
        return default
    name = _BUILTIN.get(chosen, str(chosen))
    own_phase = name if name in ("task_execution", "review", "response") else "reason"
    return name if not member.agent.staged or name == "minimal" or phase == own_phase else default


async def _preset(turn: Turn, slots: presets.Slots, lasting: list[Section]) -> list[Section]:
    member, name = turn.member, _preset_name(turn)
    if not member.prompt_server:
        return presets.fill(name, member.name, slots, lasting)

    def joined(sections: Sequence[Section]) -> str:
        return SEPARATOR.join([section.text for section in sections])

    arguments = {slot: joined(sections) for slot, sections in slots.items() if slot != "planning"}
    arguments["memory"] = SEPARATOR.join(filter(None, [arguments["memory"], turn.progress.summary]))
    arguments |= {"user_message": turn.user_content, "agent_name": member.name}
    section, used = await member.prompt_server.get(
        context_for(turn), MCP_PROMPT_NAMES.get(name, name), arguments
    )
    if any(s.stored is not None for slot in used for s in slots.get(slot, ())):
        section = replace(section, stored=NOT_STORED)
    # What the server's prompt has no argument for still follows it.
    rest = {slot: sections for slot, sections in slots.items() if slot not in used}
    return [section] * bool(section.text) + presets.fill("minimal", member.name, rest, lasting)
