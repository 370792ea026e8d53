"""A KV cache that the Python API's caller owns, lent to one sequence."""

from collections.abc import Generator

from ..engine import Event, Text
from ..errors import AnvilError
from ..kv_cache.sequence import SequenceCache
from ..native.prefix_cache.memory import Prefix
from ..native.runners.base import Feed, Runner
from ..native.sequence import Sequence


class BorrowedCache:
    """A `CacheProvider`. As in mlx-lm, the cache ends up with just the tokens that were handed out.

    The prompt follows what is in it. Its memory is the caller's to budget.
    """

    def __init__(self, runner: Runner, cache: SequenceCache, sequence: Sequence) -> None:
        self._runner, self._cache, self._sequence = runner, cache, sequence
        self._handed_out = 0
        self._length: int | None = None  # of the cache, while the caller has the floor
        self._given_back = False

    def watch(self, events: Generator[Event]) -> Generator[Event]:
        try:
            for event in events:
                self._handed_out += isinstance(event, Text)
                self._length = self._cache.offset
                yield event
                if self._given_back or self._length != self._cache.offset:
                    raise AnvilError("This stream's prompt_cache has since been used elsewhere.")
                self._length = None
        finally:
            events.close()
            self.give_back()

    def give_back(self) -> None:
        """The cache may lack the last token, or hold accepted drafts that were never read."""
        sequence, untouched = self._sequence, self._length in (None, self._cache.offset)
        if self._handed_out and untouched and not (self._given_back or self._torn()):
            wanted = len(sequence.request.tokens) + self._handed_out
            if missing := sequence.tokens[sequence.fed : wanted]:
                self._runner.forward([feed := Feed(missing, self._cache, outputs=0)])
                self._runner.settle(feed, len(missing))
            elif sequence.fed > wanted:
                self._cache.trim(sequence.fed - wanted)
        self._given_back = True

    def _torn(self) -> bool:
        """Whether a pass failed or was interrupted half way."""
        sequence = self._sequence
        return bool(sequence.error) or not (sequence.ended.is_set() or sequence.prefix.cache.layers)

    def fits(self, sequences: list[Sequence], spare: bool = False) -> bool:
        return True

    def make_room(self, sequences: list[Sequence]) -> None:
        pass

    def acquire(self, sequence: Sequence, active: list[Sequence]) -> Prefix:
        self._cache.reserve(self._cache.offset + len(sequence.tokens))
        return Prefix(self._cache)

    def release(self, sequence: Sequence) -> None:
        pass

    def next_stop(self, sequence: Sequence) -> int:
        return sequence.prefill_end

    def reached(self, sequence: Sequence, length: int) -> None:
        pass
