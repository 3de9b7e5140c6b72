"""Streams of events: from bytes, split anywhere, to the data of each event."""


class EventParser:
    """Server-sent events. Takes time in proportion to its input, however long a line is."""

    __slots__ = ("_after_cr", "_rest")

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of the events that `piece` completes."""
        if self._after_cr or b"\r" in piece:
            piece = self._with_plain_line_ends(piece)
        if rest := self._rest:
            seen = len(rest) - 1
            rest += piece
            if rest.find(b"\n\n", seen) < 0:
                return []
            piece = bytes(rest)
            rest.clear()
        events = piece.split(b"\n\n")
        rest += events.pop()
        # Nearly every event is one line.
        found = [e[6:] if e[:6] == b"data: " and 10 not in e else _data_of(e) for e in events]
        return [*filter(None, found)]

    def _with_plain_line_ends(self, piece: bytes) -> bytes:
        start = self._after_cr and piece.startswith(b"\n")  # the second half of a CRLF
        self._after_cr = piece.endswith(b"\r")
        return piece[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class LineParser:
    """JSON Lines."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, piece: bytes) -> list[bytes]:
        self._rest += piece
        if b"\n" not in piece:
            return []
        *lines, self._rest = self._rest.split(b"\n")
        return [bytes(line) for line in lines if line.strip()]


def _data_of(event: bytes) -> bytes:
    lines = event.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    if lines[0].startswith(b"error:"):  # llama.cpp's own field
        return b'{"error":%s}' % lines[0][6:]
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line[:5] == b"data:"])
