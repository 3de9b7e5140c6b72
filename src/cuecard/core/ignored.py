"""Which files git ignores. Git is not asked: a repository's settings can make it run a program."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
if sys.platform in ("darwin", "win32"):  # where git ignores case too
    _FLAGS |= glob.IGNORECASE
_TRAILING_SPACE = re.compile(r"(?<!\\) +$")


class _Pattern(NamedTuple):
    """Neighbouring lines of one kind, as one expression: that is what keeps a large walk quick."""

    start: int  # where, in a whole path, the part below the pattern's folder begins
    matches: Callable[[str], object]
    anchored: bool  # else it is matched against the last part of a path
    folders_only: bool
    ignores: bool  # False after a "!"


class Ignored:
    """What git ignores in and below `root`, a real path. Each ignore file is read once."""

    def __init__(self, root: Path) -> None:
        top = next((above for above in (root, *root.parents) if (above / ".git").exists()), root)
        shared = [_users_ignore_file(Path.home()), _exclude_file(top), top / ".gitignore"]
        self._patterns: dict[Path, list[_Pattern] | None] = {top: _read(top, *shared)}
        if self._patterns_in(root) is None:  # whoever works in an ignored folder means its files
            self._patterns = {root: _read(root, root / ".gitignore")}

    def __call__(self, path: Path, is_folder: bool) -> bool:
        """Whether `path`, which is below the root, is ignored or is in a folder that is."""
        if (patterns := self._patterns_in(path.parent)) is None:
            return True
        whole, name = path.as_posix(), path.name
        for start, matches, anchored, folders_only, ignores in reversed(patterns):
            if (is_folder or not folders_only) and matches(whole[start:] if anchored else name):
                return ignores
        return False

    def _patterns_in(self, folder: Path) -> list[_Pattern] | None:
        """None if the folder is ignored itself."""
        if folder not in self._patterns:
            above = None if self(folder, True) else self._patterns_in(folder.parent)
            own = _exclude_file(folder), folder / ".gitignore"
            self._patterns[folder] = None if above is None else above + _read(folder, *own)
        return self._patterns[folder]


def _exclude_file(folder: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that says where the repository is."""
    git = folder / ".git"
    with suppress(OSError, ValueError):
        if git.is_file():
            git = folder / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
            git /= os.fsdecode((git / "commondir").read_bytes()).strip()
    return git / "info/exclude"


def _read(folder: Path, *files: Path) -> list[_Pattern]:
    start, patterns = len(folder.as_posix().rstrip("/")) + 1, []
    for file in filter(os.path.isfile, files):
        with suppress(OSError):  # git goes on without it too
            patterns += _compiled(file.read_text("utf-8-sig", "replace"), start)
    return patterns


@lru_cache(maxsize=256)
def _compiled(text: str, start: int) -> list[_Pattern]:
    lines = [line for line in text.split("\n") if line and line[0] != "#"]
    patterns = []
    # The last line that matches decides, so order counts only between lines with and without "!".
    for ignores, run in groupby(lines, lambda line: line[0] != "!"):
        kinds: dict[tuple[bool, bool], list[str]] = {}
        for line in run:
            written = _TRAILING_SPACE.sub("", line).removeprefix("!")
            if name := written.removesuffix("/"):
                expressions, _ = glob.translate(name.removeprefix("/"), flags=_FLAGS)
                kinds.setdefault(("/" in name, name != written), []).extend(expressions)
        for kind, expressions in kinds.items():
            matches = re.compile("|".join(expressions) or "(?!)").fullmatch
            patterns.append(_Pattern(start, matches, *kind, ignores))
    return patterns


@cache
def _users_ignore_file(home: Path) -> Path:
    """Only the user's own settings are read, from outside any repository."""
    command = ["git", "config", "--global", "--includes", "--path", "core.excludesFile"]
    with suppress(OSError):  # no git
        done = subprocess.run(command, cwd=home.anchor, capture_output=True, check=False)
        if named := os.fsdecode(done.stdout).strip():
            return Path(named)
    return Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git", "ignore")
