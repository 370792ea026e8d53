"""The one decode loop. A step schedules, runs the model, and hands out what came of it.

Plain decoding is a draft of length zero, and a lone request is a batch of one.
"""

import time
from collections import deque

from ..engine import Prefill
from ..turboquant.arrays import Array
from .runner import Feed, Runner
from .sequence import Sequence
from .speculation import Speculator
from .tenancy import Tenancy

# A prompt is read in shorter chunks while others decode, so that their streams do not freeze.
_SHARED_CHUNK = 96


class Scheduler:
    def __init__(
        self, runner: Runner, tenancy: Tenancy, speculator: Speculator, slots: int
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.active: list[Sequence] = []  # the oldest first
        self.slots = slots
        self._runner = runner
        self._tenancy = tenancy
        self._speculator = speculator

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.active)

    def step(self) -> None:
        """A failure ends the sequences in the step, and leaves the scheduler fit for the next."""
        try:
            self._retire()
            self._admit()
            if batch := self._schedule():
                self._run(batch)
            self._retire()
        except BaseException as error:
            for sequence in self.active:
                sequence.end(error)
            self.active = []

    def _admit(self) -> None:
        while len(self.active) > 1 and not self._tenancy.fits(self.active):
            self._suspend(self.active[-1])
        while self.waiting and len(self.active) < self.slots:
            if self.active and not self._tenancy.fits([*self.active, self.waiting[0]], spare=True):
                break
            sequence = self.waiting.popleft()
            self.active.append(sequence)
            sequence.start(self._tenancy.move_in(sequence, self.active))
            if not sequence.generated:
                sequence.events.put(Prefill(sequence.fed, len(sequence.tokens)))
        self._tenancy.evict_for(self.active)

    def _suspend(self, sequence: Sequence) -> None:
        """The newest gives way when memory runs out, and is computed again when there is room."""
        sequence.read_all()
        if sequence.finish_reason:
            self._retire()
        else:
            self._tenancy.move_out(sequence)
            self.active.remove(sequence)
            self.waiting.appendleft(sequence)

    def _schedule(self) -> dict[Sequence, Feed]:
        """A token and its draft for each sequence that is decoding, and a chunk of one prompt."""
        decoding = [s for s in self.active if not s.unprefilled]
        reading = [s for s in self.active if s.unprefilled]
        batch, rows = {}, len(decoding)
        for sequence in decoding:
            draft = self._speculator.draft(sequence, rows) if rows < self._runner.chunk // 2 else []
            if not sequence.finish_reason:  # drafting may have read the last token
                tokens = (
                    sequence.unread[-1].token if sequence.unread else sequence.tokens[-1:] + draft
                )
                batch[sequence] = Feed(tokens, sequence.prefix.cache, outputs=len(tokens))
                rows += len(draft)
        if reading:
            sequence = min(reading, key=lambda s: s.unprefilled)  # a short prompt need not queue
            most = min(self._runner.chunk - rows, _SHARED_CHUNK if decoding else self._runner.chunk)
            batch[sequence] = self._next_chunk(sequence, min(most, sequence.request.chunk or most))
        return batch

    def _next_chunk(self, sequence: Sequence, most: int) -> Feed:
        """Where it can, the last chunk takes the last token too, which saves a whole pass."""
        end = min(sequence.fed + most, self._tenancy.next_stop(sequence))
        last = self._runner.chunks_answer and end == sequence.prefill_end < sequence.fed + most
        return Feed(sequence.tokens[sequence.fed : end + last], sequence.prefix.cache, int(last))

    def _run(self, batch: dict[Sequence, Feed]) -> None:
        started, queued = time.perf_counter(), sum(len(s.unread) for s in batch)
        results = self._runner.forward(list(batch.values()))
        for (sequence, feed), logits in zip(batch.items(), results, strict=True):
            read = len(feed.tokens) - feed.outputs
            kept = read + (self._accept(sequence, feed, logits) if feed.outputs else 0)
            self._runner.settle(feed, kept)
            sequence.fed += kept
            if read:
                self._tenancy.reached(sequence, sequence.fed - feed.outputs)
                if not sequence.generated:
                    done = sequence.fed if sequence.unprefilled else len(sequence.tokens)
                    sequence.events.put(Prefill(done, len(sequence.tokens)))
        # The next step is under way before the last one's tokens are read.
        self._runner.launch(sequence.unread[-1].token for sequence in batch if sequence.unread)
        for sequence in batch:
            sequence.read_all(but=self._runner.lookahead if sequence.room else 0)
        steady = queued == sum(len(s.unread) for s in batch) and all(
            f.outputs == len(f.tokens) for f in batch.values()
        )
        if steady:
            self._speculator.timed(
                sum(f.outputs for f in batch.values()), time.perf_counter() - started
            )

    def _accept(self, sequence: Sequence, feed: Feed, logits: Array) -> int:
        """Draws from each row while the draft agrees, and returns how many tokens stay cached.

        Every token comes from the model's own distribution, so a draft changes only the speed.
        """
        if sequence.must_read_before_drawing and sequence.unread:
            self._runner.launch([logits])
            sequence.read_all()
        if sequence.finish_reason:
            return 1
        sequence.draw(logits[0])
        if feed.outputs == 1:
            return 1
        draft, kept = feed.tokens[1:], 1
        for guess in draft:
            if sequence.read_token(guess) != guess or sequence.finish_reason:
                break
            sequence.draw(logits[kept])
            kept += 1
        sequence.read_all()
        sequence.drafted += len(draft)
        return kept

    def _retire(self) -> None:
        for sequence in [s for s in self.waiting if s.cancelled]:
            self.waiting.remove(sequence)
            sequence.end()
        for sequence in [s for s in self.active if s.finish_reason or s.cancelled]:
            if sequence.request.cache is not None:
                self._complete_cache(sequence)
            self._speculator.release(sequence)
            self._tenancy.keep(sequence)
            self.active.remove(sequence)
            sequence.end()

    def _complete_cache(self, sequence: Sequence) -> None:
        """As in mlx-lm, the caller's cache ends up with every token that was handed out."""
        if sequence.generated and sequence.fed < len(sequence.tokens):
            feed = Feed(sequence.tokens[-1:], sequence.prefix.cache, outputs=0)
            self._runner.forward([feed])
            self._runner.settle(feed, 1)
