"""Linear recurrences: Gated DeltaNet and Mamba 2, and the short convolution before them.

A head's state S is (key size, value size). A token with key k, value v and decay g makes it

    S = g S + k ⊗ d,    where d = beta (v - g Sᵀ k) under the delta rule, and else d = v,

and its output is Sᵀ q. One pass over S applies a token's update and takes the next token's two
products. The last updates of a pass are not applied but logged, so that a rejected draft is undone
by forgetting them. S is stored in strips of columns, each of which stays in the L1 cache.
"""

from functools import cache
from typing import Generic, NamedTuple

from ..kernels.interface import MAX_STEP
from .compiler import CFunc, emitter, read_record, task
from .maths import lane_products, load_row, store_row
from .tables import Span
from .target import WIDE
from .vector import LANES, Int, Pointer, Value, each, loop, select, zeros


class Rule(NamedTuple):
    key_size: int
    value_size: int
    decays: int  # for a head: 1, or one for each channel of the key
    delta: int  # whether it follows the delta rule

    @classmethod
    def named(cls, name: str) -> "Rule":
        return cls(*map(int, name.split()))

    @property
    def strip(self) -> int:
        return next(n for n in (64 if WIDE else 32, 32, 16) if self.value_size % n == 0)


class StateView(NamedTuple):
    state: int  # floats (heads, strips, key size, strip)
    log: int  # floats (MAX_STEP, heads, an update): k, g as wide as k, d
    logged: int  # updates that the state still lacks


class RecurrenceArguments(NamedTuple, Generic[Int]):
    views: Int
    spans: Int
    heads: Int
    group: Int  # heads that share a query and a key
    queries: Int  # each of these is floats (tokens, its heads, size), then the stride of tokens
    query_stride: Int
    keys: Int
    key_stride: Int
    values: Int
    value_stride: Int
    decays: Int
    decay_stride: Int
    betas: Int
    beta_stride: Int
    out: Int
    scratch: Int
    scratch_stride: Int


def scratch_bytes(rule: Rule) -> int:
    return 4 * (rule.key_size + 1) * rule.strip


@cache
def recurrence_task(rule: Rule) -> CFunc:
    """One task for each sequence and head."""
    name, (key_size, value_size, decays, _), strip = " ".join(map(str, rule)), rule, rule.strip
    entry_bytes = 4 * (2 * key_size + value_size)

    @task(name)
    def recur(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(RecurrenceArguments, arguments, 0)
        sequence, head = index // a.heads, index % a.heads
        span, view = read_record(Span, a.spans, sequence), read_record(StateView, a.views, sequence)
        log, log_stride = view.log + head * entry_bytes, a.heads * entry_bytes
        # Tokens from this one on are logged: all of a step, and the last of a prefill.
        held = span.first_token + (0 if span.tokens <= MAX_STEP else span.tokens - 1)
        end = span.first_token + span.tokens
        keys, gates = a.keys + 4 * key_size * (head // a.group), a.decays + 4 * decays * head
        spare = a.scratch + thread * a.scratch_stride
        for column in range(0, value_size, strip):
            state = source = view.state + 4 * key_size * (head * value_size + column)
            k, g, d = log, log + 4 * key_size, log + 4 * (2 * key_size + column)
            for _ in range(view.logged - 1):
                _apply(name, state, k, g, d)
                k, g, d = k + log_stride, g + log_stride, d + log_stride
            for token in range(span.first_token, end):
                target = state if token <= held else spare + 4 * strip
                entry = log + (token - held) * log_stride + 4 * (2 * key_size + column)
                new = spare if token < held else entry
                _advance(name, a, head, column, token, source, target, k, g, d, new)
                k, g = keys + 4 * token * a.key_stride, gates + 4 * token * a.decay_stride
                source, d = target, new
        for token in range(held, end):
            k, g = keys + 4 * token * a.key_stride, gates + 4 * token * a.decay_stride
            _log(name, log + (token - held) * log_stride, k, g)

    return recur


def _updated(
    rule: Rule, row: Pointer, k: Pointer, g: Pointer, d: list[Value], i: Value
) -> list[Value]:
    """Row `i` of a strip, after an update."""
    decay, old = g.scalar(i if rule.decays > 1 else 0), load_row(row + i * rule.strip, rule.strip)
    return [x.fma(k.scalar(i), s * decay) for x, s in zip(d, old, strict=True)]


@emitter
def _apply(name: str, state: Pointer, k: Pointer, g: Pointer, d: Pointer) -> None:
    rule = Rule.named(name)
    change = load_row(d, rule.strip)
    with each(rule.key_size) as i:
        store_row(state + i * rule.strip, _updated(rule, state, k, g, change, i))


@emitter
def _advance(
    name: str,
    a: RecurrenceArguments[Value],
    head: Value,
    column: Value,
    token: Value,
    source: Pointer,
    target: Pointer,
    k: Pointer,
    g: Pointer,
    d: Pointer,
    new: Pointer,
) -> None:
    """Applies the update (k, g, d) before `token`, and leaves this token's own d at `new`."""
    rule = Rule.named(name)
    size, strip, shared = rule.key_size, rule.strip, head / a.group
    query = Pointer(a.queries) + (token * a.query_stride + shared * size)
    key = Pointer(a.keys) + (token * a.key_stride + shared * size)
    decay = Pointer(a.decays) + (token * a.decay_stride + head * rule.decays)
    value = Pointer(a.values) + (token * a.value_stride + head * rule.value_size + column)
    for at, stride, floats in (
        (query, a.query_stride, size),
        (key, a.key_stride, size),
        (value, a.value_stride, strip),
    ):
        for line in range(0, floats, LANES):
            at.prefetch(stride + line)
    change, vectors = load_row(d, strip), strip // LANES

    def add_row(i: Value, sums: list[Value]) -> list[Value]:
        store_row(target + i * strip, row := _updated(rule, source, k, g, change, i))
        factors = [query.scalar(i), key.scalar(i)]
        factors = [x * decay.scalar(i) for x in factors] if rule.decays > 1 else factors
        return [row[n % vectors].fma(factors[n // vectors], x) for n, x in enumerate(sums)]

    sums = loop(size, add_row, [zeros()] * (vectors * (1 + rule.delta)))
    sums = sums if rule.decays > 1 else [x * decay.scalar() for x in sums]
    change = load_row(value, strip)
    if rule.delta:
        beta = Pointer(a.betas).scalar(token * a.beta_stride + head)
        change = [(v - x) * beta for v, x in zip(change, sums[vectors:], strict=True)]
    store_row(new, change)
    overlap = lane_products(load_row(query, size), load_row(key, size)).sum()
    out = Pointer(a.out) + ((token * a.heads + head) * rule.value_size + column)
    store_row(out, [x.fma(overlap, y) for x, y in zip(change, sums, strict=False)])


@emitter
def _log(name: str, entry: Pointer, k: Pointer, g: Pointer) -> None:
    rule = Rule.named(name)
    store_row(entry, load_row(k, rule.key_size))
    entry.store(rule.key_size, g.load(0, rule.decays))


class RingView(NamedTuple, Generic[Int]):
    """A convolution's last inputs. That of a position is in row `position % rows`."""

    ring: Int  # floats (rows, channels)
    rows: Int
    unused: Int


class ConvolutionArguments(NamedTuple, Generic[Int]):
    views: Int
    spans: Int
    parts: Int  # tasks for one sequence
    channels: Int
    source: Int
    stride: Int
    weights: Int  # floats (taps, channels), the oldest first
    out: Int


@cache
def convolution_task(taps: int) -> CFunc:
    """A causal convolution of each channel alone."""

    @task(taps)
    def convolve(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(ConvolutionArguments, arguments, 0)
        sequence, part, vectors = index // a.parts, index % a.parts, a.channels // LANES
        span, view = read_record(Span, a.spans, sequence), read_record(RingView, a.views, sequence)
        first, end = vectors * part // a.parts, vectors * (part + 1) // a.parts
        for token in range(span.tokens):
            _convolve(taps, a, span, view, token, first, end - first)
        for token in range(max(span.tokens - view.rows, 0), span.tokens):
            _remember(a, span, view, token, first, end - first)

    return convolve


def _rows(
    a: ConvolutionArguments[Value], span: Span[Value], view: RingView[Value], token: Value
) -> tuple[Value, Value]:
    """The addresses of a token's input in this pass, and of its row in the ring."""
    position = span.position + token + view.rows
    row = position - position / view.rows * view.rows
    return a.source + (span.first_token + token) * a.stride * 4, view.ring + row * a.channels * 4


@emitter
def _convolve(
    taps: int,
    a: ConvolutionArguments[Value],
    span: Span[Value],
    view: RingView[Value],
    token: Value,
    first: Value,
    count: Value,
) -> None:
    earlier = [token + (tap + 1 - taps) for tap in range(taps)]
    inputs = [Pointer(select(t > -1, *_rows(a, span, view, t))) for t in earlier]
    with each(count) as i:
        at = (first + i) * LANES
        weights = [Pointer(a.weights).load(a.channels * tap + at) for tap in range(taps)]
        total = lane_products([x.load(at) for x in inputs], weights)
        Pointer(a.out).store((span.first_token + token) * a.channels + at, total)


@emitter
def _remember(
    a: ConvolutionArguments[Value],
    span: Span[Value],
    view: RingView[Value],
    token: Value,
    first: Value,
    count: Value,
) -> None:
    source, row = map(Pointer, _rows(a, span, view, token))
    with each(count) as i:
        row.store((first + i) * LANES, source.load((first + i) * LANES))
