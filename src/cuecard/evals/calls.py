"""The model calls of a run: paced under rate limits, and saved so that none is paid for twice.

What is saved is a reply, under a hash of the whole request. Tools and checks run again when a run
goes on, so a change to a prompt, a case, a tool or a model cannot bring back an outdated result.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cuecard.core.errors import ConfigError, ModelError, RateLimitError
from cuecard.core.events import Event
from cuecard.core.prices import cost_of
from cuecard.models.base import Model, Reply, Request
from cuecard.sessions import home

KEPT_SECONDS = 7 * 24 * 3600  # a provider can change what a model's name stands for
_PAUSE = 1.0  # seconds, after a rate limit that names no time
_LONGEST_PAUSE = 120.0


def digest(*values: object) -> str:
    return blake2b(msgspec.json.encode(values, enc_hook=repr), digest_size=16).hexdigest()


class Saved(Struct, array_like=True):
    key: str
    time: float
    text: str
    reply: Reply
    seconds: float


class Journal:
    """A file of saved replies, one a line. Several processes may add to it."""

    def __init__(self, path: Path) -> None:
        self.path, self._saved = path, dict[str, Saved]()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise ConfigError(
                f"{path}: cannot be written: {error.strerror}. Set CUECARD_HOME to another folder."
            ) from None
        self._file.seek(0)
        decode, oldest = msgspec.json.Decoder(Saved).decode, time.time() - KEPT_SECONDS
        for line in self._file.read().split(b"\n"):
            with suppress(ValueError):  # a line that a crash cut short is paid for again
                if (saved := decode(line)).time > oldest:
                    self._saved[saved.key] = saved

    @staticmethod
    def path_for(*job: object) -> Path:
        """That of one command in this working folder. Files too old to be used are deleted."""
        folder = home() / "evals"
        for file in folder.glob("*.jsonl"):
            with suppress(OSError):
                if file.stat().st_mtime < time.time() - KEPT_SECONDS:
                    file.unlink()
        return folder / f"{digest(os.getcwdb(), *job)}.jsonl"

    def __len__(self) -> int:
        return len(self._saved)

    def get(self, key: str) -> Saved | None:
        return self._saved.get(key)

    def add(self, saved: Saved) -> None:
        self._saved[saved.key] = saved
        self._file.write(b"\n" + msgspec.json.encode(saved))

    def close(self) -> None:
        self._file.close()


class Pace:
    """When each model may next be called. A rate limit that one call meets holds back all."""

    def __init__(self, per_minute: float | None) -> None:
        self._gap = 60 / per_minute if per_minute else 0.0
        self._free: dict[str, float] = defaultdict(float)

    async def wait(self, model: str) -> None:
        while (delay := self._free[model] - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        self._free[model] = time.monotonic() + self._gap

    def pause(self, model: str, seconds: float | None) -> None:
        seconds = _PAUSE if seconds is None else min(seconds, _LONGEST_PAUSE)
        self._free[model] = max(self._free[model], time.monotonic() + seconds)


class Allowance(NamedTuple):
    """What one run may spend, with 0 for no limit."""

    calls: int = 0
    dollars: float = 0.0


class Calls:
    """Those of one run, which `run` names. With no journal, nothing of it is saved."""

    def __init__(
        self, run: object, journal: Journal | None, pace: Pace, allowance: Allowance
    ) -> None:
        self.run, self.journal, self.pace, self.allowance = run, journal, pace, allowance
        self.paid = self.reused = 0
        self.reused_cost = 0.0
        self.rate_limited = self.cut_short = False
        self.misconfigured: ConfigError | None = None  # as by a missing key: no fault of the case
        self._costs: list[float] = []  # of the calls that were paid for, under a budget
        self._open = 0  # calls under way, as when a tool fans out
        self._shift = 0.0
        self._failed_call: float | None = None  # when it began

    def clock(self) -> float:
        """As if no call had waited, failed or been answered from the journal."""
        return time.perf_counter() + self._shift

    async def stream(
        self, model: Model, request: Request
    ) -> AsyncGenerator[str | Event | Reply, None]:
        key = self._key(model, request)
        if key and self.journal is not None and (saved := self.journal.get(key)):
            self.reused += 1
            self.reused_cost += cost_of(model.name, saved.reply.usage) or 0.0
            self._shift += saved.seconds
            yield saved.text
            yield saved.reply
            return
        self._check_allowance()
        wanted, self._failed_call = self._failed_call or time.perf_counter(), None
        self._open += 1
        try:
            await self.pace.wait(model.name)
            started, pieces = time.perf_counter(), []
            self._shift -= started - wanted
            async with aclosing(model.stream(request)) as stream:
                async for item in stream:
                    if isinstance(item, str):
                        pieces.append(item)
                    elif isinstance(item, Reply):
                        self.paid += 1
                        if self.allowance.dollars:
                            self._costs.append(cost_of(model.name, item.usage) or 0.0)
                        if key and self.journal is not None:
                            seconds = time.perf_counter() - started
                            self.journal.add(
                                Saved(key, time.time(), "".join(pieces), item, seconds)
                            )
                    yield item
        except ConfigError as error:
            self.misconfigured = error
            raise
        except ModelError as error:
            self._failed_call = started
            if isinstance(error, RateLimitError):
                self.rate_limited = True
                self.pace.pause(model.name, error.retry_after)
            raise
        finally:
            self._open -= 1

    def _check_allowance(self) -> None:
        (calls, dollars), coming = self.allowance, self._open + 1
        likely = sum(self._costs) + coming * max(self._costs, default=0.0)
        if 0 < calls < self.paid + coming or 0 < dollars < likely:
            self.cut_short = True
            raise ModelError("The run has used its share of the budget.")

    def _key(self, model: Model, request: Request) -> str | None:
        if request.system_is_one_off or request.late_is_one_off:
            self.journal = None  # later replies could repeat the value
        if self.journal is None or model.name == Model.name or model.is_local_script:
            return None  # nothing tells one such model from another
        return digest(
            self.run,
            self.paid + self.reused,
            model.name,
            getattr(model, "base_url", ""),
            request.system,
            request.late,
            request.messages,
            request.offered,
            request.output_schema,
            request.settings,
        )
