"""Lets the work of preparing a prompt stop once nobody waits for it.

A thread cannot be stopped from outside, so each long step calls `check_cancelled` as it goes.
"""

from collections.abc import Callable
from contextvars import ContextVar


class Cancelled(BaseException):
    """Like asyncio's `CancelledError`, it passes through every `except Exception`."""


class Cancellation:
    """One request's. It takes no lock, so a signal handler may cancel."""

    def __init__(self) -> None:
        self.cancelled = False
        self._callback: Callable[[], None] = lambda: None

    def cancel(self) -> None:
        self.cancelled = True
        self._callback()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        """It may be called more than once."""
        self._callback = callback
        if self.cancelled:
            callback()


current_cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def check_cancelled() -> None:
    if (cancellation := current_cancellation.get()) and cancellation.cancelled:
        raise Cancelled
