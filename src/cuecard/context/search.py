"""Full-text search of attached files, with SQLite's FTS5."""

import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from cuecard.core.errors import ToolError, did_you_mean
from cuecard.core.messages import Attachment
from cuecard.core.prompts import SEPARATOR
from cuecard.core.state import valid_unicode

RESULTS = 5
MAX_TERMS = 64
_PASSAGE = re.compile(r".{1,1500}\Z|.{500,1500}\n\n|.{500,1500}\n|.{500,1500}\s|.{1,1500}", re.S)
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: spaces do not part their words.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U0003ffff]+)"
)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", valid_unicode(text)).casefold()


def _terms(query: str) -> Iterator[str]:
    """Phrases that hold no FTS5 syntax. An unspaced script is searched by pairs of characters."""
    for index, run in enumerate(_UNSPACED.split(_plain(query))):
        if index % 2:
            yield from map(" ".join, pairwise(run)) if len(run) > 1 else run
            continue
        for word in run.split():
            pieces = re.findall(r"[^\x00-/:-@\[-`{-\x7f]+", word)
            yield from filter(None, [" ".join(pieces), *pieces])


class Index:
    """Built by the first search, in the tool's thread."""

    def __init__(self, files: tuple[Attachment, ...]) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        for file in self._files:
            line = 1
            for text in _PASSAGE.findall(valid_unicode(file.text)):
                words = _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", _plain(text))
                last = line + text.rstrip().count("\n")
                yield words, file.name, f"[{file.name}, lines {line}-{last}]\n{text.rstrip()}"
                line += text.count("\n")

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        with database:
            database.execute(
                "CREATE VIRTUAL TABLE passages USING fts5(words, file UNINDEXED, shown UNINDEXED, "
                "tokenize='porter unicode61 remove_diacritics 2')"
            )
            database.executemany("INSERT INTO passages VALUES (?, ?, ?)", self._rows())
        return database

    def search(self, query: str, file: str = "") -> str:
        if file and file not in (names := [known.name for known in self._files]):
            raise ToolError(f"no file is named '{file}'.{did_you_mean(file, names)}")
        terms = list(dict.fromkeys(_terms(query)))[:MAX_TERMS]
        with self._lock:
            self._database = self._database or self._build()
            found = self._database.execute(
                "SELECT shown FROM passages WHERE passages MATCH ? AND ? IN ('', file) "
                "ORDER BY rank LIMIT ?",
                ('"' + '" OR "'.join(terms) + '"', file, RESULTS),
            ).fetchall()
        return SEPARATOR.join([row[0] for row in found]) or "No passage matches. Try other words."


index_of = lru_cache(maxsize=16)(Index)  # by content, since a stored session is loaded anew
