"""Holds a scripted turn to what was recorded when its replies were really given."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from cuecard.core.files import Location
from cuecard.core.keys import HIDDEN
from cuecard.core.prompts import NOT_STORED, Prompt, Section
from cuecard.testing.checks import Called, PlayedTurn, Problem, as_called, show
from cuecard.testing.format import Recorded, RecordedRequest
from cuecard.testing.snapshots import difference
from cuecard.testing.subject import Subject

ANY_TEXT = "[...]"
_CUECARDS = ("suffix", "tool_format", "tools", "plan", "placement")  # names of sections
# A key goes with its quotes, since it is null on a machine that lacks it.
_WILDCARD = re.compile("|".join(map(re.escape, [ANY_TEXT, NOT_STORED, f'"{HIDDEN}"', HIDDEN])))
_PATHS = re.compile(  # as load_skill and a rule's hold on a call give them
    r"(?<=instructions\. Its folder, ).*?(?=, holds: )"
    r"|(?<=have just joined your instructions \().*?(?=\)\. Read them)"
)
_MEANT = f"If that is meant, edit 'recorded' or delete it. There, {ANY_TEXT} stands for any text."


def without_paths(result: str) -> str:
    """Cuecard's own results name files as the working folder sees them, and a test has its own."""
    return _PATHS.sub(ANY_TEXT, result)


def request_of(prompt: Prompt, subject: Subject) -> RecordedRequest:
    """What the agent's author decides of a model call. Cuecard's own words change with releases."""
    tools = {
        spec.name: f"{spec.description}\n{show(spec.parameters)}".strip()
        if spec.parameters.get("properties")
        else spec.description
        for spec in prompt.specs
    }
    sections = [section.redacted() for section in prompt.sections if _is_authors(section)]
    return RecordedRequest(
        topic=prompt.agent,
        prompt=[section.text for section in sorted(sections, key=_rank)],
        tools=tools or list(prompt.tools),
        schema=show(prompt.output_schema) if prompt.output_schema else None,
        setup=subject.setups.get(prompt.agent, {}),
    )


def _rank(section: Section) -> tuple[str, str, int, str]:
    """Fixed sections keep their order. The others take one that does not depend on their place."""
    if section.moves == "never":
        return "", "", 0, ""
    at = section.source if isinstance(section.source, Location) else Location("")
    unfilled = section.with_values({insert.name: insert.name for insert in section.inserts})
    return section.name, os.path.basename(at.file), at.line, unfilled.text


def _is_authors(section: Section) -> bool:
    built_in = str(section.source).startswith("cuecard/")
    return not (built_in or section.name in _CUECARDS)


def check_request(
    number: int, recorded: RecordedRequest, now: RecordedRequest
) -> Iterator[Problem]:
    if isinstance(recorded.tools, list):  # only their names are known
        now = replace(now, tools=list(now.tools), schema=recorded.schema and now.schema)
    if not recorded.setup:
        now = replace(now, setup={})
    what = f"what model call {number} was sent"
    return _compare("requests", what, _request_lines(recorded), _request_lines(now))


def _request_lines(request: RecordedRequest) -> list[str]:
    tools = request.tools if isinstance(request.tools, dict) else dict.fromkeys(request.tools, "")
    parts = [f"topic {request.topic}", *request.prompt]
    parts += [f"tool {name}: {text}".removesuffix(": ") for name, text in sorted(tools.items())]
    parts += filter(None, [request.schema])
    parts += [f"{key}: {show(value)}" for key, value in sorted(request.setup.items())]
    return "\n".join(parts).split("\n")


def check_turn(recorded: Recorded, played: PlayedTurn) -> Iterator[Problem]:
    if recorded.calls is not None:
        wanted = [
            f"{call} {ANY_TEXT}" if isinstance(given, str) else _call_line(call)
            for given, call in zip(recorded.calls, as_called(recorded.calls), strict=True)
        ]
        made = [*map(_call_line, played.calls_by_code)]
        yield from _compare("calls", "the calls that code made", wanted, made)
    if recorded.results is not None:  # calls that run side by side can end in any order
        then, now = (sorted(map(without_paths, one)) for one in (recorded.results, played.results))
        yield from _compare("results", "the tools' results", then, now)
    if recorded.reply is not None:
        then, now = recorded.reply.strip().split("\n"), played.reply.strip().split("\n")
        yield from _compare("reply", "the reply", then, now)


def _call_line(call: Called) -> str:
    return f"{call.name} {show(dict(sorted(call.arguments.items())))}"


def _compare(key: str, what: str, then: list[str], now: list[str]) -> Iterator[Problem]:
    if not _matches("\n".join(then), "\n".join(now)):
        diff = difference(then, now, "recorded")
        yield Problem(f"recorded.{key}", f"{what}, as recorded", f"a difference. {_MEANT}", diff)


def _matches(pattern: str, text: str) -> bool:
    first, *rest = _WILDCARD.split(pattern)
    if not (rest and text.startswith(first)):
        return pattern == text
    at = len(first)
    for part in rest[:-1]:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return text[at:].endswith(rest[-1])
