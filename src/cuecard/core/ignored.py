"""Which files git ignores. Git is asked only for its settings: anything more can run a program.

Patterns and paths are bytes, as they are to git.
"""

import os
import re
import subprocess
import sys
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
_BLIND_TO_CASE = sys.platform in ("darwin", "win32")  # where no repository says
_TRAILING_SPACE = re.compile(rb"(\\.)| +$")
_SETTINGS = ["config", "-z", "--path", "--get-regexp", r"^core\.(excludesfile|ignorecase)$"]


class _Pattern(NamedTuple):
    """Neighbouring lines of one kind, as one expression: that is what keeps a large walk quick."""

    start: int  # where, in a whole path, the part below the pattern's folder begins
    matches: Callable[[bytes], object]
    anchored: bool  # else it is matched against the last part of a path
    folders_only: bool
    ignores: bool  # False after a "!"


class Ignored:
    """What git ignores in and below `root`, a real path. Each ignore file is read once."""

    def __init__(self, root: Path) -> None:
        top = next((above for above in (root, *root.parents) if (above / ".git").exists()), root)
        users_file, self._any_case = _settings(top, Path.home())
        shared = [users_file, _exclude_file(top), top / ".gitignore"]
        self._patterns: dict[Path, list[_Pattern] | None] = {top: self._read(top, *shared)}
        if self._patterns_in(root) is None:  # whoever works in an ignored folder means its files
            self._patterns = {root: self._read(root, root / ".gitignore")}

    def __call__(self, path: Path, is_folder: bool) -> bool:
        """Whether `path`, which is below the root, is ignored or is in a folder that is."""
        if (patterns := self._patterns_in(path.parent)) is None:
            return True
        whole = os.fsencode(path.as_posix())
        name = whole.rpartition(b"/")[2]
        for start, matches, anchored, folders_only, ignores in reversed(patterns):
            if (is_folder or not folders_only) and matches(whole[start:] if anchored else name):
                return ignores
        return False

    def _patterns_in(self, folder: Path) -> list[_Pattern] | None:
        """None if the folder is ignored itself."""
        if folder not in self._patterns:
            above = None if self(folder, True) else self._patterns_in(folder.parent)
            own = _exclude_file(folder), folder / ".gitignore"
            self._patterns[folder] = None if above is None else above + self._read(folder, *own)
        return self._patterns[folder]

    def _read(self, folder: Path, *files: Path) -> list[_Pattern]:
        start, patterns = len(os.fsencode(folder.as_posix().rstrip("/"))) + 1, []
        for file in filter(os.path.isfile, files):
            with suppress(OSError):  # git goes on without it too
                patterns += _compiled(file.read_bytes(), start, self._any_case)
        return patterns


def _exclude_file(folder: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that says where the repository is."""
    git = folder / ".git"
    with suppress(OSError, ValueError):
        if git.is_file():
            git = folder / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
            git /= os.fsdecode((git / "commondir").read_bytes()).strip()
    return git / "info/exclude"


@lru_cache(maxsize=256)
def _compiled(text: bytes, start: int, any_case: bool) -> list[_Pattern]:
    lines = [line.removesuffix(b"\r") for line in text.removeprefix(BOM_UTF8).split(b"\n")]
    lines = [line for line in lines if line and not line.startswith(b"#")]
    flags, patterns = _FLAGS | glob.IGNORECASE * any_case, []
    # The last line that matches decides, so order counts only between lines with and without "!".
    for ignores, run in groupby(lines, lambda line: not line.startswith(b"!")):
        kinds: dict[tuple[bool, bool], list[bytes]] = {}
        for line in run:
            written = _TRAILING_SPACE.sub(rb"\1", line).removeprefix(b"!")
            if name := written.removesuffix(b"/"):
                expressions, _ = glob.translate(name.removeprefix(b"/"), flags=flags)
                kinds.setdefault((b"/" in name, name != written), []).extend(expressions)
        for kind, expressions in kinds.items():
            matches = re.compile(b"|".join(expressions) or b"(?!)").fullmatch
            patterns.append(_Pattern(start, matches, *kind, ignores))
    return patterns


@lru_cache(maxsize=256)
def _settings(top: Path, home: Path) -> tuple[Path, bool]:
    """The user's ignore file, and whether letter case is ignored, in the repository at `top`."""
    found: dict[str, str] = {}
    for folder in (top, home):  # a damaged repository must not hide the user's own settings
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                ["git", "-C", folder, *_SETTINGS],
                cwd=home.anchor,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
                timeout=5,
            )
            if done.returncode in (0, 1):
                entries = os.fsdecode(done.stdout).split("\0")
                found = dict([entry.partition("\n")[::2] for entry in entries])
                break
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git", "ignore")
    any_case = found.get("core.ignorecase", "true" if _BLIND_TO_CASE else "false").lower()
    return top / (found.get("core.excludesfile") or usual), any_case in ("true", "yes", "on", "1")
