"""Vector maths that more than one kernel needs."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..turboquant.rotation import hadamard_size, signs
from .vector import F32, I32, LANES, Pointer, Value, constant

TINY = 1e-30
MASKED = -1e30  # a score that gets no weight
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 4, [-0.5, 0.5])
_EXP2_COEFFICIENTS = np.real(_EXP2.convert(kind=np.polynomial.Polynomial).coef).tolist()


def exp2(x: Value) -> Value:
    """2**x for x under 127, to a relative 5e-6. It bottoms out short of denormals."""
    x = x.max(-80.0)
    shifted = x + 1.5 * 2**23  # the nearest integer is now in the low mantissa bits
    fraction = x - (shifted - 1.5 * 2**23)
    power = x.like(_EXP2_COEFFICIENTS[-1])
    for coefficient in _EXP2_COEFFICIENTS[-2::-1]:
        power = power.fma(fraction, coefficient)
    return (power.view(I32) + (shifted.view(I32) << 23)).view(F32)


def load_row(source: Pointer, size: int) -> list[Value]:
    return [source.load(offset) for offset in range(0, size, LANES)]


def store_row(target: Pointer, row: Sequence[Value]) -> None:
    for index, vector in enumerate(row):
        target.store(index * LANES, vector)


def row_max(row: Sequence[Value]) -> Value:
    return reduce(Value.max, row).reduce(Value.max)


def row_peak(row: Sequence[Value]) -> Value:
    """The largest magnitude, kept above zero so that it can be divided by."""
    return row_max([vector.abs() for vector in row]).max(TINY)


def row_sum(row: Sequence[Value]) -> Value:
    return reduce(Value.__add__, row).sum()


def lane_products(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """A vector whose lanes add up to the dot product of two rows."""
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = x.fma(y, total)
    return total


def sum_each(vectors: list[Value]) -> Value:
    """Lane i is the sum of `vectors[i]`: a transposing reduction, 3 ops a vector."""
    lanes = 2 * len(vectors)
    while len(vectors) > 1:
        vectors = [
            x.pick(range(0, lanes, 2), y) + x.pick(range(1, lanes, 2), y)
            for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def rotate(row: Sequence[Value], seed: int, inverse: bool = False) -> list[Value]:
    """`row @ rotation_matrix(dim, seed)`, or its inverse."""
    dim = len(row) * LANES
    flips = signs(dim, seed).reshape(-1, LANES) / hadamard_size(dim) ** 0.5

    def flip(vectors: Sequence[Value]) -> list[Value]:
        return [x * constant(sign, F32) for x, sign in zip(vectors, flips, strict=True)]

    return flip(_hadamard(row)) if inverse else _hadamard(flip(row))


def _hadamard(row: Sequence[Value]) -> list[Value]:
    """`turboquant.fwht` without its normalising factor."""
    block = hadamard_size(len(row))  # in vectors
    x = list(row)
    for stride in (1, 2, 4, 8):
        sign = constant([-1 if lane & stride else 1 for lane in range(LANES)], F32)
        x = [v.fma(sign, v.pick(lane ^ stride for lane in range(LANES))) for v in x]
    for stride in (1 << level for level in range(block.bit_length() - 1)):
        x = [x[i ^ stride] - x[i] if i & stride else x[i] + x[i ^ stride] for i in range(len(x))]
    if len(x) > block:
        totals = [reduce(Value.__add__, x[i::block]) for i in range(block)]
        x = [totals[i % block].fma(-2 * block / len(x), v) for i, v in enumerate(x)]
    return x
