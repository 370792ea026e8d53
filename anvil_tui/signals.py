"""Being told to end: by `kill`, or by a terminal that closes."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]


@contextmanager
def on_termination(end: Callable[[int], object]) -> Iterator[None]:
    """`end` gets the exit status, and only once: a closing terminal sends more than one signal."""
    ending = False

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal ending
        if not ending:
            ending = True
            end(128 + number)

    previous = {number: signal.signal(number, handle) for number in _ENDINGS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
