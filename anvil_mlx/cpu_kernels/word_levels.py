"""The levels of 6- and 8-bit codes as int16s, with no load for each code.

A Lloyd-Max table is symmetric, so a code is a sign and a *rank*, its distance from the nearer end.
Byte shuffles look up turbo6's 32 magnitudes whole. turbo8's 128 are cut into 16 straight pieces:

    magnitude = slope[piece] * (offset[piece] - rank + bend[min(rank, 15)]) + base[piece] * 61

`bend` follows the outermost levels, which lie on no line. The fit's error is about 0.1% of a
typical level, where the codes themselves lose 0.6%.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..turboquant.layout import UNIFORM_STEP, Plane
from .target import dot_byte_pairs, look_up_bytes
from .vector import I8, I16, I32, Value

PEAK = 8000  # the largest magnitude, to within the fit's error
_ENTRIES = 16  # in the table of a byte shuffle
_BASE_UNIT = 61  # a prime, so that some offset and base reach any height at any slope


class _Pieces(NamedTuple):
    slopes: list[int]
    bases: list[int]
    offsets: list[int]
    bends: list[int]


def step(plane: Plane) -> float:
    """The level that the integer 1 stands for. A table's is negative, as code 0 gets `PEAK`."""
    return UNIFORM_STEP if plane.is_uniform else float(plane.levels[0]) / PEAK


def look_up(plane: Plane, word: Value) -> list[Value]:
    """The levels of each lane's first two codes, then those of its last two."""
    # In this order, `_interleaved` puts every level back in its code's lane.
    order = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
    codes = word.view(I8).pick(start + i for start in range(0, 4 * word.count, 16) for i in order)
    if plane.is_uniform:
        return [(x.view(I16) - 128).view(I32) for x in _interleaved(codes, codes.like(0))]
    # -1 for the upper half of the codes, and 0 for the lower
    upper = ((codes.view(I32) << (8 - plane.bits)).view(I8) < 0).convert("sext", I8)
    levels = _from_pieces if plane.bits == 8 else _from_table
    return [x.view(I32) for x in levels(plane, codes ^ upper, upper)]


def _magnitudes(plane: Plane) -> NDArray[np.float32]:
    return plane.levels[: len(plane.levels) // 2] / step(plane)


def _from_table(plane: Plane, rank: Value, upper: Value) -> list[Value]:
    table = np.rint(_magnitudes(plane)).astype(int)
    table += table % 256 == 0  # so that negating never carries into the high byte
    low, high = (look_up_bytes(x.tolist(), rank & 31).view(I8) for x in (table % 256, table // 256))
    return _interleaved(_negated(low, upper), high ^ upper)


def _from_pieces(plane: Plane, rank: Value, upper: Value) -> list[Value]:
    pieces, piece = _fit(plane), (rank.view(I32) >> 3) & 0x0F0F0F0F
    slope, base, offset = (look_up_bytes(table, piece).view(I8) for table in pieces[:3])
    factor = offset - rank + look_up_bytes(pieces.bends, rank.min(_ENTRIES - 1)).view(I8)
    signed = _interleaved(_negated(factor, upper), _negated(factor.like(_BASE_UNIT), upper))
    return list(map(dot_byte_pairs, _interleaved(slope, base), signed))


@cache
def _fit(plane: Plane) -> _Pieces:
    """Tries every slope and base on each piece."""
    magnitudes = _magnitudes(plane)
    slopes, bases = np.mgrid[1:256, :256].reshape(2, -1, 1)
    pieces = _Pieces([], [], [], [])
    for ranks in np.arange(len(magnitudes)).reshape(_ENTRIES, -1):
        bent = ranks[0] < _ENTRIES
        wanted = (magnitudes[ranks] - bases * _BASE_UNIT) / slopes + ranks
        offsets = np.rint(wanted if bent else wanted.mean(axis=1, keepdims=True)).astype(int)
        errors = (((offsets - wanted) * slopes) ** 2).sum(axis=1)
        best = np.where(abs(offsets - ranks).max(axis=1) <= 127, errors, np.inf).argmin()
        pieces.slopes.append(slopes[best].item())
        pieces.bases.append(bases[best].item())
        pieces.offsets.append(offsets[best, -1].item())
        if bent:
            pieces.bends.extend((offsets[best] - offsets[best, -1]).tolist())
    return pieces


def _negated(x: Value, where: Value) -> Value:
    return (x ^ where) - where


def _interleaved(a: Value, b: Value) -> list[Value]:
    """Byte pairs (a, b) from the first 8 of every 16 bytes, then from the last 8."""
    pairs = [(i // 16 * 16 + i % 16 // 2) + i % 2 * a.count for i in range(a.count)]
    return [a.pick([i + half for i in pairs], b) for half in (0, 8)]
