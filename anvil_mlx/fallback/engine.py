"""What the two ways of running llama.cpp share: the queue, and the counting."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from ..engine import (
    Done,
    EngineInfo,
    EngineStats,
    Event,
    Prefill,
    Request,
    Slot,
    Text,
    answer_limit,
)
from ..plan import Plan


@dataclass(frozen=True)
class Launch:
    """All that was decided about a load."""

    info: EngineInfo
    plan: Plan
    f16_plan: Plan
    slots: int
    cells: int  # tokens that all the slots can hold together
    threads: int


class Run:
    """One request. It is a `Generation`."""

    def __init__(self, engine: "LlamaCppEngine", request: Request) -> None:
        self.request, self.limit = request, answer_limit(request, engine.info)
        self.cancelled = False
        self.read = self.generated = self.drafted = self.accepted = 0
        self._engine = engine

    @property
    def cells(self) -> int:
        return len(self.request.tokens) + self.limit

    def cancel(self) -> None:
        self.cancelled = True

    def __iter__(self) -> Iterator[Event]:
        cached, reason = None, None
        times: list[float] = []  # of the first token and of the latest
        with self._engine.turn(self), closing(self._engine.events(self)) as events:
            started = time.perf_counter()
            while not self.cancelled and (event := next(events, None)):
                if isinstance(event, Prefill):
                    cached, self.read = event.done if cached is None else cached, event.done
                else:
                    self.generated, reason = self.generated + 1, event.finish_reason
                    times[1:] = [time.perf_counter()]
                yield event
        launch, length = self._engine.launch, len(self.request.tokens) + self.generated
        first, last = (times or [time.perf_counter()])[0], (times or [0.0])[-1]
        cache_bytes = launch.plan.sizes(length).kv
        yield Done(
            finish_reason=reason or "cancelled",
            prompt_tokens=len(self.request.tokens),
            cached_tokens=cached or 0,
            generated_tokens=self.generated,
            prefill_tps=(self.read - (cached or 0)) / (first - started),
            decode_tps=(self.generated - 1) / (last - first) if last > first else 0.0,
            cache_bytes=cache_bytes,
            cache_bytes_f16=launch.f16_plan.sizes(length).kv,
            cache_bytes_by_rank=[cache_bytes],
            drafted=self.drafted,
            accepted=self.accepted,
        )


class LlamaCppEngine(ABC):
    def __init__(self, launch: Launch) -> None:
        self.launch, self.info = launch, launch.info
        self._waiting: list[Run] = []
        self._active: list[Run] = []
        self._changed = threading.Condition()

    @abstractmethod
    def tokenize(self, text: str, control: bool = True) -> list[int]: ...

    @abstractmethod
    def detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def events(self, run: Run) -> Generator[Prefill | Text]:
        """Closing it ends the work."""

    @abstractmethod
    def close(self) -> None: ...

    def generate(self, request: Request) -> Run:
        if request.schema is not None:
            from ..grammar import compile_schema

            compile_schema(request.schema)  # some builds ignore a schema that they cannot read
        return Run(self, request)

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
            self._waiting.append(run)
            try:
                while not (run.cancelled or may_start()):
                    self._changed.wait(0.1)  # a cancel comes with no notice
            finally:
                self._waiting.remove(run)
            self._active.append(run)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._active.remove(run)
                self._changed.notify_all()
