"""What went wrong with a request, before any dialect has worded it."""

import logging

from pydantic import ValidationError

from ..errors import AnvilError, ContextOverflowError, first_problem
from ..plan import MemoryBudgetError

log = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx logs it


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


def as_http_error(error: BaseException) -> HttpError:
    match error:
        case HttpError():
            return error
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
