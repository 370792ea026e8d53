"""Where everything lies in a page, and which tokens a query reads from pages.

A page holds the keys, or the values, of 64 tokens of one KV head as a row of 32-bit words:

    keys     codes, scales, [QJL codes, QJL scales,] mean
    values   codes, scales
    f16      the float16 bits as codes, and nothing else

Codes are stored as [word][lane] and packed along the axis that attention sums over, so no kernel
reduces across lanes: a key lane is a token, and a value lane is a channel.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..cache_types import TYPE_BITS
from .codebooks import codebook
from .packing import RUN

FORMAT_VERSION = 1
PAGE = 64
LEADING = 4  # the first tokens, which draw much of the attention, stay exact
TAIL = 32  # so do at least this many of the last

STRETCH = 0.1  # an encoder also tries a vector this much smaller and larger, and keeps the best fit

UNIFORM_STEP = 1 / 32  # q8_0's levels are (code - 128) * UNIFORM_STEP
UNIFORM_PEAK = 127 * UNIFORM_STEP


def pages_seen_from(position: int) -> int:
    """How many pages the query at `position` reads packed. It reads the rest exact."""
    return (position - (TAIL - 1)) // PAGE if position >= TAIL else 0


def supports_head_size(dim: int) -> bool:
    return dim % 16 == 0 and 16 <= dim <= 512


@dataclass(frozen=True)
class Plane:
    """One matrix of codes in a page, followed by a float16 scale for each token."""

    kind: str  # a cache type, or "qjl" for the signs of the first plane's residual
    dim: int
    lanes_are_tokens: bool
    start: int = 0  # offsets count words

    @property
    def bits(self) -> int:
        return 1 if self.kind == "qjl" else TYPE_BITS[self.kind]

    @property
    def is_float(self) -> bool:
        """Plain float16: no rotation and no scale."""
        return self.kind == "f16"

    @property
    def is_uniform(self) -> bool:
        """Evenly spaced levels, scaled to the largest coordinate and not to the norm."""
        return self.kind == "q8_0"

    @property
    def stretches(self) -> tuple[float, ...]:
        """They cut the squared error by 14% at 4 bits and head size 64.

        Under 3 bits they gain little, and over 5 their fits differ by less than float32's rounding.
        """
        return (1, 1 - STRETCH, 1 + STRETCH) if 3 <= self.bits <= 5 else (1,)

    @property
    def seed(self) -> int:
        """Picks the rotation. The residual needs one that is independent of the first."""
        return int(self.kind == "qjl")

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        if self.is_uniform:
            return ((np.arange(256) - 128) * UNIFORM_STEP).astype(np.float32)
        return codebook(self.bits, self.dim).astype(np.float32)

    @property
    def lanes(self) -> int:
        return PAGE if self.lanes_are_tokens else self.dim

    @property
    def depth(self) -> int:
        """The codes in a lane."""
        return self.dim if self.lanes_are_tokens else PAGE

    @property
    def runs(self) -> int:
        return -(-self.depth // RUN)

    @property
    def scales_start(self) -> int:
        return self.start + self.runs * self.bits * self.lanes

    @property
    def end(self) -> int:
        return self.scales_start + (0 if self.is_float else PAGE // 2)


@dataclass(frozen=True)
class PageLayout:
    """A page of keys or of values: the sum of its planes, plus the mean if it has one."""

    planes: tuple[Plane, ...]
    has_mean: bool

    @property
    def dim(self) -> int:
        return self.planes[0].dim

    @property
    def mean_start(self) -> int:
        return self.planes[-1].end

    @cached_property
    def words(self) -> int:
        return self.mean_start + (self.dim // 2 if self.has_mean else 0)


@dataclass(frozen=True)
class PageFormat:
    """The pages of one layer."""

    type_k: str
    type_v: str
    dim: int
    qjl: bool = False

    @cached_property
    def keys(self) -> PageLayout:
        first = Plane(self.type_k, self.dim, lanes_are_tokens=True)
        residual = Plane("qjl", self.dim, lanes_are_tokens=True, start=first.end)
        return PageLayout((first, residual) if self.qjl else (first,), has_mean=not first.is_float)

    @cached_property
    def values(self) -> PageLayout:
        return PageLayout((Plane(self.type_v, self.dim, lanes_are_tokens=False),), has_mean=False)

    @property
    def bits_per_value(self) -> float:
        return 32 * (self.keys.words + self.values.words) / (2 * PAGE * self.dim)
