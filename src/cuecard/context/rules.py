"""Decides which rules a prompt holds, and stops a write until the model has seen its rules."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Self

from cuecard.context.files import mentions
from cuecard.context.notices import report_once
from cuecard.context.rule_files import PROJECT_FILES, Rule, named_rules, project_rules
from cuecard.context.scanning import (
    AGENT_FOLDERS,
    Scan,
    Watched,
    absolute,
    project_of,
    real,
    up_to_repository,
)
from cuecard.core.errors import ToolError, did_you_mean
from cuecard.core.files import Location, place
from cuecard.core.messages import AssistantMessage
from cuecard.core.prompts import Section
from cuecard.extensions.base import Extension, Parts
from cuecard.tools.base import Arguments, Tool, ToolContext
from cuecard.tools.function import tool

_PATH_ARGUMENT = re.compile(
    r"(?:.*_)?(?:(?:file)?paths?|file(?:name)?s?|dir|directory|folder)"
    r"|source|src|destination|dest|dst|target"
)
_ON_REQUEST = Section(
    "rules",
    Location("cuecard/context/rules.py", sys._getframe().f_lineno + 1),
    "When one of these rules bears on the task, read it with load_rule first:",
)


class _Named:
    """The rules in a file or a folder that the author named."""

    def __init__(self, path: Path) -> None:
        base = project_of(path)
        self.workdirs = {base, Path.cwd()}  # where a tool's relative paths may start
        self._own = Watched(partial(named_rules, path=path, base=base), base, path)

    def watched(self, folders: Iterable[Path]) -> list[Watched[list[Rule]]]:
        return [self._own]

    def relative(self, paths: set[Path], base: Path) -> list[str]:
        """They may be kept far from the work, so `**/*.md` holds for a path anywhere."""
        inside = _relative(paths, base) + _relative(paths, Path.cwd())
        return inside or [path.relative_to(path.anchor).as_posix() for path in paths]


class _Project:
    """The rules in a project's usual places. Those of a subfolder are found when it is touched."""

    def __init__(self, root: Path, workdirs: set[Path]) -> None:
        self._root, self.workdirs = root, workdirs
        self._watch = lru_cache(maxsize=1024)(self._watch_anew)

    def _watch_anew(self, folder: Path) -> Watched[list[Rule]]:
        return Watched(partial(self._read, folder), self._root)

    def _read(self, folder: Path, scan: Scan) -> list[Rule]:
        return project_rules(scan, folder, under="/".join(folder.relative_to(self._root).parts))

    def watched(self, folders: Iterable[Path]) -> list[Watched[list[Rule]]]:
        """The nearest folder comes last. A repository around the work adds only its own."""
        below = {f for f in folders if self._root in self.workdirs and self._root in f.parents}
        return [self._watch(folder) for folder in (self._root, *sorted(below))]

    def relative(self, paths: set[Path], base: Path) -> list[str]:
        return _relative(paths, base)


class _NamedProject(_Project):
    """A project that the author named, and so expects rules of."""

    def _read(self, folder: Path, scan: Scan) -> list[Rule]:
        if not (rules := super()._read(folder, scan)) and folder == self._root:
            scan.problems.append(
                f"{place(folder)}: is taken as a project, and has no AGENTS.md or the like. "
                "If it holds rules, name their files."
            )
        return rules


def _relative(paths: set[Path], base: Path) -> list[str]:
    """Those of `paths` that are in `base`, as its patterns see them."""
    bases = {base, real(base)}
    inside = [path.relative_to(b) for path in paths for b in bases if path.is_relative_to(b)]
    return [path.as_posix() if path.name else "*" for path in inside]


def _rules(origin: _Named | _Project, ctx: ToolContext, folders: list[Path]) -> list[Rule]:
    found = []
    for watched in origin.watched(folders):
        rules, problems = watched.get()
        report_once(ctx, "rule", problems)
        found += rules
    return found


class _Index:
    """What each model call needs of some rules, worked out once."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.always = _unique(section for r in rules if r.always for section in r.sections)
        self.entries = list(_unique(rule.entry for rule in rules if rule.entry).values())
        self.by_key = {rule.key: (rank, rule) for rank, rule in enumerate(rules)}
        self.by_name: dict[str, list[Rule]] = {}
        for rule in rules:
            self.by_name.setdefault(rule.name, []).append(rule)
        parts = [(rule.heading, rule.entry, *rule.sections) for rule in rules]
        self.texts = tuple([section.text for each in parts for section in each if section])


class Rules(Extension):
    """Rule files and folders, or other `Rules`. Edits to the files count from the next call."""

    def __init__(self, items: "Iterable[str | os.PathLike[str] | Rules]" = ()) -> None:
        self._origins: list[_Named | _Project] = []
        for item in [items] if isinstance(items, str | os.PathLike) else items:
            if isinstance(item, Rules):
                self._origins += item._origins
            elif _is_project(path := absolute(item)):
                self._origins.append(_NamedProject(real(path), {real(path), Path.cwd()}))
            else:
                self._origins.append(_Named(path))
        self._index = lru_cache(maxsize=16)(_Index)
        self._load = tool(self.load_rule, paths=(), read_only=True)

    @classmethod
    def of_project(cls, root: str | os.PathLike[str] = ".") -> Self:
        """The rules in a project's usual places, after those of the repository around it."""
        rules, folders = cls(), up_to_repository(root)
        rules._origins += [_Project(folder, {folders[0]}) for folder in reversed(folders)]
        return rules

    def _at_the_top(self) -> tuple[Rule, ...]:
        """Those that are known before any subfolder is touched."""
        return tuple(chain(*[w.get()[0] for origin in self._origins for w in origin.watched([])]))

    def conditional(self) -> list[Section]:
        """The text of the rules that join a prompt only once they are needed."""
        rules = [rule for rule in self._at_the_top() if not rule.always]
        return [section for rule in rules for section in (rule.heading, *rule.sections)]

    def fingerprint(self) -> tuple[str, ...]:
        return self._index(self._at_the_top()).texts

    def _known(self, ctx: ToolContext) -> "_Index":
        folders = [Path(folder) for folder in ctx.notes.get("rule_folders", ())]
        return self._index(tuple(chain(*[_rules(each, ctx, folders) for each in self._origins])))

    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        known = self._known(ctx)
        parts.rules += known.always.values()
        for name in mentions(ctx):
            for rule in known.by_name.get(name, ()):
                _join(ctx, rule)
        shown = set[tuple[str, str]]()
        for _, rule in sorted([known.by_key[key] for key in _joined(ctx) if key in known.by_key]):
            # The same words for other paths are another rule.
            scope = rule.heading.text if rule.matches else ""
            fresh = [
                section
                for text, section in _unique(rule.sections).items()
                if text not in known.always and (scope, text) not in shown
            ]
            shown.update([(scope, section.text) for section in fresh])
            parts.context += [rule.heading, *fresh] if fresh else []
        if known.entries:
            parts.rules += _ON_REQUEST, *known.entries
            parts.tools.append(self._load)

    async def load_rule(self, name: str, ctx: ToolContext) -> str:
        """Add one of the listed rules to your instructions."""
        offered = [rule for rule in self._known(ctx).rules if rule.entry]
        if name not in (names := [rule.name for rule in offered]):
            raise ToolError(f"there is no rule '{name}'.{did_you_mean(name, names)}")
        for rule in offered:
            if rule.name == name:
                _join(ctx, rule)
        return "The rule is now in your instructions."

    def hold(self, ctx: ToolContext, tool: Tool, arguments: Arguments) -> str | None:
        if not (given := list(_paths(tool, arguments))):
            return None
        asked_at, unread = _asked_at(ctx), []
        for origin in self._origins:
            paths = [top / os.path.expanduser(path) for top in origin.workdirs for path in given]
            touched = {form(path) for path in paths for form in (absolute, real)}
            folders = [f for path in touched for f in (path, *path.parents) if os.path.isdir(f)]
            relative = cache(partial(origin.relative, touched))
            for rule in _rules(origin, ctx, folders):
                ctx.notes.setdefault("rule_folders", {})[str(rule.base)] = True
                applies = rule.matches and any(map(rule.matches, relative(rule.base)))
                if applies and rule.sections and _join(ctx, rule) > asked_at:
                    unread.append(str(rule.sections[0].source))
        if tool.read_only or not unread:
            return None
        return (
            f"rules for this path have just joined your instructions ({', '.join(unread)}). "
            "Read them, then make the call again, changed if they require it."
        )


def _unique(sections: Iterable[Section]) -> dict[str, Section]:
    """The first with each text."""
    first: dict[str, Section] = {}
    for section in sections:
        first.setdefault(section.text, section)
    return first


def _is_project(path: Path) -> bool:
    """A project is not a folder of rules: its README is no instruction."""
    if not os.access(path, os.R_OK) or not path.is_dir() or path.name.lower().endswith("rules"):
        return False
    return not {*PROJECT_FILES, *AGENT_FOLDERS, ".git"}.isdisjoint(map(str.lower, os.listdir(path)))


def _joined(ctx: ToolContext) -> dict[str, int]:
    """The length of the history when each rule joined, by its key."""
    joined: dict[str, int] = ctx.notes.setdefault("rules", {})
    return joined


def _join(ctx: ToolContext, rule: Rule) -> int:
    return _joined(ctx).setdefault(rule.key, len(ctx.session.messages))


def _asked_at(ctx: ToolContext) -> int:
    """Where the model made this call. It had seen only the rules that had joined by then."""
    messages = ctx.session.messages
    for index in reversed(range(len(messages))):
        if isinstance(message := messages[index], AssistantMessage) and any(
            call.id == ctx.call_id for call in message.calls
        ):
            return index
    return len(messages) - 1


def _paths(called: Tool, arguments: Arguments) -> Iterator[str]:
    for name, value in arguments.items():
        values = value if isinstance(value, list | tuple) else [value]
        usual = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
        if called.paths is None:
            for item in values:
                if isinstance(item, dict):  # as in a list of edits
                    yield from _paths(called, item)
            if usual in ("command", "cmd"):
                words = re.findall(r"[^\s\"'`;|&<>()=]+", " ".join(map(str, values)))
                values = [word for word in words if "." in word or "/" in word][:100]
            elif not _PATH_ARGUMENT.fullmatch(usual):
                continue
        elif name not in called.paths:
            continue
        texts = [os.fspath(item) for item in values if isinstance(item, str | Path)]
        yield from (text for text in texts if 0 < len(text) < 4096 and "\0" not in text)
