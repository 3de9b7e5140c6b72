"""Tells when files have changed. It looks when it is asked, so it needs no thread."""

import math
import os
import time

FEW = 32  # up to this many paths are looked at each time
INTERVAL = 1.0  # seconds between looks at more, so that a busy program does not pay for each


class Watcher:
    """Compares files and folders with how they were when they were added."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._next_look = -math.inf

    def add(self, path: str | os.PathLike[str]) -> bool:
        """Call this before reading it. Gives whether it exists; if not, its coming is a change."""
        if (name := os.fspath(path)) not in self._stamps:
            self._stamps[name] = _stamp(name)
        return self._stamps[name] is not None

    def has_changed(self) -> bool:
        if len(self._stamps) > FEW and time.monotonic() < self._next_look:
            return False
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            return True
        self._next_look = time.monotonic() + INTERVAL
        return False

    def reset(self) -> None:
        """Take the files as they are now."""
        self._stamps = {path: _stamp(path) for path in self._stamps}


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
