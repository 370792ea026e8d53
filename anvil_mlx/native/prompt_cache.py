"""Things done to all the layers of a sequence's cache, paged or not."""

import copy
from typing import Any

from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, KVCache

from ..cache.own import OwnCache
from ..cache.paged import PagedCache
from .runner import Cache

Tree = Any  # lists and dicts of arrays and plain values, which is what goes to disk


def cache_bytes(cache: Cache) -> int:
    return sum(layer.nbytes for layer in cache)


def bytes_by_rank(cache: Cache) -> list[int]:
    remote = [size for layer in cache[:1] for size in getattr(layer, "bytes_by_rank", ())]
    return remote or [cache_bytes(cache)]


def cache_bytes_f16(cache: Cache) -> int:
    """What the same tokens would take with nothing compressed."""
    return sum(getattr(c, "nbytes_f16", c.nbytes) for c in cache)


def tree_bytes(tree: Tree) -> int:
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in tree_flatten(tree))


def cached_length(cache: Cache) -> int:
    return max(layer.offset if isinstance(layer, OwnCache) else layer.size() for layer in cache)


def reserve(cache: Cache, tokens: int) -> None:
    for layer in cache:
        if isinstance(layer, OwnCache):
            layer.reserve(tokens)


def always_rewinds(cache: Cache) -> bool:
    return all(c.always_rewinds if isinstance(c, OwnCache) else type(c) is KVCache for c in cache)


def trim(cache: Cache, count: int) -> None:
    for layer in cache:
        layer.trim(count)


def resume_point(cache: Cache, length: int) -> int:
    """How many of its first `length` tokens a trim can keep."""
    if not all(layer.is_trimmable() for layer in cache):
        return 0
    paged = [layer.resume_point(length) for layer in cache if isinstance(layer, OwnCache)]
    return min(paged, default=length)


def branch(cache: Cache, length: int) -> Cache:
    """A copy that is about to be rewound to `length`."""
    return [c.branch(length) if isinstance(c, OwnCache) else copy.deepcopy(c) for c in cache]


def snapshot(cache: Cache) -> Tree:
    """What `restore` needs to come back to this length. Its size does not grow with the length."""

    def one(layer: Any) -> Tree:
        if isinstance(layer, OwnCache):
            return list(layer.checkpoint())
        return layer.offset if type(layer) is KVCache else copy.deepcopy(_stock_state(layer))

    return [one(layer) for layer in cache]


def restore(cache: Cache, saved: Tree) -> None:
    for layer, state in zip(cache, saved, strict=True):
        if isinstance(layer, OwnCache):
            layer.restore(state)
        elif type(layer) is KVCache:
            layer.trim(layer.offset - state)
        else:
            _set_stock_state(layer, copy.deepcopy(state))


def contents(cache: Cache) -> Tree:
    """All that the cache holds. It shares memory with the cache."""
    return [c.contents() if isinstance(c, PagedCache) else _stock_state(c) for c in cache]


def fill(empty: Cache, saved: Tree) -> Cache:
    for layer, state in zip(empty, saved, strict=True):
        if isinstance(layer, PagedCache):
            layer.fill(state)
        else:
            _set_stock_state(layer, state)
    return empty


def _stock_state(layer: Any) -> Tree:
    return (
        list(map(_stock_state, layer.caches)) if isinstance(layer, CacheList) else dict(vars(layer))
    )


def _set_stock_state(layer: Any, state: Tree) -> None:
    if isinstance(layer, CacheList):
        for part, part_state in zip(layer.caches, state, strict=True):
            _set_stock_state(part, part_state)
    else:
        vars(layer).update(state)
