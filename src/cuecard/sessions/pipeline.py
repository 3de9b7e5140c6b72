"""A PostgreSQL connection that sends many statements in one round trip.

It uses libpq's pipeline mode through `psycopg.pq`. psycopg's cursors can do the same, but cost
more CPU for each statement than the server spends on it.
"""

import re
import selectors
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from msgspec import Struct
from psycopg.abc import Buffer
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.types.numeric import Int8BinaryDumper

from cuecard.sessions.database import Row

_BINARY = Format.BINARY


class _Statement(Struct):
    sql: str
    types: tuple[int, ...]
    values: Sequence[Buffer | None]
    prepare: bool
    result: PGresult | None = None


@lru_cache(500)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


class Pipeline:
    def __init__(self, options: dict[str, Any]) -> None:
        self.connection = psycopg.connect(**options, autocommit=True)
        self.connection.adapters.register_dumper(int, Int8BinaryDumper)  # whatever its size
        self.waiting: list[_Statement] = []
        self._pq, self._adapter = self.connection.pgconn, Transformer(self.connection)
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        self._numbers = count()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._pq.socket, selectors.EVENT_READ)
        self._pq.enter_pipeline_mode()

    def close(self) -> None:
        self._selector.close()
        self.connection.close()

    def send(self, sql: str, parameters: Sequence[object], *, prepare: bool) -> Iterator[Row]:
        """Queue a statement. Asking for its rows sends all that waits, and raises any failure."""
        values = self._adapter.dump_sequence(parameters, [PyFormat.BINARY] * len(parameters))
        statement = _Statement(sql, self._adapter.types or (), values, prepare)
        self.waiting.append(statement)
        return self._rows(statement)

    def _rows(self, statement: _Statement) -> Iterator[Row]:
        if statement.result is None:
            self._run_waiting()
        if (result := statement.result) and result.ntuples:
            self._adapter.set_pgresult(result)
            yield from self._adapter.load_rows(0, result.ntuples, tuple)

    def _run_waiting(self) -> None:
        statements, self.waiting = self.waiting, []
        failure = None
        try:
            new = [self._write(statement) for statement in statements]
            self._pq.pipeline_sync()
            while self._pq.flush():
                self._wait_to_write()
            for statement, is_new in zip(statements, new, strict=True):
                if is_new and (result := self._read()).status != ExecStatus.COMMAND_OK:
                    del self._prepared[statement.sql, statement.types]
                    failure = failure or result
                statement.result = result = self._read()
                if result.status == ExecStatus.FATAL_ERROR:
                    failure = failure or result
            # As after a cancel between two statements. Each would get its neighbour's result.
            if self._read().status != ExecStatus.PIPELINE_SYNC:
                raise psycopg.OperationalError("the server sent more results than were due")
        except BaseException:  # nobody knows how far it got
            self.close()
            if not failure:
                raise
        if failure:
            raise error_from_result(failure)

    def _write(self, statement: _Statement) -> bool:
        """Whether it had to be prepared first."""
        sql, types, values = statement.sql, statement.types, statement.values
        formats = [_BINARY] * len(values)
        if not statement.prepare:
            self._pq.send_query_params(_numbered(sql), values, types, formats, _BINARY)
            return False
        if is_new := (sql, types) not in self._prepared:
            self._prepared[sql, types] = name = b"cuecard_%d" % next(self._numbers)
            self._pq.send_prepare(name, _numbered(sql), types)
        self._pq.send_query_prepared(self._prepared[sql, types], values, formats, _BINARY)
        return is_new

    def _wait_to_write(self) -> None:
        """The server may not read on until its own output has been taken."""
        socket = self._pq.socket
        self._selector.modify(socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
        self._selector.select()
        self._selector.modify(socket, selectors.EVENT_READ)
        self._pq.consume_input()

    def _read(self) -> PGresult:
        for _ in range(2):  # None stands between the results of two statements
            while self._pq.is_busy():
                self._selector.select()
                self._pq.consume_input()
            if result := self._pq.get_result():
                return result
        raise psycopg.OperationalError("the connection is lost")
