"""Attached files: small ones go with the user's message, and large ones are searched."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from cuecard.context.base import Parts, Source
from cuecard.core.errors import ConfigError
from cuecard.core.files import MAX_FILE_BYTES, place, read_text
from cuecard.core.messages import Attachment, Image, UserMessage
from cuecard.core.prompts import SEPARATOR, Section
from cuecard.tools.base import Tool, ToolContext
from cuecard.tools.function import in_thread, tool

SMALL = 16_000  # characters of one file that go with the message,
INLINE = 48_000  # and of all its files together
MAX_NAME = 200
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_IMAGE_KIND = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_NOT_TEXT = (".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".zip")
_INLINED = re.compile(
    rf'^\[Attached \w+ "(?P<name>[^\n]{{1,{MAX_NAME}}})"\]'
    r"(?:\n(?P<fence>`{3,}+)\n(?P<text>.*?)(?:\n(?P=fence)$|\Z))?",
    re.MULTILINE | re.DOTALL,
)

Given = str | os.PathLike[str] | Attachment


def attach(message: UserMessage, files: Iterable[Given] | Given) -> UserMessage:
    """The message with these files. Each gets a label in its text, for the model to cite."""
    texts, images, large = [message.text], list(message.images), list(message.files)
    room, names = INLINE, set[str]()
    for file in [files] if isinstance(files, str | os.PathLike | Attachment) else files:
        name, content = (
            (file.name, file.text) if isinstance(file, Attachment) else _read(file, names)
        )
        name = " ".join(name.encode(errors="replace").decode().split())[-MAX_NAME:] or "unnamed"
        names.add(name)
        if isinstance(content, Image):
            images.append(content)
            texts.append(f'[Attached image "{name}"]')
        elif len(content) > min(SMALL, room):
            large.append(Attachment(name, content))
            texts.append(f'[Attached file "{name}", too large to show: search it]')
        else:
            room -= len(content)
            fence = max(["``", *re.findall("`+", content)], key=len) + "`"
            texts.append(f'[Attached file "{name}"]\n{fence}\n{content.rstrip()}\n{fence}')
    text = SEPARATOR.join(filter(None, texts))
    return replace(message, text=text, images=tuple(images), files=tuple(large))


def _read(file: str | os.PathLike[str], taken: set[str]) -> tuple[str, str | Image]:
    """A file's name and content. Where it lies on this machine is told only if names clash."""
    path = Path(os.path.abspath(os.path.expanduser(file)))
    at = place(path)
    name = path.name if os.path.isabs(at) and path.name not in taken else at
    if os.path.isdir(path):
        raise ConfigError(f"{at}: is a folder. Attach the files in it.")
    if path.suffix.lower() in _IMAGES:
        return name, _image(path)
    if path.suffix.lower() in _NOT_TEXT or "\0" in (text := read_text(path)):
        raise ConfigError(f"{at}: only text and images can be attached. Export it as text first.")
    return name, text


def _image(path: Path) -> Image:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{place(path)}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{place(path)}: is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    # Not by its name: a provider refuses a wrong kind, and would at every later turn too.
    if not (kind := _IMAGE_KIND.match(data)):
        raise ConfigError(f"{place(path)}: is not a PNG, JPEG, GIF or WebP image. Save it as one.")
    return Image(f"data:image/{kind.lastgroup};base64,{base64.b64encode(data).decode()}")


def own_words(text: str) -> str:
    """A user's message without the text of its attached files, which someone else wrote."""
    return _INLINED.sub(lambda match: match[0].partition("\n")[0], text)


def mentions(context: ToolContext) -> list[str]:
    """Each `@name` that the user wrote."""
    return re.findall(r"(?<!\S)@([\w-]+)", _INLINED.sub("", context.user_content))


def _attachments(context: ToolContext) -> Iterator[tuple[Attachment, bool]]:
    """Each file of the session, and whether it is too large to have been shown."""
    for message in context.session.messages:
        if isinstance(message, UserMessage) and message.origin == "user":
            if "[Attached " in message.text:
                for match in _INLINED.finditer(message.text):
                    yield Attachment(match["name"], match["text"] or ""), False
            yield from ((file, True) for file in message.files)


def _versions(context: ToolContext) -> tuple[Attachment, ...]:
    """The session's files. One whose name was used again says so, lest it pass for current."""
    files = [file for file, _ in _attachments(context)]
    latest = {file.name: file for file in files}
    return tuple(
        file if latest[file.name] == file else replace(file, name=f"{file.name} (superseded)")
        for file in dict.fromkeys(files)
    )


class Files(Source):
    """Names the session's files, and offers to search those that the model cannot see."""

    def __init__(self, *, summarised: bool) -> None:
        self._summarised = summarised  # then a small file may have left the history

    async def contribute(self, context: ToolContext, parts: Parts) -> None:
        large = {file.name: big or self._summarised for file, big in _attachments(context)}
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
