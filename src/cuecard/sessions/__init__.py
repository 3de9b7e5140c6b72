"""Where conversations are kept, behind one small protocol."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from cuecard.core.errors import SessionError
from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.sessions.base import (
        Session,
        SessionInfo,
        SessionKey,
        SessionService,
        VersionSummary,
    )
    from cuecard.sessions.memory import InMemorySessionService
    from cuecard.sessions.postgres import PostgresSessionService
    from cuecard.sessions.sqlite import SqliteSessionService

__all__ = [
    "InMemorySessionService",
    "PostgresSessionService",
    "Session",
    "SessionInfo",
    "SessionKey",
    "SessionService",
    "SqliteSessionService",
    "VersionSummary",
    "home",
    "open_store",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "base": "Session SessionInfo SessionKey SessionService VersionSummary",
            "memory": "InMemorySessionService",
            "postgres": "PostgresSessionService",
            "sqlite": "SqliteSessionService",
        },
    )


def home() -> Path:
    """The folder for Cuecard's data: `CUECARD_HOME`, else the platform's. It may not exist yet."""
    if folder := os.environ.get("CUECARD_HOME"):
        return Path(folder).expanduser()
    from platformdirs import user_data_path

    return user_data_path("cuecard", appauthor=False)


def open_store(location: str | Path | None) -> "SessionService":
    """The store that `--store` names: a SQLite file (or the default), `memory`, or PostgreSQL."""
    location = os.fspath(location or "")
    scheme, is_url, _ = location.partition("://")
    if location in ("memory", ":memory:"):
        from cuecard.sessions.memory import InMemorySessionService

        return InMemorySessionService()
    if not is_url:
        from cuecard.sessions.sqlite import SqliteSessionService

        return SqliteSessionService(location or None)
    if scheme in ("postgresql", "postgres"):
        from cuecard.sessions.postgres import PostgresSessionService

        return PostgresSessionService(location)
    raise SessionError(  # without the rest of the address, which may hold a password
        f"There is no session store for '{scheme}://' addresses. "
        "Give the path of a SQLite file, 'memory', or a postgresql:// address."
    )
