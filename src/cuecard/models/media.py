"""Images and PDFs in a conversation, brought into a form that a model takes."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from cuecard.core.messages import AssistantMessage, Image, Message, Pdf, ToolResult, UserMessage

Media = Image | Pdf


def media_of(message: Message) -> tuple[Media, ...]:
    return () if isinstance(message, AssistantMessage) else (*message.images, *message.pdfs)


def has_media(messages: Sequence[Message]) -> bool:
    for message in messages:  # a third quicker than any(), and it runs for each call
        if type(message) is not AssistantMessage and (message.images or message.pdfs):  # type: ignore[union-attr]
            return True
    return False


def inline(media: Media) -> tuple[str, str] | None:
    """The media type and the base64 data, unless it has only an address."""
    if not media.url.startswith("data:"):
        return None
    head, _, data = media.url.partition(",")
    return head[5:].partition(";")[0], data


def file_name(pdf: Pdf) -> str:
    """OpenAI tells a file's type by its name."""
    return pdf.name if pdf.name.lower().endswith(".pdf") else f"{pdf.name or 'document'}.pdf"


def without_unreadable(message: Message, problem: Callable[[Media], str]) -> Message:
    """With a note in place of each file that has a `problem`, so the model knows what it lacks."""
    notes = [
        f"[{_called(media)} was left out here, because this model {why}.]"
        for media in media_of(message)
        if (why := problem(media))
    ]
    if isinstance(message, AssistantMessage) or not notes:
        return message
    return replace(
        message,
        text="\n".join(filter(None, [*notes, message.text])),
        images=tuple(image for image in message.images if not problem(image)),
        pdfs=tuple(pdf for pdf in message.pdfs if not problem(pdf)),
    )


def after_results(messages: Sequence[Message], stays: Callable[[Media], bool]) -> list[Message]:
    """Files that cannot stay in a tool's result follow the batch of results, in a user message."""
    arranged: list[Message] = []
    carriers: list[Message] = []
    for message in messages:
        if not isinstance(message, ToolResult):
            arranged += carriers
            carriers = []
        elif not all(map(stays, media_of(message))):
            label = (
                f"(From the tool {message.name}, not from the user: "
                f"the files in the result of call {message.call_id}.)"
            )
            carriers.append(UserMessage(label, message.images, pdfs=message.pdfs, origin="runtime"))
            text = message.text or "(The files follow.)"
            message = replace(message, text=text, images=(), pdfs=())
        arranged.append(message)
    return arranged + carriers


def _called(media: Media) -> str:
    kind = "An image" if isinstance(media, Image) else "A PDF"
    return f"{kind} ({media.name})" if media.name else kind
