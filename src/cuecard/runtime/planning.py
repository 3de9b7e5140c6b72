"""The plan: its tool, its rules as code, and the phases of a staged run that follow from it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.errors import ToolError
from cuecard.core.events import NoticeEvent, PlanEvent
from cuecard.core.messages import AssistantMessage, Todo, ToolResult
from cuecard.core.prompts import Section
from cuecard.core.state import to_text
from cuecard.runtime.invoking import RunContext
from cuecard.runtime.progress import Plan
from cuecard.runtime.turn import Turn
from cuecard.tools.base import Tool, ToolContext
from cuecard.tools.function import tool

TOOL_NAME = "manage_todo_list"
MAX_CORRECTIONS = 3  # in a row
MAX_REVIEWS = 2
_OPEN = ("not-started", "in-progress")
_SOURCE = "cuecard/runtime/planning.py"


class Item(Struct):
    id: int
    title: str | None = None
    status: Literal["not-started", "in-progress", "completed", "blocked"] | None = None
    evidence: str | None = None


def plan_of(turn: Turn) -> Plan | None:
    """The plan whose rules hold for the agent at work."""
    agent = turn.member.agent
    if not (agent.planning or agent.staged):
        return None
    plan = turn.progress.plans.setdefault(agent.name, Plan())
    return None if plan.given_up else plan


def carry_over(turn: Turn) -> None:
    """A new request keeps only an unfinished plan, and must write or update it before all else."""
    turn.progress.plans = {
        agent: Plan(plan.items)
        for agent, plan in turn.progress.plans.items()
        if any(item.status != "completed" for item in plan.items)
    }


@cache
def plan_tool() -> Tool:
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
        assert isinstance(ctx, RunContext)
        plan = ctx._turn.progress.plans[ctx.agent_name]
        if operation == "read":
            return plan.items
        before = _in_progress(plan)
        plan.revised = plan.current or operation == "update"
        plan.items = _checked(plan.items if operation == "update" else (), todoList or [])
        plan.just_moved_on = (
            ctx._turn.frame.phase == "task_execution" and _in_progress(plan) != before
        )
        plan.current, plan.stale, plan.corrections = True, False, 0
        ctx.events.append(PlanEvent(ctx.agent_name, plan.items))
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


def sections(plan: Plan) -> list[Section]:
    """The plan as quoted data. Each item is one line of JSON, so none can end the fence."""
    if not plan.items:
        return []
    lead = (
        "Your plan, as data:"
        if plan.current
        else "An unfinished plan from an earlier request, as data. Replace it unless it still fits:"
    )
    quoted = "\n".join(map(to_text, plan.items))
    return [Section("plan", TOOL_NAME, f"{lead}\n```json\n{quoted}\n```")]


def owed(plan: Plan) -> str | None:
    """What the model must do before it may use another tool or answer."""
    if not plan.current:
        return f"write a plan first, with one call to {TOOL_NAME} and no other call."
    return f"update the plan with {TOOL_NAME} first." if plan.stale else None


def owed_for_answer(plan: Plan) -> str | None:
    """A plan of several steps that was written and then ignored needs an update too."""
    ignored = not plan.revised and sum([item.status in _OPEN for item in plan.items]) > 1
    reminder = f"update the plan with {TOOL_NAME} first: say what is done, and what is blocked."
    return owed(plan) or (reminder if ignored else None)


def refusal(turn: Turn, called: Tool) -> str | None:
    plan = plan_of(turn)
    if plan is None or called.name == TOOL_NAME:
        return None
    # The first plan stands alone: calls made beside it were chosen without one.
    return owed(plan if turn.frame.planned else Plan())


def after_calls(turn: Turn) -> None:
    """Judge a finished batch of calls."""
    if not (plan := plan_of(turn)):
        return
    frame = turn.frame
    results = [
        message
        for message in turn.messages[frame.asked_at :]
        if isinstance(message, ToolResult) and message.branch == frame.branch
    ]
    if any(r.name != TOOL_NAME and r.status != "not_started" for r in results):
        plan.stale, plan.just_moved_on = True, False
    elif owed(plan) or all(result.status != "done" for result in results):
        _count_correction(turn, plan)


def rejects_answer(turn: Turn) -> bool:
    """Whether an answer must be dropped, so that the model sees to its plan first."""
    plan = plan_of(turn)
    if (
        plan is None
        or not (duty := owed_for_answer(plan))
        or (turn.member.agent.staged and plan.current)
    ):
        return False
    _count_correction(turn, plan)
    if not plan.given_up and not turn.is_replaced:
        text = f"Your last reply was not shown to the user. You must {duty}"
        turn.correction = Section("correction", _SOURCE, text)
    return not plan.given_up


def _count_correction(turn: Turn, plan: Plan) -> None:
    plan.corrections += 1
    if plan.corrections > MAX_CORRECTIONS:
        agent = turn.frame.agent
        message = (
            f"'{agent}' kept breaking the planning rules, so this turn goes on without a plan."
        )
        turn.events.append(NoticeEvent(agent, "planning_gave_up", message))
        if plan.items:
            turn.events.append(PlanEvent(agent, ()))
        plan.items, plan.given_up = (), True


def next_phase(turn: Turn, report: AssistantMessage | None) -> str:
    """The phase of a staged run after a batch of calls, or after `report`, a reply in words."""
    frame, plan = turn.frame, plan_of(turn)
    if plan and report and frame.phase == "task_execution":
        if not plan.just_moved_on:  # else the words are about the item that it closed itself
            _complete_task(turn, plan, report.text)
        plan.just_moved_on = False
    work_remains = plan is not None and any(item.status in _OPEN for item in plan.items)
    if frame.phase == "reason":
        if plan and not plan.current:
            return "reason"
        return "task_execution" if work_remains or not plan else "review"
    if frame.phase == "review":
        if work_remains:
            return "task_execution"
        return "response" if report else "review"
    if frame.phase == "task_execution" and not work_remains and (plan or report):
        frame.reviews += 1
        return "review" if frame.reviews <= MAX_REVIEWS else "response"
    return frame.phase


def _complete_task(turn: Turn, plan: Plan, report: str) -> None:
    """A reply in words closes the item in progress, and is its evidence."""
    items = list(plan.items)
    for before, after in (("in-progress", "completed"), ("not-started", "in-progress")):
        if (i := next((i for i, x in enumerate(items) if x.status == before), None)) is not None:
            items[i] = replace(items[i], status=after)
            if after == "completed":
                items[i] = replace(
                    items[i], evidence=" ".join(report.split())[:200] or "No report."
                )
    plan.items, plan.stale = tuple(items), False
    turn.events.append(PlanEvent(turn.frame.agent, plan.items))
