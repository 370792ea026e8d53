"""Putting new tokens in the cache: RoPE, and the exact rows."""

from functools import cache

from .compiler import CFunc, emitter, read_record, task
from .maths import load_row, rms_gain, store_row
from .tables import Batch, CacheView, LayerArguments, Tile, exact_rows_at
from .target import to_half
from .vector import I64, LANES, Pointer, Value, constant, each, when


@cache
def append_task(dim: int) -> CFunc:
    """Apply RoPE in place, and write the keys and values to the exact buffers."""

    @task(dim)
    def append(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(LayerArguments, arguments, 0)
        tiles = read_record(Batch, a.batch, 0).tiles
        query_heads = a.heads * a.group
        for t in range(tiles * index // tasks, tiles * (index + 1) // tasks):
            tile = read_record(Tile, a.tiles, t)
            view = read_record(CacheView, a.views, tile.sequence)
            for i in range(tile.tokens):
                token = tile.first_token + i
                qkv = a.qkv + 4 * dim * token * (query_heads + 2 * a.heads)
                for head in range(query_heads + a.heads):
                    _norm_and_rope(dim, a, qkv + 4 * dim * head, token, int(head >= query_heads))
                for head in range(a.heads):
                    key = qkv + 4 * dim * (query_heads + head)
                    row = tile.position + i - view.shift
                    _store_exact(dim, view, head, row, key, key + 4 * dim * a.heads)

    return append


@emitter
def _norm_and_rope(
    dim: int, a: LayerArguments[Value], x: Pointer, token: Value, is_key: Value
) -> None:
    with when(a.head_norms > 0):
        norms = Pointer(a.head_norms)
        gain = rms_gain(x, constant(dim, I64), norms.scalar(2 * dim))
        with each(dim // LANES) as i:
            x.store(i * LANES, x.load(i * LANES) * gain * norms.load(is_key * dim + i * LANES))
    angles, half = Pointer(a.angles) + token * dim, dim // 2
    low, high, cos, sin = (at.load(start, half) for at in (x, angles) for start in (0, half))
    x.store(0, low * cos - high * sin)
    x.store(half, low * sin + high * cos)


@emitter
def _store_exact(
    dim: int, view: CacheView[Value], head: Value, row: Value, key: Pointer, value: Pointer
) -> None:
    for target, source in zip(exact_rows_at(view, dim, head, row), (key, value), strict=True):
        store_row(target, list(map(to_half, load_row(source, dim))))
