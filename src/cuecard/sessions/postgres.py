"""Sessions in PostgreSQL, shared by many machines.

A process holds one advisory lock, on its writing connection, and its leases count for as long as
that lock does. PostgreSQL drops it with the connection, so a dead server's sessions are free.

A pooler may give each transaction another connection. Behind one, the lock therefore belongs to a
transaction that stays open, on a connection of its own. It holds no snapshot, so vacuum goes on.
"""

import re
from collections.abc import Iterable
from typing import Any

from cuecard.core.errors import SessionError, needs_extra
from cuecard.sessions.database import Database, MissingRow, Mode, Row, random_id
from cuecard.sessions.sql import PATIENCE_SECONDS, SqlStore
from cuecard.sessions.store import WAIT_SECONDS

with needs_extra("postgres", "A PostgreSQL session store"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    from cuecard.sessions.pipeline import Pipeline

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
KEEPALIVES = {
    "tcp_keepalives_idle": 10,
    "tcp_keepalives_interval": 5,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": "30s",
}
# Turns find all their rows by key, and join no tables. Their statements are planned once, and a
# plan made while a table was small would otherwise go on scanning all of it.
BY_KEY = {"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "jit": "off"}
MAX_PREPARED_PARAMETERS = 50  # larger statements come in too many sizes to keep
STAY_OPEN = """
    BEGIN ISOLATION LEVEL READ COMMITTED; SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')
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


def _setting(values: dict[str, Any], *, local: bool = True) -> str:
    calls = [f"set_config('{name}', '{value}', {local})" for name, value in values.items()]
    return f"SELECT {', '.join(calls)}"


class _Postgres(Database):
    FOR_UPDATE = "FOR UPDATE"
    CONTAINS = "position(? IN {}) > 0"
    HAS_SCHEMA = "SELECT 1 WHERE to_regclass('cuecard_migrations') IS NOT NULL"

    def __init__(self, options: dict[str, Any], patience: float) -> None:
        host, port, name = (options.get(field, "") for field in ("host", "port", "dbname"))
        self.place = f"postgresql://{host}{port and ':'}{port}/{name}"
        self._options = options
        self._pipeline: Pipeline | None = None
        self._pinned: psycopg.Connection[Row] | None = None  # holds the lock, behind a pooler
        self._holder: int | None = None
        self._was_reached = self._is_direct = self._prepares = False
        # Set for each transaction: a pooler would pass lasting settings on to its other clients.
        limits = {
            "lock_timeout": int(patience * 1000) + 1,
            "idle_in_transaction_session_timeout": "60s",
        }
        self._preambles = {
            "read": _setting(limits),
            "write": f"{_setting(limits | BY_KEY)}, pg_advisory_xact_lock_shared({STORE_LOCK})",
            "exclusive": f"{_setting(limits)}, pg_advisory_xact_lock({STORE_LOCK})",
        }

    @property
    def _is_broken(self) -> bool:
        return self._pipeline is None or self._pipeline.connection.closed

    def connect(self, *, create: bool) -> bool:
        if self._is_broken:
            self.close()
            self._pipeline = Pipeline(self._options)
            try:
                with self.transaction("read"):
                    [(backend,)] = self.run("SELECT pg_backend_pid()")
                self._was_reached = True
                # A pooler makes up its own number.
                self._is_direct = backend == self._pipeline.connection.info.backend_pid
                if self._is_direct:
                    self.run(_setting(KEEPALIVES, local=False))
                elif create:
                    self._pinned = psycopg.connect(**self._options, autocommit=True)
                    self._holder = random_id()
                    self._pinned.execute(
                        f"{STAY_OPEN}; SELECT pg_advisory_xact_lock({self._holder})"
                    )
            except psycopg.Error:
                self.close()
                raise
        return True

    def close(self) -> None:
        for connection in (self._pipeline, self._pinned):
            if connection:
                connection.close()
        self._pipeline = self._pinned = self._holder = None
        self._prepares = False

    def begin(self, mode: Mode) -> None:
        self._prepares = mode == "write" and self._is_direct
        level = "REPEATABLE READ READ ONLY" if mode == "read" else "READ COMMITTED"
        self.send(f"BEGIN ISOLATION LEVEL {level}")
        self.send(self._preambles[mode])

    def send(self, sql: str, *parameters: object) -> Iterable[Row]:
        assert self._pipeline
        prepare = self._prepares and len(parameters) <= MAX_PREPARED_PARAMETERS
        return self._pipeline.send(sql, parameters, prepare=prepare)

    def run(self, sql: str, *parameters: object) -> list[Row]:
        try:
            return super().run(sql, *parameters)
        except psycopg.errors.DivisionByZero:
            raise MissingRow from None

    def change(self, sql: str, *parameters: object, rows: int) -> None:
        # Only an error stops the statements that are already on their way behind this one.
        checked = f"WITH found AS ({sql} RETURNING 1) SELECT 1 / (count(*) = ?)::int FROM found"
        self.send(
            f"{checked} /* divides by zero if a turn has lost its lease */", *parameters, rows
        )

    def roll_back(self) -> None:
        assert self._pipeline
        self._pipeline.waiting.clear()
        super().roll_back()

    def holder(self) -> int:
        # A new number for each connection: the server may think the last one is still open.
        if self._holder is None:
            self.run("SELECT pg_advisory_lock(?)", number := random_id())
            self._holder = number
        elif self._pinned and not self.is_alive(self._holder):
            self.close()
            raise psycopg.OperationalError("the pooler ended the transaction that holds the leases")
        return self._holder

    def lock(self, keys: Iterable[bytes]) -> None:
        numbers = sorted({(int.from_bytes(key[:8], signed=True),) for key in keys})
        self.send_all("SELECT pg_advisory_xact_lock(column1) FROM (VALUES {}) AS keys", numbers)

    def is_alive(self, holder: int) -> bool:
        return not self.run("SELECT pg_try_advisory_xact_lock_shared(?)", holder)[0][0]

    def is_passing(self, error: Exception) -> bool:
        if not (self._was_reached and isinstance(error, psycopg.Error)):
            return False  # a wrong address or password is reported at once
        return self._is_broken or (error.sqlstate or "").startswith(PASSING)

    def advice(self, error: Exception) -> str:
        # Only the first line: the rest can quote a row.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if self._is_broken:
            return f"{cause}. Check the address, and that the database is running."
        return f"{cause}. Check the database's log, its free space and this role's rights."
