"""The memory plan, which `anvil fit` shows and every load obeys."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from ..errors import AnvilError
from ..units import format_bytes
from .budget import Budget

UNSTATED_CTX = 32768  # for a model that names no limit, such as a purely recurrent one
SMALLEST_CTX = 256  # a default is never shorter than this


class MemoryBudgetError(AnvilError):
    """Raised before anything is allocated."""


class Sizes(NamedTuple):
    """Bytes, at one context length."""

    weights: int
    kv: int
    state: int  # of recurrent layers
    scratch: int  # at the peak of a prefill, with Python and its libraries
    copies: int = 0  # of one sequence: its snapshots, and its state while a step replaces it

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def sequence(self) -> int:
        """What each running sequence takes."""
        return self.kv + self.state + self.copies


class MemoryPlan(NamedTuple):
    """One model with one cache setting, on one budget."""

    sizes: Callable[[int], Sizes]
    budget: Budget
    model_limit: int

    def fits(self, ctx: int) -> bool:
        return self.sizes(ctx).total <= self.budget.bytes

    def max_ctx(self, beyond: int = 0) -> int:
        """The longest context that fits, up to the model's limit or `beyond`. It may be 0."""
        lengths = range(1, max(self.model_limit, beyond) + 1)
        if self.fits(lengths[-1]):
            return lengths[-1]
        return bisect_right(lengths, self.budget.bytes, key=lambda ctx: self.sizes(ctx).total)

    def default_ctx(self) -> int:
        """The most that fits; or if next to nothing does, the least that would be of use."""
        return max(self.max_ctx(), min(SMALLEST_CTX, self.model_limit))

    def checked_ctx(self, asked: int | None) -> int:
        ctx = asked or self.default_ctx()
        if self.fits(ctx):
            return ctx
        sizes, most = self.sizes(ctx), self.max_ctx(ctx)
        way_out = (
            f"--ctx {most} would fit, and `anvil fit` shows what each preset allows."
            if most
            else f"No context fits: the weights take {format_bytes(sizes.weights)}. "
            "Try --weights q4, a smaller model, or a larger --memory."
        )
        raise MemoryBudgetError(
            f"A context of {ctx} tokens needs {format_bytes(sizes.total)} of memory, "
            f"and the budget is {self.budget}.\n{way_out}"
        )
