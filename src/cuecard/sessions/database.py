"""What the SQL store needs from a database."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, ClassVar, Literal

Row = tuple[Any, ...]
Mode = Literal["read", "write", "exclusive"]  # "exclusive" runs beside no other writer
MAX_PARAMETERS = 900  # of one statement: within what any build of SQLite allows
DAMAGED = "it is damaged ({}). Restore it from a backup, or move it aside to start a new one."


class Damaged(Exception):
    """What is stored does not add up."""


class MissingRow(Exception):
    """A row that a transaction had to change is not there."""


def random_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


class Database(ABC):
    """One connection, used by one thread, and opened again whenever it has been closed.

    A statement may wait until rows are asked for or its transaction ends. So a transaction that
    looks at its rows only afterwards takes one round trip.
    """

    FOR_UPDATE: ClassVar[str] = ""  # ends a query whose rows nobody else may change meanwhile
    COMPACT: ClassVar[str] = ""  # ends the definition of a table that is little more than its key
    ROWS: ClassVar[str] = "{}"  # a list of rows after IN, written so that an index finds them
    HAS_SCHEMA: ClassVar[str]  # a query that gives a row if the table of migrations exists
    CONTAINS: ClassVar[str]  # a test that the bytes of the column `{}` hold those of a parameter

    place: str  # for messages: never a password

    @abstractmethod
    def connect(self, *, create: bool) -> bool:
        """Make sure of the connection. False if there is no store and none is to be created."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def begin(self, mode: Mode) -> None: ...

    @abstractmethod
    def send(self, sql: str, *parameters: object) -> Iterable[Row]:
        """Run a statement, now or later. Its rows can be read once."""

    @abstractmethod
    def change(self, sql: str, *parameters: object, rows: int) -> None:
        """Send an UPDATE or DELETE. Unless it finds that many rows, `MissingRow` is raised."""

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

    def lock(self, keys: Iterable[bytes]) -> None:  # noqa: B027
        """Keep other writers off these until the transaction ends, though no row may have them."""

    def scrub(self) -> None:  # noqa: B027
        """Remove the traces of rows that were just deleted."""

    def tidy(self) -> None:  # noqa: B027
        """Between batches: do upkeep that was put off. Never fails."""

    def run(self, sql: str, *parameters: object) -> list[Row]:
        return list(self.send(sql, *parameters))

    def send_all(self, sql: str, items: Iterable[Any]) -> Iterable[Row]:
        """Send `sql` with `{}` standing for all the items, be they values or rows."""
        return chain(*[self.send(text, *values) for text, values, _ in spread(sql, items)])

    def upsert(self, table: str, key: str, columns: str, rows: Iterable[Row]) -> None:
        """Insert whole rows. Of a row that is there already, only `columns` change."""
        updates = ", ".join(f"{column} = excluded.{column}" for column in columns.split())
        action = f"UPDATE SET {updates}" if columns else "NOTHING"
        self.send_all(f"INSERT INTO {table} VALUES {{}} ON CONFLICT ({key}) DO {action}", rows)

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[None]:
        try:
            self.begin(mode)
            yield
            self.run("COMMIT")
        except Exception:
            with suppress(Exception):  # the failure may have ended the transaction already
                self.roll_back()
            raise

    def roll_back(self) -> None:
        self.run("ROLLBACK")


def spread(sql: str, items: Iterable[Any]) -> Iterator[tuple[str, list[Any], int]]:
    """Statements in which `{}` stands for some of the items, with their parameters and count.

    They are few and large, because each costs a wait for the interpreter lock.
    """
    if not (items := list(items)):
        return
    are_rows = isinstance(items[0], tuple)
    width = len(items[0]) if are_rows else 1
    mark = f"({','.join('?' * width)})" if are_rows else "?"
    for start in range(0, len(items), step := MAX_PARAMETERS // width):
        part = items[start : start + step]
        values = [*chain(*part)] if are_rows else part
        yield sql.format(",".join([mark] * len(part))), values, len(part)
