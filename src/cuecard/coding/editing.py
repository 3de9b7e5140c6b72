"""The tools that change files: shown as a diff first, atomic, and true to the file's line ends."""

import difflib
import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cuecard.coding.project import Project
from cuecard.core.errors import ToolError
from cuecard.core.files import MAX_FILE_BYTES
from cuecard.tools.base import Arguments, Tool
from cuecard.tools.function import in_thread, tool

BOM = "\ufeff"
_LINE = re.compile(r"^(.*?)(\r?\n)", re.MULTILINE)


def write_file(before: str | None, path: str, content: str) -> str:
    """Create a file, or replace all that it holds."""
    if not before:
        return content
    return _line_ends_like(before, BOM * before.startswith(BOM) + content.removeprefix(BOM))


def edit_file(
    before: str | None, path: str, old_text: str, new_text: str, replace_all: bool = False
) -> str:
    """Replace a piece of a file.

    Args:
        old_text: Exactly as in the file, and enough of it to occur only once.
        replace_all: Replace it wherever it occurs.
    """
    if before is None:
        raise ToolError(f"there is no file '{path}'. Use write_file to create it.")
    old = re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old_text))))
    if not (old_text and (first := old.search(before))):
        raise ToolError(f"old_text is not in '{path}'. Read the file, and copy the text exactly.")
    if not replace_all and old.search(before, first.start() + 1 + first[0].startswith("\r\n")):
        raise ToolError(f"old_text is in '{path}' more than once. Give more, or set replace_all.")
    new = _line_ends_like(first[0] if "\n" in first[0] else before, new_text)
    return old.sub(lambda _: new, before)


def _line_ends_like(model: str, text: str) -> str:
    """A line that `model` has too keeps its end, and the others get the commonest one."""
    if "\n" not in model:
        return text
    usual = "\r\n" if model.count("\r\n") * 2 > model.count("\n") else "\n"
    ends = defaultdict(list)
    for line, end in reversed(_LINE.findall(model)):
        ends[line].append(end)
    return _LINE.sub(lambda line: line[1] + (ends[line[1]] or [usual]).pop(), text)


def edit_tools(project: Project) -> list[Tool]:
    return [_as_tool(project, change) for change in (write_file, edit_file)]


def _as_tool(project: Project, change: Callable[..., str]) -> Tool:
    """`change` gives a file's new text from its old one, for the preview and the edit alike."""
    described = tool(partial(change, None), confirm=True, paths=("path",))

    def parse(text: str) -> Arguments:
        """A yes holds for a call's arguments, also after a pause, so the file's version is one."""
        arguments = described.parse(text)
        with suppress(ToolError, OSError):  # the preview says why
            arguments["version"] = version_of(arguments["path"])
        return arguments

    def version_of(path: str) -> str:
        target = project.locate(path)
        if is_unseen(path):  # a digest of a short secret would give it away
            content: object = target.stat().st_mtime_ns, target.stat().st_ctime_ns
        else:
            content = _read(target, path)
        return hashlib.sha256(ascii((target, content)).encode()).hexdigest()[:16]

    def is_unseen(path: str) -> bool:
        return bool(project.why_private(path)) and os.path.exists(project.locate(path))

    def planned(path: str, version: str = "", **more: object) -> tuple[Path, str | None, str]:
        before = _read(target := project.locate(path), path)
        if version and version != version_of(path):
            raise ToolError("the file changed after its diff was shown. Read it again.")
        if (after := change(before, path, **more)) == before:
            raise ToolError("this would change nothing.")
        return target, before, after

    def preview(arguments: Arguments) -> str:
        if not is_unseen(path := arguments["path"]):
            target, before, after = planned(**arguments)
            return "".join(_diff(project.name(target), before, after))
        # A preview is stored, and an error before the yes would let the model test its guesses.
        name = project.name(project.locate(path))
        old = arguments.get("old_text", "[all that it holds]")
        new = arguments.get("new_text", arguments.get("content", ""))
        lead = f"{name} is {project.why_private(path)}, so its own text is not shown.\n"
        return lead + "".join(_diff(name, f"{old}\n", f"{new}\n"))

    def apply(arguments: Arguments) -> str:
        try:
            target, before, after = planned(**arguments)
            _write(target, after.encode())
        except OSError as error:
            raise ToolError(f"'{arguments['path']}' is unchanged: {error.strerror}.") from None
        return f"{'Created' if before is None else 'Changed'} {project.name(target)}."

    return replace(
        described,
        parse=parse,
        preview=lambda arguments: in_thread(partial(preview, arguments)),
        run=lambda arguments, _: in_thread(partial(apply, arguments)),
    )


def _read(target: Path, path: str) -> str | None:
    """The text exactly as it is, unlike `read_text`, or `None` for a new file."""
    if not os.path.lexists(target):
        return None
    if not (target.is_file() and os.access(target, os.R_OK | os.W_OK)):
        raise ToolError(f"'{path}' is not a file that can be changed.")
    if target.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"'{path}' is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        return target.read_bytes().decode()
    except UnicodeDecodeError:
        raise ToolError(f"'{path}' is not UTF-8 text, so changing it would damage it.") from None


def _diff(name: str, before: str | None, after: str) -> Iterator[str]:
    old, new = (re.findall(r".*\n|.+", text) for text in (before or "", after))
    yield f"--- {'/dev/null' if before is None else f'a/{name}'}\n+++ b/{name}\n"
    for line in list(difflib.unified_diff(old, new))[2:]:
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _write(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".cuecard-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                _copy_access(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(target: Path, draft: Path) -> None:
    """Owner, group, mode and extended attributes, as far as this user may set them."""
    if hasattr(os, "chown"):
        status = target.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)
    shutil.copystat(target, draft)
    os.utime(draft)
