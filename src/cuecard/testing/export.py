"""Writes a stored conversation as a scenario that passes as it is."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec.structs import replace

from cuecard.core.errors import ConfigError, SessionError
from cuecard.core.facts import Ending, Routing, StateChange
from cuecard.core.files import MAX_FILE_BYTES, FileError, Location
from cuecard.core.keys import without_keys
from cuecard.core.listings import using_listings
from cuecard.core.messages import AssistantMessage
from cuecard.core.prompts import CallRecord
from cuecard.core.state import to_json
from cuecard.core.yaml_reader import Document
from cuecard.extensions.planning import TOOL_NAME
from cuecard.loaders import PathLike, load_agent
from cuecard.loaders.additions import Additions, additions_in
from cuecard.loaders.paths import DECLARATIVE, kind_of
from cuecard.runtime.agent import AnyAgent
from cuecard.runtime.runner import MAX_STEPS, PHASES, Runner
from cuecard.script import ScriptAgent
from cuecard.sessions.base import SessionInfo, SessionService
from cuecard.testing.files import LIMITS, cases_of
from cuecard.testing.format import Recorded, Said, ScenarioFile, Turn, listed
from cuecard.testing.player import Player
from cuecard.testing.projection import Projection, StoredTurn, split_turns
from cuecard.testing.recorded import ANY_TEXT, request_of
from cuecard.testing.replies import Scripted
from cuecard.testing.results import Outcome

_WORTH_A_CUT = 500  # characters
_LAST = ("turns", "mcp_listings")
_NO_FACTS = (
    "This session was stored without its starting state, its changes to the state, the calls that "
    "hooks and scripts made, and filtered outputs. Add those that the scenario needs."
)
_LEFT_OUT = "What --{} gave was not stored, since it may hold a key. Add it as '{}'."


class Export(NamedTuple):
    text: str  # YAML
    warning: str  # where it is not true to the session; the text says so too


async def export_scenario(
    store: SessionService,
    info: SessionInfo,
    agent_file: PathLike,
    *,
    actions: PathLike | None = None,
    folder: PathLike | None = None,
    agent: AnyAgent | None = None,  # as it is being served, though its file may now be broken
    additions: Additions | None = None,  # over those that the session stored
    turn: int | None = None,  # only this one, as a case for `cuecard compare`
    state: Mapping[str, Any] | None = None,  # over that turn's
) -> Export:
    """A session as a scenario of the agent in `agent_file`. No model and no tool is called.

    Paths are relative to `folder`, where the text will be saved. Without one they are absolute.
    """
    session = await store.get_session(**info.ids)
    calls, facts = await store.get_calls(**info.ids), await store.get_facts(**info.ids)
    if not (session and (stored := split_turns(session.messages, calls, facts))):
        raise SessionError(f"Session '{info.id}' has no turn to export.")
    try:
        in_file = load_agent(agent_file, actions=actions, mock_actions=True)
    except ConfigError:
        if not agent:
            raise
        in_file = None
    agent = in_file or agent
    assert agent
    given, (additions, left_out) = additions.given if additions else {}, additions_in(session)
    additions = replace(additions, **_flags(agent, calls, in_file) | given)
    if in_file:
        additions.with_paths(_still_there)
    left_out = [key for key in left_out if key not in given] + additions.inline
    player = Player(agent := additions.applied_to(agent) if in_file else agent)
    if agent.name != info.app_name and not any(
        c.prompt.agent in player.subject.agents for c in calls
    ):
        raise ConfigError(
            f"{agent_file}: session '{info.id}' is one of the agent '{info.app_name}'."
        )
    with using_listings({}) as listings:
        await player.subject.list_tools()
    runner = Runner(agent, info.app_name, info.user_id, store, Scripted.model)
    if approval := (await runner.status(info.id)).approval:
        stored[-1].waiting = approval.call_id

    warnings = [] if all(one.has_facts for one in stored) else [_NO_FACTS]
    warnings += [_LEFT_OUT.format(key.replace("_", "-"), key) for key in left_out]
    chosen = _playable(stored, warnings) if turn is None else [_numbered(stored, turn)]
    projections = [Projection(one, player.subject) for one in chosen]
    if not (turns := [projection.turn() for projection in projections]):
        raise SessionError(f"Session '{info.id}' has no turn that ran to its end.")
    warnings += [f"In turn {n}, {x}." for n, one in enumerate(projections, 1) for x in one.missing]
    # A file can connect no agent.
    connects = isinstance(agent, ScriptAgent) and bool(agent.script.connected)
    mocked = {name for one in turns for name in one.mocks}
    player.max_steps = max(MAX_STEPS, *[len(listed(one.model)) for one in turns])
    carried = msgspec.to_builtins(additions.with_paths(lambda path: _path(path, folder)).given)
    file = ScenarioFile(
        agent=_path(agent_file, folder),
        actions=_path(actions, folder) if actions else None,
        mock_actions=connects or any(projection.mock_actions for projection in projections),
        max_steps=player.max_steps,
        other_tools=sorted(mocked - player.subject.mockable.keys()),
        name=" ".join(session.title.split()) or session.id,
        user_id=session.user_id,
        state=turns[0].state,
        history=stored[0].earlier,
        turns=[replace(turns[0], state={}), *turns[1:]],
        **{key: value for key, value in carried.items() if key not in left_out},
    )
    if turn is not None:
        case = _as_case(file, stored, projections[0].stored, state or {})
        return _export(_as_yaml(case), warnings)
    file = replace(file, mcp_listings=listings.seen)
    outcome = await _try(text := _as_yaml(file), player)
    if outcome.failure:
        loosened = _as_yaml(await _loosen(file, player, calls))
        if (again := await _try(loosened, player)).status == "passed":
            warnings.append(f"Text that differs from run to run is written as {ANY_TEXT}.")
            text, outcome = loosened, again
    if outcome.status != "passed":
        warnings.append(f"As it is, it does not pass: {_first_problem(outcome)}")
    return _export(text, warnings)


def _export(text: str, warnings: list[str]) -> Export:
    warning = " ".join(warnings)
    comment = "".join(filter(str.isprintable, " ".join(warning.split())))
    return Export(f"# {comment}\n{text}" if warning else text, warning)


def _still_there(path: str) -> str:
    if not os.path.exists(os.path.expanduser(path)):
        raise ConfigError(
            f"{path}: the session ran with this, and it is not there. Say where it is now, by "
            "giving `cuecard sessions export` its --skills, --rules or --mcp-config."
        )
    return path


def _flags(
    agent: AnyAgent, calls: Sequence[CallRecord], in_file: AnyAgent | None
) -> dict[str, Any]:
    """What --staged or --planning added to the file's agent, going by its calls."""
    prompts = [call.prompt for call in calls if call.prompt.agent == agent.name]
    if in_file and (in_file.staged or in_file.planning):
        return {}
    if agent.staged or any(prompt.phase in PHASES[1:] for prompt in prompts):
        return {"staged": True}
    return {"planning": True} if any(TOOL_NAME in prompt.tools for prompt in prompts) else {}


def _numbered(stored: Sequence[StoredTurn], number: int) -> StoredTurn:
    for turn in stored:
        if number in (turn.user.turn, *[fact.turn for fact in turn.facts]):
            return turn
    raise ConfigError(f"The session has no turn {number}.")


def _as_case(
    file: ScenarioFile, stored: list[StoredTurn], own: StoredTurn, state: Mapping[str, Any]
) -> ScenarioFile:
    """One turn, for a live model: the turns before it become its history and its state."""
    history, before = list[Said](), dict[str, Any]()
    for turn in stored[: stored.index(own)]:
        for change in turn.facts_of(StateChange):
            before = {k: v for k, v in (before | change.changed).items() if k not in change.removed}
        if turn.user.turn and not any(end.status == "refused" for end in turn.facts_of(Ending)):
            said = [m for m in turn.messages.values() if isinstance(m, AssistantMessage)]
            history += [*turn.earlier, Said(user=turn.user.text or "(a file)")]
            history += [Said(agent=m.text) for m in said if m.shown and m.text.strip()]
    only = replace(file.turns[0], model=[], recorded=None)
    return replace(
        file,
        name=" ".join(own.user.text.split())[:80] or file.name,
        state=before | file.state | dict(state),
        history=[*history, *own.earlier],
        turns=[replace(only, expect=replace(only.expect, error=None))],
    )


def _playable(stored: Sequence[StoredTurn], warnings: list[str]) -> Iterator[StoredTurn]:
    with_person = False
    for number, turn in enumerate(stored, 1):
        if any(ending.status == "cancelled" for ending in turn.facts_of(Ending)):
            warnings.append(f"Turn {number} was cut short, so the scenario stops before it.")
            return
        if with_person:
            warnings.append(
                f"A person took over at turn {number}, so the scenario stops before it."
            )
            return
        yield turn
        with_person = any(route.kind == "escalate" for route in turn.facts_of(Routing))


async def _try(text: str, player: Player, sent: list[CallRecord] | None = None) -> Outcome:
    """Play the scenario as it will be read."""
    try:
        if len(text) > MAX_FILE_BYTES:
            raise ConfigError(f"It is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
        document = Document(text, "the scenario", limits=LIMITS)
    except ConfigError as error:
        why = error.diagnostics[-1].message if isinstance(error, FileError) else error
        raise SessionError(f"This session does not fit in a scenario file. {why}") from None
    (case,) = cases_of(document, Path("export"))
    replies = Scripted(player.subject)
    return await player.play(case, replies=replies, on_call=None if sent is None else sent.append)


def _first_problem(outcome: Outcome) -> str:
    if not outcome.failure:
        return outcome.error
    problem = outcome.failure.problems[0]
    changed = [line for line in problem.diff.split("\n")[2:] if line.startswith(("-", "+"))]
    got = " ".join(changed[:2]) or problem.got
    return f"turn {outcome.failure.turn} expects {problem.expected}, and gets: {got:.300}"


async def _loosen(file: ScenarioFile, player: Player, calls: Sequence[CallRecord]) -> ScenarioFile:
    """If the agent is the version that it was, text that differs now is such as the time."""
    sent: list[CallRecord] = []
    unchecked = replace(file, turns=[*map(_unchecked, file.turns)])
    outcome = await _try(_as_yaml(unchecked), player, sent)
    if {call.version for call in sent} != {call.version for call in calls}:
        return file
    prompts = defaultdict(list)
    for call in sent:
        prompts[call.turn].append(request_of(call.prompt, player.subject).prompt)
    turns = []
    for number, turn in enumerate(file.turns, 1):
        assert turn.recorded
        now = prompts[number]
        requests = list(turn.recorded.requests)
        for index, (request, texts) in enumerate(zip(requests, now, strict=False)):
            if len(texts) == len(request.prompt):
                requests[index] = replace(request, prompt=[*map(_common, request.prompt, texts)])
        # Of an answer that `check_answer` replaced, only the new text was stored.
        reply = turn.recorded.reply
        reply = reply and _common(reply, "".join(outcome.replies[number - 1 : number]))
        turns.append(replace(turn, recorded=replace(turn.recorded, requests=requests, reply=reply)))
    return replace(file, turns=turns)


def _unchecked(turn: Turn) -> Turn:
    return replace(turn, recorded=Recorded())


def _common(then: str, now: str) -> str:
    """Whole lines, since what did not change today, such as the date, will."""
    lines = then.split("\n")
    opcodes = SequenceMatcher(None, lines, now.split("\n"), autojunk=False).get_opcodes()
    return "\n".join(
        [
            "\n".join(lines[a:b]) if tag in ("equal", "delete") else ANY_TEXT
            for tag, a, b, _, _ in opcodes
            if tag != "insert"
        ]
    )


def _as_yaml(file: ScenarioFile) -> str:
    keys = msgspec.to_builtins(file)
    keys["turns"] = [{k: v for k, v in turn.items() if v != {}} for turn in keys["turns"]]
    said = {key: keys[key] for key in ("name", "state", "history", "turns") if key in keys}
    keys |= without_keys(said, by_name=False)
    requests = [
        one for turn in keys["turns"] for one in turn.get("recorded", {}).get("requests", ())
    ]
    pieces = _pieces({text for request in requests for text in request.get("prompt", ())})
    for request in requests:
        if "prompt" in request:
            request["prompt"] = [piece for text in request["prompt"] for piece in pieces[text]]
        for key in ("tools", "setup"):
            if isinstance(request.get(key), dict):
                request[key] = _Shared(request[key])
    keys = dict(sorted(keys.items(), key=lambda item: (item[0] != "agent", item[0] in _LAST)))
    return yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _pieces(texts: set[str]) -> dict[str, list[str]]:
    """Each text, cut around long passages that others have too, so that those are written once.

    A recorded prompt is compared as its pieces joined by line breaks, so the cuts change nothing.
    """
    counts = Counter([line for text in texts for line in set(text.split("\n"))])
    found: dict[str, list[str]] = {}
    for text in texts:
        runs = groupby(text.split("\n"), lambda line: counts[line] > 1)
        passages = [(is_shared, "\n".join(lines)) for is_shared, lines in runs]
        cut = groupby(passages, lambda one: one[0] and len(one[1]) > _WORTH_A_CUT)
        found[text] = ["\n".join([passage for _, passage in group]) for _, group in cut]
    return found


async def find_agent_file(store: SessionService, info: SessionInfo) -> str:
    """The file, among the sources of a session's prompts, whose agent has the session's name."""
    sources = [s.source for call in await store.get_calls(**info.ids) for s in call.prompt.sections]
    # The first release stored a place as the text "file:line".
    files = [s.file if isinstance(s, Location) else s.rpartition(":")[0] for s in sources]
    for file in dict.fromkeys([*files, "agent.yaml"]):
        with suppress(ConfigError):
            if kind_of(file) in (*DECLARATIVE, ".agent") and load_agent(file).name == info.app_name:
                return file
    raise ConfigError(
        f"Session '{info.id}' belongs to the agent '{info.app_name}'. Give its file with --agent."
    )


def _path(path: PathLike, folder: PathLike | None) -> str:
    with suppress(ValueError):  # there is no relative path to another drive
        if folder is not None:
            return os.path.relpath(path, folder).replace(os.sep, "/")
    return os.path.abspath(path)


class _Shared(dict[str, Any]):
    """A mapping that many calls have."""


class _Dumper(yaml.SafeDumper):
    """Writes each long text, list of tools and setup once, and then refers to it."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._first: dict[object, object] = {}  # PyYAML refers only to the very same object

    def ignore_aliases(self, data: object) -> bool:
        return not (isinstance(data, _Shared) or (isinstance(data, str) and len(data) > 60))

    def represent_data(self, data: object) -> yaml.Node:
        if not self.ignore_aliases(data):
            data = self._first.setdefault(data if type(data) is str else to_json(data), data)
        return super().represent_data(data)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def text(self, text: str) -> yaml.ScalarNode:
        """Quotes what Cuecard would read as a number or a boolean, though PyYAML would not."""
        unsure = text[:1] in "-+.0123456789" or text.lower() in ("true", "false")
        printable = text.replace("\n", "").isprintable()
        style = "|" if printable and "\n" in text else '"' if unsure or not printable else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(_Shared, _Dumper.represent_dict)
