"""Multiplying query rows by one plane of a page.

A plane is first unpacked into a *matrix* that stays in the L1 cache while every query row of the
tile uses it. Up to 5 bits, levels and rows are rounded to bytes and meet in integer dot products,
four to a lane. That adds about 1% of noise to codes that have 5% or more, and about 2% where an
unsigned byte has only 7 bits (AVX2, NEON). At 6 and 8 bits they are int16s, two to a lane, which
adds about 0.1%. Float16 planes use floats.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..turboquant.layout import UNIFORM_STEP, Plane
from ..turboquant.packing import RUN, each_slot, full_words, slot_bits, slot_shifts
from . import word_levels
from .maths import TINY, row_max, row_peak, row_sum, store_row
from .target import (
    TARGET,
    UNSIGNED_MAX,
    dot_bytes,
    dot_words,
    from_half,
    look_up_bytes,
    look_up_floats,
)
from .vector import F32, I8, I16, I32, LANES, Pointer, Value, constant, each, loop, zeros

_CHUNK = 4  # vectors of lanes whose sums are in registers at once
# A row of int16s whose magnitudes add up to this overflows no int32, with 2% to spare for rounding.
_WORD_ROW_SUM = 0.98 * 2**31 / word_levels.PEAK


def _per_word(plane: Plane) -> int:
    """The levels in a word of the matrix: bytes, int16s or a float."""
    if plane.bits <= 5:
        return 4
    # With no byte shuffle, loading a float for each code is the quicker look-up.
    return 1 if plane.is_float or (TARGET == "generic" and not plane.is_uniform) else 2


def matrix_words(plane: Plane) -> int:
    return plane.runs * RUN * plane.lanes // _per_word(plane)


def operand_words(plane: Plane) -> int:
    """A row in the form that meets the matrix; then its gain and the sums' starting value."""
    return plane.runs * RUN + LANES


def levels_of(plane: Plane, codes: Value) -> Value:
    if plane.is_float:
        return from_half(codes.convert("trunc", I16))
    if plane.is_uniform:
        return (codes - 128).to_float() * UNIFORM_STEP
    return look_up_floats(plane.levels.tolist(), codes)


@cache
def _byte_levels(plane: Plane) -> tuple[list[int], int, float]:
    """(table, offset, step), with levels ≈ (table - offset) * step.

    One side of a byte product is unsigned. Softmax weights are; queries are not, so keys shift.
    """
    levels = plane.levels.astype(np.float64)
    top = UNSIGNED_MAX // 2 if plane.lanes_are_tokens else 127
    steps = levels[-1] / np.linspace(0.75 * top, top, 256)[:, None]
    errors = (np.rint(levels / steps) * steps - levels) ** 2 @ np.exp(-levels * levels / 2)
    step = float(steps[errors.argmin(), 0])
    offset = top if plane.lanes_are_tokens else 0
    table = np.rint(levels / step).astype(int) + offset
    # Repeating a short table makes the rubbish above a code in its nibble harmless.
    return np.resize(table, max(len(table), 16)).tolist(), offset, step


def unpack(plane: Plane, page: Pointer, matrix: Pointer, next_page: Pointer) -> None:
    """Fill `matrix` as [depth / n][lane][n], with n levels to a word, and prefetch `next_page`."""
    bits = plane.bits
    with each(plane.runs) as run, each(plane.lanes // LANES) as chunk:
        first = plane.start + run * bits * plane.lanes + chunk * LANES
        offsets = [first + i * plane.lanes for i in range(bits)]
        for offset in offsets:
            next_page.prefetch(offset)
        for i in range(slot_bits(bits)):
            # Loading words where they are used leaves the registers to the look-up's tables.
            lines = _lines_of(plane, full_words([page.load(at) for at in offsets], bits)[i])
            for index, line in enumerate(lines, i * len(lines)):
                depth = run * (RUN // _per_word(plane)) + index
                matrix.store(depth * plane.lanes + chunk * LANES, line)


def _lines_of(plane: Plane, word: Value) -> list[Value]:
    """The lines of the matrix that a full word of each lane holds."""
    bits = plane.bits
    if _per_word(plane) == 4:
        mask = 0x0F0F0F0F if slot_bits(bits) == 4 else each_slot(bits, 2**bits - 1)
        quads = [(word >> shift) & mask for shift in range(0, 8, slot_bits(bits))]
        return [look_up_bytes(_byte_levels(plane)[0], quad) for quad in quads]
    if _per_word(plane) == 2:
        return word_levels.look_up(plane, word)
    return [levels_of(plane, (word >> shift) & (2**bits - 1)) for shift in slot_shifts(bits)]


def write_operand(plane: Plane, row: Sequence[Value], operand: Pointer) -> None:
    """Prepare a query for a key plane, or softmax weights for a value plane."""
    row = [*row, *[zeros()] * (plane.runs * RUN // LANES - len(row))]
    extras = operand + plane.runs * RUN
    if _per_word(plane) == 1:
        store_row(operand, row)
        return
    peak = row_peak(row) if plane.lanes_are_tokens else row_max(row).max(TINY)
    if _per_word(plane) == 2:
        element, offset, level_step = I16, 0, word_levels.step(plane)
        step = (peak * (1 / 32767)).max(row_sum([x.abs() for x in row]) * (1 / _WORD_ROW_SUM))
    else:
        element, (_, offset, level_step) = I8, _byte_levels(plane)
        step = peak * (1 / (127 if plane.lanes_are_tokens else UNSIGNED_MAX))
    rounded = [(x * step.reciprocal()).rounded() for x in row]
    store_row(operand.of(element), [x.convert("trunc", element) for x in rounded])
    extras.store(0, step * level_step)
    if offset:
        extras.store(1, row_sum(rounded) * -offset)


def multiply(
    plane: Plane, matrix: Pointer, operands: Sequence[Pointer], first_lane: int
) -> list[list[Value]]:
    """For each operand, its products with up to `_CHUNK` vectors of lanes, as floats."""
    width = min(_CHUNK, (plane.lanes - first_lane) // LANES)
    per_word, keys = _per_word(plane), plane.lanes_are_tokens
    integer = per_word > 1
    extras = [operand + plane.runs * RUN for operand in operands]
    matrix = (matrix + first_lane).of(I32 if integer else F32)

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        levels = [matrix.load(line * plane.lanes + i * LANES) for i in range(width)]
        for cell, total in enumerate(sums):
            level = levels[cell % width]
            x = operands[cell // width].of(matrix.element).scalar(line).splat()
            if per_word == 4:
                sums[cell] = dot_bytes(total, *((level, x) if keys else (x, level)))
            elif per_word == 2:
                sums[cell] = dot_words(total, level, x)
            else:
                sums[cell] = level.fma(x, total)
        return sums

    shifted = keys and per_word == 4
    start = [
        at.of(I32).scalar(1).splat() if shifted else constant(0, matrix.element, LANES)
        for at in extras
        for _ in range(width)
    ]
    sums = loop(plane.depth // per_word, add_line, start)
    if integer:
        sums = [x.to_float() * extras[cell // width].scalar(0) for cell, x in enumerate(sums)]
    return [sums[i : i + width] for i in range(0, len(sums), width)]


def lane_chunks(plane: Plane) -> range:
    return range(0, plane.lanes, _CHUNK * LANES)
