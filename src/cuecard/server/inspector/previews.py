"""The next call of a session, and which topics an edit or unsent state would affect."""

from contextlib import suppress

from msgspec import Struct

from cuecard.core.errors import CuecardError, StateError
from cuecard.core.prompts import Prompt
from cuecard.prompt.changes import Change, compare
from cuecard.prompt.literals import with_lines
from cuecard.runtime.options import RunOptions
from cuecard.runtime.runner import Runner
from cuecard.server.refusals import Refusal
from cuecard.server.reloading import Reloader
from cuecard.server.visits import Json, Visit


class PreviewRequest(Struct, forbid_unknown_fields=True):
    state: Json = {}  # that would go with the next message
    agent: str | None = None
    edited: bool = False  # compare with the agent as it was before the latest edit


async def preview(source: Reloader, visit: Visit, body: PreviewRequest) -> Json:
    """The next call's `prompt` or `error`, the `welcome`, and the state keys that are `refused`.

    `affected` has the changes in each topic that `state` or the latest edit makes.
    """
    runner, key = visit.runner, visit.key()
    refused = {name: why for name in body.state if (why := await _refusal(visit, name, body.state))}
    state = {name: value for name, value in body.state.items() if name not in refused}
    now = await visit.trusted(key, RunOptions(state=state))
    answer: Json = {"refused": refused, "affected": {}, "welcome": ""}
    with suppress(Exception):  # the prompt's error says more
        answer["welcome"] = await runner.welcome(**now)
    prompt = await _explained(runner, body.agent, now)
    answer |= {"error": prompt} if isinstance(prompt, str) else {"prompt": prompt.to_json()}
    earlier = (source.previous if body.edited else None) or runner
    if state or earlier is not runner:
        then = await visit.trusted(key, RunOptions())
        for name in [name for name, agent in runner.agents.items() if not agent.entry]:
            pair = await _explained(earlier, name, then), await _explained(runner, name, now)
            if changes := _changes(*pair):
                answer["affected"][name] = changes
    return answer


async def _refusal(visit: Visit, name: str, state: Json) -> str:
    """Why a turn would not take this key, if it would not."""
    options = RunOptions(state={name: state[name]})
    try:
        visit.vet(None, options)
        await visit.runner.welcome(**await visit.trusted(visit.key(), options))
    except Exception as error:
        return str(error) if isinstance(error, StateError | Refusal) else ""
    return ""


async def _explained(runner: Runner, agent: str | None, options: RunOptions) -> Prompt | str:
    """The prompt, or why there is none."""
    try:
        return with_lines(await runner.explain(agent=agent, **options))
    except Exception as error:  # an instruction function can raise anything
        return str(error) if isinstance(error, CuecardError) else repr(error)


def _changes(before: Prompt | str, after: Prompt | str) -> list[Change]:
    """A prompt that cannot be built counts as an empty one."""
    return compare(*[Prompt(()) if isinstance(one, str) else one for one in (before, after)])
