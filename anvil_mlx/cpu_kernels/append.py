"""Putting new tokens' keys and values in a layer's cache, as float16."""

from functools import cache

from .compiler import CFunc, emitter, read_record, task
from .tables import AppendArguments, Batch, CacheView, RowsView, Tile, exact_rows_at
from .target import to_half
from .vector import I16, LANES, Pointer, Value, each


@cache
def append_task(key_size: int, value_size: int, paged: bool) -> CFunc:
    @task(key_size, value_size, paged)
    def append(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(AppendArguments, arguments, 0)
        tiles = read_record(Batch, a.batch, 0).tiles
        for t in range(tiles * index // tasks, tiles * (index + 1) // tasks):
            tile = read_record(Tile, a.tiles, t)
            for i in range(tile.tokens):
                token, position = tile.first_token + i, tile.position + i
                for head in range(a.heads):
                    key = a.keys + 4 * (token * a.key_stride + head * key_size)
                    value = a.values + 4 * (token * a.value_stride + head * value_size)
                    if paged:
                        view = read_record(CacheView, a.views, tile.sequence)
                        _to_tail(key_size, view, head, position - view.shift, key, value)
                    else:
                        rows = read_record(RowsView, a.views, tile.sequence)
                        row = head * rows.capacity + position - rows.shift
                        at = rows.rows + 2 * row * (key_size + value_size)
                        _to_row(key_size, value_size, at, key, value)

    return append


@emitter
def _to_tail(
    dim: int, view: CacheView[Value], head: Value, row: Value, key: Pointer, value: Pointer
) -> None:
    for target, source in zip(exact_rows_at(view, dim, head, row), (key, value), strict=True):
        _copy(source, target, dim)


@emitter
def _to_row(key_size: int, value_size: int, row: Pointer, key: Pointer, value: Pointer) -> None:
    _copy(key, row.of(I16), key_size)
    _copy(value, row.of(I16) + key_size, value_size)


def _copy(source: Pointer, target: Pointer, size: int) -> None:
    with each(size // LANES) as i:
        target.store(i * LANES, to_half(source.load(i * LANES)))
