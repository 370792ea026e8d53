"""What the engine asks of a cache of Anvil's own. mlx-lm's caches need more help."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self


class OwnCache(ABC):
    """It also has mlx-lm's `nbytes`, `is_trimmable` and `trim`, and `nbytes_f16`."""

    offset: int
    always_rewinds = True  # a recurrent layer cannot, nor can a sliding window once it has wrapped

    @abstractmethod
    def reserve(self, tokens: int) -> None:
        """Grow once for a long prompt, and not again for each of its chunks."""

    @abstractmethod
    def resume_point(self, length: int) -> int:
        """The most tokens, up to `length`, to keep if the rest can be computed again."""

    @abstractmethod
    def branch(self, length: int) -> Self:
        """A copy to trim or restore to `length`."""

    @abstractmethod
    def checkpoint(self) -> Sequence[Any]: ...

    @abstractmethod
    def restore(self, checkpoint: Sequence[Any]) -> None:
        """Go back to a checkpoint that this cache has since only added to."""
