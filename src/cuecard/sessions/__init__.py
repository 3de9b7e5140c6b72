"""Where conversations are kept, behind one small protocol."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuecard.sessions.base import Session, SessionInfo, SessionKey, SessionService
    from cuecard.sessions.memory import InMemorySessionService

__all__ = [
    "InMemorySessionService",
    "Session",
    "SessionInfo",
    "SessionKey",
    "SessionService",
    "home",
]

_MODULES = {
    "InMemorySessionService": "memory",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'base')}"), name)


def home() -> Path:
    """The folder for Cuecard's data: `CUECARD_HOME`, else the platform's. It may not exist yet."""
    if folder := os.environ.get("CUECARD_HOME"):
        return Path(folder).expanduser()
    from platformdirs import user_data_path

    return user_data_path("cuecard", appauthor=False)
