"""Turns what went wrong into an HTTP error, with the cause for the owner only."""

from http import HTTPStatus

from starlette.responses import JSONResponse, Response

from cuecard.core import errors
from cuecard.runtime.options import log

APOLOGY = "The request could not be finished. Please try again."
_STATUS = {
    errors.ModelError: 502,
    errors.AnswerError: 502,
    errors.SessionError: 503,
    errors.CuecardError: 422,
}


class Refusal(Exception):
    """A failure whose message the caller may read."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def to_json(self) -> dict[str, object]:
        """In the shape that OpenAI's clients read."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "code": self.status}

    def response(self) -> Response:
        # OpenAI's clients would repeat a failed turn by themselves, tool calls and all.
        busy = self.status == HTTPStatus.TOO_MANY_REQUESTS
        headers = {"retry-after": "1"} if busy else {"x-should-retry": "false"}
        if self.status == HTTPStatus.UNAUTHORIZED:
            headers["www-authenticate"] = "Bearer"
        return JSONResponse({"error": self.to_json()}, self.status, headers)


def stopped() -> Refusal:
    return Refusal(
        503,
        "The server stopped before this request was finished. It may have had effects, so look "
        "before you send it again.",
    )


def refusal_for(error: Exception, *, owner: bool, apology: str = "") -> Refusal:
    if isinstance(error, Refusal):
        return error
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        log.error("A request failed.", exc_info=error)
    else:  # a provider's message can quote the prompt, and so the one-off text of an owner
        log.warning("A request failed: %s", type(error).__name__ if owner else error)
    name, text = type(error).__name__, str(error)
    cause = f"{name}: {text}" if text and status == 500 else text or name
    return Refusal(status, cause if owner else apology or APOLOGY)
