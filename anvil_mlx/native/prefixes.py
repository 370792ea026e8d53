"""Caches kept between requests, so that a prompt is read only from where it is new."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..turboquant.layout import PAGE
from . import prompt_cache
from .prompt_cache import Tree
from .runner import Cache

MOST_ENTRIES = 32  # in memory: a long-lived server's memory goes flat, however short its prompts
MOST_SNAPSHOTS = 6  # of one entry; each holds all the recurrent state


def shared_length(a: NDArray, b: NDArray) -> int:
    length = min(len(a), len(b))
    different = a[:length] != b[:length]
    return first if length and different[first := int(different.argmax())] else length


@dataclass(eq=False)
class Prefix:
    """A cache, with exactly the tokens that are in it."""

    tokens: NDArray[np.int32]
    cache: Cache
    snapshots: dict[int, Tree] = field(default_factory=dict)  # by length

    @classmethod
    def empty(cls, cache: Cache) -> "Prefix":
        return cls(np.zeros(0, np.int32), cache)

    @cached_property
    def nbytes(self) -> int:
        """Asked only once it has stopped growing."""
        snapshots = prompt_cache.tree_bytes(list(self.snapshots.values()))
        return prompt_cache.cache_bytes(self.cache) + snapshots

    def take_snapshot(self, length: int, beyond: int = 0) -> None:
        """`beyond` tokens are in the cache after `length`: at most a step's, and only if paged.

        The first snapshot is where conversations part; after it, the newest are the useful ones.
        """
        if prompt_cache.always_rewinds(self.cache):
            self.snapshots.clear()
        cache = self.cache
        if beyond:  # so short a trim moves only offsets
            prompt_cache.trim(cache := list(map(copy.copy, cache)), beyond)
        self.snapshots[length] = prompt_cache.snapshot(cache)
        for old in sorted(self.snapshots)[1 : 1 - MOST_SNAPSHOTS]:
            del self.snapshots[old]

    def reusable(self, prompt: NDArray) -> int:
        """How many tokens of `prompt` need no computing. The last always does, for its logits."""
        shared = shared_length(self.tokens, prompt[:-1])
        if shared == len(self.tokens):
            return shared
        saved = [length for length in self.snapshots if length <= shared]
        return max([prompt_cache.resume_point(self.cache, shared), *saved])

    def rewound(self, length: int, as_copy: bool) -> "Prefix":
        """At a length that `reusable` gave. Unless it is made `as_copy`, this one is used up."""
        cache = prompt_cache.branch(self.cache, length) if as_copy else self.cache
        if length in self.snapshots:
            prompt_cache.restore(cache, self.snapshots[length])
        elif length < len(self.tokens):
            prompt_cache.trim(cache, len(self.tokens) - length)
        earlier = {at: saved for at, saved in self.snapshots.items() if at <= length}
        return Prefix(self.tokens[:length], cache, earlier)


def continues(prompt: NDArray, tokens: NDArray, snapshots: Sequence[int]) -> bool:
    """Whether `prompt` is the same conversation as `tokens`, so that it can take their place.

    It may leave out their answer, and the few tokens that opened it: templates rewrite those.
    """
    return shared_length(prompt, tokens) >= max(snapshots, default=len(tokens)) - 8


class ColdTier(Protocol):
    def load(self, prompt: NDArray, longer_than: int) -> Prefix | None: ...

    def save(self, prefix: Prefix, last_chance: bool) -> None: ...


class PrefixStore:
    def __init__(self, cold: ColdTier | None = None) -> None:
        self._entries: list[Prefix] = []  # the least recently used first
        self._unsaved: set[Prefix] = set()
        self._cold = cold

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in list(self._entries))

    def take(self, tokens: Sequence[int], room: float = float("inf")) -> Prefix | None:
        """The longest start of `tokens` that is kept. `room` is what a copy may take."""
        prompt = np.array(tokens, np.int32)
        lengths = {entry: entry.reusable(prompt) for entry in reversed(self._entries)}
        best = max(lengths, key=lambda entry: lengths[entry], default=None)
        length = lengths[best] if best else 0
        if self._cold and (found := self._cold.load(prompt, length + 2 * PAGE)):
            return found.rewound(found.reusable(prompt), as_copy=False)
        if not (best and length):
            return None
        self._entries.remove(best)
        as_copy = best.nbytes <= room and not continues(prompt, best.tokens, list(best.snapshots))
        if as_copy:
            self._entries.append(best)
        else:
            self._unsaved.discard(best)
        return best.rewound(length, as_copy)

    def keep(self, prefix: Prefix) -> None:
        self._entries.append(prefix)
        self._unsaved.add(prefix)

    def shrink_to(self, room: float) -> None:
        while self._entries and (len(self._entries) > MOST_ENTRIES or self.nbytes > room):
            self._save(self._entries.pop(0), last_chance=True)

    def save(self, last_chance: bool = False) -> None:
        """Write to the cold tier what is worth writing. For when nothing else is running."""
        for entry in self._entries:
            if last_chance or entry in self._unsaved:
                self._save(entry, last_chance)

    def _save(self, entry: Prefix, last_chance: bool) -> None:
        self._unsaved.discard(entry)
        if self._cold:
            self._cold.save(entry, last_chance)
