"""Activations times a weight matrix, for one token or for many.

8-bit weights meet int16 activations, which costs no quality that can be measured; 4-bit weights,
whose own error is far larger, meet int8 ones. An integer *operand* is, for each token, its rounded
activations and then a (step, sum) of floats for each group.

Float weights meet float activations. But x86 multiplies int16s twice as fast, so in a prefill each
block of 16-bit weights is first rounded to 13-bit integers, several times finer than bfloat16.
"""

import math
from functools import cache, partial, reduce
from typing import Generic, NamedTuple

from ..kernels.interface import MAX_STEP
from .compiler import CFunc, emitter, read_record, task
from .maths import TINY, exp2, load_row, rms_gain, row_peak, row_sum
from .target import TARGET, WIDE, dot_bytes, dot_words
from .vector import F32, I8, I16, I32, LANES, Int, Pointer, Value, each, loop, select, when, zeros
from .weights import BLOCK, Encoding, float_columns, group_header

STORE, ADD, SWIGLU = range(3)  # what becomes of the products
_PREFETCH_WORDS = 3072  # how far ahead weights are asked for; less starves a step of several rows

_ROUNDED = "q16 64"  # float weights on their way through a prefill
_ROUNDED_PEAK = 4095
_FETCHING_TILES = 8
_ROUNDING_PAYS_FROM = 24  # tokens
# For each weight width, the operand's type and largest value. A group's sum must fit in int32.
_OPERANDS = {4: (I8, 127), 8: (I16, 32767), 16: (I16, 8191)}


class OperandArguments(NamedTuple):
    source: int  # floats (tokens, columns)
    operand: int  # room for as much
    columns: int
    norm: int  # RMS norm weights followed by epsilon, or 0


class MatmulArguments(NamedTuple, Generic[Int]):
    weights: Int
    bias: Int  # or 0
    blocks: Int
    block_bytes: Int
    columns: Int
    operand: Int
    out: Int  # floats (tokens, out_columns)
    out_columns: Int
    mode: Int
    scratch: Int
    scratch_stride: Int  # bytes for each thread


def scratch_bytes(columns: int) -> int:
    return 4 * BLOCK * Encoding.named(_ROUNDED).block_lines(columns)


def _rounds_from(name: str) -> int:
    """The number of tokens from which weights are rounded, where whole groups fit in a row."""
    rounds = Encoding.named(name).kind in ("f16", "bf16") and TARGET in ("avx512", "avx2")
    return _ROUNDING_PAYS_FROM if rounds else 0


@cache
def operand_task(name: str) -> CFunc:
    """Normalise activations if asked, and put them in the form that weights of `name` meet."""
    rounds_from = _rounds_from(name)

    @task(name)
    def prepare(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(OperandArguments, arguments, 0)
        for token in range(tokens * index // tasks, tokens * (index + 1) // tasks):
            row = 4 * token * a.columns
            if rounds_from and tokens >= rounds_from and a.columns % 64 == 0:
                _write_operand(_ROUNDED, a.source + row, a.operand + row, a.columns, a.norm)
            else:
                _write_operand(name, a.source + row, a.operand + row, a.columns, a.norm)

    return prepare


@cache
def matmul_task(name: str) -> CFunc:
    rounds_from = _rounds_from(name)

    @task(name)
    def matmul(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(MatmulArguments, arguments, 0)
        for block in range(a.blocks * index // tasks, a.blocks * (index + 1) // tasks):
            words = a.weights + block * a.block_bytes
            if rounds_from and tokens >= rounds_from and a.columns % 64 == 0:
                rounded = a.scratch + thread * a.scratch_stride
                _round_block(name, words, a.columns, rounded)
                _tiles(_ROUNDED, a, rounded, block, tokens)
            else:
                _tiles(name, a, words, block, tokens)

    return matmul


@emitter
def _write_operand(
    name: str, source: Pointer, operand: Pointer, columns: Value, norm: Pointer
) -> None:
    encoding = Encoding.named(name)
    size = encoding.group or LANES

    def write(group: Value, row: list[Value]) -> None:
        if not encoding.group:
            operand.store(group * size, row[0])
            return
        element, top = _OPERANDS[encoding.bits]
        step = row_peak(row) * (1 / top)
        rounded = [(x * step.reciprocal()).rounded() for x in row]
        # One mask takes a word's even codes and one its odd ones, so order activations likewise.
        word = encoding.per_word
        order = sorted(range(LANES), key=lambda i: (i // word, i % 2))
        for index, x in enumerate(rounded):
            narrow = x.convert("trunc", element).pick(order)
            operand.of(element).store(group * size + index * LANES, narrow)
        sums = _group_sums(operand, columns) + group * 2
        sums.store(0, step)
        sums.store(1, row_sum(rounded).to_float() * step)

    with when(norm.address > 0):
        gain = rms_gain(source, columns, norm.scalar(columns))
        with each(columns / size) as group:
            row, weights = (load_row(at + group * size, size) for at in (source, norm))
            write(group, [x * gain * weight for x, weight in zip(row, weights, strict=True)])
    with when(norm.address < 1), each(columns / size) as group:
        write(group, load_row(source + group * size, size))


def _group_sums(operand: Pointer, columns: Value) -> Pointer:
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
    name: str, a: MatmulArguments[Value], words: Pointer, block: Value, tokens: Value
) -> None:
    """One block of rows, which lies at `words`, times every token."""
    encoding = Encoding.named(name)
    # As many tokens at a time as keep their sums in registers.
    usual = (6 if encoding.group else 8) if WIDE else 2
    # A step is one tile: its arithmetic then hides behind the wait for its weights.
    largest_last = MAX_STEP if WIDE and name != _ROUNDED else usual
    count = ((tokens - largest_last).max(0) + (usual - 1)) / usual
    with each(count) as i:
        _tile(encoding, usual, a, words.of(I32), block, i * usual)
    done = count * usual
    for size in range(1, largest_last + 1):
        with when((tokens - done).equals(size)):
            _tile(encoding, size, a, words.of(I32), block, done)


def _tile(
    encoding: Encoding,
    tokens: int,
    a: MatmulArguments[Value],
    weights: Pointer,
    block: Value,
    first_token: Value,
) -> None:
    operands = [Pointer(a.operand) + (first_token + t) * a.columns for t in range(tokens)]
    if encoding.group:
        # While rounded weights are multiplied, the first tiles each fetch a part of the next block.
        share = (first_token / tokens).min(_FETCHING_TILES - 1) * (a.block_bytes / _FETCHING_TILES)
        upcoming = Pointer(a.weights + (block + 1) * a.block_bytes + share)
        products = _integer_products(encoding, weights, operands, a.columns, upcoming)
    else:
        products = _float_products(encoding, weights, operands, a.columns)  # [token][half], flat

    # With no bias, read the weights in its place and discard them: that needs no branch.
    has_bias = a.bias > 0
    bias = Pointer(select(has_bias, a.bias + block * (4 * BLOCK), a.weights))
    biases = [select(has_bias, bias.load(half * LANES), 0.0) for half in range(2)]
    products = [x + biases[i % 2] for i, x in enumerate(products)]
    outs = [Pointer(a.out) + (first_token + t) * a.out_columns for t in range(tokens)]
    cells = [(outs[i // 2] + (block * BLOCK + i % 2 * LANES), x) for i, x in enumerate(products)]
    with when(a.mode.equals(STORE)):
        for out, x in cells:
            out.store(0, x)
    with when(a.mode.equals(ADD)):
        for out, x in cells:
            out.store(0, out.load() + x)
    with when(a.mode.equals(SWIGLU)):
        for out, gate, up in zip(outs, products[::2], products[1::2], strict=True):
            out.store(block * LANES, gate / (exp2(gate.max(-80.0) * -math.log2(math.e)) + 1.0) * up)


def _read_line(line: Pointer) -> list[Value]:
    for half in range(2):
        line.prefetch(_PREFETCH_WORDS + half * LANES)
    return load_row(line, BLOCK)


def _float_products(
    encoding: Encoding, weights: Pointer, operands: list[Pointer], columns: Value
) -> list[Value]:
    cells = [(operand, half) for operand in operands for half in range(2)]
    chains = encoding.per_word if len(operands) == 1 else 1  # a lone token would wait on its sums

    def add_line(line: Value, sums: list[Value]) -> list[Value]:
        halves = [float_columns(w, encoding.kind) for w in _read_line(weights + line * BLOCK)]
        for slot in range(encoding.per_word):
            for cell, (operand, half) in enumerate(cells):
                at = cell * chains + slot % chains
                x = operand.scalar(line * encoding.per_word + slot)
                sums[at] = halves[half][slot].fma(x, sums[at])
        return sums

    sums = loop(encoding.block_lines(columns), add_line, [zeros()] * (len(cells) * chains))
    return _merge_chains(sums, chains)


def _integer_products(
    encoding: Encoding, weights: Pointer, operands: list[Pointer], columns: Value, upcoming: Pointer
) -> list[Value]:
    cells = [(operand, half) for operand in operands for half in range(2)]
    parts = 1 if encoding.bits == 16 else 2  # of a word, each of which meets an operand word
    chains = parts if len(operands) == 1 and WIDE else 1
    mask = {4: 0x0F0F0F0F, 8: 0x00FF00FF, 16: -1}[encoding.bits]

    def add_group(group: Value, totals: list[Value]) -> list[Value]:
        header = weights + group * ((1 + encoding.group_lines) * BLOCK)
        _read_line(header)
        if encoding.bits == 16:
            words = encoding.group_lines * BLOCK // _FETCHING_TILES
            for offset in range(0, words, LANES):
                upcoming.prefetch(group * words + offset)

        def add_line(first: int, line: Value, sums: list[Value]) -> list[Value]:
            line = line + first
            words = _read_line(header + (line + 1) * BLOCK)
            codes = [[(w >> i * encoding.bits) & mask for i in range(parts)] for w in words]
            if encoding.kind == "s8":
                codes = [[(part.view(I16) - 128).view(I32) for part in word] for word in codes]
            word = (group * encoding.group_lines + line) * parts
            for cell, (operand, half) in enumerate(cells):
                pairs = [
                    (codes[half][i], operand.of(I32).scalar(word + i).splat()) for i in range(parts)
                ]
                for chain in range(chains):
                    at, share = cell * chains + chain, pairs[chain::chains]
                    if encoding.bits == 4:
                        sums[at] = dot_bytes(sums[at], share, small=True)
                    else:
                        sums[at] = reduce(lambda x, pair: dot_words(x, *pair), share, sums[at])
            return sums

        # Each run of lines has its scales, and perhaps biases, for the block's two halves.
        runs: list[list[tuple[Value, Value | None]]]
        if encoding.bits == 16:
            runs = [[(scale, None) for scale in load_row(header.of(F32), BLOCK)]]
        elif encoding.kind == "s8":
            runs = [[(group_header(header, half)[run], None) for half in (0, 1)] for run in (0, 1)]
        else:
            runs = [[group_header(header, half) for half in range(2)]]
        lines = encoding.group_lines // len(runs)
        for run, headers in enumerate(runs):
            sums = loop(lines, partial(add_line, run * lines), [zeros(I32)] * (len(cells) * chains))
            for cell, products in enumerate(_merge_chains(sums, chains)):
                operand, half = cells[cell]
                (scale, bias), at = headers[half], _group_sums(operand, columns) + group * 2
                total = (products.to_float() * at.scalar(0)).fma(scale, totals[cell])
                totals[cell] = bias.fma(at.scalar(1), total) if bias else total
        return totals

    return loop(columns / encoding.group, add_group, [zeros()] * len(cells))


def _merge_chains(sums: list[Value], chains: int) -> list[Value]:
    return [reduce(Value.__add__, sums[i : i + chains]) for i in range(0, len(sums), chains)]
