"""Activations times a weight matrix, for one token or for many.

8-bit weights meet int16 activations, which costs no quality that can be measured; narrower ones,
whose own error is far larger, meet int8 ones. An integer *operand* is, for each token, its rounded
activations and then two floats for each run of columns that share a scale: their step, and their
sum. Against symmetric weights, the sum is times minus the code for zero.

Float weights meet float activations. But x86 multiplies int16s twice as fast, so in a prefill each
block of 16-bit weights is first rounded to 13-bit integers, several times finer than bfloat16.
"""

from functools import cache, partial, reduce
from itertools import product
from typing import Generic, NamedTuple

from ..kernels.interface import MAX_STEP
from .compiler import CFunc, emitter, read_record, task
from .maths import TINY, load_row, row_peak, row_sum
from .routes import Group
from .target import NARROW_SUMS, TARGET, WIDE, dot_small_bytes, dot_words, look_up_bytes, widened
from .vector import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Int,
    Pointer,
    Value,
    each,
    loop,
    select,
    when,
    zeros,
)
from .weights import BLOCK, MXFP4_LEVELS, Encoding, float_columns, group_header

_PREFETCH_WORDS = 3072  # how far ahead weights are asked for; less starves a step of several rows

_ROUNDED = "q16 64"  # float weights on their way through a prefill
_ROUNDED_PEAK = 4095
_FETCHING_TILES = 8
_ROUNDING_PAYS_FROM = 24  # tokens
# For each weight width, the operand's type and largest value. A group's sum must fit in int32.
_OPERANDS = {4: (I8, 127), 8: (I16, 32767), 16: (I16, 8191)}


class OperandArguments(NamedTuple):
    source: int  # floats (tokens, rows, columns)
    stride: int  # floats from one token to the next
    rows: int  # for each token: 1, or one for each of its experts
    columns: int
    operand: int  # room for as much
    rounds_from: int  # tokens


class MatmulArguments(NamedTuple, Generic[Int]):
    weights: Int
    bias: Int  # or 0
    blocks: Int  # of one expert
    block_bytes: Int
    columns: Int
    operand: Int
    out: Int  # floats (rows, blocks * BLOCK)
    rows: Int  # for each token
    groups: Int  # see `routes`; 0 if there are no experts
    order: Int  # int32: the rows, by group
    sharing: Int  # how many rows in turn have the same operand
    rounds_from: Int
    scratch: Int
    scratch_stride: Int  # bytes for each thread


def scratch_bytes(columns: int) -> int:
    return 4 * BLOCK * Encoding.named(_ROUNDED).block_lines(columns)


def _can_round(name: str) -> bool:
    return Encoding.named(name).kind in ("f16", "bf16") and TARGET in ("avx512", "avx2")


def rounds_from(columns: int, experts: int) -> int:
    """The number of tokens from which 16-bit weights are rounded. An expert gets too few."""
    return _ROUNDING_PAYS_FROM if columns % 64 == 0 and experts == 1 else 2**62


@cache
def operand_task(name: str) -> CFunc:
    """Put activations in the form that weights of `name` meet."""
    can_round = _can_round(name)

    @task(name)
    def prepare(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(OperandArguments, arguments, 0)
        for row in range(tokens * a.rows * index // tasks, tokens * a.rows * (index + 1) // tasks):
            source = a.source + 4 * (row // a.rows * a.stride + row % a.rows * a.columns)
            if can_round and tokens >= a.rounds_from:
                _write_operand(_ROUNDED, source, a.operand + 4 * row * a.columns, a.columns)
            else:
                _write_operand(name, source, a.operand + 4 * row * a.columns, a.columns)

    return prepare


@cache
def matmul_task(name: str) -> CFunc:
    can_round = _can_round(name)

    @task(name)
    def matmul(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(MatmulArguments, arguments, 0)
        work = a.blocks * (read_record(Group, a.groups, 0).rows if a.groups else 1)
        for unit in range(work * index // tasks, work * (index + 1) // tasks):
            number, block = unit // a.blocks, unit % a.blocks
            group = (
                read_record(Group, a.groups, 1 + number)
                if a.groups
                else Group(0, 0, tokens * a.rows)
            )
            words = a.weights + (group.expert * a.blocks + block) * a.block_bytes
            if can_round and tokens >= a.rounds_from:
                rounded = a.scratch + thread * a.scratch_stride
                _round_block(name, words, a.columns, rounded)
                _tiles(_ROUNDED, a, rounded, block, group)
            else:
                _tiles(name, a, words, block, group)

    return matmul


@emitter
def _write_operand(name: str, source: Pointer, operand: Pointer, columns: Value) -> None:
    encoding = Encoding.named(name)
    size = encoding.run or LANES
    with each(columns / size) as run:
        row = load_row(source + run * size, size)
        if not encoding.group:
            operand.store(run * size, row[0])
            return
        element, top = _OPERANDS[encoding.slot_bits]
        step = row_peak(row) * (1 / top)
        rounded = [(x * step.reciprocal()).rounded() for x in row]
        # One mask takes a word's even codes and one its odd ones, so order activations likewise.
        word = encoding.per_word
        order = sorted(range(LANES), key=lambda i: (i // word, i % 2))
        for index, x in enumerate(rounded):
            narrow = x.convert("trunc", element).pick(order)
            operand.of(element).store(run * size + index * LANES, narrow)
        sums = _run_sums(operand, columns) + run * 2
        sums.store(0, step)
        sums.store(1, row_sum(rounded).to_float() * step * float(-(encoding.zero or -1)))


def _run_sums(operand: Pointer, columns: Value) -> Pointer:
    return operand + (columns >> 1)


@emitter
def _round_block(name: str, source: Pointer, columns: Value, target: Pointer) -> None:
    """A block of 16-bit floats as `_ROUNDED`, whose header line is 32 float32 scales."""
    kind, lines = Encoding.named(name).kind, Encoding.named(_ROUNDED).group_lines
    with each(columns / (2 * lines)) as group, each(2) as half:
        old = source.of(I32) + (group * (lines * BLOCK) + half * LANES)
        new = target + (group * ((lines + 1) * BLOCK) + half * LANES)

        def widen_peak(line: Value, peaks: list[Value]) -> list[Value]:
            old.prefetch(line * BLOCK + lines * BLOCK)
            pair = float_columns(old.load(line * BLOCK), kind)
            return [peak.max(x.abs()) for peak, x in zip(peaks, pair, strict=True)]

        scale = Value.max(*loop(lines, widen_peak, [zeros()] * 2)).max(TINY) * (1 / _ROUNDED_PEAK)
        new.store(0, scale)
        per_step = scale.reciprocal()
        with each(lines) as line:
            low, high = (
                (x * per_step).rounded() for x in float_columns(old.load(line * BLOCK), kind)
            )
            new.store((line + 1) * BLOCK, (low & 0xFFFF) | (high << 16))


@emitter
def _tiles(
    name: str, a: MatmulArguments[Value], words: Pointer, block: Value, group: Group[Value]
) -> None:
    """One block of an expert's weights, which lies at `words`, times each of its rows."""
    encoding, rows = Encoding.named(name), group.rows
    # As many rows at a time as keep their sums in registers.
    usual = (6 if encoding.group else 8) if WIDE else 4
    # A step is one tile: its arithmetic then hides behind the wait for its weights.
    largest_last = MAX_STEP if WIDE and name != _ROUNDED else usual
    tile = partial(_tile, encoding, a, words.of(I32), block, group)

    def tiles(size: int, first: Value) -> None:
        if WIDE or size <= 2:
            tile(first, size, [first.like(0), first.like(1)])
            return
        with each(2) as half:
            tile(first, size, [half])

    count = ((rows - largest_last).max(0) + (usual - 1)) / usual
    done = count * usual
    with each(count + (rows - done).equals(usual).convert("zext", I64)) as i:
        tiles(usual, i * usual)
    for size in sorted({*range(1, largest_last + 1)} - {usual}):
        with when((rows - done).equals(size)):
            tiles(size, done)


def _tile(
    encoding: Encoding,
    a: MatmulArguments[Value],
    weights: Pointer,
    block: Value,
    group: Group[Value],
    first: Value,
    size: int,
    halves: list[Value],
) -> None:
    """`size` of the group's rows, times one or both halves of the block."""
    rows = [Pointer(a.order, I32).scalar(group.start + first + i) for i in range(size)]
    sharing = a.sharing.convert("trunc", I32)
    operands = [Pointer(a.operand) + (r / sharing).convert("sext", I64) * a.columns for r in rows]
    cells = _Cells(operands, halves)
    if encoding.group:
        # While rounded weights are multiplied, the first tiles each fetch a part of the next block.
        share = (first / size).min(_FETCHING_TILES - 1) * (a.block_bytes / _FETCHING_TILES)
        upcoming = Pointer(a.weights + (block + 1) * a.block_bytes + share)
        products = _integer_products(encoding, weights, cells, a.columns, upcoming)
    else:
        products = _float_products(encoding, weights, cells, a.columns)

    # With no bias, read the weights in its place and discard them: that needs no branch.
    has_bias, place = a.bias > 0, group.expert * a.blocks + block
    bias = Pointer(select(has_bias, a.bias + place * (4 * BLOCK), a.weights))
    for (row, half), x in zip(product(rows, halves), products, strict=True):
        out = Pointer(a.out) + (row.convert("sext", I64) * a.blocks + block) * BLOCK
        out.store(half * LANES, x + select(has_bias, bias.load(half * LANES), 0.0))


class _Cells(list[tuple[Pointer, int]]):
    """A tile's sums, each for an operand and an index into `halves`."""

    def __init__(self, operands: list[Pointer], halves: list[Value]) -> None:
        super().__init__(product(operands, range(len(halves))))
        self.halves, self.is_lone = halves, len(operands) == 1

    def read_line(self, line: Pointer) -> list[Value]:
        for half in self.halves:
            line.prefetch(half * LANES + _PREFETCH_WORDS)
        return [line.load(half * LANES) for half in self.halves]


def _float_products(
    encoding: Encoding, weights: Pointer, cells: _Cells, columns: Value
) -> list[Value]:
    chains = encoding.per_word if cells.is_lone else 1  # a lone token would wait on its sums

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        halves = [float_columns(w, encoding.kind) for w in cells.read_line(weights + line * BLOCK)]
        for slot in range(encoding.per_word):
            for cell, (operand, half) in enumerate(cells):
                at = cell * chains + slot % chains
                x = operand.scalar(line * encoding.per_word + slot)
                sums[at] = halves[half][slot].fma(x, sums[at])
        return sums

    sums = loop(encoding.block_lines(columns), add_line, [zeros()] * (len(cells) * chains))
    return _merge_chains(sums, chains)


def _integer_products(
    encoding: Encoding, weights: Pointer, cells: _Cells, columns: Value, upcoming: Pointer
) -> list[Value]:
    def add_run(run: Value, totals: list[Value]) -> list[Value]:
        group, second = (run >> 1, run & 1) if encoding.zero else (run, run.like(0))
        header = weights + group * ((1 + encoding.group_lines) * BLOCK)
        if encoding.bits == 16:
            words = encoding.group_lines * BLOCK // _FETCHING_TILES
            for offset in range(0, words, LANES):
                upcoming.prefetch(group * words + offset)
        codes = header + (second * (encoding.group_lines // 2) + 1) * BLOCK
        cells.read_line(header)  # for its prefetches, which do best in the order of addresses
        sums = _run_products(encoding, codes, cells, run)
        headers = [group_header(header + second * LANES, half) for half in cells.halves]
        for cell, (operand, half) in enumerate(cells):
            step, total = map((_run_sums(operand, columns) + run * 2).scalar, (0, 1))
            x, (scale, bias) = sums[cell].to_float(), headers[half]
            if encoding.bits == 16:
                totals[cell] = (x * step).fma(
                    header.of(F32).load(cells.halves[half] * LANES), totals[cell]
                )
            elif encoding.zero:
                totals[cell] = x.fma(step, total).fma(scale, totals[cell])
            else:
                totals[cell] = bias.fma(total, (x * step).fma(scale, totals[cell]))
        return totals

    return loop(columns / encoding.run, add_run, [zeros()] * len(cells))


def _run_products(encoding: Encoding, codes: Pointer, cells: _Cells, run: Value) -> list[Value]:
    """For each cell, the integer dot products over the columns that share a scale."""
    bits, lines = encoding.slot_bits, encoding.run // encoding.per_word
    parts = 1 if bits == 16 else 2  # of a word, each of which meets an operand word
    chains = parts if cells.is_lone and WIDE else 1
    mask = {4: 0x0F0F0F0F, 8: 0x00FF00FF, 16: -1}[bits]
    dot = dot_small_bytes if bits == 4 else dot_words
    highs = [cells.read_line(codes + (lines + bit) * BLOCK) for bit in range(encoding.high_bits)]

    def add_line(first: int, line: Value, sums: list[Value]) -> list[Value]:
        words = cells.read_line(codes + (line + first) * BLOCK)
        for part in range(parts):
            levels = [(word >> part * bits) & mask for word in words]
            for bit, high in enumerate(highs):
                shift = line.convert("trunc", I32) + (first + 4 * part)
                extra = [(word >> shift & 0x01010101) << 4 + bit for word in high]
                levels = [x | y for x, y in zip(levels, extra, strict=True)]
            if encoding.kind == "m4":
                levels = [look_up_bytes(MXFP4_LEVELS, level) for level in levels]
            for cell, (operand, half) in enumerate(cells):
                x = operand.of(I32).scalar((run * lines + line + first) * parts + part).splat()
                at = cell * chains + part % chains
                sums[at] = dot(sums[at], levels[half], x)
        return sums

    # As many lines as a narrow sum can take: each adds 4 products of a level and up to 127.
    top = max(MXFP4_LEVELS) if encoding.kind == "m4" else 2**encoding.bits - 1
    # A lone row waits for memory, and there LLVM would unroll a span and bunch its prefetches.
    span = 1 if cells.is_lone else 2**15 // (4 * 127 * top)
    nothing = [zeros(I32)] * (len(cells) * chains)

    def add_span(first: int, line: Value, totals: list[Value]) -> list[Value]:
        sums = nothing[:]
        if highs or span == 1:  # unrolled, for constant shifts
            for offset in range(span):
                sums = add_line(first + offset, line, sums)
        else:
            sums = loop(span, partial(add_line, first), sums)
        return [total + widened(x) for total, x in zip(totals, sums, strict=True)]

    if bits > 4 or not NARROW_SUMS:
        return _merge_chains(loop(lines, partial(add_line, 0), nothing), chains)
    if span == 1:
        return loop(lines, partial(add_span, 0), nothing)
    return reduce(lambda x, first: add_span(first, run.like(0), x), range(0, lines, span), nothing)


def _merge_chains(sums: list[Value], chains: int) -> list[Value]:
    return [reduce(Value.__add__, sums[i : i + chains]) for i in range(0, len(sums), chains)]
