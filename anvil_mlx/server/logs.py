"""Keeps the log out of the way of answers: a handler that blocks or raises costs only lines."""

import logging
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Full, Queue

_BACKLOG = 4096  # lines
_LAST_WAIT_SECONDS = 1.0
_LIBRARIES = ["asyncio", "huggingface_hub", "py.warnings", "transformers", "uvicorn"]

_anvil = logging.getLogger("anvil_mlx")


@contextmanager
def background_logging() -> Iterator[None]:
    """Anvil's and libraries' records reach the `anvil_mlx` logger's handlers on another thread."""
    relay = _Relay()
    package = [str(Path(__file__).parents[1])]
    own = [f"anvil_mlx.{module.name}" for module in pkgutil.iter_modules(package)]
    with ExitStack() as undo:

        def change(target: object, name: str, value: object) -> None:
            undo.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)

        undo.callback(relay.finish)
        for logger in map(logging.getLogger, [*own, *_LIBRARIES]):
            change(logger, "handlers", [relay])
            change(logger, "propagate", False)
        change(logging, "lastResort", relay)  # for every logger that has no handler
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        yield


class _Relay(QueueHandler):
    def __init__(self) -> None:
        self._records: Queue[logging.LogRecord | None] = Queue(_BACKLOG)
        super().__init__(self._records)
        self._dropped = 0
        self._last_resort = logging.lastResort
        self._writer = threading.Thread(target=self._write, name="anvil-log", daemon=True)
        self._writer.start()

    def handleError(self, record: logging.LogRecord) -> None:
        self._dropped += 1

    def finish(self) -> None:
        with suppress(Full):
            self._records.put(None, timeout=_LAST_WAIT_SECONDS)
            self._writer.join(_LAST_WAIT_SECONDS)

    def _write(self) -> None:
        while record := self._records.get():
            with suppress(Exception):  # there is nowhere to report it
                if _anvil.hasHandlers():
                    _anvil.handle(record)
                    self._report_dropped()
                elif self._last_resort and record.levelno >= self._last_resort.level:
                    self._last_resort.handle(record)

    def _report_dropped(self) -> None:
        if self._dropped and self._records.empty():
            dropped, self._dropped = self._dropped, 0
            _anvil.warning("%d lines of the log were lost, as it could not be written.", dropped)
