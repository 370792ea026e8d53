"""The levels of 6- and 8-bit codes as int16s, with no load for each code.

A byte shuffle looks up only 16 entries. A Lloyd-Max table is symmetric and smooth, so its
magnitudes are cut into 16 straight pieces. With `rank` a code's distance from the nearer end:

    magnitude = slope[piece] * (offset[piece] - rank + bend[min(rank, 15)]) + base[piece] * 61

`bend` follows the outermost levels, which lie on no line. The fit's error is under 0.1% of a
typical level, where 8-bit codes themselves lose 0.6%.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..turboquant.layout import UNIFORM_STEP, Plane
from .target import dot_byte_pairs, look_up_bytes
from .vector import I8, I16, I32, Value

PEAK = 8000  # the largest level, to within the fit's error
_ENTRIES = 16
_BASE_UNIT = 61  # a prime, so that some offset and base reach any height at any slope


class _Pieces(NamedTuple):
    slopes: list[int]
    bases: list[int]
    offsets: list[int]
    bends: list[int]


def step(plane: Plane) -> float:
    """The level that the integer 1 stands for."""
    return UNIFORM_STEP if plane.is_uniform else float(plane.levels[-1]) / PEAK


@cache
def _fit(plane: Plane) -> _Pieces:
    """Tries every slope and base on each piece."""
    ranks = np.arange(len(plane.levels) // 2).reshape(_ENTRIES, -1)
    slopes, bases = np.mgrid[1:256, :256].reshape(2, -1, 1)
    pieces = _Pieces([], [], [], [])
    for rank in ranks:
        wanted = (-plane.levels[rank] / step(plane) - bases * _BASE_UNIT) / slopes
        if rank[0] < _ENTRIES:
            factors = np.rint(wanted)
        else:
            factors = np.rint((wanted + rank).mean(axis=1, keepdims=True)) - rank
        errors = (((factors - wanted) * slopes) ** 2).sum(axis=1)
        best = np.where(abs(factors).max(axis=1) <= 127, errors, np.inf).argmin()
        offsets = (factors[best] + rank).astype(int)
        pieces.slopes.append(slopes[best].item())
        pieces.bases.append(bases[best].item())
        pieces.offsets.append(offsets[-1].item())
        if rank[0] < _ENTRIES:
            pieces.bends.extend((offsets - offsets[-1]).tolist())
    return pieces


def _interleaved(a: Value, b: Value) -> list[Value]:
    """Byte pairs (a, b) from the first 8 of every 16 bytes, then from the last 8."""
    pairs = [(i // 16 * 16 + i % 16 // 2) + i % 2 * a.count for i in range(a.count)]
    return [a.pick([i + half for i in pairs], b) for half in (0, 8)]


def look_up(plane: Plane, word: Value) -> list[Value]:
    """The levels of each lane's first two codes, then those of its last two."""
    # In this order, `_interleaved` puts every level back in its code's lane.
    order = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
    codes = word.view(I8).pick(start + i for start in range(0, 4 * word.count, 16) for i in order)
    if plane.is_uniform:
        return [(x.view(I16) - 128).view(I32) for x in _interleaved(codes, codes.like(0))]

    pieces, half = _fit(plane), 2 ** (plane.bits - 1)
    positive = ((codes.view(I32) << (8 - plane.bits)).view(I8) < 0).convert("sext", I8)  # -1 or 0
    rank = (codes ^ positive) & (half - 1)
    piece = (rank.view(I32) >> (plane.bits - 5)) & 0x0F0F0F0F
    slope, base, offset = (look_up_bytes(table, piece).view(I8) for table in pieces[:3])
    factor = offset - rank + look_up_bytes(pieces.bends, rank.min(_ENTRIES - 1)).view(I8)
    signed = [positive - (x ^ positive) for x in (factor, factor.like(_BASE_UNIT))]
    terms = zip(_interleaved(slope, base), _interleaved(*signed), strict=True)
    return [dot_byte_pairs(*pair).view(I32) for pair in terms]
