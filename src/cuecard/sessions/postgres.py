"""Sessions in PostgreSQL, shared by many machines.

A process holds one advisory lock, on its writing connection, and its leases count for as long as
that lock does. PostgreSQL drops it with the connection, so a dead server's sessions are free.
"""

import re
from typing import Any, ClassVar

from cuecard.core.errors import SessionError, needs_extra
from cuecard.sessions.database import Database, Mode, Row, random_id
from cuecard.sessions.rules import WAIT_SECONDS
from cuecard.sessions.sql import PATIENCE_SECONDS, SqlStore

with needs_extra("postgres", "A PostgreSQL session store"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

STORE_LOCK = int.from_bytes(b"cuecard")
# Each side notices within half a minute that the other's machine has gone.
CLIENT_DEFAULTS = {
    "application_name": "cuecard",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
SERVER_SETTINGS = """
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '30s'; SET idle_in_transaction_session_timeout = '60s'
"""
PASSING = ("08", "40", "55P03", "57P")  # connection, deadlock, lock timeout, shutdown


class PostgresSessionService(SqlStore):
    """Keeps sessions in the database at `url`.

    A turn waits `wait` seconds for the one before it, and `patience` for a restarting database.
    """

    def __init__(
        self, url: str, *, wait: float = WAIT_SECONDS, patience: float = PATIENCE_SECONDS
    ) -> None:
        options = _parse(url)
        super().__init__(lambda: _Postgres(options, patience), wait=wait, patience=patience)


def _parse(url: str) -> dict[str, Any]:
    try:
        options: dict[str, Any] | None = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # its message quotes the address
        options = None
    # An unescaped @ or / in a password spills into these fields, which messages show.
    if (
        options is None
        or "@" in options.get("host", "") + options.get("dbname", "")
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
    ):
        raise SessionError(
            "The PostgreSQL address is not valid. Write it as "
            "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with special characters "
            "percent-encoded (@ as %40, / as %2F)."
        )
    return CLIENT_DEFAULTS | options | {"client_encoding": "utf8"}


class _Postgres(Database):
    BEGIN: ClassVar[dict[Mode, str]] = {
        "read": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        "write": "BEGIN ISOLATION LEVEL READ COMMITTED; "
        f"SELECT pg_advisory_xact_lock_shared({STORE_LOCK})",
        "exclusive": "BEGIN ISOLATION LEVEL READ COMMITTED; "
        f"SELECT pg_advisory_xact_lock({STORE_LOCK})",
    }
    FOR_UPDATE = "FOR UPDATE"
    HAS_SCHEMA = "SELECT 1 WHERE to_regclass('cuecard_migrations') IS NOT NULL"

    def __init__(self, options: dict[str, Any], patience: float) -> None:
        host, port, name = (options.get(field, "") for field in ("host", "port", "dbname"))
        self.place = f"postgresql://{host}{port and ':'}{port}/{name}"
        self._options = options
        self._patience = patience
        self._connection: psycopg.Connection[Row] | None = None
        self._holder: int | None = None
        self._was_reached = False

    def connect(self, *, create: bool) -> bool:
        if self._connection is None or self._connection.closed:
            self.close()
            # Statements vary with the size of their batch, and a plan kept from when a table
            # was small would scan all of it.
            self._connection = psycopg.connect(
                **self._options, autocommit=True, prepare_threshold=None
            )
            self._was_reached = True
            self.run(f"{SERVER_SETTINGS}; SET lock_timeout = {int(self._patience * 1000) + 1}")
        return True

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._holder = None

    def run(self, sql: str, *parameters: object) -> list[Row]:
        assert self._connection
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters or None)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def holder(self) -> int:
        # A new number for each connection: the server may think the last one is still open.
        if self._holder is None:
            self.run("SELECT pg_advisory_lock(?)", number := random_id())
            self._holder = number
        return self._holder

    def is_alive(self, holder: int) -> bool:
        return not self.run("SELECT pg_try_advisory_xact_lock_shared(?)", holder)[0][0]

    def is_passing(self, error: Exception) -> bool:
        if not (self._was_reached and isinstance(error, psycopg.Error)):
            return False  # a wrong address or password is reported at once
        broken = self._connection is None or self._connection.closed
        return broken or (error.sqlstate or "").startswith(PASSING)

    def advice(self, error: Exception) -> str:
        # Only the first line: the rest can quote a row.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if self._connection is None or self._connection.closed:
            return f"{cause}. Check the address, and that the database is running."
        return f"{cause}. Check the database's log, its free space and this role's rights."
