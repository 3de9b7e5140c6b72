"""A plan that the model keeps, and its rules as code. `Agent(planning=True)` adds this."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ToolError
from cuecard.core.events import PlanEvent
from cuecard.core.files import Location
from cuecard.core.messages import Todo, ToolResult
from cuecard.core.prompts import Section
from cuecard.core.state import to_text
from cuecard.extensions.base import Extension, NotYet, Parts
from cuecard.prompt import presets
from cuecard.tools.base import Arguments, Tool, ToolContext
from cuecard.tools.function import tool

TOOL_NAME = "manage_todo_list"
MAX_CORRECTIONS = 3  # in a row
_OPEN = ("not-started", "in-progress")
_SOURCE = Location("cuecard/extensions/planning.py")
_WRITE_ONE = f"write a plan first, with one call to {TOOL_NAME} and no other call."
Plans = dict[str, tuple[Todo, ...]]  # by agent; they outlast a turn


class Plan(Struct, omit_defaults=True):
    """One agent's plan in one turn."""

    items: tuple[Todo, ...] = ()
    current: bool = False  # written or updated in this turn
    planned: bool = False  # and so before the model's latest reply
    stale: bool = False  # other tools ran since
    revised: bool = False  # updated since it was written, so the model does keep it
    just_moved_on: bool = False  # the item in progress has only now become so
    looked: bool = False  # the latest reply only read, ahead of any plan
    correction: str = ""  # for the next model call
    corrections: int = 0
    given_up: bool = False

    @property
    def work_remains(self) -> bool:
        return any(item.status in _OPEN for item in self.items)

    @property
    def owed(self) -> str | None:
        """What the model must do before it may use another tool."""
        if not self.current:
            return _WRITE_ONE
        return f"update the plan with {TOOL_NAME} first." if self.stale else None

    @property
    def owed_for_answer(self) -> str | None:
        """A plan of several steps that was written and then ignored needs an update too."""
        ignored = not self.revised and sum([item.status in _OPEN for item in self.items]) > 1
        reminder = f"update the plan with {TOOL_NAME} first: say what is done, and what is blocked."
        return self.owed or (reminder if ignored else None)


class Planning(Extension):
    """With `read_first`, tools that are `read_only`, and an answer from them, need no plan."""

    def __init__(self, *, read_first: bool = False) -> None:
        self._read_first = read_first

    def fingerprint(self) -> tuple[str, ...]:
        return type(self).__name__, str(self._read_first)

    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        plan = plan_of(ctx)
        parts.tools.append(_plan_tool())
        if plan.given_up:
            parts.hidden.add(TOOL_NAME)
            return
        plan.planned, plan.looked = plan.current, False
        parts.quiet |= self._owed_for_answer(plan) is not None
        if ctx.phase != "response":
            parts.planning += [presets.builtin("planning"), *[_READ_FIRST] * self._read_first]
        if plan.items:
            parts.context.append(_as_data(plan))
        if plan.correction:
            parts.context.append(Section("correction", _SOURCE, plan.correction))
            plan.correction = ""

    def hold(self, ctx: ToolContext, tool: Tool, arguments: Arguments) -> str | None:
        plan = plan_of(ctx)
        if plan.given_up or tool.name == TOOL_NAME:
            return None
        if plan.planned:
            return plan.owed
        plan.looked |= (may_look := self._read_first and tool.read_only)
        # The first plan stands alone: calls made beside it were chosen without one.
        return None if may_look else _WRITE_ONE

    def after_calls(self, ctx: ToolContext, results: Sequence[ToolResult]) -> None:
        plan = plan_of(ctx)
        if plan.given_up or plan.looked:
            return
        if any(r.name != TOOL_NAME and r.status != "not_started" for r in results):
            plan.stale, plan.just_moved_on = True, False
        elif plan.owed or all(result.status != "done" for result in results):
            _count_correction(ctx, plan)

    def before_answer(self, ctx: ToolContext, text: str) -> NotYet | None:
        plan = plan_of(ctx)
        if plan.given_up or not (duty := self._owed_for_answer(plan)):
            return None
        plan.correction = f"Your last reply was not shown to the user. You must {duty}"
        _count_correction(ctx, plan)
        return None if plan.given_up else NotYet()

    def _owed_for_answer(self, plan: Plan) -> str | None:
        only_read = self._read_first and not (plan.current or plan.corrections)
        return None if only_read else plan.owed_for_answer


_READ_FIRST = Section(
    "planning",
    _SOURCE,
    "You may use tools that only read before you plan. If they are enough, answer without one.",
)


def plan_of(ctx: ToolContext) -> Plan:
    """A new request keeps only an unfinished plan, and must write or update it before all else."""
    plan = ctx.stored(f"plan {ctx.agent_name}", Plan, lasts="task" if ctx.branch else "turn")
    if not (plan.current or plan.given_up or ctx.branch):
        earlier = ctx.stored("plans", Plans).pop(ctx.agent_name, ())
        if any(item.status != "completed" for item in earlier):
            plan.items = ctx.stored("plans", Plans)[ctx.agent_name] = earlier
    return plan


def plan_in(notes: Mapping[str, Any], agent: str) -> tuple[Todo, ...]:
    """An agent's plan, from the notes of a stored session."""
    return msgspec.convert(notes.get("plans", {}), Plans).get(agent, ())


def set_items(ctx: ToolContext, plan: Plan, items: Sequence[Todo]) -> None:
    plan.items = tuple(items)
    if not ctx.branch:
        ctx.stored("plans", Plans)[ctx.agent_name] = plan.items
    ctx.events.append(PlanEvent(ctx.agent_name, plan.items))


class Item(Struct):
    id: int
    title: str | None = None
    status: Literal["not-started", "in-progress", "completed", "blocked"] | None = None
    evidence: str | None = None


@cache
def _plan_tool() -> Tool:
    async def manage_todo_list(
        ctx: ToolContext,
        operation: Literal["read", "write", "update"],
        todoList: list[Item] | None = None,
    ) -> Any:
        """Keep the plan for the user's request. Call it before any other tool, and after each.

        While work remains, exactly one item is in-progress. A completed item needs one line of
        evidence.

        Args:
            operation: "write" replaces the plan; "update" changes or adds items by id.
            todoList: The items, in order. Leave it out for "read".
        """
        plan = plan_of(ctx)
        if operation == "read":
            return plan.items
        before = _in_progress(plan)
        plan.revised = plan.current or operation == "update"
        set_items(ctx, plan, _checked(plan.items if operation == "update" else (), todoList or []))
        plan.just_moved_on = ctx.phase == "task_execution" and _in_progress(plan) != before
        plan.current, plan.stale, plan.corrections = True, False, 0
        return "The plan is saved."

    return tool(manage_todo_list, sequential=True, read_only=True)


def _in_progress(plan: Plan) -> list[int]:
    return [item.id for item in plan.items if item.status == "in-progress"]


def _checked(before: Sequence[Todo], given: list[Item]) -> tuple[Todo, ...]:
    if not given or len({item.id for item in given}) < len(given):
        raise ToolError("todoList needs at least one item, and each item its own id.")
    by_id = {todo.id: todo for todo in before}
    for item in given:
        fields = {k: v for k, v in msgspec.structs.asdict(item).items() if v is not None}
        todo = replace(by_id.get(item.id, Todo(item.id, "")), **fields)
        todo = replace(
            todo, title=" ".join(todo.title.split()), evidence=" ".join(todo.evidence.split())
        )
        if not todo.title:
            raise ToolError(f"item {item.id} needs a title.")
        if todo.status == "completed" and not todo.evidence:
            raise ToolError(f"item {item.id} is completed, so it needs one line of evidence.")
        by_id[item.id] = todo
    statuses = [todo.status for todo in by_id.values()]
    if any(status in _OPEN for status in statuses) and statuses.count("in-progress") != 1:
        raise ToolError(
            "exactly one item must be in-progress while work remains, "
            f"not {statuses.count('in-progress')}. The plan is unchanged."
        )
    return tuple(by_id.values())


def _as_data(plan: Plan) -> Section:
    """Each item is one line of JSON, so none can end the fence."""
    lead = (
        "Your plan, as data:"
        if plan.current
        else "An unfinished plan from an earlier request, as data. Replace it unless it still fits:"
    )
    quoted = "\n".join(map(to_text, plan.items))
    return Section("plan", TOOL_NAME, f"{lead}\n```json\n{quoted}\n```", moves="anywhere")


def _count_correction(ctx: ToolContext, plan: Plan) -> None:
    plan.corrections += 1
    if plan.corrections > MAX_CORRECTIONS:
        problem = "kept breaking the planning rules, so this turn goes on without a plan."
        ctx.notice("planning_gave_up", f"'{ctx.agent_name}' {problem}")
        if plan.items:
            set_items(ctx, plan, ())
        plan.given_up = True
