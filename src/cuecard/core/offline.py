"""Keeps the agent's own code from calling a provider during a preview or an offline test."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from cuecard.core.errors import ConfigError

PREVIEW = (
    "But explain calls no model, and nor does diff. In a hook, use ctx.run, which does nothing "
    "here, or test ctx.explaining. At the top of a file, put the call under "
    '`if __name__ == "__main__":`.'
)


@dataclass(eq=False)
class _Block:
    reason: str
    whole_process: bool
    refusal: ConfigError | None = None


_current: ContextVar[_Block | None] = ContextVar("offline", default=None)
_open: list[_Block] = []


@contextmanager
def offline(reason: str, *, whole_process: bool = False) -> Iterator[None]:
    """Fails with `reason` if a run calls a real model, even if its caller catches the error.

    A thread does not inherit this. Where nothing else may call a model, say `whole_process`.
    """
    _open.append(block := _Block(reason, whole_process))
    token = _current.set(block)
    try:
        yield
    finally:
        _current.reset(token)
        _open.remove(block)
    if block.refusal:
        raise block.refusal


def refuse_if_offline(agent: str, source: object) -> None:
    """To be called before `agent`, which `source` defines, calls a real model."""
    blocks = _open.copy()
    if block := _current.get() or (any(b.whole_process for b in blocks) and blocks[-1]):
        block.refusal = ConfigError(f"{source}: '{agent}' would call a real model. {block.reason}")
        raise block.refusal


def is_offline() -> bool:
    """Whether this task may call no real model."""
    return _current.get() is not None
