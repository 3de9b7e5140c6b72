"""A project's bounds, and the tools that look at it."""

import asyncio
import json
import os
import re
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from wcmatch import glob

from cuecard.coding.shell import child_environment
from cuecard.core.errors import ConfigError, ToolError
from cuecard.core.files import read_text
from cuecard.tools.base import Tool
from cuecard.tools.function import in_thread, tool

MAX_READ = 60_000  # characters in one result
MAX_LISTED = 500
SEARCH_TIMEOUT = 30  # seconds
_ALWAYS_IGNORED = {".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"}
_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.MATCHBASE | glob.FORCEUNIX
_Ignore = tuple[int, Callable[[str], bool], bool]  # its folder's length, its test, and its verdict


class Project:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise ConfigError(f"{root}: there is no such folder.")

    def tools(self) -> list[Tool]:
        looking = self.read_file, self.list_files, self.search
        return [tool(function, paths=("path",), read_only=True) for function in looking]

    def locate(self, path: str) -> Path:
        """Where a path really leads, which must be inside the project."""
        target = Path(os.path.realpath(self.root / os.path.expanduser(path)))
        if not target.is_relative_to(self.root):
            raise ToolError(f"'{path}' leads outside the project.")
        return target

    def name(self, target: Path) -> str:
        return target.relative_to(self.root).as_posix()

    def read_file(self, path: str, start_line: int = 1, lines: int = 2000) -> str:
        """Read a text file of the project, or a part of a long one."""
        if not (target := self.locate(path)).is_file():
            raise ToolError(f"there is no file '{path}'. Use list_files to see what there is.")
        try:
            whole = re.findall(r".*\n|.+", read_text(target))
        except ConfigError as error:
            raise ToolError(str(error)) from None
        start = max(start_line, 1) - 1
        text = "".join(whole[start : start + max(lines, 1)])
        if len(text) > MAX_READ:
            text = text[: text.rfind("\n", 0, MAX_READ) + 1] or f"{text[:MAX_READ]} [line cut]\n"
        end = start + text.count("\n") + (not text.endswith("\n"))
        if not text:
            return f"[the file has {len(whole)} lines]"
        return text + f"[lines {start + 1}-{end} of {len(whole)}]" * (end < len(whole))

    def list_files(self, path: str = ".", pattern: str = "") -> str:
        """List the files in and below a folder, but for those that .gitignore names.

        Args:
            pattern: A glob, such as *.py or src/**/test_*.
        """
        names = list(islice(self._files(path, pattern), MAX_LISTED + 1))
        if len(names) > MAX_LISTED:
            folders = [f"{child.name}/" for child in self.locate(path).iterdir() if child.is_dir()]
            names[-1] = f"[more: give a pattern, or a folder of {' '.join(sorted(folders)[:100])}]"
        return "\n".join(names) or "No files."

    async def search(self, regex: str, path: str = ".", pattern: str = "") -> str:
        """Find the lines that match a regular expression, as file:line:text.

        Args:
            regex: In Python's syntax. Begin with (?i) to ignore case.
            path: A file or a folder.
            pattern: A glob for the files to search.
        """
        job = json.dumps([regex, await in_thread(lambda: list(self._files(path, pattern)))])
        # In a process, since nothing can stop a slow expression in this one.
        program = [sys.executable, "-I", "-S", "-Xutf8", str(Path(__file__).with_name("grep.py"))]
        process = await asyncio.create_subprocess_exec(
            *program, cwd=self.root, env=child_environment(), stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        try:
            found, why = await asyncio.wait_for(process.communicate(job.encode()), SEARCH_TIMEOUT)
        except TimeoutError:
            raise ToolError(f"no result in {SEARCH_TIMEOUT} seconds. Narrow the search.") from None
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise ToolError(why.decode(errors="replace").strip())
        return found.decode(errors="replace").rstrip() or "No matches."

    def _files(self, path: str, pattern: str) -> Iterator[str]:
        """Git could list them, but a repository's settings can make it start a program."""
        if not (top := self.locate(path)).exists():
            raise ToolError(f"there is no file or folder '{path}'.")
        above = [folder for folder in reversed(top.parents) if folder.is_relative_to(self.root)]
        ignores = [ignore for folder in above for ignore in self._ignores(folder)]
        wanted = glob.compile(pattern.removeprefix("./") or "*", flags=_FLAGS | glob.BRACE).match
        for name in [self.name(top)] if top.is_file() else self._walk(top, ignores):
            if wanted(name) or wanted(name.removeprefix(f"{self.name(top)}/")):
                yield name

    def _walk(self, folder: Path, inherited: list[_Ignore]) -> Iterator[str]:
        ignores, prefix = [*inherited, *self._ignores(folder)], self._prefix(folder)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda e: (e.is_dir(follow_symlinks=False), e.name))
        except OSError:
            return
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            name = prefix + entry.name + "/" * is_folder
            verdicts = (out for start, test, out in reversed(ignores) if test(name[start:]))
            if next(verdicts, entry.name in _ALWAYS_IGNORED):
                continue
            if is_folder:
                yield from self._walk(Path(entry.path), ignores)
            elif self._holds(entry.path) if entry.is_symlink() else entry.is_file():
                yield name

    def _holds(self, file: str | Path) -> bool:
        return os.path.isfile(file) and Path(os.path.realpath(file)).is_relative_to(self.root)

    def _prefix(self, folder: Path) -> str:
        return "" if folder == self.root else f"{self.name(folder)}/"

    def _ignores(self, folder: Path) -> Iterator[_Ignore]:
        if not self._holds(file := folder / ".gitignore"):
            return
        for line in map(str.rstrip, file.read_text("utf-8-sig", "replace").split("\n")):
            if (pattern := line.removeprefix("!")) and not line.startswith("#"):
                anchored = pattern.lstrip("/") if "/" in pattern[:-1] else f"**/{pattern}"
                test = glob.compile(anchored, flags=_FLAGS & ~glob.MATCHBASE).match
                yield len(self._prefix(folder)), test, pattern == line
