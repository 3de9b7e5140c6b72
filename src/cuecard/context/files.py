"""Attached files: small ones go with the user's message, and large ones are searched."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from cuecard.core.errors import ConfigError, ToolError
from cuecard.core.files import MAX_FILE_BYTES, place, read_text
from cuecard.core.messages import Attachment, Image, Pdf, UserMessage
from cuecard.core.prompts import SEPARATOR, Section
from cuecard.core.state import valid_unicode
from cuecard.extensions.base import Extension, Parts
from cuecard.tools.base import Tool, ToolContext
from cuecard.tools.function import in_thread, tool
from cuecard.tools.results import output_of

SMALL = 16_000  # characters of one file that go with the message,
INLINE = 48_000  # and of all its files together
MAX_NAME = 200
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_NOT_TEXT = (".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".zip")

Given = str | os.PathLike[str] | Attachment


def attach(message: UserMessage, files: Iterable[Given] | Given) -> UserMessage:
    """The message with these files as parts of it."""
    images, pdfs, texts = list(message.images), list(message.pdfs), list(message.files)
    room, names = INLINE, set[str]()
    for file in [files] if isinstance(files, str | os.PathLike | Attachment) else files:
        name, content = (
            (file.name, file.text) if isinstance(file, Attachment) else _read(file, names)
        )
        name = " ".join(valid_unicode(name).split())[-MAX_NAME:] or "unnamed"
        names.add(name)
        if isinstance(content, Image):
            images.append(replace(content, name=name))
        elif isinstance(content, Pdf):
            pdfs.append(replace(content, name=name))
        else:
            texts.append(Attachment(name, content, inline=len(content) <= min(SMALL, room)))
            room -= len(content) * texts[-1].inline
    return replace(message, images=tuple(images), pdfs=tuple(pdfs), files=tuple(texts))


def spelled_out(message: UserMessage) -> UserMessage:
    """The message as a model is given it. Each file has a label in its text, to be cited by."""
    if "spelled out" not in message.__dict__:
        labels = [_labelled(file) for file in message.files]
        labels += [f'[Attached image "{image.name}"]' for image in message.images if image.name]
        labels += [f'[Attached PDF "{pdf.name}"]' for pdf in message.pdfs if pdf.name]
        text = SEPARATOR.join(filter(None, [message.text, *labels]))
        message.__dict__["spelled out"] = replace(message, text=text, files=()) if labels else None
    return message.__dict__["spelled out"] or message


def _labelled(file: Attachment) -> str:
    if not file.inline:
        return f'[Attached file "{file.name}", too large to show: search it]'
    fence = max(["``", *re.findall("`+", file.text)], key=len) + "`"
    return f'[Attached file "{file.name}"]\n{fence}\n{file.text.rstrip()}\n{fence}'


def _read(file: str | os.PathLike[str], taken: set[str]) -> tuple[str, str | Image | Pdf]:
    """A file's name and content. Where it lies on this machine is told only if names clash."""
    path = Path(os.path.abspath(os.path.expanduser(file)))
    at = place(path)
    name = path.name if os.path.isabs(at) and path.name not in taken else at
    if os.path.isdir(path):
        raise ConfigError(f"{at}: is a folder. Attach the files in it.")
    if path.suffix.lower() in _MEDIA:
        return name, _media(path)
    if path.suffix.lower() in _NOT_TEXT or "\0" in (text := read_text(path)):
        raise ConfigError(
            f"{at}: only text, images and PDFs can be attached. Export it as text first."
        )
    return name, text


def _media(path: Path) -> Image | Pdf:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{place(path)}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{place(path)}: is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    # Not by its name: a provider refuses a wrong kind, and would at every later turn too.
    with suppress(ToolError):
        found = output_of(data)
        if found.images or found.pdfs:
            return found.images[0] if found.images else found.pdfs[0]
    raise ConfigError(f"{place(path)}: is not a PNG, JPEG, GIF or WebP image, nor a PDF.")


def mentions(context: ToolContext) -> list[str]:
    """Each `@name` that the user wrote."""
    return re.findall(r"(?<!\S)@([\w-]+)", context.user_content)


def _messages(context: ToolContext) -> list[UserMessage]:
    numbered, omitted = enumerate(context.session.messages), context.session.omitted
    return [m for i, m in numbered if type(m) is UserMessage and not m.branch and i not in omitted]


def _versions(context: ToolContext) -> tuple[Attachment, ...]:
    """The session's files. One whose name was used again says so, lest it pass for current."""
    files = [file for message in _messages(context) for file in message.files]
    latest = {file.name: file for file in files}
    return tuple(
        file if latest[file.name] == file else replace(file, name=f"{file.name} (superseded)")
        for file in dict.fromkeys(files)
    )


class Files(Extension):
    """Names the session's files, and offers to search those that the model cannot see."""

    def __init__(self, *, summarised: bool) -> None:
        self._summarised = summarised  # then a small file may have left the history

    async def contribute(self, context: ToolContext, parts: Parts) -> None:
        parts.preset, large = "rag_reason", dict[str, bool]()
        for message in _messages(context):
            large |= {file.name: self._summarised or not file.inline for file in message.files}
            large |= dict.fromkeys(filter(None, [image.name for image in message.images]), False)
            large |= dict.fromkeys(filter(None, [pdf.name for pdf in message.pdfs]), False)
        lines = [
            f"{lead}, as data: {json.dumps(names, ensure_ascii=False)}"
            for lead, wanted in (("Attached files", False), ("Files for search_files", True))
            if (names := [name for name in large if large[name] is wanted])
        ]
        if lines:
            parts.context.append(Section("files", "the session's files", "\n".join(lines)))
        if any(large.values()):
            parts.tools.append(_search_tool())


@cache
def _search_tool() -> Tool:
    async def search_files(query: str, ctx: ToolContext, file: str = "") -> str:
        """Find passages in the attached files. Each comes with its file name and lines, to cite.

        Args:
            query: Words that the passage is likely to hold.
            file: The name of one file, to search only that.
        """
        from cuecard.context.search import index_of

        return str(await in_thread(partial(index_of(_versions(ctx)).search, query, file)))

    return tool(search_files, paths=(), read_only=True)
