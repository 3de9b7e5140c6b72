"""The tool that runs a command: bounded in time and output, and ended with its children."""

import asyncio
import math
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from cuecard.coding.environment import child_environment, withheld
from cuecard.tools.base import Arguments, Tool, ToolInterruptedError
from cuecard.tools.function import tool

KEPT = 15_000  # bytes from each end of the output


class _Output(asyncio.SubprocessProtocol):
    """A protocol, since `Process.wait` would also wait for a child that keeps the pipe open."""

    def __init__(self) -> None:
        self.exited, self.closed = asyncio.Event(), asyncio.Event()
        self._kept, self._cut = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pid = transport.get_extra_info("subprocess").pid

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._kept += data
        self._cut += max(0, len(self._kept) - 2 * KEPT)
        del self._kept[KEPT:-KEPT]

    def process_exited(self) -> None:
        _end_with_children(self._pid)  # here, since a cancel can come while it is starting
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def text(self) -> str:
        gap = f"\n[{self._cut:,} bytes were cut]\n".encode() if self._cut else b""
        return (self._kept[:KEPT] + gap + self._kept[KEPT:]).decode(errors="replace").rstrip()


def _end_with_children(pid: int) -> None:
    if sys.platform == "win32":
        taskkill = os.path.join(os.environ["SYSTEMROOT"], "System32", "taskkill.exe")
        subprocess.run([taskkill, "/T", "/F", "/PID", str(pid)], capture_output=True)
    else:
        for group in _groups_under(pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


def _groups_under(leader: int) -> set[int]:
    """Its process group and, where /proc tells, those that `timeout` or `setsid` made."""
    groups, related = {leader}, defaultdict(list)
    for file in glob("/proc/[0-9]*/stat"):
        with suppress(OSError, ValueError):
            parent, group, session = Path(file).read_bytes().rpartition(b")")[2].split()[1:4]
            for kin in (parent, session):
                related[int(kin)].append((int(Path(file).parent.name), int(group)))
    family = [leader]
    for member in family:
        for pid, its_group in related.pop(member, ()):
            family.append(pid)
            groups.add(its_group)
    return groups


def shell_tool(root: Path) -> Tool:
    async def shell(
        command: str,
        timeout: Annotated[float, Meta(gt=0, le=3600)] = 120,
        credentials: tuple[str, ...] = (),
    ) -> str:
        """Run a shell command in the project's root. It gets no input. Its children end with it.

        Args:
            timeout: In seconds.
            credentials: Environment variables that hold credentials are unset for the command.
                Name those that it cannot do without, and the user is asked for them.
        """
        process, output = await asyncio.get_running_loop().subprocess_shell(
            _Output,
            command,
            cwd=root,
            env=child_environment(credentials),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(output.exited.wait(), timeout)
            code = process.get_returncode()
        finally:
            if not output.exited.is_set():
                _end_with_children(process.get_pid())
            with suppress(TimeoutError):
                await asyncio.wait_for(output.closed.wait(), 1)
            process.close()
        if code is None:
            raise ToolInterruptedError(
                f"stopped after {timeout:g} seconds. It may have had effects.\n{output.text()}"
            )
        text = output.text()
        words = set(re.findall(r"\w+", f"{command} {text}")).difference(credentials)
        unset = ", ".join([name for name in withheld() if name in words])
        remark = f"\n[unset, since they were not named in credentials: {unset}]" * bool(unset)
        return f"{text}{remark}\n[exit code {code}]".lstrip("\n")

    return tool(shell, confirm=True, preview=describe_command, timeout=math.inf)


def describe_command(arguments: Arguments) -> str:
    names = ", ".join(arguments.get("credentials") or ())
    return f"With your credentials in {names}:\n" * bool(names) + f"$ {arguments['command']}"
