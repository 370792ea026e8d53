"""The model's side of the Textual chat. It works on threads, and the screen collects its news."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

from anvil_mlx.activity import Activity, live_state
from anvil_mlx.chat.answer import Answer
from anvil_mlx.derived import entries
from anvil_mlx.engine import Done, Engine, Prefill, TokenTimer
from anvil_mlx.errors import AnvilError

from .session import Session

_USUAL_START_SECONDS, _USUAL_BYTES_PER_SECOND = 5, 4e8  # for a model that was never loaded


class Loading(NamedTuple):
    expected_seconds: float


class Loaded(NamedTuple):
    engine: Engine


class Idle:
    """A turn is over, and saved."""


class Backend(logging.Handler):
    """News is one of the above, an `Answer` and then its events, a notice, or an exception."""

    def __init__(self, session: Session, open_engine: Callable[[], Engine]) -> None:
        super().__init__()
        self._session, self._open_engine = session, open_engine
        self._news: SimpleQueue[object] = SimpleQueue()
        self._ready, self._stopped = threading.Event(), threading.Event()
        self._activity = Activity()
        self._answer: Answer | None = None
        self._turn: threading.Thread | None = None
        self.engine: Engine | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._news.put(record.getMessage())

    def news(self) -> Iterator[object]:
        for _ in range(self._news.qsize()):
            yield self._news.get()

    def start(self) -> None:
        self._in_background(self._load)

    def ask(self, text: str) -> None:
        self._stopped.clear()
        self._turn = self._in_background(lambda: self._answer_to(text), Idle())

    def count_attachments(self) -> None:
        self._in_background(self._count)

    def stop(self) -> None:
        self._stopped.set()
        if self._answer:
            self._answer.cancel()

    def live_state(self) -> dict[str, Any]:
        return live_state({self._session.name: self.engine} if self.engine else {}, self._activity)

    def finish(self) -> bool:
        """False if the model is still loading."""
        self.stop()
        if self._turn:
            self._turn.join()
        if engine := self.engine:
            self.engine = None
            engine.close()
        return self._ready.is_set()

    def _in_background(self, work: Callable[[], None], *then: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._news.put(error)
            for item in then:
                self._news.put(item)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _load(self) -> None:
        try:
            files, started = self._session.entry.files, time.monotonic()
            record = entries.Kind.LOAD_TIMES.path(files.file_identity)
            expected = _USUAL_START_SECONDS + files.disk_bytes / _USUAL_BYTES_PER_SECOND
            if last := entries.find(record):
                expected = last.notes["seconds"]
            self._news.put(Loading(expected))
            engine = self._open_engine()
            self._session.use(engine)
            self.engine = engine
            self._news.put(Loaded(engine))
            label = entries.Label(files.name, "how long it takes to load")
            entries.write(record, label, {"seconds": time.monotonic() - started})
        finally:
            self._ready.set()

    def _count(self) -> None:
        self._ready.wait()
        for attachment in list(self._session.attachments):
            if self.engine and attachment.tokens is None:
                self._session.count(attachment)
                self._news.put(attachment)

    def _answer_to(self, text: str) -> None:
        while not self._ready.wait(0.05):
            if self._stopped.is_set():
                return
        if not self.engine:
            raise AnvilError("The model did not load, so nothing can be sent.")
        timer = TokenTimer()
        self._answer = answer = self._session.ask(text)
        self._news.put(answer)
        if self._stopped.is_set():
            answer.cancel()
        try:
            for event in answer:
                if isinstance(event, Done):
                    self._activity.record(event, timer.first_token_seconds)
                elif not isinstance(event, Prefill):
                    timer.tick()
                self._news.put(event)
        finally:
            self._session.end_answer()
