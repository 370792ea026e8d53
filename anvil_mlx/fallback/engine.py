"""What the two ways of running llama.cpp share: the queue, the schema, and the counting."""

import codecs
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..engine import (
    Done,
    EngineInfo,
    EngineStats,
    Event,
    Logprob,
    Prefill,
    Request,
    Slot,
    Text,
    answer_limit,
)
from ..errors import EngineError
from ..memory.plan import MemoryPlan
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..decoding.grammar import Constraint

Mask: TypeAlias = "NDArray[np.bool_]"  # (vocabulary,): the tokens that may come next

_PARTING_SECONDS = 1  # that a reader waits for its work to stop


@dataclass(frozen=True)
class Launch:
    """All that was decided about a load."""

    info: EngineInfo
    vocabulary: Vocabulary
    plan: MemoryPlan
    f16_plan: MemoryPlan
    slots: int
    cells: int  # tokens that all the slots can hold together
    threads: int


class Drawn(NamedTuple):
    token: int
    ends: bool  # llama.cpp takes it for the end of an answer
    logprobs: Sequence[tuple[int, float]]


class Run:
    """One request. It is a `Generation`.

    The work is on a thread of its own, so a reader that pauses or leaves never holds a slot.
    """

    def __init__(
        self, engine: "LlamaCppEngine", request: Request, constraint: "Constraint | None"
    ) -> None:
        self.request, self.limit = request, answer_limit(request, engine.info)
        self.constraint = constraint
        self.cancelled = False
        self.interrupt: Callable[[], None] = lambda: None  # wakes the work from a blocking call
        self.read = self.generated = self.drafted = self.accepted = 0
        self._engine = engine
        self._news: SimpleQueue[Prefill | Text | BaseException | None] = SimpleQueue()
        self._started = self._first = self._last = 0.0  # the last two are times of tokens

    @property
    def cells(self) -> int:
        return len(self.request.tokens) + self.limit

    def cancel(self) -> None:
        self.cancelled = True
        self.interrupt()
        self._news.put(None)

    def __iter__(self) -> Iterator[Event]:
        cached, reason, delivered = None, None, 0
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        try:
            while not self.cancelled and (event := self._news.get()):
                if isinstance(event, BaseException):
                    raise event
                if isinstance(event, Text):
                    delivered, reason = delivered + 1, event.finish_reason
                elif cached is None:
                    cached = event.done
                yield event
        finally:
            self.cancel()
            if worker is not threading.current_thread():  # where the collector may close this
                worker.join(_PARTING_SECONDS)
        yield self._done(reason or "cancelled", cached or 0, delivered)

    def _work(self) -> None:
        try:
            with self._engine.turn(self), closing(self._engine.events(self)) as events:
                self._started = time.perf_counter()
                while not self.cancelled and (event := next(events, None)):
                    if isinstance(event, Prefill):
                        self.read = event.done
                    else:
                        self.generated, self._last = self.generated + 1, time.perf_counter()
                        self._first = self._first or self._last
                    self._news.put(event)
        except BaseException as error:
            self._news.put(None if self.cancelled else error)
        self._news.put(None)

    def _done(self, reason: str, cached: int, generated: int) -> Done:
        launch, length = self._engine.launch, len(self.request.tokens) + generated
        reading = (self._first or time.perf_counter()) - self._started
        writing = self._last - self._first
        cache_bytes = launch.plan.sizes(length).kv
        return Done(
            finish_reason=reason,
            prompt_tokens=len(self.request.tokens),
            cached_tokens=cached,
            generated_tokens=generated,
            prefill_tps=(self.read - cached) / reading,
            decode_tps=(self.generated - 1) / writing if writing > 0 else 0.0,
            cache_bytes=cache_bytes,
            cache_bytes_f16=launch.f16_plan.sizes(length).kv,
            cache_bytes_by_rank=[cache_bytes],
            drafted=self.drafted,
            accepted=self.accepted,
        )


class LlamaCppEngine(ABC):
    def __init__(self, launch: Launch) -> None:
        self.launch, self.info, self.vocabulary = launch, launch.info, launch.vocabulary
        self._waiting: list[Run] = []
        self._active: list[Run] = []
        self._changed = threading.Condition()
        self._closed = False

    @abstractmethod
    def events(self, run: Run) -> Generator[Prefill | Text]:
        """Closing it ends the work."""

    @abstractmethod
    def _tokenize(self, text: str, control: bool) -> list[int]: ...

    @abstractmethod
    def _unload(self) -> None: ...

    def tokenize(self, text: str, control: bool = True) -> list[int]:
        self._check_open()
        return self.vocabulary.encode(text, partial(self._tokenize, control=control))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(tokens)

    def generate(self, request: Request) -> Run:
        if request.schema is None:
            return Run(self, request, None)
        from ..decoding.grammar import Constraint

        constraint = Constraint(self.vocabulary.guidance, request.schema)
        constraint.allowed()  # some schemas fail only here
        return Run(self, request, constraint)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for run in self._waiting + self._active:
                run.cancel()
            self._changed.wait_for(lambda: not self._active)
        self._unload()

    def stats(self) -> EngineStats:
        sizes = self.launch.plan.sizes(self.launch.cells)  # llama.cpp takes it all at the start
        return EngineStats(
            healthy=True,  # a server that has died is started again by the next request
            slots=self.launch.slots,
            active=[Slot(len(r.request.tokens), r.read, r.generated) for r in list(self._active)],
            queued=len(self._waiting),
            weights_bytes=sizes.weights,
            cache_bytes=sizes.kv + sizes.state * self.launch.slots,
            prefix_bytes=0,
            budget_bytes=self.launch.plan.budget.bytes,
        )

    @contextmanager
    def turn(self, run: Run) -> Iterator[None]:
        """Waits for a slot, and for room for the whole answer: llama.cpp cannot suspend one."""

        def may_start() -> bool:
            room = self.launch.cells - sum(other.cells for other in self._active)
            return (
                run is self._waiting[0]
                and len(self._active) < self.launch.slots
                and run.cells <= room
            )

        with self._changed:
            self._check_open()
            self._waiting.append(run)
            while not (run.cancelled or may_start()):
                self._changed.wait(0.1)  # a cancel comes with no notice
            self._waiting.remove(run)
            self._active.append(run)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._active.remove(run)
                self._changed.notify_all()

    def _token_by_token(self, run: Run, draw: Callable[["Mask | None"], Drawn]) -> Iterator[Text]:
        """An answer of which `draw` makes each token."""
        piece, constraint = self.vocabulary.piece, run.constraint
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for count in range(1, run.limit + 1):
            token, ends, logprobs = draw(constraint.allowed() if constraint else None)
            if constraint:
                constraint.advance(token)
                ends = token in self.vocabulary.ends  # llama.cpp also ends at text, such as </s>
            yield Text(
                "" if ends else decoder.decode(piece(token)),
                token,
                "stop" if ends else "length" if count == run.limit else None,
                logprobs=[Logprob(piece(i), logprob) for i, logprob in logprobs],
            )
            if ends:
                return

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The model has been closed.")
