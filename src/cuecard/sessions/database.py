"""What the SQL store needs from a database, and the schema that it keeps there."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal

from cuecard.core.errors import SessionError

Row = tuple[Any, ...]
Mode = Literal["read", "write", "exclusive"]  # "exclusive" runs beside no other writer
MAX_PARAMETERS = 900  # of one statement: within what any build of SQLite allows
DAMAGED = "it is damaged ({}). Restore it from a backup, or move it aside to start a new one."

# Append only. The schema's version is the number applied. SQLite accepts PostgreSQL's type names.
MIGRATIONS = {
    "initial": """
        CREATE TABLE cuecard_sessions (
            key BYTEA PRIMARY KEY, id BIGINT NOT NULL,
            app_name TEXT NOT NULL, user_id TEXT NOT NULL, session_id TEXT NOT NULL,
            title BYTEA NOT NULL, turns BIGINT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
            progress BYTEA NOT NULL, messages BIGINT NOT NULL, calls BIGINT NOT NULL);
        CREATE INDEX cuecard_sessions_by_user ON cuecard_sessions (user_id);
        CREATE INDEX cuecard_sessions_by_id ON cuecard_sessions (session_id);
        CREATE INDEX cuecard_sessions_by_use ON cuecard_sessions (updated_at);
        CREATE TABLE cuecard_leases (
            key BYTEA PRIMARY KEY, holder BIGINT NOT NULL, token BIGINT NOT NULL,
            saves BIGINT NOT NULL) {compact};
        CREATE TABLE cuecard_messages (
            session BIGINT, position BIGINT, body BYTEA NOT NULL, PRIMARY KEY (session, position));
        CREATE TABLE cuecard_calls (
            session BIGINT, position BIGINT, turn BIGINT NOT NULL, body BYTEA NOT NULL,
            chunks BYTEA NOT NULL, PRIMARY KEY (session, position));
        CREATE TABLE cuecard_state (
            owner BYTEA, name TEXT, value BYTEA NOT NULL,
            app_name TEXT NOT NULL, user_id TEXT NOT NULL, PRIMARY KEY (owner, name));
        CREATE INDEX cuecard_state_by_user ON cuecard_state (user_id);
        CREATE TABLE cuecard_chunks (hash BYTEA PRIMARY KEY, body BYTEA NOT NULL);
        CREATE TABLE cuecard_links (
            parent BYTEA, child BYTEA, PRIMARY KEY (parent, child)) {compact};
        CREATE INDEX cuecard_links_by_child ON cuecard_links (child)
    """,
}


class Damaged(Exception):
    """What is stored does not add up."""


def random_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


class Database(ABC):
    """One connection, used by one thread, and opened again whenever it has been closed."""

    BEGIN: ClassVar[dict[Mode, str]]
    FOR_UPDATE: ClassVar[str] = ""  # ends a query whose rows nobody else may change meanwhile
    COMPACT: ClassVar[str] = ""  # ends the definition of a table that is little more than its key
    HAS_SCHEMA: ClassVar[str]  # a query that gives a row if the table of migrations exists

    place: str  # for messages: never a password

    @abstractmethod
    def connect(self, *, create: bool) -> bool:
        """Make sure of the connection. False if there is no store and none is to be created."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def run(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def holder(self) -> int:
        """The number on this connection's leases. Call it within a write."""

    @abstractmethod
    def is_alive(self, holder: int) -> bool:
        """Whether another holder's connection is still open. Call it within a write."""

    @abstractmethod
    def is_passing(self, error: Exception) -> bool:
        """Whether the same transaction may well succeed in a moment."""

    @abstractmethod
    def advice(self, error: Exception) -> str:
        """The cause of a failure, and what to do about it."""

    def scrub(self) -> None:  # noqa: B027
        """Remove the traces of rows that were just deleted."""

    def tidy(self) -> None:  # noqa: B027
        """Between batches: do upkeep that was put off. Never fails."""

    def run_all(self, sql: str, items: Iterable[Any]) -> list[Row]:
        """Run `sql` with `{}` standing for all the items, be they values or rows.

        Few large statements, because each costs a round trip, or a wait for the interpreter lock.
        """
        items = list(items)
        if not items:
            return []
        are_rows = isinstance(items[0], tuple)
        width = len(items[0]) if are_rows else 1
        mark = f"({','.join('?' * width)})" if are_rows else "?"
        found = []
        for start in range(0, len(items), step := MAX_PARAMETERS // width):
            part = items[start : start + step]
            values = [value for row in part for value in row] if are_rows else part
            found += self.run(sql.format(",".join([mark] * len(part))), *values)
        return found

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[None]:
        try:
            self.run(self.BEGIN[mode])
            yield
            self.run("COMMIT")
        except Exception:
            with suppress(Exception):  # the failure may have ended the transaction already
                self.run("ROLLBACK")
            raise

    def version(self) -> int:
        if not self.run(self.HAS_SCHEMA):
            return 0
        version: int = self.run("SELECT count(*) FROM cuecard_migrations")[0][0]
        if version > len(MIGRATIONS):
            raise SessionError(
                f"The session store {self.place} is from a newer release of Cuecard (schema "
                f"{version}; this one knows {len(MIGRATIONS)}). Upgrade, or use another store."
            )
        return version

    def migrate(self) -> None:
        with self.transaction("exclusive"):
            self.run("CREATE TABLE IF NOT EXISTS cuecard_migrations (name TEXT PRIMARY KEY)")
            # Asked again under the lock: another process may have been here first.
            for name, script in list(MIGRATIONS.items())[self.version() :]:
                for statement in script.format(compact=self.COMPACT).split(";"):
                    self.run(statement)
                self.run("INSERT INTO cuecard_migrations VALUES (?)", name)
