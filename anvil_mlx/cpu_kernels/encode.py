"""`turboquant.pages.encode` for the pages that fall due.

Rounding goes through a vector's coordinates in turn, so there a lane is a token.
"""

from functools import cache, reduce
from operator import or_

from ..turboquant.codebooks import midpoints
from ..turboquant.layout import LEADING, PAGE, UNIFORM_PEAK, PageLayout, Plane
from ..turboquant.packing import RUN, each_slot, slot_bits, slot_shifts
from .compiler import CFunc, emitter, read_record, task
from .maths import TINY, load_row, rotate, store_row
from .planes import levels_of
from .tables import CacheView, LayerArguments, balance_at, exact_rows_at, named_format, page_at
from .target import from_half, look_up_floats, to_half
from .vector import I16, I32, I64, LANES, Pointer, Value, constant, each, loop, select, zeros

_MOST_STRETCHES = 3


class _Scratch:
    """A thread's memory. Floats and codes are both 32 bits."""

    def __init__(self, start: Pointer, dim: int) -> None:
        self.rows = start  # (PAGE, dim)
        self.columns = self.rows + PAGE * dim  # (dim, PAGE)
        self.codes = (self.columns + PAGE * dim).of(I32)  # (dim, PAGE)
        self.tried_codes = self.codes + PAGE * dim  # (dim, stretches, LANES)
        self.tried_levels = self.columns + (2 * PAGE + _MOST_STRETCHES * LANES) * dim


def scratch_bytes(dim: int) -> int:
    return 4 * dim * (3 * PAGE + 2 * _MOST_STRETCHES * LANES)


@cache
def encode_task(name: str) -> CFunc:
    """One task for each sequence and KV head."""

    @task(name)
    def encode(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(LayerArguments, arguments, 0)
        view = read_record(CacheView, a.views, index // a.heads)
        scratch = a.scratch + thread * a.scratch_stride
        for page in range(view.first_due, view.end_due):
            _encode_page(name, a, view, index % a.heads, page, scratch)

    return encode


@emitter
def _encode_page(
    name: str,
    a: LayerArguments[Value],
    view: CacheView[Value],
    head: Value,
    page: Value,
    memory: Pointer,
) -> None:
    page_format = named_format(name)
    dim, scratch = page_format.dim, _Scratch(memory, page_format.dim)
    sources = exact_rows_at(view, dim, head, page * PAGE - view.shift)
    for layout, exact in zip((page_format.keys, page_format.values), sources, strict=True):
        words = page_at(view, layout, head, page)
        if layout.has_mean:
            first = select(page > 0, constant(0, I64), LEADING)
            mean = _mean(exact + first * dim, dim, first.like(PAGE) - first)
            store_row((words + layout.mean_start).of(I16), mean)
        with each(PAGE) as token:
            row = load_row(exact + token * dim, dim)
            store_row(scratch.rows + token * dim, _centred(layout, row, words))
        for index, plane in enumerate(layout.planes):
            balance = balance_at(a, layout, head, index) if layout.has_mean else None
            metric = Pointer(a.metric) + head * (dim * dim) if balance and not index else None
            _encode_plane(plane, balance, metric, words, scratch)
            if balance and plane is not layout.planes[-1]:
                _take_back_rest(plane, balance, scratch)


def _mean(rows: Pointer, dim: int, count: Value) -> list[Value]:
    def add(token: Value, totals: list[Value]) -> list[Value]:
        row = load_row(rows + token * dim, dim)
        return [total + from_half(x) for total, x in zip(totals, row, strict=True)]

    return [to_half(x / count.to_float()) for x in loop(count, add, [zeros()] * (dim // LANES))]


def _centred(layout: PageLayout, halves: list[Value], words: Pointer) -> list[Value]:
    """A token less the page's mean; or for a float16 plane, its bits as codes."""
    if layout.planes[0].is_float:
        return [x.convert("zext", I32) for x in halves]
    row = list(map(from_half, halves))
    if not layout.has_mean:
        return row
    mean = load_row((words + layout.mean_start).of(I16), layout.dim)
    return [x - from_half(m) for x, m in zip(row, mean, strict=True)]


def _encode_plane(
    plane: Plane, balance: Pointer | None, metric: Pointer | None, words: Pointer, scratch: _Scratch
) -> None:
    """Encodes `scratch.rows`, and leaves what the codes lose in `scratch.columns`."""
    dim = plane.dim
    if plane.is_float:
        _transpose(scratch.rows, scratch.codes, PAGE, dim)
    else:
        with each(PAGE) as token:
            row = load_row(scratch.rows + token * dim, dim)
            if balance:
                row = [x * b for x, b in zip(row, load_row(balance, dim), strict=True)]
            store_row(scratch.rows + token * dim, rotate(row, plane.seed))
        _transpose(scratch.rows, scratch.columns, PAGE, dim)
        with each(PAGE // LANES) as group:
            scales = _round(plane, metric, scratch, group * LANES)
            (words + plane.scales_start).of(I16).store(group * LANES, scales)

    if plane.lanes_are_tokens:
        _pack(plane, scratch.codes, words + plane.start)
    else:
        _transpose(scratch.codes, scratch.rows, dim, PAGE)
        _pack(plane, scratch.rows.of(I32), words + plane.start)


def _take_back_rest(plane: Plane, balance: Pointer, scratch: _Scratch) -> None:
    """What a plane has lost, as rows for the next to encode."""
    _transpose(scratch.columns, scratch.rows, plane.dim, PAGE)
    with each(PAGE) as token:
        at = scratch.rows + token * plane.dim
        row = rotate(load_row(at, plane.dim), plane.seed, inverse=True)
        store_row(at, [x / b for x, b in zip(row, load_row(balance, plane.dim), strict=True)])


def _transpose(source: Pointer, target: Pointer, rows: int, columns: int) -> None:
    with each(rows // LANES) as down, each(columns // LANES) as across:
        corner = source.of(I32) + (down * columns + across) * LANES
        block = [corner.load(i * columns) for i in range(LANES)]
        for _ in range(LANES.bit_length() - 1):  # each round turns the bits of an index by one
            pairs = list(zip(block[::2], block[1::2], strict=True))
            block = [x.pick(range(odd, 2 * LANES, 2), y) for odd in (0, 1) for x, y in pairs]
        for i, line in enumerate(block):
            target.store((across * rows + down) * LANES + i * rows, line)


def _round(plane: Plane, metric: Pointer | None, scratch: _Scratch, first_token: Value) -> Value:
    """Writes the codes of 16 tokens, leaves in their columns what is lost, and returns scales."""
    columns, codes = scratch.columns + first_token, scratch.codes + first_token
    count, per_spread = len(plane.stretches), _spread(plane, columns).max(TINY).reciprocal()

    def tried(channel: Value, attempt: int) -> Value:
        return (channel * count + attempt) * LANES

    def round_channel(channel: Value, totals: list[Value]) -> list[Value]:
        # `wanted` and `met` are the vector and its rounding, as the metric sees them.
        wanted, pivot, earlier = columns.load(channel * PAGE), None, [zeros()] * count
        if metric:
            weights = metric + channel * plane.dim

            def add(i: Value, sums: list[Value]) -> list[Value]:
                terms = [scratch.tried_levels.load(tried(i, n)) for n in range(count)]
                pairs = zip([columns.load(i * PAGE), *terms], sums, strict=True)
                return [term.fma(weights.scalar(i), total) for term, total in pairs]

            pivot = weights.scalar(channel)
            wanted, *earlier = loop(channel, add, [wanted * pivot, *earlier])
        wanted = wanted * per_spread
        sums = [wanted.fma(wanted, totals[0])]
        for attempt, stretch in enumerate(plane.stretches):
            unmet = wanted * float(stretch) - earlier[attempt]
            code = _nearest_codes(plane, unmet * pivot.reciprocal() if pivot else unmet)
            level = levels_of(plane, code)
            scratch.tried_codes.store(tried(channel, attempt), code)
            scratch.tried_levels.store(tried(channel, attempt), level)
            met = level.fma(pivot, earlier[attempt]) if pivot else level
            sums += [met.fma(wanted, totals[len(sums)]), met.fma(met, totals[len(sums) + 1])]
        return sums

    power, *sums = loop(plane.dim, round_channel, [zeros()] * (1 + 2 * count))
    overlaps, energies = sums[::2], sums[1::2]
    fits = [x * x / energy.max(TINY) for x, energy in zip(overlaps, energies, strict=True)]

    def of_best(choices: list[Value]) -> Value:
        best, best_fit = choices[0], fits[0]
        for choice, fit in zip(choices[1:], fits[1:], strict=True):
            best, best_fit = select(fit > best_fit, choice, best), best_fit.max(fit)
        return best

    scales = to_half(power / of_best(overlaps).max(TINY) / per_spread)
    with each(plane.dim) as channel:
        code = of_best([scratch.tried_codes.load(tried(channel, n)) for n in range(count)])
        codes.store(channel * PAGE, code)
        lost = columns.load(channel * PAGE) - levels_of(plane, code) * from_half(scales)
        columns.store(channel * PAGE, lost)
    return scales


def _spread(plane: Plane, columns: Pointer) -> Value:
    def add(channel: Value, totals: list[Value]) -> list[Value]:
        x = columns.load(channel * PAGE)
        return [totals[0].max(x.abs()) if plane.is_uniform else x.fma(x, totals[0])]

    (total,) = loop(plane.dim, add, [zeros()])
    return total * (1 / UNIFORM_PEAK) if plane.is_uniform else (total * (1 / plane.dim)).sqrt()


def _nearest_codes(plane: Plane, x: Value) -> Value:
    """A binary search of the edges, one bit of the code at a time."""
    edges, code = midpoints(plane.levels), zeros(I32)
    for bit in reversed(range(plane.bits)):
        edge = look_up_floats(edges[2**bit - 1 :: 2 ** (bit + 1)].tolist(), code)
        code = (code << 1) | (x > edge).convert("zext", I32)
    return code


def _pack(plane: Plane, codes: Pointer, words: Pointer) -> None:
    """`turboquant.packing.pack` for 16 lanes at a time, from codes (depth, lanes)."""
    bits, shifts = plane.bits, slot_shifts(plane.bits)
    with each(plane.lanes // LANES) as chunk, each(plane.runs) as run:
        depths = (run * RUN + i for i in range(RUN))
        slots = (
            select(at < plane.depth, codes.load(at * plane.lanes + chunk * LANES), 0)
            for at in depths
        )
        full = [
            reduce(or_, [next(slots) << shift for shift in shifts]) for _ in range(slot_bits(bits))
        ]
        for i, word in enumerate(full[:bits]):
            for bit in range(bits, len(full)):
                word = word | (((full[bit] >> i) & each_slot(bits, 1)) << bit)
            words.store((run * bits + i) * plane.lanes + chunk * LANES, word)
