"""Skills in the Agent Skills format: listed in the prompt, and loaded when the model asks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from cuecard.context.documents import Document
from cuecard.context.files import mentions
from cuecard.context.notices import report_once
from cuecard.context.scanning import (
    AGENT_FOLDERS,
    Scan,
    Watched,
    absolute,
    project_of,
    real,
    up_to_repository,
)
from cuecard.core.errors import ConfigError, ToolError, did_you_mean
from cuecard.core.files import Location, place, read_text
from cuecard.core.prompts import Section
from cuecard.extensions.base import Extension, Parts
from cuecard.tools.base import ToolContext
from cuecard.tools.function import tool

MAX_LISTED_FILES = 100
MAX_DEPTH = 4  # of folders that group skills
_LIMITS = {"name": 64, "description": 1024, "compatibility": 500}
_LEAD = Section(
    "skills",
    Location("cuecard/context/skills.py"),
    "When one of these skills fits the task, call load_skill and follow it:",
)


class Skill(NamedTuple):
    name: str
    folder: Path
    entry: Section | None  # none if only the user may ask for it
    body: Section


class _Index:
    """What each model call needs of some skills, worked out once."""

    def __init__(self, found: Sequence[tuple[list[Skill], Iterable[str]]]) -> None:
        self.found = found
        self.by_name: dict[str, Skill] = {}
        self.problems = [problem for _, problems in found for problem in problems]
        for skill in [skill for skills, _ in found for skill in skills]:
            if (first := self.by_name.setdefault(skill.name, skill)).body.text != skill.body.text:
                clash = f"is not used, since {first.body.source} is named '{skill.name}' too"
                self.problems.append(f"{skill.body.source}: {clash}.")
        self.entries = [skill.entry for skill in self.by_name.values() if skill.entry]
        parts = [*self.entries, *[skill.body for skill in self.by_name.values()]]
        self.texts = tuple([part.text for part in parts])


class Skills(Extension):
    """Skills, folders of them, or other `Skills`. Edits to the files count from the next call."""

    def __init__(self, folders: "Iterable[str | os.PathLike[str] | Skills]" = ()) -> None:
        self._origins: list[Watched[list[Skill]]] = []
        self._last: _Index | None = None
        for item in [folders] if isinstance(folders, str | os.PathLike) else folders:
            if isinstance(item, Skills):
                self._origins += item._origins
            else:
                path = absolute(item)
                self._origins.append(Watched(partial(_named, path=path), project_of(path), path))
        self._tools = [
            tool(function, paths=(), read_only=True)
            for function in (self.load_skill, self.read_skill_file)
        ]

    @classmethod
    def of_project(cls, root: str | os.PathLike[str] = ".") -> Self:
        """The skills in a project's usual places, then those of the repository around it."""

        def find(project: Path, scan: Scan) -> list[Skill]:
            return [s for name in AGENT_FOLDERS for s in _found(scan, project / name / "skills")]

        skills = cls()
        skills._origins += [Watched(partial(find, top), top) for top in up_to_repository(root)]
        return skills

    def bodies(self) -> list[Section]:
        """The text of every skill, loaded or not."""
        return [skill.body for origin in self._origins for skill in origin.get()[0]]

    def fingerprint(self) -> tuple[str, ...]:
        return self._index().texts

    def _index(self) -> "_Index":
        found = [origin.get() for origin in self._origins]
        if not self._last or any(
            a[0] is not b[0] for a, b in zip(found, self._last.found, strict=True)
        ):
            self._last = _Index(found)
        return self._last

    def _reported(self, context: ToolContext) -> _Index:
        index = self._index()
        report_once(context, "skill", index.problems)
        return index

    async def contribute(self, ctx: ToolContext, parts: Parts) -> None:
        index = self._reported(ctx)
        known, entries = index.by_name, index.entries
        for name in mentions(ctx):
            if name in known:
                _loaded(ctx)[name] = True
        bodies = [known[name].body for name in _loaded(ctx) if name in known]
        if entries:
            parts.skills += _LEAD, *entries
        if entries or bodies:
            parts.context += bodies
            parts.tools += self._tools

    def _skill(self, context: ToolContext, name: str) -> Skill:
        known, loaded = self._reported(context).by_name, _loaded(context)
        if name not in (usable := [n for n, skill in known.items() if skill.entry or n in loaded]):
            raise ToolError(f"there is no skill '{name}'.{did_you_mean(name, usable)}")
        return known[name]

    async def load_skill(self, name: str, ctx: ToolContext) -> str:
        """Add one of the listed skills to your instructions."""
        folder = self._skill(ctx, name).folder
        _loaded(ctx)[name] = True
        bundled = (file for file in Scan([folder]).files(folder) if not _is_skill_file(file))
        names = [f.relative_to(folder).as_posix() for f in islice(bundled, MAX_LISTED_FILES)]
        files = f" Its folder, {place(folder)}, holds: {', '.join(names)}." if names else ""
        return f"The skill is now in your instructions.{files}"

    async def read_skill_file(self, name: str, path: str, ctx: ToolContext) -> str:
        """Read a file that comes with a skill.

        Args:
            name: The skill's name.
            path: Relative to the skill's folder.
        """
        from cuecard.core.private_files import why_private

        folder = real(self._skill(ctx, name).folder)
        inside = (file := real(folder / path)).is_relative_to(folder) and file.is_file()
        # Hidden files are not listed either: a .env beside a skill's scripts holds their keys.
        hidden = inside and any(part.startswith(".") for part in file.relative_to(folder).parts)
        if not inside or hidden or why_private(file, folder):
            raise ToolError(f"skill '{name}' has no file '{path}'.")
        try:
            return read_text(file)
        except ConfigError as error:
            raise ToolError(str(error)) from None


def _loaded(context: ToolContext) -> dict[str, bool]:
    loaded: dict[str, bool] = context.notes.setdefault("skills", {})
    return loaded


def _is_skill_file(path: Path) -> bool:
    return path.name.lower() == "skill.md"


def _named(scan: Scan, path: Path) -> list[Skill]:
    if not scan.exists(path):
        raise ConfigError(f"{place(path)}: there is no such skill or folder of skills.")
    if not (path.is_dir() or _is_skill_file(path)):  # or all beside it would be the model's to read
        raise ConfigError(f"{place(path)}: a skill is a folder with a SKILL.md. Move it into one.")
    if file := next(filter(_is_skill_file, scan.children(path) or [path]), None):
        if not scan.within(file):
            raise ConfigError(f"{place(file, 1)}: links outside the project. Name its target.")
        return [_skill(scan, scan.named(file))]
    if not (skills := list(_found(scan, path))) and not scan.problems:
        scan.problems.append(f"{place(path)}: holds no skills, which are folders with a SKILL.md.")
    return skills


def _found(scan: Scan, folder: Path, depth: int = 0) -> Iterator[Skill]:
    children = scan.children(folder)
    if file := next(filter(_is_skill_file, children), None):
        yield from filter(None, [scan.read(file, partial(_skill, scan))])
        return
    for child in children:
        if depth < MAX_DEPTH and os.path.isdir(child) and not child.name.startswith("."):
            reported = len(scan.problems)
            yield from (skills := list(_found(scan, child, depth + 1)))
            if not (depth or skills or scan.problems[reported:]):
                scan.problems.append(f"{place(child)}: has no SKILL.md, so it is not a skill.")


def _skill(scan: Scan, document: Document) -> Skill:
    """Only a missing description makes a skill unusable. Other breaches of the format are noted."""
    folder, values = document.path.parent, {key: document.text(key) for key in _LIMITS}
    if not values["description"]:
        raise ConfigError(
            f"{document.at('description')}: a skill needs a description in its front matter."
        )
    breaches = [
        (key, f"should be at most {limit} characters")
        for key, limit in _LIMITS.items()
        if len(values[key]) > limit
    ]
    name = values["name"] or folder.name
    if name != name.lower() or not all(word.isalnum() for word in name.split("-")):
        breaches.append(("name", "should be lower-case letters and digits, with single hyphens"))
    elif values["name"] != folder.name:
        breaches.append(("name", f"should be '{folder.name}', like its folder"))
    scan.problems += [f"{document.at(key)}: a skill's {key} {why}." for key, why in breaches]
    entry = Section("skills", document.at("description"), f"- {name}: {values['description']}")
    manual = document.flag("disable-model-invocation")
    text, lines = (
        f"## Skill: {name}\n{document.body}".rstrip(),
        (document.at("name").line, *document.lines),
    )
    body = Section("skill", document.at(), text, lines=lines)
    return Skill(name, folder, None if manual else entry, body)
