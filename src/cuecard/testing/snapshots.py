"""What each topic is told, as readable files that are kept beside the scenarios."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from pathlib import Path
from zlib import crc32

from cuecard.core.errors import ConfigError
from cuecard.core.files import place, read_text
from cuecard.core.messages import ToolSpec
from cuecard.core.prompts import Prompt, Section
from cuecard.testing.checks import Problem, show

SUFFIX = ".prompt.txt"


def tool_sections(prompt: Prompt, tools: Sequence[ToolSpec]) -> list[Section]:
    """A tool's description and parameters tell a model as much as an instruction does."""
    sections = []
    for tool in tools:
        name = tool.name if tool.name in prompt.tools else f"{tool.name} (withheld)"
        takes = f"\n{tool.name} takes {show(tool.parameters)}"
        text = f"{name}: {tool.description}".rstrip() + takes * bool(
            tool.parameters.get("properties")
        )
        sections.append(Section("tool", "", text))
    return sections


def as_text(sections: Sequence[Section]) -> str:
    """Without sources, whose line numbers would change with every edit above them."""
    return "\n".join([f"[{s.name}]\n{s.redacted().text}\n" for s in sections])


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


def compare(
    folder: Path, prompts: Mapping[tuple[str, str], str], *, update: bool
) -> Iterator[Problem]:
    """Each file that is out of date. With `update`, it is also made current."""
    texts = {
        folder / f"{file_name(topic)}.{phase}{SUFFIX}": re.sub("\r\n?", "\n", prompt)
        for (topic, phase), prompt in prompts.items()
    }
    for path in dict.fromkeys([*texts, *sorted(folder.glob(f"*{SUFFIX}"))]):
        then, now = read_text(path) if path.exists() else None, texts.get(path)
        if then == now:
            continue
        if update and now is None:
            path.unlink()
        elif update and now is not None:
            write_text(path, now)
        if then is None or now is None:
            how = "there is no such file yet" if then is None else "its topic or phase is gone"
            yield Problem("snapshots", place(path), how)
        else:
            diff = difference(then.split("\n"), now.split("\n"), "snapshot")
            yield Problem("snapshots", place(path), "a prompt that differs", diff)
