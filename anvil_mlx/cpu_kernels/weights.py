"""Weight matrices in the order that `matmul` streams them.

Rows come in blocks of 32, and a lane is a row, so products never reduce across lanes:

    words[block][group][line][32 rows]

A line holds one 32-bit word of each row, as MLX packs it. In a quantized matrix each group of 32
or 64 columns starts with one more line: 32 float16 scales, then 32 float16 biases, for
`weight = scale * code + bias`. A float matrix is a single group with no such line.

Q8_0 has a scale for every 32 columns, and a bias that is -128 times it. As `s8` it is stored in
groups of 64 whose first line holds two sets of scales, so it is no larger than `q8`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .compiler import CFunc, address, allocate, emitter, read_record, task
from .maths import TINY
from .pool import Pool, Program
from .target import from_half, to_half
from .vector import F32, I16, I32, LANES, Int, Pointer, Value, constant, each, join, select, zeros

BLOCK = 2 * LANES


class Encoding(NamedTuple):
    """How weights are stored. Kernels are specialised by its `name`."""

    kind: str  # f32, f16, bf16, q8, s8 or q4
    group: int = 0  # columns that share a scale, in a quantized matrix

    @classmethod
    def named(cls, name: str) -> "Encoding":
        kind, group = name.split()
        return cls(kind, int(group))

    @property
    def name(self) -> str:
        return f"{self.kind} {self.group}"

    @property
    def bits(self) -> int:
        return int(self.kind.lstrip("bfqs"))

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def group_lines(self) -> int:
        """The lines of codes in a quantized group."""
        return self.group // self.per_word

    def block_lines(self, columns: Int) -> Int:
        lines = columns >> (self.per_word.bit_length() - 1)
        return lines + (columns >> (self.group.bit_length() - 1)) if self.group else lines


@dataclass(frozen=True)
class Matrix:
    words: NDArray[np.uint32]  # (blocks, lines, BLOCK)
    encoding: Encoding
    columns: int
    bias: NDArray[np.float32] | None = None  # (blocks * BLOCK,)

    @property
    def rows(self) -> int:
        """With the padding."""
        return len(self.words) * BLOCK


@dataclass(frozen=True)
class Stored:
    """A matrix as MLX holds it."""

    words: NDArray[np.uint32]  # (rows, columns / per_word)
    encoding: Encoding
    scales: NDArray[np.float16] | None = None  # (rows, groups)
    biases: NDArray[np.float16] | None = None
    bias: NDArray[np.float32] | None = None


def repack(pool: Pool, parts: list[Stored], encoding: Encoding, interleave: bool = False) -> Matrix:
    """One matrix from the rows of `parts`, which are quantized if `encoding` differs from theirs.

    With `interleave`, each block has 16 rows of the first of two parts, then 16 of the second.
    """
    if encoding == parts[0].encoding == ("q8", 32) and all(map(_is_symmetric, parts)):
        encoding = Encoding("s8", 64)
        parts = [
            Stored(p.words, encoding, p.scales[:, ::2], p.scales[:, 1::2], p.bias)
            for p in parts
            if p.scales is not None
        ]
    source = parts[0].encoding
    columns = parts[0].words.shape[1] * source.per_word

    def stacked(per_part: Iterable[NDArray | None]) -> NDArray:
        arrays = list(map(np.asarray, per_part))
        if interleave:
            halves = [array.reshape(-1, LANES, *array.shape[1:]) for array in arrays]
            return np.stack(halves, axis=1).reshape(-1, *arrays[0].shape[1:])
        padding = -sum(map(len, arrays)) % BLOCK
        if padding:
            arrays = [*arrays, np.zeros_like(arrays[0], shape=(padding, *arrays[0].shape[1:]))]
        return np.concatenate(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])

    rows = stacked([part.words for part in parts])
    blocks = len(rows) // BLOCK
    words = allocate((blocks, encoding.block_lines(columns), BLOCK), np.uint32)
    arguments = _RepackArguments(address(rows), address(words), blocks, columns)
    program = Program([(_repack_task(source.name, encoding.name), arguments)])
    program.tasks[:] = min(blocks, 4 * pool.threads)
    pool.run(program)
    if source.group:
        groups = words.reshape(blocks, -1, 1 + encoding.group_lines, BLOCK)
        headers = groups[:, :, 0].view(np.float16)
        for half, side in enumerate(([p.scales for p in parts], [p.biases for p in parts])):
            by_lane = stacked(side).reshape(blocks, BLOCK, -1).swapaxes(1, 2)
            headers[..., half * BLOCK : (half + 1) * BLOCK] = by_lane
    bias = None if parts[0].bias is None else stacked([part.bias for part in parts])
    return Matrix(words, encoding, columns, bias)


def _is_symmetric(part: Stored) -> bool:
    scales = np.asarray(part.scales)
    return scales.shape[1] % 2 == 0 and np.array_equal(
        scales.astype(np.float32) * -128, np.asarray(part.biases, np.float32)
    )


def float_columns(words: Value, kind: str) -> list[Value]:
    """The columns in a vector of words of a float matrix."""
    if kind == "bf16":
        return [(words << 16).view(F32), (words & -0x10000).view(F32)]
    if kind == "f16":
        return [from_half(half.convert("trunc", I16)) for half in (words, words >> 16)]
    return [words.view(F32)]


def group_header(group: Pointer, half: int | Value) -> tuple[Value, Value]:
    """The scales and biases of 16 of a block's rows."""
    halves = group.of(I16) + half * LANES
    return from_half(halves.load(0)), from_half(halves.load(BLOCK))


class _RepackArguments(NamedTuple):
    source: int
    target: int
    blocks: int
    columns: int


@cache
def _repack_task(source_name: str, target_name: str) -> CFunc:
    @task(source_name, target_name)
    def repack_blocks(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(_RepackArguments, arguments, 0)
        for block in range(a.blocks * index // tasks, a.blocks * (index + 1) // tasks):
            for half in range(2):
                _repack_rows(source_name, target_name, a.source, a.target, a.columns, block, half)

    return repack_blocks


@emitter
def _repack_rows(
    source_name: str,
    target_name: str,
    source: Pointer,
    target: Pointer,
    columns: Value,
    block: Value,
    half: Value,
) -> None:
    """Transpose 16 rows into their lanes, 4 words at a time."""
    old, new = Encoding.named(source_name), Encoding.named(target_name)
    row_words = columns / old.per_word
    rows = source.of(I32) + (block * BLOCK + half * LANES) * row_words
    lines = target.of(I32) + block * new.block_lines(columns) * BLOCK

    def read_lines(word: Value) -> list[Value]:
        quads = join([rows.load(row_words * row + word, 4) for row in range(LANES)])
        return [quads.pick(range(line, 4 * LANES, 4)) for line in range(4)]

    if not new.group:
        with each(row_words / 4) as quad:
            for line, vector in enumerate(read_lines(quad * 4)):
                lines.store((quad * 4 + line) * BLOCK + half * LANES, vector)
        return
    with each(columns / new.group) as group:
        header = lines + group * ((1 + new.group_lines) * BLOCK)
        first = group * (new.group // old.per_word)
        words = [w for at in range(0, new.group // old.per_word, 4) for w in read_lines(first + at)]
        if old != new:
            weights = [column for line in words for column in float_columns(line, old.kind)]
            words = _quantize(weights, new, header.of(I16) + half * LANES)
        for line, codes in enumerate(words, start=1):
            header.store(half * LANES + line * BLOCK, codes)


def _quantize(weights: list[Value], encoding: Encoding, header: Pointer) -> list[Value]:
    """Round a group's columns to even steps between each row's extremes."""
    top = 2**encoding.bits - 1
    low, high = reduce(Value.min, weights), reduce(Value.max, weights)
    scale, bias = to_half((high - low) * (1 / top)), to_half(low)
    header.store(0, scale)
    header.store(BLOCK, bias)
    per_step, low = from_half(scale).max(TINY).reciprocal(), from_half(bias)
    words = [zeros(I32)] * encoding.group_lines
    for column, weight in enumerate(weights):
        line, slot = divmod(column, encoding.per_word)
        code = ((weight - low) * per_step).max(0.0).min(float(top)).rounded()
        words[line] = words[line] | (code << slot * encoding.bits)
    return words


@emitter
def read_row(name: str, words: Pointer, columns: Value, row: Value, out: Pointer) -> None:
    """One row as floats, which is how a tied `lm_head` also serves as the embedding."""
    encoding = Encoding.named(name)
    lane = row & (BLOCK - 1)
    lines = words.of(I32) + (row / BLOCK) * encoding.block_lines(columns) * BLOCK
    if not encoding.group:
        with each(columns / encoding.per_word) as line:
            word = lines.scalar(line * BLOCK + lane)
            for slot, weight in enumerate(float_columns(word, encoding.kind)):
                out.store(line * encoding.per_word + slot, weight)
        return
    with each(columns / encoding.group) as group:
        header = lines + group * ((1 + encoding.group_lines) * BLOCK)
        scale, bias = (from_half(header.of(I16).scalar(lane + at)) for at in (0, BLOCK))
        with each(encoding.group_lines) as line:
            word = header.scalar((line + 1) * BLOCK + lane).splat(encoding.per_word)
            codes = (word >> constant(range(0, 32, encoding.bits), I32)) & (2**encoding.bits - 1)
            column = group * encoding.group + line * encoding.per_word
            if encoding.kind == "s8":
                out.store(column, (codes - 128).to_float() * select(line < 8, scale, bias))
            else:
                out.store(column, codes.to_float().fma(scale, bias))
