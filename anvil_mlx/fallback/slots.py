"""Anvil's own choice of a llama-server slot, for models with recurrent layers.

Given exactly the tokens that a slot holds, llama-server evaluates the last one again. A recurrent
layer cannot step back, so some builds abort, and others go on from the wrong state. To avoid that
prompt, Anvil must know what each slot holds.
"""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class ServerSlot:
    number: int  # -1 leaves the choice to the server
    prompt: Sequence[int] = ()  # the last that it was given
    length: int | None = 0  # of what it holds; unknown unless its last request ran to the end

    def detour(self, prompt: Sequence[int], vocabulary: int) -> list[int] | None:
        """A prompt to prefill first, if the slot may hold `prompt`. It has another last token."""
        if self.number < 0 or self.length not in (None, len(prompt)):
            return None
        return [*prompt[:-1], (prompt[-1] + random.randrange(1, vocabulary)) % vocabulary]

    def reuse(self, prompt: Sequence[int]) -> int:
        """The tokens that it has of `prompt`, or 0 if it would lose more than it keeps."""
        differing = (i for i, (a, b) in enumerate(zip(self.prompt, prompt, strict=False)) if a != b)
        shared = next(differing, min(len(self.prompt), len(prompt)))
        return shared if 2 * shared >= len(self.prompt) else 0


class ServerSlots:
    def __init__(self, count: int, recurrent: bool) -> None:
        # The one that has been free for longest is first.
        self._free = [ServerSlot(number if recurrent else -1) for number in range(count)]
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, prompt: Sequence[int]) -> Iterator[ServerSlot]:
        with self._lock:
            slot = max(self._free, key=lambda free: free.reuse(prompt))
            self._free.remove(slot)
        slot.prompt = prompt
        try:
            yield slot
        finally:
            with self._lock:
                self._free.append(slot)
