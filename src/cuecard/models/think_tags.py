"""Reasoning that a server leaves in a reply's text, between tags such as `<think>`."""

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
}


class ThinkTags:
    """Splits a reply, however it is cut into pieces, into its reasoning and its answer.

    Only a tag at the very start counts: an answer may well be about these tags. With `unopened`,
    all that comes before a `</think>` is reasoning too, so text is held until one comes.
    """

    def __init__(self, unopened: bool = False) -> None:
        self.unopened = unopened
        self.is_answering = False  # all further text is the answer, and need not be fed
        self._held: list[str] = []
        self._closing = ""  # while inside the tags
        self._is_closed = False
        self._tail = ""

    def feed(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer that are certain by now."""
        if self.is_answering:
            return "", piece
        if self._is_closed:
            answer = piece.lstrip()
            self.is_answering = bool(answer)
            return "", answer
        return self._inside(piece) if self._closing else self._before(piece)

    def finish(self) -> tuple[str, str]:
        """What was still held when the reply ended."""
        return (self._tail, "") if self._closing else ("", "".join(self._held))

    def _before(self, piece: str) -> tuple[str, str]:
        self._held.append(piece)
        start = self._tail = (self._tail + piece).lstrip()
        if opening := next((tag for tag in TAGS if start.startswith(tag)), None):
            self._held, self._tail, self._closing = [], "", TAGS[opening]
            return self._inside(start.removeprefix(opening))
        if any(tag.startswith(start) for tag in TAGS):
            return "", ""
        if self.unopened and "</think>" not in start:
            self._tail = "." + start[-8:]  # enough to find the tag, and no longer a start
            return "", ""
        text, self._held, self._tail = "".join(self._held), [], ""
        if self.unopened:
            self._closing = "</think>"
            return self._inside(text)
        self.is_answering = True
        return "", text

    def _inside(self, piece: str) -> tuple[str, str]:
        text, closing = self._tail + piece, self._closing
        thought, found, rest = text.partition(closing)
        if found:
            self._tail, self._is_closed = "", True
            return thought, self.feed(rest)[1]
        cut = text.rfind(closing[0])
        cut = cut if cut >= 0 and closing.startswith(text[cut:]) else len(text)
        self._tail = text[cut:]
        return text[:cut], ""
