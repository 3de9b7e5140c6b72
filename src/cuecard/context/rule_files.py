"""Finds and reads the rule files of AGENTS.md, Claude Code, Cursor and Copilot."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cuecard.context import globs
from cuecard.context.documents import Document
from cuecard.context.scanning import AGENT_FOLDERS, Scan, real
from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import Location, place
from cuecard.core.prompts import Section

PROJECT_FILES = ("agents.md", "claude.md", "claude.local.md", ".cursorrules")
MAX_IMPORTS = 1000  # in one file
MAX_IMPORT_DEPTH = 5
_COPILOT_ENDING = ".instructions.md"
_GLOB_KEYS = ("globs", "paths", "applyto")
_IMPORT = re.compile(  # code is matched first, so that an @ in it is passed over
    r"^[ \t]*+(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+).*?(?:^[ \t]*+(?P=fence)|\Z)|`[^`\n]*`"
    r"|(?<![^\s(])@(?P<path>(?:\\ |[^\s`])++)",
    re.MULTILINE | re.DOTALL,
)
_MEANT_AS_FILE = re.compile(r"(?:~|\.\.?)/.+|.*\.(?:md|mdc|txt)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Rule:
    key: str  # its file
    name: str
    always: bool
    sections: tuple[Section, ...]  # its own text, then what it imports
    base: Path  # what its patterns are relative to
    heading: Section  # goes above it once it has joined, and says which paths it is for
    entry: Section | None = None  # says when to request it
    matches: Callable[[str], bool] | None = None


def project_rules(scan: Scan, folder: Path, *, under: str = "") -> list[Rule]:
    """The rules that a folder of a project holds. `under` is its path, if it is not the root."""
    listed = scan.children(folder) + scan.children(folder / ".claude")
    files = [path for name in PROJECT_FILES for path in listed if path.name.lower() == name]
    github = scan.children(folder / ".github")
    files += [path for path in github if path.name.lower() == "copilot-instructions.md"]
    for name in AGENT_FOLDERS:
        files += _markdown(scan.files(folder / name / "rules"))
    scoped = scan.files(folder / ".github" / "instructions")
    files += [path for path in scoped if path.name.lower().endswith(_COPILOT_ENDING)]
    return _read_all(scan, files, folder, under)


def named_rules(scan: Scan, path: Path, base: Path) -> list[Rule]:
    """The rules in a file or a folder that the author named."""
    if not scan.exists(path):
        raise ConfigError(f"{place(path)}: there is no such rule file or folder.")
    if not path.is_dir():
        return [_rule(scan, base, "", scan.named(path))]
    if not (files := list(_markdown(scan.files(path)))):
        scan.problems.append(f"{place(path)}: holds no rules, which are .md or .mdc files.")
    return _read_all(scan, files, base, "")


def _markdown(files: Iterable[Path]) -> Iterator[Path]:
    return (file for file in files if file.suffix.lower() in (".md", ".mdc", ".markdown"))


def _read_all(scan: Scan, files: list[Path], base: Path, under: str) -> list[Rule]:
    parse = partial(_rule, scan, base, under)
    return [rule for file in files if (rule := scan.read(file, parse))]


def _rule(scan: Scan, base: Path, under: str, document: Document) -> Rule:
    path, fields = document.path, document.fields
    for key in fields.keys() - {*_GLOB_KEYS, "alwaysapply"}:
        if hint := did_you_mean(key, (*_GLOB_KEYS, "alwaysApply")):
            scan.problems.append(f"{document.at(key)}: '{key}' has no effect.{hint}")
    always = document.flag("alwaysApply")
    keys = [key for key in _GLOB_KEYS if key in fields and not always]
    at = document.at(keys[0]) if keys else Location.of(path)
    try:
        patterns = [pattern for key in keys for pattern in _patterns(scan, document, key, base)]
        if globs.matches_everything(patterns):
            always, patterns = True, []
        matches = globs.matcher(patterns or ["**"]) if patterns or under else None
    except ValueError as error:
        raise ConfigError(f"{at}: these patterns cannot be used: {error}.") from None
    is_copilots = ".github" in path.parts and path.name.lower().endswith(_COPILOT_ENDING)
    if always is None:  # Claude Code applies a rule anyway, and the others only when told to
        always = not (is_copilots or (fields and path.suffix.lower() == ".mdc"))
    name = path.parent.name if path.stem.upper() == "RULE" else path.stem
    name = name.removesuffix(".instructions")
    sections = tuple(_sections(scan, document, {real(path)}))
    rule = partial(Rule, str(path), name, sections=sections, base=base)

    if patterns or (under and always):
        matching = f" matching {', '.join(patterns)}" if patterns else ""
        inside = f" in {under}/" if under else ""
        heading = Section("rule", at, f"## Rules for files{matching}{inside}")
        return rule(always=False, heading=heading, matches=matches)
    entry = None
    if not always and (description := document.text("description") or name * is_copilots):
        entry = Section("rules", document.at("description"), f"- {name}: {description}")
    return rule(
        always=always, heading=Section("rule", Location.of(path), f"## Rule: {name}"), entry=entry
    )


def _patterns(scan: Scan, document: Document, key: str, base: Path) -> list[str]:
    patterns = globs.split_patterns(document.fields[key].raw)
    for pattern in patterns:
        if why := globs.why_never(pattern, base):
            scan.problems.append(f"{document.at(key)}: the pattern '{pattern:.80}' {why}.")
    return patterns


def _sections(scan: Scan, document: Document, seen: set[Path], depth: int = 0) -> list[Section]:
    """A document's text, followed by that of each file that it imports with `@path`."""
    imported: list[Section] = []
    lines = document.body.split("\n")
    index = position = 0
    matches = [match for match in _IMPORT.finditer(document.body) if match["path"]]
    if len(matches) > MAX_IMPORTS:
        raise ConfigError(f"{document.at()}: has over {MAX_IMPORTS:,} words that begin with @.")
    for match in matches:
        written = match["path"].rstrip(".,;:!?)")
        index, position = index + document.body.count("\n", position, match.start()), match.start()
        name = os.path.expanduser(written.replace("\\ ", " ").replace("\0", "").partition("#")[0])
        target = real(document.path).parent / name
        problem = None
        if not (scan.exists(target) and target.is_file()):
            if not _MEANT_AS_FILE.fullmatch(name):
                continue  # a person or a package
            problem = "there is no such file"
        elif not scan.within(target):
            problem = "it is outside the project. To use it, name it as a rule yourself"
        elif reason := scan.why_private(target):
            problem = f"it is {reason}. To use it, name it as a rule yourself"
        elif depth == MAX_IMPORT_DEPTH:
            problem = f"imports go at most {MAX_IMPORT_DEPTH} deep"
        elif (target := real(target)) not in seen:
            seen.add(target)
            imported += scan.read(target, lambda d: _sections(scan, d, seen, depth + 1)) or []
        if problem:
            where = place(document.path, document.line + index)
            scan.problems.append(f"{where}: @{written} is not imported: {problem}.")
        if lines[index].strip() == match[0]:
            lines[index] = ""
    start = next((i for i, line in enumerate(lines) if line.strip()), 0)
    text, at = "\n".join(lines).strip(), Location.of(document.path, document.line + start)
    own = Section("rule", at, text, lines=document.lines[start : start + text.count("\n") + 1])
    return [own, *imported] if own.text else imported
