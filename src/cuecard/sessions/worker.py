"""A thread that does a connection's work in batches, so that no event loop waits for it."""

import asyncio
import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import DecodeError, Struct

from cuecard.core.errors import SessionError
from cuecard.sessions import schema
from cuecard.sessions.database import DAMAGED, Damaged, Database

MAX_BATCH = 256
IDLE_SECONDS = 10.0  # then the thread and its connection end, so a store needs no closing
RETRY_SECONDS = 0.02
MIN_STALL_SECONDS = 5.0

# One transaction for many items, safe to run again. It gives each its result or its error.
Operation = Callable[[Database, list[Any]], Sequence[Any]]


class _Job(Struct):
    operation: Operation | None  # None asks the thread to end
    item: Any
    future: asyncio.Future[Any] | None
    deadline: float = 0.0


class Uncancellable(asyncio.Future[Any]):
    """A task that is cancelled while it waits for this gets the cancellation afterwards."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Worker:
    """Work that arrives during one commit shares the next: a sync to disk serves many turns."""

    def __init__(self, database: Database, *, writes: bool, patience: float) -> None:
        self.leases: set[int] = set()  # while there are any, the connection stays open
        self._database = database
        self._writes = writes
        self._patience = patience
        self._ready = self._migrating = False
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.RLock()  # the garbage collector may end a lease at any moment
        self._thread: threading.Thread | None = None

    def submit(
        self,
        operation: Operation | None,
        item: Any = None,
        kind: type[asyncio.Future[Any]] = asyncio.Future,
    ) -> asyncio.Future[Any]:
        """The result, or None if there is no store to read. Cancelling drops work not begun."""
        future = kind()
        self._put(_Job(operation, item, future, time.monotonic() + self._patience))
        self._watch(future)
        return future

    def _watch(self, future: asyncio.Future[Any]) -> None:
        """A database that has frozen raises no error by itself."""

        def give_up() -> None:
            if self._migrating:  # which takes as long as the store is large
                return self._watch(future)
            place = self._database.place
            return _settle([(future, SessionError(f"The session store {place} does not answer."))])

        timer = future.get_loop().call_later(max(MIN_STALL_SECONDS, 4 * self._patience), give_up)
        future.add_done_callback(lambda _: timer.cancel())

    def post(self, operation: Operation, item: Any) -> None:
        """Work that nobody waits for. It is tried until it succeeds or the connection closes."""
        with self._lock:
            if self._thread:
                self._jobs.put(_Job(operation, item, None))

    async def close(self) -> None:
        if self._thread:
            await self.submit(None)

    def _put(self, job: _Job) -> None:
        with self._lock:
            if self._database.place in _inherited:
                raise SessionError(
                    f"The session store {self._database.place} cannot be used in a process that "
                    "was forked during a turn. Start processes with 'spawn'."
                )
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="cuecard-store", daemon=True)
                thread.start()
                self._thread = thread
                _running.add(self)
            self._jobs.put(job)

    def _serve(self) -> None:
        failed: list[_Job] = []
        while True:
            jobs = []
            with suppress(Empty):
                jobs.append(self._jobs.get(timeout=1.0 if failed else IDLE_SECONDS))
                while len(jobs) < MAX_BATCH:
                    jobs.append(self._jobs.get_nowait())
            ending = not jobs and not self.leases
            jobs, failed = failed + jobs, []
            for operation in dict.fromkeys([job.operation for job in jobs]):
                if operation:
                    failed += self._run(operation, [j for j in jobs if j.operation is operation])
            self._database.tidy()
            stops = [job for job in jobs if job.operation is None]
            if ending or stops:
                self._database.close()
                self._ready = False
                _deliver(stops, [None] * len(stops))
                with self._lock:
                    if self._jobs.empty():
                        self._thread = None
                        _running.discard(self)
                        return

    def _run(self, operation: Operation, jobs: list[_Job]) -> list[_Job]:
        """Do the jobs, and return those to try again later, as nobody is told of their failure."""
        database = self._database
        while jobs := [job for job in jobs if not (job.future and job.future.done())]:
            try:
                items = [job.item for job in jobs]
                results = operation(database, items) if self._open() else [None] * len(jobs)
            except Exception as error:
                if jobs[0].future is None:
                    return jobs
                if database.is_passing(error):
                    now = time.monotonic()
                    self._fail([job for job in jobs if job.deadline <= now], error)
                    jobs = [job for job in jobs if job.deadline > now]
                    time.sleep(RETRY_SECONDS)
                    continue
                if len(jobs) > 1 and self._ready:  # one bad item must not fail its neighbours
                    for job in jobs:
                        self._run(operation, [job])
                else:
                    self._fail(jobs, self._cause_of(error))
            else:
                _deliver(jobs, results)
            break
        return []

    def _open(self) -> bool:
        if not self._database.connect(create=self._writes):
            return False
        if not self._ready:
            version = schema.version(self._database)
            if version == 0 and not self._writes:
                return False
            if version < len(schema.MIGRATIONS):
                self._migrating = True
                try:
                    schema.migrate(self._database)
                finally:
                    self._migrating = False
            self._ready = True
        return True

    def _cause_of(self, error: Exception) -> Exception:
        """A statement may have failed because a newer release has changed the tables."""
        try:
            if self._ready:
                schema.version(self._database)
        except Exception as newer:
            return newer if isinstance(newer, SessionError) else error
        return error

    def _fail(self, jobs: list[_Job], error: Exception) -> None:
        message = str(error)
        if not isinstance(error, SessionError):
            damaged = isinstance(error, Damaged | DecodeError | UnicodeDecodeError)
            advice = DAMAGED.format(error) if damaged else self._database.advice(error)
            message = f"The session store {self._database.place} cannot be used: {advice}"
        _deliver(jobs, [SessionError(message) for _ in jobs])


async def finish(
    future: asyncio.Future[Any], cancelled: asyncio.CancelledError | None = None
) -> asyncio.CancelledError | None:
    """Wait for an `Uncancellable` to succeed or fail, and return a cancellation that it delayed."""
    try:
        await future
    except SessionError:
        pass
    except asyncio.CancelledError as error:
        cancelled = error
    if cancelled and future.exception() and (task := asyncio.current_task()):
        task.uncancel()
        task.cancel()  # the caller gets the failure now, and the cancellation at its next wait
    return cancelled


def _deliver(jobs: list[_Job], results: Sequence[Any]) -> None:
    by_loop = defaultdict(list)
    for job, result in zip(jobs, results, strict=True):
        if job.future:
            by_loop[job.future.get_loop()].append((job.future, result))
    for loop, outcomes in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_settle, outcomes)


def _settle(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in outcomes:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)


_running: set[Worker] = set()
_inherited: set[str] = set()  # stores whose open connections this process got from its parent


def _close_idle() -> None:
    """A tidy end where that is quick. Whatever was acknowledged is on disk either way."""
    deadline = time.monotonic() + 2
    for worker in list(_running):
        if (thread := worker._thread) and not worker.leases:
            worker._jobs.put(_Job(None, None, None))
            thread.join(max(0, deadline - time.monotonic()))


def _disown() -> None:
    """SQLite would take the parent's locks for its own, and lose data."""
    _inherited.update(worker._database.place for worker in _running)
    _running.clear()


atexit.register(_close_idle)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_idle, after_in_child=_disown)
