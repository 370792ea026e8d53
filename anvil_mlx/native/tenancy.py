"""Who gets the memory that the plan leaves for caches: running sequences, then kept prefixes."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..plan import Plan
from . import prompt_cache
from .prefixes import Prefix, PrefixStore
from .runner import Cache
from .sequence import Sequence

_GRAIN = 256  # tokens: a sequence is charged a little ahead of its length
_PREFIX_SHARE = 0.25  # of the budget; the rest is left to the system unless sequences need it
# A second question about the same long text parts from the first somewhere near its end.
_BEFORE_THE_END = 128, 1024


class Tenancy:
    def __init__(
        self, plan: Plan, ctx: int, new_cache: Callable[[], Cache], prefixes: PrefixStore
    ) -> None:
        self.prefixes = prefixes
        self._new_cache = new_cache
        longest = plan.sizes(ctx)
        self._room = plan.budget.bytes - longest.weights - longest.scratch
        self._prefix_room = max(plan.budget.bytes * _PREFIX_SHARE, 2 * (longest.kv + longest.state))

        @lru_cache(maxsize=4096)
        def charge(grains: int) -> int:
            sizes = plan.sizes(min(grains * _GRAIN, ctx))
            return sizes.kv + sizes.state

        self._charge = charge

    def fits(self, sequences: list[Sequence], spare: bool = False) -> bool:
        """With `spare`, also when each has grown a little, so that none is soon suspended."""
        return self._used(sequences, spare) <= self._room

    def evict_for(self, sequences: list[Sequence]) -> None:
        self.prefixes.shrink_to(min(self._room - self._used(sequences), self._prefix_room))

    def move_in(self, sequence: Sequence, active: list[Sequence]) -> Prefix:
        if sequence.request.cache is not None:
            earlier = prompt_cache.cached_length(sequence.request.cache)
            prompt_cache.reserve(sequence.request.cache, earlier + len(sequence.tokens))
            return Prefix.empty(sequence.request.cache)
        kept = self.prefixes.take(sequence.tokens, self._room - self._used(active))
        self.evict_for(active)
        prefix = kept or Prefix.empty(self._new_cache())
        prompt_cache.reserve(prefix.cache, len(sequence.tokens))
        return prefix

    def move_out(self, sequence: Sequence) -> None:
        self.keep(sequence)
        sequence.prefix = Prefix.empty([])

    def keep(self, sequence: Sequence) -> None:
        """Also the work of a request that was cancelled."""
        if sequence.request.cache is None and sequence.fed:
            sequence.prefix.tokens = np.array(sequence.tokens[: sequence.fed], np.int32)
            self.prefixes.keep(sequence.prefix)

    def next_stop(self, sequence: Sequence) -> int:
        """The next length at which the prefill must pause, for a snapshot."""
        return min(stop for stop in self._stops(sequence) if stop > sequence.fed)

    def reached(self, sequence: Sequence, length: int) -> None:
        if sequence.request.cache is None and length in self._stops(sequence):
            sequence.prefix.take_snapshot(length, beyond=sequence.fed - length)

    def _stops(self, sequence: Sequence) -> list[int]:
        """A snapshot at the end makes a repeated request exact. The others are for layers that
        cannot rewind."""
        end = sequence.prefill_end
        if sequence.request.cache is not None or prompt_cache.always_rewinds(sequence.prefix.cache):
            return [end]
        near_the_end = [end - back for back in _BEFORE_THE_END if end > 2 * back]
        return [end, *near_the_end, *(at for at in sequence.request.boundaries if at < end)]

    def _used(self, sequences: list[Sequence], spare: bool = False) -> int:
        """A caller's own cache is the caller's to budget."""
        ours = (s for s in sequences if s.request.cache is None)
        return sum(self._charge(len(s.tokens) // _GRAIN + 1 + spare) for s in ours)
