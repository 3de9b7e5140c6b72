"""A project's bounds, and the tools that look at it."""

import asyncio
import json
import os
import re
import sys
from asyncio.subprocess import PIPE
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from wcmatch import glob

from cuecard.coding.environment import child_environment
from cuecard.core.errors import ConfigError, ToolError
from cuecard.core.files import read_text
from cuecard.core.private_files import PrivateFiles, why_private
from cuecard.tools.base import Arguments, Tool
from cuecard.tools.function import in_thread, tool

MAX_READ = 60_000  # characters in one result
MAX_LISTED = 500
SEARCH_TIMEOUT = 30  # seconds
MAX_NAMED = 10  # of the files that were left out for one reason
_NEVER_WALKED = {".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"}
_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.MATCHBASE | glob.BRACE | glob.FORCEUNIX
_IRREGULAR = "not a regular file"
_LeftOut = defaultdict[str, list[str]]  # names, by the reason


class Project:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise ConfigError(f"{root}: there is no such folder.")

    def tools(self) -> list[Tool]:
        looking: list[Callable[..., object]] = [self.read_file, self.list_files, self.search]
        return [
            tool(
                function,
                paths=("path",),
                read_only=True,
                confirm=lambda arguments: bool(self.why_private(arguments.get("path", "."))),
                preview=self._preview,
            )
            for function in looking
        ]

    def _preview(self, arguments: Arguments) -> str:
        name = self.name(self.locate(path := arguments.get("path", ".")))
        return (
            f"{name} is {self.why_private(path)}.\nWhat is read goes to the model, and is stored."
        )

    def why_private(self, path: str) -> str | None:
        with suppress(ToolError):  # a path that will be refused needs no yes
            self.locate(path)
            return why_private(self.root / os.path.expanduser(path), self.root)
        return None

    def locate(self, path: str) -> Path:
        """Where a path really leads, which must be inside the project."""
        if "\0" in path:
            raise ToolError(f"{path!r} is not a path.")
        target = Path(os.path.realpath(self.root / os.path.expanduser(path)))
        if not target.is_relative_to(self.root):
            raise ToolError(f"'{path}' leads outside the project.")
        return target

    def name(self, target: Path) -> str:
        return target.relative_to(self.root).as_posix()

    def read_file(self, path: str, start_line: int = 1, lines: int = 2000) -> str:
        """Read a text file of the project, or a part of a long one."""
        if not os.path.isfile(target := self.locate(path)):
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
        left_out: _LeftOut = defaultdict(list)
        names = list(islice(self._files(path, pattern, left_out), MAX_LISTED + 1))
        if len(names) > MAX_LISTED:
            folders = [f"{child.name}/" for child in self.locate(path).iterdir() if child.is_dir()]
            names[-1] = f"[more: give a pattern, or a folder of {' '.join(sorted(folders)[:100])}]"
        return "\n".join([*(names or ["No files."]), *_report(left_out, "left out")])

    async def search(self, regex: str, path: str = ".", pattern: str = "") -> str:
        """Find the lines that match a regular expression, as file:line:text.

        Args:
            regex: In Python's syntax. Begin with (?i) to ignore case.
            path: A file or a folder.
            pattern: A glob for the files to search.
        """
        left_out: _LeftOut = defaultdict(list)
        names = await in_thread(lambda: list(self._files(path, pattern, left_out)))
        job = json.dumps([regex, names])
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
        matches, unread = json.loads(found)
        for name, problem in unread:
            left_out[problem].append(name)
        return "\n".join([*(matches or ["No matches."]), *_report(left_out, "not searched")])

    def _files(self, path: str, pattern: str, left_out: _LeftOut) -> Iterator[str]:
        if not os.path.exists(top := self.locate(path)):
            raise ToolError(f"there is no file or folder '{path}'.")
        wanted = glob.compile(pattern.removeprefix("./") or "*", flags=_FLAGS).match
        start = len(self.name(top)) + 1 if top != self.root else 0
        private = PrivateFiles(self.root)
        alone = [(self.name(top), "" if top.is_file() else _IRREGULAR)]
        found = self._walk(top, private, private.why(top)) if top.is_dir() else alone
        for name, problem in found:
            if name.endswith("/") or wanted(name) or wanted(name[start:] or name):
                if problem:
                    left_out[problem].append(name)
                else:
                    yield name

    def _walk(
        self, folder: Path, private: PrivateFiles, allowed: str | None
    ) -> Iterator[tuple[str, str]]:
        """Each name, and what keeps it from being read. `allowed` is a reason that got a yes."""
        prefix = "" if folder == self.root else f"{self.name(folder)}/"
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda e: (e.is_dir(follow_symlinks=False), e.name))
        except OSError as error:
            yield prefix or "./", str(error.strerror)
            return
        for entry in entries:
            path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
            name = prefix + entry.name + "/" * is_folder
            if entry.name in _NEVER_WALKED:
                continue
            if entry.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(self.root):
                yield name, "a link out of the project"
            elif (
                why := private.why(path)
                if entry.is_symlink()
                else private.why_real(path, is_folder)
            ) not in (None, allowed):
                yield name, f"{why}, so it must be named and approved"
            elif is_folder:
                yield from self._walk(path, private, allowed)
            else:
                yield name, "" if os.path.isfile(path) else _IRREGULAR


def _report(left_out: _LeftOut, label: str) -> list[str]:
    lines = []
    for why, names in left_out.items():
        more = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
        lines.append(f"[{label} ({why}): {', '.join(names[:MAX_NAMED])}{more}]")
    return lines
