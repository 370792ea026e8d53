"""What went wrong with a request, before any dialect has worded it."""

import logging

from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from ..chat.cancellation import Cancelled
from ..errors import AnvilError, ContextOverflowError, first_problem
from ..memory.plan import MemoryBudgetError

log = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx logs it
_LONGEST_MESSAGE = 1000  # characters. One may quote the request.


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        if len(message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]}…{message[-half:]}"
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


def as_http_error(error: BaseException) -> HttpError:
    """A new error, which keeps no traceback alive, and so none of the request."""
    match error:
        case HttpError():
            return HttpError(error.status, error.message, error.code)
        case Cancelled() | ClientDisconnect():
            return HttpError(CLIENT_GONE, "The client left.")
        case ContextOverflowError():  # clients recognise this wording, and compact their context
            message = f"prompt is too long: {error.prompt_tokens} tokens > {error.ctx - 1} maximum"
            return HttpError(
                400, f"{message} (the context is {error.ctx})", "context_length_exceeded"
            )
        case MemoryBudgetError():
            return HttpError(503, str(error), "insufficient_memory")
        case AnvilError():
            return HttpError(400, str(error))
        case ValidationError():
            return HttpError(400, first_problem(error))
    log.error("A request failed inside the engine: %s: %s", type(error).__name__, error)
    return HttpError(500, f"The engine failed: {type(error).__name__}: {error}")
