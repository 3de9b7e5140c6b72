"""Everything that Cuecard raises on purpose. The message is meant to be shown as it is."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


class CuecardError(Exception):
    """The base of every error below."""


class ConfigError(CuecardError):
    """An agent, a file or a setting cannot be used."""


class MissingStateError(CuecardError):
    """An instruction needs state keys that are not set."""


class StateError(CuecardError):
    """A value cannot be written to the state."""


class StateConflictError(StateError):
    """Another call or session changed a key meanwhile, and the two changes cannot both be kept."""

    def __init__(self, key: str) -> None:
        super().__init__(f"State key '{key}' was changed by someone else at the same time.")
        self.key = key


class SessionError(CuecardError):
    """A session or its store cannot be used."""


class ConflictError(SessionError):
    """The session is past what was asked. Unlike a store's failure, the user may be told."""


class StaleStateError(SessionError):
    """From a store: shared keys are not as a save expected, so nothing was stored."""

    def __init__(self, current: Mapping[str, bytes | None]) -> None:
        super().__init__(f"These state keys were changed meanwhile: {', '.join(current)}.")
        self.current = current  # the JSON that each holds now, or None if it is absent


class LimitError(CuecardError):
    """A turn reached its step limit or went in circles, or a session used up its budget."""


class AnswerError(CuecardError):
    """The model kept giving answers that did not pass their check."""


class InputRefusedError(AnswerError):
    """`check_input` refused the message, with these words, so there is no typed answer."""


class ToolError(CuecardError):
    """A tool call failed. The model is given the message."""


class ModelError(CuecardError):
    """A model call failed, and trying it again will not help."""

    storable = ""  # set by the loop: the message, unless that could quote one-off text


class ModelUnavailableError(ModelError):
    """An outage, a stall or a cut stream: worth a retry, after `retry_after` seconds if given."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitError(ModelUnavailableError):
    """Too many requests for now."""


class QuotaError(ModelError):
    """The account has no credit or quota left."""


class ContextOverflowError(ModelError):
    """The request does not fit the model's context window."""


class ContentRefusedError(ModelError):
    """The provider refuses something in the conversation, as a filter or a bad image makes it."""


class LayoutRejectedError(ModelError):
    """The provider refused a system message after the history."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to end a message with, or nothing if no known name is close."""
    from difflib import get_close_matches

    folded = {candidate.casefold(): candidate for candidate in known}
    close = get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean '{folded[close[0]]}'?" if close else ""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, to say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{feature} needs the '{extra}' extra ({error.name} is not installed). "
            f"In your clone of Cuecard, run: pip install '.[{extra}]'"
        ) from error
