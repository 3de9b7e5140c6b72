"""The path patterns of rule files, as people write them. One in doubt has each of its readings."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.EXTGLOB | glob.DOTGLOB | glob.MATCHBASE
_FLAGS |= glob.NEGATE | glob.NEGATEALL | glob.IGNORECASE | glob.FORCEUNIX
_PATTERN = re.compile(  # a separator in brackets parts nothing
    r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\([^()\n]*\)|\[[^][\n]*\]|[^,;|\n，、；])+"
)
_SIMPLE, _FEW = re.compile(r"[\w./*-]{1,200}"), 20
_EVERYTHING = re.compile(r"(?:\*\*/)*(?:\*+|\*+\.\*|\.?)")
_MISTAKES = {
    r"\$$|^\^|^\.[*+]\\|\\[.dw]\w*[$+]|^\.\*[/\\]\.": "looks like a regular expression, not a glob",
    r"^(?:\.\./|~/|[A-Za-z]:[/\\]|/(?:Users|home)/|\$)": "must be relative to the project",
    r"\.\[\w+[,|] ?\w+": "has a choice in [], where it takes {}",
    r"^(?!.*[*./])\S+ |\w \w+ \w+ |\*\.\w+ \w+$": "looks like words, not a glob",
}


def split_patterns(raw: str) -> list[str]:
    """A YAML list or a plain one, quoted or not. To YAML, a bare `*.ts` is a broken alias."""
    text = re.sub(r"(?m)(?:^|\s)#.*|^[ \t]*-[ \t]|[\"'`]|\A[|>]-?$", "", raw).strip()
    if text.count("[") != text.count("]") or text.count("{") != text.count("}"):
        raise ValueError("a bracket is not closed")
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    found = []
    for piece in _PATTERN.findall(text):
        piece = re.sub(
            r"\{[^{}]*\}", lambda choice: re.sub(r" *([{,}]) *", r"\1", choice[0]), piece
        )
        words = [word for word in piece.split() if word not in ("and", "or")]
        found += words if all("*" in word for word in words) else [piece.strip()]
    return [pattern for pattern in found if pattern not in ("", "null", "~")]


def matches_everything(patterns: list[str]) -> bool:
    excludes = any(pattern.startswith("!") for pattern in patterns)
    return not excludes and any(_EVERYTHING.fullmatch(_plain(each)) for each in patterns)


def why_never(pattern: str, base: Path) -> str | None:
    """Why a pattern is unlikely to match what its author meant."""
    for mistake, why in _MISTAKES.items():
        if re.search(mistake, pattern.removeprefix("${workspaceFolder}")):
            return why
    if (
        re.fullmatch(r"[a-z]{1,20}|[A-Z][a-z]+(?:Script)?(?<!file)", pattern)
        and not (base / pattern).exists()
    ):
        return "matches only a file or folder of just that name"
    return None


def matcher(patterns: list[str]) -> Callable[[str], bool]:
    """A pattern with no slash holds at any depth, and one for a folder holds for its files."""
    readings = [reading for pattern in patterns for reading in _readings(_plain(pattern))]
    both = [*readings, *[f"{reading}/**" for reading in readings]]
    compiled = cache(partial(glob.compile, list(dict.fromkeys(both)), flags=_FLAGS))
    # Compiling is a third of the time that a rule takes to read, so it waits unless it could fail.
    if len(patterns) > _FEW or not all(map(_SIMPLE.fullmatch, patterns)):
        try:
            compiled()
        except Exception as error:  # wcmatch has no public class for its limits
            raise ValueError(str(error)) from None
    return lambda path: compiled().match(path)


def _plain(pattern: str) -> str:
    slashed = re.sub(r"\\+(?![][()\\])", "/", pattern)
    return re.sub(r"^(!?)(?:\.|\$\{workspaceFolder\})?/|/$", r"\1", re.sub(r"\\+", r"\\", slashed))


def _readings(pattern: str) -> Iterator[str]:
    pattern = re.sub(r"(?<![@+*?!\\])\((?=[^()]*\|)", "@(", pattern)  # *.(ts|tsx)
    pattern = re.sub(r"\{([^{},]*\|[^{},]*)\}", r"@(\1)", pattern)  # *.{ts|tsx}
    pattern = re.sub(r"(^!?|/)\*\*(?=[^*/])", r"\1**/*", pattern)  # src/**.ts
    yield pattern
    yield re.sub(r"(?<!\\)([][])", r"\\\1", pattern)  # a folder called [locale]
    yield re.sub(r"\{([^{},]*)\}", r"\1", pattern)  # *.{ts}
    yield re.sub(r"\.\[(\w{2,})\]$", r".\1", pattern)  # *.[ts]
    yield re.sub(r"(\.\w+)(\w)\?$", r"\1?(\2)", pattern)  # *.tsx?
    yield re.sub(r"(^!?|\*\*/)(?=\.(?:\w+|\{[\w,]+\})$)", r"\1*", pattern)  # .ts
