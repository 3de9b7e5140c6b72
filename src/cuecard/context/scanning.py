"""Reads files within a project's bounds, and reads them again when one of them changes."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from cuecard.context.documents import Document, read_document
from cuecard.core.errors import ConfigError
from cuecard.core.files import place
from cuecard.core.private_files import PrivateFiles
from cuecard.core.watching import Watcher

T = TypeVar("T")
AGENT_FOLDERS = (".cuecard", ".agents", ".claude", ".cursor", ".github")


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def real(path: Path) -> Path:
    """With links followed. Unlike `Path.resolve`, it does not raise on a loop of them."""
    return Path(os.path.realpath(path))


def project_of(path: Path) -> Path:
    """The nearest project around a named file or folder. The home folder is never one."""
    cwd, home = Path.cwd(), real(Path.home())
    for folder in (path, *path.parents):
        if home.is_relative_to(real(folder)):
            break
        below = path.relative_to(folder).parts
        if (
            folder == cwd
            or os.path.exists(folder / ".git")
            or (below and below[0] in AGENT_FOLDERS)
        ):
            return folder
    return path if os.path.isdir(path) else path.parent


def up_to_repository(root: str | os.PathLike[str]) -> list[Path]:
    """A folder and, if it is in a git repository, each one above it up to the top of that."""
    chain = [folder := real(absolute(root)), *folder.parents]
    top = next((i for i, above in enumerate(chain) if os.path.exists(above / ".git")), 0)
    return chain[: top + 1]


class Scan:
    """One reading of some files: all that it looked at, and what it could not use."""

    def __init__(self, bounds: Sequence[Path]) -> None:
        self.problems: list[str] = []
        self._bounds = [real(bound) for bound in bounds]
        self.watcher = Watcher()
        self._private: dict[Path, PrivateFiles] = {}
        self._around = cache(self._bounds_around)

    def exists(self, path: Path) -> bool:
        return self.watcher.add(path)

    def within(self, path: Path) -> bool:
        return not self._bounds or bool(self._around(path))

    def _bounds_around(self, path: Path) -> list[Path]:
        target = real(path)
        return [bound for bound in self._bounds if target.is_relative_to(bound)]

    def why_private(self, path: Path) -> str | None:
        if not (around := self._around(path)):
            return None
        if (root := max(around, key=lambda bound: len(bound.parts))) not in self._private:
            self._private[root] = PrivateFiles(root)
        return self._private[root].why(path)

    def _admits(self, path: Path) -> bool:
        if not self.exists(path):
            self.problems.append(f"{place(path, 1)}: is a link that leads nowhere.")
        elif not self.within(path):
            self.problems.append(
                f"{place(path, 1)}: links outside the project, so it is not used. "
                "To use it, name what it links to yourself."
            )
        else:
            return True
        return False

    def children(self, folder: Path) -> list[Path]:
        """What a folder holds, in a stable order. Nothing if there is no such folder."""
        if not (self.exists(folder) and folder.is_dir() and self._admits(folder)):
            return []
        try:
            return sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name))
        except OSError as error:
            self.problems.append(f"{place(folder)}: cannot be read: {error.strerror}.")
            return []

    def files(self, folder: Path, visited: set[Path] | None = None) -> Iterator[Path]:
        """Every file below a folder, but for hidden ones. Links cannot make it go round."""
        visited = set() if visited is None else visited
        if (target := real(folder)) in visited:
            return
        visited.add(target)
        for child in self.children(folder):
            if child.name.startswith("."):
                continue
            if os.path.isdir(child):
                yield from self.files(child, visited)
            else:
                yield child

    def read(self, path: Path, parse: Callable[[Document], T]) -> T | None:
        """What `parse` makes of a file that was found. If it cannot be used, that is noted."""
        try:
            if not self._admits(path):
                return None
            if reason := self.why_private(path):
                raise ConfigError(
                    f"{place(path, 1)}: is {reason}, or links to a file that is. "
                    "To use it, name it yourself."
                )
            return parse(self.named(path))
        except ConfigError as error:
            self.problems.append(f"{error} The file is not used.")
            return None

    def named(self, path: Path) -> Document:
        """A file that must be usable."""
        if self.exists(path) and not path.is_file():  # reading a pipe would never end
            raise ConfigError(f"{place(path, 1)}: is not a regular file.")
        return read_document(path)


class Watched(Generic[T]):
    """What `build` makes of some files. It is made again when one of them changes."""

    def __init__(self, build: Callable[[Scan], T], *bounds: Path) -> None:
        self._build, self._bounds = build, bounds
        self._last: tuple[T, Scan] | None = None

    def get(self) -> tuple[T, list[str]]:
        """The value, which is the same object until a file changes, and the problems met."""
        if (last := self._last) is None or last[1].watcher.has_changed():
            scan = Scan(self._bounds)
            last = self._last = self._build(scan), scan
        return last[0], last[1].problems
