"""The names of agent files, and of objects in Python files."""

import os
import re
from pathlib import Path

from cuecard.core.errors import ConfigError, did_you_mean

YAML = (".yaml", ".yml")
DECLARATIVE = (*YAML, ".md", ".markdown", ".txt")
_REFERENCE = re.compile(r"([^\n]+\.py):([^\W\d][\w.]*)", re.IGNORECASE)


def split_reference(text: str) -> tuple[str, str]:
    """The two halves of `file.py:name`. Anything else is a file with no name."""
    found = _REFERENCE.fullmatch(text)
    return (found[1], found[2]) if found else (text, "")


def kind_of(path: str) -> str:
    return Path(split_reference(path)[0]).suffix.lower()


def is_own_reference(text: str) -> bool:
    """Whether it names a function or an agent in the way that Cuecard's files do."""
    return kind_of(text) in (*DECLARATIVE, ".agent", ".py")


def require(path: str) -> str:
    """`path`, or an error that names the nearest file there is."""
    if os.path.exists(path):
        return path
    folder, name = os.path.split(path)
    beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    raise ConfigError(f"{path}: there is no such file.{did_you_mean(name, beside)}")
