"""Encoding and dequantizing pages, on NumPy or MLX. Every kernel is checked against this."""

from dataclasses import dataclass

from .arrays import Array, namespace, to_float16
from .codec import TINY, nearest_codes, root_mean_square, unbiased_scale
from .layout import LEADING, PAGE, UNIFORM_PEAK, PageLayout, Plane
from .packing import pack, unpack
from .rotation import rotation_matrix
from .shaping import Shaping, round_in_turn


@dataclass
class PageCodes:
    """Pages with their bits unpacked. The leading axes are (heads, pages)."""

    codes: list[Array]  # for each plane, (..., PAGE, dim)
    scales: list[Array]  # for each plane but an f16 one, float16 (..., PAGE, 1)
    mean: Array | None  # float16 (..., 1, dim)


def encode(
    layout: PageLayout, rows: Array, first_page: int, shaping: Shaping | None = None
) -> Array:
    """Rows (heads, pages * PAGE, dim) to words (heads, pages, layout.words).

    Values have no use for `shaping`.
    """
    xp = namespace(rows)
    rows = rows.astype(xp.float32).reshape(len(rows), -1, PAGE, layout.dim)
    mean = _page_means(rows, first_page) if layout.has_mean else None
    return _to_words(layout, _quantize(layout, rows, mean, shaping))


def dequantize(layout: PageLayout, words: Array, shaping: Shaping | None = None) -> Array:
    """Words (heads, pages, layout.words) to float32 rows (heads, pages * PAGE, dim)."""
    xp = namespace(words)
    page = from_words(layout, words)
    if layout.planes[0].is_float:
        rows = page.codes[0].astype(xp.uint16).view(xp.float16).astype(xp.float32)
    else:
        balances = _balances(layout, shaping)
        rows = sum(map(_dequantize_plane, layout.planes, page.codes, page.scales, balances))
    if page.mean is not None:
        rows = rows + page.mean
    return rows.reshape(len(words), -1, layout.dim)


def refill(
    layout: PageLayout, words: Array, kept: int, rows: Array, shaping: Shaping | None = None
) -> Array:
    """One page's `words` with all but its first `kept` tokens encoded anew from `rows`.

    The kept tokens keep their codes, and so the page its mean: nothing is quantized twice.
    """
    xp = namespace(words)
    old = from_words(layout, words)
    new = _quantize(layout, rows.astype(xp.float32)[:, None], old.mean, shaping)

    def splice(before: Array, after: Array) -> Array:
        return xp.where(xp.arange(PAGE)[:, None] < kept, before, after)

    codes, scales = map(splice, old.codes, new.codes), map(splice, old.scales, new.scales)
    return _to_words(layout, PageCodes(list(codes), list(scales), old.mean))


def from_words(layout: PageLayout, words: Array) -> PageCodes:
    xp = namespace(words)
    lead = words.shape[:-1]

    def halves(start: int, end: int) -> Array:
        return xp.array(words[..., start:end]).view(xp.float16)

    page = PageCodes([], [], None)
    for plane in layout.planes:
        lanes = words[..., plane.start : plane.scales_start].reshape(*lead, -1, plane.lanes)
        codes = unpack(lanes.swapaxes(-1, -2), plane.bits, plane.depth)
        page.codes.append(codes if plane.lanes_are_tokens else codes.swapaxes(-1, -2))
        if not plane.is_float:
            page.scales.append(halves(plane.scales_start, plane.end)[..., None])
    if layout.has_mean:
        page.mean = halves(layout.mean_start, layout.words)[..., None, :]
    return page


def _to_words(layout: PageLayout, page: PageCodes) -> Array:
    xp = namespace(page.codes[0])
    lead = page.codes[0].shape[:-2]
    parts = []
    for index, (plane, codes) in enumerate(zip(layout.planes, page.codes, strict=True)):
        lanes = codes if plane.lanes_are_tokens else codes.swapaxes(-1, -2)
        parts.append(pack(lanes, plane.bits).swapaxes(-1, -2))
        if not plane.is_float:
            parts.append(page.scales[index])
    if page.mean is not None:
        parts.append(page.mean)
    return xp.concatenate([part.reshape(*lead, -1).view(xp.uint32) for part in parts], axis=-1)


def _page_means(rows: Array, first_page: int) -> Array:
    """Without the leading tokens, whose keys are outliers and are never read from a page."""
    xp = namespace(rows)
    positions = first_page * PAGE + xp.arange(rows.shape[1] * PAGE).reshape(-1, PAGE, 1)
    counted = (positions >= LEADING).astype(xp.float32)
    total = (rows * counted).sum(axis=-2, keepdims=True)
    return to_float16(total / counted.sum(axis=-2, keepdims=True))


def _balances(layout: PageLayout, shaping: Shaping | None) -> list[Array | float]:
    if not (shaping and layout.has_mean):
        return [1.0] * len(layout.planes)
    return [shaping.balances[:, index, None, None] for index in range(len(layout.planes))]


def _quantize(
    layout: PageLayout, rows: Array, mean: Array | None, shaping: Shaping | None
) -> PageCodes:
    xp = namespace(rows)
    if layout.planes[0].is_float:
        return PageCodes([to_float16(rows).view(xp.uint16)], [], None)
    if mean is not None:
        rows = rows - mean
    metric = shaping.metric[:, None] if shaping and layout.has_mean else None
    page, balances = PageCodes([], [], mean), _balances(layout, shaping)
    for plane, balance in zip(layout.planes, balances, strict=True):
        if page.codes:  # a later plane encodes what the first one lost, and needs no metric
            first = _dequantize_plane(layout.planes[0], page.codes[0], page.scales[0], balances[0])
            rows, metric = rows - first, None
        rotated = (rows * balance) @ xp.array(rotation_matrix(plane.dim, plane.seed))
        codes, scales = _round(plane, rotated, metric)
        page.codes.append(codes)
        page.scales.append(to_float16(scales))
    return page


def _round(plane: Plane, rotated: Array, metric: Array | None) -> tuple[Array, Array]:
    """Of the roundings of each stretch of a vector, the one at the smallest angle to it."""
    xp = namespace(rotated)
    if plane.is_uniform:
        spread = xp.abs(rotated).max(axis=-1, keepdims=True) / UNIFORM_PEAK
    else:
        spread = root_mean_square(rotated)
    x = rotated / xp.maximum(spread, TINY)
    tried = xp.stack([x * stretch for stretch in plane.stretches])
    if metric is None:
        codes = nearest_codes(tried, plane.levels)
        rounded = xp.array(plane.levels)[codes]
    else:
        codes = round_in_turn(tried, plane.levels, metric)
        x, rounded = (y @ metric.swapaxes(-1, -2) for y in (x, xp.array(plane.levels)[codes]))
    overlap, energy = ((rounded * y).sum(axis=-1, keepdims=True) for y in (x, rounded))
    best = (overlap * overlap / xp.maximum(energy, TINY)).argmax(axis=0, keepdims=True)
    codes, rounded = (xp.take_along_axis(y, best, axis=0)[0] for y in (codes, rounded))
    return codes, unbiased_scale(x, rounded) * spread


def _dequantize_plane(plane: Plane, codes: Array, scales: Array, balance: Array | float) -> Array:
    xp = namespace(codes)
    rotated = xp.array(plane.levels)[codes] * scales
    return rotated @ xp.array(rotation_matrix(plane.dim, plane.seed)).T / balance
