"""Bit packing: a run of 32 codes of b bits takes exactly b 32-bit words.

Kernels want codes on nibble or byte boundaries, so each code is given a *slot* of 4, 8 or 16 bits.
A run would then take `slot` *full words*, and only the first b of them are stored. The others
live in the bits that the stored slots have to spare:

    bit i of a code in full word b + m   is   bit b + m of the same slot in stored word i

For 3 bits, 24 codes are plain nibbles and the last 8 are the nibbles' top bits.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

from .arrays import Array, namespace

RUN = 32


def slot_bits(bits: int) -> int:
    return 4 if bits <= 4 else 8 if bits <= 8 else 16


@cache
def slot_shifts(bits: int) -> list[int]:
    """Where each code of a full word starts.

    Nibbles go low ones first, so that one mask turns a word into four consecutive codes as bytes.
    """
    slot = slot_bits(bits)
    return [0, 8, 16, 24, 4, 12, 20, 28] if slot == 4 else list(range(0, 32, slot))


def each_slot(bits: int, value: int) -> int:
    """A word with `value` in every slot."""
    return sum(value << shift for shift in slot_shifts(bits))


def full_words(stored: Sequence[Any], bits: int) -> list[Any]:
    """A run's full words. The bits of a slot above its code are left as rubbish.

    Works on anything with shifts and masks, which includes the CPU kernels' vectors.
    """
    ones = each_slot(bits, 1)
    spare = [
        reduce(or_, [(word >> (bit - i)) & (ones << i) for i, word in enumerate(stored)])
        for bit in range(bits, slot_bits(bits))
    ]
    return [*stored, *spare]


def pack(codes: Array, bits: int) -> Array:
    """Codes (..., n) to uint32 words (..., ceil(n / 32) * bits). The padding is code 0."""
    xp = namespace(codes)
    *lead, count = codes.shape
    runs = -(-count // RUN)
    codes = xp.pad(codes.astype(xp.uint32), [(0, 0)] * len(lead) + [(0, runs * RUN - count)])
    shifts = xp.array(slot_shifts(bits), dtype=xp.uint32)
    slots = codes.reshape(*lead, runs, slot_bits(bits), len(shifts))
    full = (slots << shifts).sum(axis=-1).astype(xp.uint32)
    stored = full[..., :bits]
    code_bit = xp.arange(bits).astype(xp.uint32)
    ones = xp.array(each_slot(bits, 1), dtype=xp.uint32)
    for bit in range(bits, slot_bits(bits)):
        stored = stored | (((full[..., bit : bit + 1] >> code_bit) & ones) << bit)
    return stored.reshape(*lead, runs * bits)


def unpack(words: Array, bits: int, count: int) -> Array:
    """The inverse of `pack`, for `count` codes."""
    xp = namespace(words)
    *lead, length = words.shape
    runs = words.reshape(*lead, length // bits, bits)
    full = xp.stack(full_words([runs[..., i] for i in range(bits)], bits), axis=-1)
    codes = (full[..., None] >> xp.array(slot_shifts(bits), dtype=xp.uint32)) & (2**bits - 1)
    return codes.reshape(*lead, length // bits * RUN)[..., :count]
