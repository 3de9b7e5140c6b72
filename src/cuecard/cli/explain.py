"""`cuecard explain`: what a model is told, or was told."""

import asyncio
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import click
from msgspec.structs import asdict
from msgspec.structs import replace as replace_fields

from cuecard.cli.draw_changes import draw_advice, draw_calls
from cuecard.cli.draw_prompt import draw_prompt
from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import echo, inert, print_json
from cuecard.core.errors import SessionError
from cuecard.core.offline import PREVIEW, offline
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.prompt.changes import CallChanges, review
from cuecard.prompt.headings import headings
from cuecard.prompt.literals import with_lines
from cuecard.runtime.cache_advice import Advice, advise_stored
from cuecard.sessions.base import SessionKey

Calls = list[tuple[CallRecord, CallChanges]]


@click.command("explain")
@click.argument("file", required=False, type=click.Path(readable=False))
@click.option("--topic", metavar="NAME", help="This topic or sub-agent, not the one that is next.")
@click.option(
    "--phase",
    type=click.Choice(["reason", "task_execution", "review", "response"]),
    help="This phase of a staged run.",
)
@click.option("--message", metavar="TEXT", help="The user's next message.")
@click.option("--turn", type=click.IntRange(1), metavar="N", help="What a past turn was sent.")
@click.option("--graph", is_flag=True, help="Print the agents and their routes as Mermaid.")
@click.option("--raw", is_flag=True, help="Print only the prompt's text.")
@shared_options(without=["yes"])
@offline(PREVIEW, whole_process=True)
def command(
    file: str | None,
    topic: str | None,
    phase: str | None,
    message: str | None,
    turn: int | None,
    graph: bool,
    raw: bool,
    options: Options,
) -> None:
    """Show the exact prompt, and where each part comes from. No model is called.

    With --session, also show what changed between its calls and what missed the cache. Past
    calls are stored with the session, so they need no FILE.

    \b
      cuecard explain assistant.yaml --state user_name=Ada
      cuecard explain --session ID --turn 3
    """
    if file and options.agent:
        raise click.UsageError("Give FILE or --agent, not both.")
    options = replace(options, agent=file or options.agent)
    stored = options.session or options.resume
    if turn and not stored:
        raise click.UsageError("--turn needs --session or --continue.")
    if graph:
        _print_graph(options)
        return
    calls, advice = _session(options) if stored else ([], [])
    if turn or (stored and not options.agent):
        call = _past_call(calls, turn, topic, phase)
        calls = [pair for pair in calls if turn in (None, pair[0].turn)]
        advice = [one for one in advice if any(c.call in one.calls for _, c in calls)]
        prompt, title = (
            replace_fields(call.prompt, model=call.model),
            f"as sent in turn {call.turn}",
        )
    else:
        prompt, title = _next_prompt(options, message, topic, phase), "next call" * bool(stored)

    if options.json:
        past = {
            "calls": [_as_json(*pair) for pair in calls],
            "advice": [a.to_json() for a in advice],
        }
        prompt = with_lines(prompt)
        outline = [heading for section in prompt.sections for heading in headings(section)]
        print_json(prompt.to_json() | {"headings": outline} | (past if stored else {}))
    elif raw:
        print(inert(prompt.text) if sys.stdout.isatty() else prompt.text)
    else:
        parts = (
            draw_prompt(prompt, sys.stdout, title),
            _skipped(prompt),
            draw_calls(calls, advice),
            draw_advice(advice),
        )
        echo("\n".join(filter(None, parts)))


def _skipped(prompt: Prompt) -> str:
    names = inert(", ".join(prompt.skipped))
    return f"\nNot run for this preview, so a real prompt may differ: {names}" if names else ""


def _print_graph(options: Options) -> None:
    from cuecard.runtime.graph import graph_of

    graph = graph_of(options.runner())
    print_json(graph) if options.json else echo(graph.mermaid())


def _next_prompt(
    options: Options, message: str | None, topic: str | None, phase: str | None
) -> Prompt:
    with redirect_stdout(sys.stderr):  # an instruction function may print
        conversation = options.conversation()
        return asyncio.run(conversation.explain(message, agent=topic, phase=phase or "reason"))


def _session(options: Options) -> tuple[Calls, list[Advice]]:
    named = options.agent and options.find_session(options.load().name)
    info = named or options.stored_session()
    calls = asyncio.run(options.sessions.get_calls(**info.ids))
    advice = asyncio.run(advise_stored(options.sessions, SessionKey(**info.ids), calls))
    return list(zip(calls, review(calls), strict=True)), advice


def _past_call(calls: Calls, turn: int | None, topic: str | None, phase: str | None) -> CallRecord:
    for call, _ in reversed(calls):
        prompt = call.prompt
        if (
            turn in (None, call.turn)
            and topic in (None, prompt.agent)
            and phase in (None, prompt.phase)
        ):
            return call
    asked = f" in turn {turn}" * bool(turn) + f" as '{topic}'" * bool(topic)
    asked += f" in the {phase} phase" * bool(phase)
    last = (
        f" Its last was in turn {calls[-1][0].turn}, as '{calls[-1][0].prompt.agent}'."
        if calls
        else ""
    )
    raise SessionError(f"The session made no model call{asked}.{last}")


def _as_json(call: CallRecord, changes: CallChanges) -> dict[str, object]:
    about = {"turn": call.turn, "agent": call.prompt.agent, "phase": call.prompt.phase}
    sent = {"model": call.model, "usage": call.usage, "head": call.head, "error": call.error}
    return {**about, **sent, "version": call.version, **asdict(changes)}
