"""A turn in phases: plan, work, review, answer. `Agent(staged=True)` adds this."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.messages import ToolResult
from cuecard.extensions.base import NotYet, Parts
from cuecard.extensions.planning import TOOL_NAME, Plan, Planning, plan_of, set_items
from cuecard.tools.base import ToolContext

MAX_REVIEWS = 2


class _Stages(Struct, omit_defaults=True):
    announced: bool = False
    reviews: int = 0


class Staging(Planning):
    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        if not (stages := ctx.stored("staging", _Stages, lasts="task")).announced:
            stages.announced = True
            ctx.enter_phase(ctx.phase)
        quiet = parts.quiet
        await super().contribute(ctx, parts)
        parts.phased, parts.quiet, parts.working = True, quiet, ctx.phase != "response"
        if ctx.phase != "task_execution":
            parts.only = {TOOL_NAME} if parts.working else set()

    def after_calls(self, ctx: ToolContext, results: Sequence[ToolResult]) -> None:
        super().after_calls(ctx, results)
        if not ctx.outcome:
            _advance(ctx, None)

    def before_answer(self, ctx: ToolContext, text: str) -> NotYet | None:
        if not plan_of(ctx).current and (verdict := super().before_answer(ctx, text)):
            return verdict
        if ctx.phase == "response":
            return None
        _advance(ctx, text)
        return NotYet(keep=True)


def _advance(ctx: ToolContext, report: str | None) -> None:
    if (phase := _next_phase(ctx, plan_of(ctx), report)) != ctx.phase:
        ctx.enter_phase(phase)


def _next_phase(ctx: ToolContext, plan: Plan, report: str | None) -> str:
    """The phase after a batch of calls, or after `report`, a reply in words."""
    has_plan, reported = not plan.given_up, report is not None
    if has_plan and report is not None and ctx.phase == "task_execution":
        if not plan.just_moved_on:  # else the words are about the item that it closed itself
            _complete_item(ctx, plan, report)
        plan.just_moved_on = False
    if ctx.phase == "reason":
        if has_plan and not plan.current:
            return "reason"
        return "task_execution" if plan.work_remains or not has_plan else "review"
    if ctx.phase == "review":
        if plan.work_remains:
            return "task_execution"
        return "response" if reported else "review"
    if ctx.phase == "task_execution" and not plan.work_remains and (has_plan or reported):
        stages = ctx.stored("staging", _Stages, lasts="task")
        stages.reviews += 1
        return "review" if stages.reviews <= MAX_REVIEWS else "response"
    return ctx.phase


def _complete_item(ctx: ToolContext, plan: Plan, report: str) -> None:
    """A reply in words closes the item in progress, and is its evidence."""
    items, statuses = list(plan.items), [item.status for item in plan.items]
    if "in-progress" in statuses:
        at, evidence = statuses.index("in-progress"), " ".join(report.split())[:200]
        items[at] = replace(items[at], status="completed", evidence=evidence or "No report.")
    if "not-started" in statuses:
        at = statuses.index("not-started")
        items[at] = replace(items[at], status="in-progress")
    plan.stale = False
    set_items(ctx, plan, items)
