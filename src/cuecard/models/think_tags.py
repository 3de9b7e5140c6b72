"""Reasoning that a server leaves in a reply's text, between tags such as `<think>`."""

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
}
_LONE = "</think>"  # may be all that is left of a block that the server took out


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
        return self._inside(piece) if self._closing else self._before(piece)

    def finish(self) -> tuple[str, str]:
        """What was still held when the reply ended."""
        return (self._tail, "") if self._closing else ("", self._take_held())

    def _take_held(self) -> str:
        text, self._held, self._tail = "".join(self._held), [], ""
        return text.lstrip() if self._is_closed else text

    def _before(self, piece: str) -> tuple[str, str]:
        self._held.append(piece)
        start = self._tail = (self._tail + piece).lstrip()
        if opening := next((tag for tag in TAGS if start.startswith(tag)), None):
            self._held, self._tail, self._closing = [], "", TAGS[opening]
            return self._inside(start.removeprefix(opening))
        if any(tag.startswith(start) for tag in (*TAGS, _LONE) if tag != start):
            return "", ""
        if self.unopened and _LONE not in start:
            self._tail = "." + start[-8:]  # enough to find the tag, and no longer a start
            return "", ""
        text = self._take_held()
        if self.unopened or start.startswith(_LONE):
            self._closing = _LONE
            return self._inside(text)
        self.is_answering = True
        return "", text

    def _inside(self, piece: str) -> tuple[str, str]:
        text, closing = self._tail + piece, self._closing
        if (end := text.find(closing)) >= 0:
            self._tail, self._closing, self._is_closed, self.unopened = "", "", True, False
            more, answer = self._before(text[end + len(closing) :])
            return text[:end] + more, answer
        cut = text.rfind(closing[0])
        cut = cut if cut >= 0 and closing.startswith(text[cut:]) else len(text)
        self._tail = text[cut:]
        return text[:cut], ""
