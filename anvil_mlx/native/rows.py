"""Several sequences' caches as one batch for an mlx-lm model: no padding, and no copy of a KV."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from ..cache.mlx_layer import NO_KEYS
from .runner import Cache


class Rows(list[Any]):
    """One thing for each sequence. `seam.attend` goes through them in turn."""


class _AttentionRows:
    def __init__(self, layers: tuple[Any, ...], offsets: mx.array) -> None:
        self._layers = layers
        self.offset = offsets
        self.keys = NO_KEYS

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Rows, Rows]:
        pairs = [
            layer.update_and_fetch(keys[row : row + 1], values[row : row + 1])
            for row, layer in enumerate(self._layers)
        ]
        return Rows(pair[0] for pair in pairs), Rows(pair[1] for pair in pairs)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Rows:
        return Rows(
            layer.make_mask(length, return_array=return_array, window_size=window_size)
            for layer in self._layers
        )


def join(caches: list[Cache]) -> Cache:
    """Recurrent states, which are all the same size, are stacked."""
    joined, offsets = [], None
    for layers in zip(*caches, strict=True):
        if isinstance(layers[0], ArraysCache):
            joined.append(ArraysCache(len(layers[0].cache)))
            joined[-1].cache = [
                mx.concatenate(parts) for parts in zip(*(c.cache for c in layers), strict=True)
            ]
        else:
            offsets = mx.array([layer.offset for layer in layers]) if offsets is None else offsets
            joined.append(_AttentionRows(layers, offsets))
    return joined


def hand_back(joined: Cache, caches: list[Cache]) -> None:
    for index, layer in enumerate(joined):
        if isinstance(layer, ArraysCache):
            for row, cache in enumerate(caches):
                cache[index].cache = layer.extract(row).cache
