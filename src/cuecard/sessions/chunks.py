"""Keeps prompts as trees of shared chunks, so that a change costs about its own size.

A text is cut where its content says so, not at fixed offsets, so an edit leaves the other chunks
as they were. A chunk is named by its hash, and holds either text or the names of other chunks.
A link records each use of a chunk, by a session or another chunk. One with no link is deleted.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from zlib import crc32

from cuecard.sessions.database import Damaged, Database

NAME_BYTES = 16
TEXT, NAMES = b"t", b"n"  # a chunk's first byte
CHUNK_BYTES = 512  # on average
MAX_CHUNK_BYTES = 4 * CHUNK_BYTES
MAX_ROOTS = 16
SEPARATORS = (b"\\n", b",", b" ")  # the text is JSON, in which a line ends with `\n` spelled out

Bodies = dict[bytes, bytes]  # by name


def digest(data: bytes) -> bytes:
    return sha256(data).digest()[:NAME_BYTES]


def split_names(joined: bytes) -> list[bytes]:
    return [joined[start : start + NAME_BYTES] for start in range(0, len(joined), NAME_BYTES)]


def cut(text: bytes, bodies: Bodies) -> list[bytes]:
    """Add the chunks of `text` to `bodies`, and return the names of the topmost."""
    kind, groups = TEXT, _group(_lines(text, SEPARATORS), CHUNK_BYTES)
    while True:
        level = [kind + group for group in groups]
        names = [digest(body) for body in level]
        bodies.update(zip(names, level, strict=True))
        if len(names) <= MAX_ROOTS:
            return names
        kind, groups = NAMES, _group(names, 4 * NAME_BYTES)


def _lines(text: bytes, separators: tuple[bytes, ...]) -> list[bytes]:
    """The lines, with very long ones in parts."""
    if not separators:
        return [text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES)]
    *ended, last = text.split(separator := separators[0])
    lines = []
    for line in [*[line + separator for line in ended], last]:
        if len(line) > MAX_CHUNK_BYTES:
            lines += _lines(line, separators[1:])
        else:
            lines.append(line)
    return lines


def _group(parts: list[bytes], average: int) -> Iterator[bytes]:
    """Join parts. The chance that one ends its group is its share of the average size."""
    start = size = 0
    for end, part in enumerate(parts, 1):
        size += len(part)
        if size >= 4 * average or (2 * size >= average and crc32(part) % average < len(part)):
            yield b"".join(parts[start:end])
            start, size = end, 0
    if size:
        yield b"".join(parts[start:])


def _children(body: bytes) -> list[bytes]:
    return split_names(body[1:]) if body.startswith(NAMES) else []


def store(db: Database, links: set[tuple[bytes, bytes]], bodies: Bodies) -> None:
    """Link sessions to chunks, adding those that are new. A stored chunk has all below it."""
    new: set[bytes] = set()
    wanted = {child for _, child in links}
    while wanted:
        found = db.run_all("SELECT hash FROM cuecard_chunks WHERE hash IN ({})", wanted)
        wanted -= {name for (name,) in found}
        new |= wanted
        below = {(name, child) for name in wanted for child in _children(bodies[name])}
        links = links | below
        wanted = {child for _, child in below} - new
    rows = [(name, bodies[name]) for name in sorted(new)]
    db.run_all("INSERT INTO cuecard_chunks VALUES {} ON CONFLICT DO NOTHING", rows)
    db.run_all("INSERT INTO cuecard_links VALUES {} ON CONFLICT DO NOTHING", sorted(links))


def load(db: Database, names: Iterable[bytes]) -> Bodies:
    """These chunks and all below them."""
    bodies: Bodies = {}
    wanted = set(names)
    while wanted:
        found = db.run_all("SELECT hash, body FROM cuecard_chunks WHERE hash IN ({})", wanted)
        if len(found) < len(wanted) or any(digest(body) != name for name, body in found):
            raise Damaged("a part of a prompt is missing or changed")
        bodies.update(found)
        wanted = {child for _, body in found for child in _children(body) if child not in bodies}
    return bodies


def join(names: list[bytes], bodies: Bodies) -> bytes:
    level = [bodies[name] for name in names]
    joined = b"".join([body[1:] for body in level])
    return join(split_names(joined), bodies) if level and level[0].startswith(NAMES) else joined


def forget(db: Database, parents: list[bytes]) -> None:
    """Unlink these sessions, and delete every chunk that nothing else uses."""
    while parents:
        linked = db.run_all("SELECT child FROM cuecard_links WHERE parent IN ({})", parents)
        db.run_all("DELETE FROM cuecard_links WHERE parent IN ({})", parents)
        unused = db.run_all(
            "SELECT hash FROM cuecard_chunks WHERE hash IN ({}) "
            "AND (SELECT 1 FROM cuecard_links WHERE child = hash LIMIT 1) IS NULL",
            {child for (child,) in linked},
        )
        parents = [name for (name,) in unused]
        db.run_all("DELETE FROM cuecard_chunks WHERE hash IN ({})", parents)
