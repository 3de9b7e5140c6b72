"""Plays the workloads through one client, in that client's environment, and prints the tokens.

A client is a module here. Its `FORMS` are the ways to write the agent, the plain one first, and
`start(form, model, url, long)` gives a function that opens a session, or None if that form does not
apply to the model. A session is an async function that takes a turn's text. With `long`, the form
asks for the provider's longer cache lifetime.
"""

import asyncio
import inspect
import json
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from importlib import import_module
from itertools import product
from typing import Any

from . import workloads
from .provider import Provider
from .rules import LIFETIMES, LONG, SHORT, Block, Cache, Call, opening, tool_text
from .workloads import MODELS, POLICY, SECONDS_A_CALL, TOOLS, WORKLOADS, Turn, compact, now

Session = Callable[[str], Awaitable[object]]


async def play(
    client: Any, form: str, model: str, sessions: list[list[Turn]], long: bool = False
) -> dict[str, int] | None:
    """The tokens billed, and how many calls lacked the current value. All else must be sent."""
    now.echo = False
    with Provider(MODELS[model], model) as provider:
        if not (open_session := client.start(form, model, provider.url, long)):
            return None
        for turns in sessions:
            session: Session = open_session()
            for count, turn in enumerate(turns, 1):
                now.time += turn.wait
                now.value = turn.value or now.value
                provider.script[:], provider.calls[:] = [*turn.calls, turn.answer], []
                await session(turn.question)
                assert not provider.script, "a call is missing"
                last = provider.calls[-1].text
                assert last.count(POLICY[:200]) == last.count(POLICY[-200:]) == 1, "no policy"
                assert all(past.question in last for past in turns[:count]), "a question is missing"
                assert all(past.answer in last for past in turns[: count - 1]), "a reply is missing"
        return dict(provider.cache.tokens)


def _steps(turns: list[Turn]) -> Iterator[tuple[float, list[str], str]]:
    """For each call of a session: the seconds before it, its new messages, and the value."""
    new: list[str] = []
    for turn in turns:
        now.value, wait = turn.value or now.value, turn.wait
        new.append(opening("user") + turn.question)
        for name, arguments in turn.calls:
            yield wait + SECONDS_A_CALL, new, now.value
            result = getattr(workloads, name)(**arguments)
            wait, new = (
                0,
                [f"{opening('call')}{name} {compact(arguments)}", opening("user") + result],
            )
        yield wait + SECONDS_A_CALL, new, now.value
        new = [opening("assistant") + turn.answer]


def ideal(form: str, model: str, sessions: list[list[Turn]], long: bool) -> dict[str, int]:
    """A client that adds no word of its own, and knows when the next call will come.

    It sends the value after the history: "appended" once for each change, or "dropped" each call.
    """
    provider = MODELS[model]
    cache, mark, time = Cache(provider), (LONG if long else SHORT).get(provider, ""), 0.0
    head = []
    for tool in TOOLS:
        names = dict.fromkeys(inspect.signature(tool).parameters, {"type": "string"})  # noqa: RUF024
        schema = {"type": "object", "properties": names} | ({"required": [*names]} if names else {})
        head.append(tool_text(tool.__name__, tool.__doc__ or "", schema))
    head.append(opening("system") + POLICY)
    for turns in sessions:
        steps, history, sent = list(_steps(turns)), list(head), ""
        for (wait, new, value), following in zip(steps, [*steps[1:], None], strict=True):
            ends = [len(head) - 1, len(history) - 1]
            history += new
            if form == "appended" and value != sent:
                history.append(sent := value)
            if following and following[0] <= LIFETIMES.get(mark, 0):
                ends.append(len(history) - 1)
            blocks = [Block(text, mark * (at in ends)) for at, text in enumerate(history)]
            time += wait
            cache.bill(Call(blocks + [Block(value)] * (form == "dropped")), time)
    return dict(cache.tokens)


async def main(name: str) -> None:
    client = None if name == "ideal" else import_module(f".with_{name}", __package__)
    forms = client.FORMS if client else ["appended", "dropped"]
    for form, model, workload, long in product(forms, MODELS, WORKLOADS, (False, True)):
        if long and (workload != "pauses" or MODELS[model] not in LONG):
            continue  # without pauses the longer lifetime only costs more
        if form.startswith("script") and workload != "topics":
            continue
        sessions = WORKLOADS[workload]
        if client:
            tokens = await play(client, form, model, sessions, long)
        else:
            tokens = ideal(form, model, sessions, long)
        if tokens:
            row = {"form": form, "long": long, "model": model, "workload": workload}
            print(json.dumps(row | {"tokens": tokens}), flush=True)


if __name__ == "__main__":
    logging.getLogger("cuecard").setLevel(logging.ERROR)  # some forms earn its notice of waste
    asyncio.run(main(sys.argv[1]))
