"""What each topic is told, as readable files that are kept beside the scenarios."""

import re
from collections.abc import Iterable, Sequence
from difflib import unified_diff
from pathlib import Path
from zlib import crc32

from cuecard.core.errors import ConfigError
from cuecard.core.files import place, read_text
from cuecard.core.prompts import Section
from cuecard.prompt.contents import TopicPrompt
from cuecard.testing.checks import Problem
from cuecard.testing.old_snapshots import in_version_1

SUFFIX = ".prompt.txt"
_FIRST_LINE = "# Cuecard snapshot, version 2\n\n"  # version 1 has none
_OLD_FORMAT = (
    "these snapshots do not cover the answer's schema, the model or its settings: "
    "run once with --update"
)


def check_snapshots(
    folder: Path, topics: Iterable[TopicPrompt], *, update: bool
) -> tuple[list[Problem], list[str]]:
    """Each file that is out of date, and notes. With `update`, the files are also made current."""
    wanted = {
        folder / f"{file_name(topic.prompt.agent)}.{topic.prompt.phase}{SUFFIX}": topic
        for topic in topics
    }
    problems, notes = [], []
    for path in dict.fromkeys([*wanted, *sorted(folder.glob(f"*{SUFFIX}"))]):
        then, topic = read_text(path) if path.exists() else None, wanted.get(path)
        now = _FIRST_LINE + _as_text(topic.contents()) if topic else None
        if topic and then is not None and not (update or then.startswith(_FIRST_LINE)):
            now, notes = in_version_1(topic, then), [_OLD_FORMAT]
        if then == now:
            continue
        if update and now is None:
            path.unlink()
        elif update and now is not None:
            write_text(path, now)
        if then is None or now is None:
            how = "there is no such file yet" if then is None else "its topic or phase is gone"
            problems.append(Problem("snapshots", place(path), how))
        else:
            diff = difference(then.split("\n"), now.split("\n"), "snapshot")
            problems.append(Problem("snapshots", place(path), "a prompt that differs", diff))
    return problems, notes


def _as_text(sections: Iterable[Section]) -> str:
    """Without sources, whose line numbers would change with every edit above them."""
    return re.sub("\r\n?", "\n", "\n".join([f"[{s.name}]\n{s.text}\n" for s in sections]))


def difference(then: Sequence[str], now: Sequence[str], kept_as: str) -> str:
    return "\n".join(unified_diff(then, now, kept_as, "now", lineterm=""))


def file_name(name: str) -> str:
    """Safe on every system, and different for names that differ only in case or punctuation."""
    words = re.sub(r"\W+", "-", name.lower()).strip("-")[:60]
    return words if words.replace("-", " ") == name else f"{words}-{crc32(name.encode()):08x}"


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise ConfigError(f"{place(path)}: cannot be written: {error.strerror}.") from None
