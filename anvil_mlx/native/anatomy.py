"""Learns what a model keeps for each layer by tracing it. Nothing is evaluated or allocated."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from ..cache.mlx_layer import MlxLayerCache, UnsupportedAttentionError
from ..kernels import MAX_STEP, LayerSpec, Window
from ..turboquant.layout import PageFormat, PageLayout, supports_head_size
from . import rows, seam


@dataclass(frozen=True)
class FullAttention:
    """A layer whose cache can be paged."""

    heads: int  # KV heads
    dim: int
    dtype: mx.Dtype
    query_heads: int
    has_sinks: bool


@dataclass(frozen=True)
class Anatomy:
    paged: dict[int, FullAttention]  # by index in the model's list of caches
    why_not_paged: str | None
    vocabulary: int
    widest: int  # the most floats that a token takes between two projections
    batches: bool  # whether several sequences can go through it at once
    stock: list[Any]  # mlx-lm's own caches after two tokens, lazy

    @property
    def layer_kinds(self) -> dict[str, int]:
        names = {RotatingKVCache: "sliding window", ArraysCache: "recurrent"}
        kinds = [
            "compressed" if index in self.paged else names.get(type(layer), "uncompressed")
            for index, layer in enumerate(self.stock)
        ]
        return dict(Counter(kinds))


def examine(model: nn.Module) -> Anatomy:
    """Also installs the seam."""
    seam.install(model)
    stock = make_prompt_cache(model)
    vocabulary = model(mx.zeros((1, 2), mx.int32), cache=stock).shape[-1]
    full = {index: layer for index, layer in enumerate(stock) if type(layer) is KVCache}
    paged, why_not = {}, None
    try:
        paged = _trace_paged(model, full)
    except UnsupportedAttentionError as error:
        why_not = str(error)
    except (AttributeError, TypeError, ValueError):  # from computing on a PackedKV
        why_not = "it computes on its keys and values outside plain attention"
    weights = [m.weight for m in model.layers[-1].modules() if "weight" in m and m.weight.ndim > 1]
    widest = max(weight.shape[-2] for weight in weights)
    return Anatomy(paged, why_not, vocabulary, widest, _batches(model, stock), _cut_loose(stock))


def _batches(model: nn.Module, stock: list[Any]) -> bool:
    if any(type(layer) not in (KVCache, RotatingKVCache, ArraysCache) for layer in stock):
        return False
    try:
        model(mx.zeros((2, 1), mx.int32), cache=rows.join([copy.deepcopy(stock) for _ in range(2)]))
    except (AttributeError, IndexError, TypeError, ValueError):  # from computing on `Rows`
        return False
    return True


def _cut_loose(value: Any) -> Any:
    """Zeros in place of traced arrays, whose graphs would keep every weight in memory."""
    if isinstance(value, mx.array):
        return mx.zeros(value.shape, value.dtype)
    if isinstance(value, list | tuple):
        return list(map(_cut_loose, value))
    if hasattr(value, "nbytes"):  # a cache
        vars(value).update({name: _cut_loose(item) for name, item in vars(value).items()})
    return value


def _trace_paged(model: nn.Module, full: dict[int, KVCache]) -> dict[int, FullAttention]:
    full = {index: layer for index, layer in full.items() if layer.keys is not None}
    if not full:
        raise UnsupportedAttentionError("it has no plain full-attention layers")
    cache, tracer = make_prompt_cache(model), _Tracer()
    for index, layer in full.items():
        _, heads, _, dim = layer.keys.shape
        if layer.values.shape != layer.keys.shape:
            raise UnsupportedAttentionError("its keys and values differ in size")
        if not supports_head_size(dim):
            raise UnsupportedAttentionError(f"its head size, {dim}, is no multiple of 16 up to 512")
        spec = LayerSpec(PageFormat("f16", "f16", dim), heads, mx.ones((heads, dim)))
        cache[index] = MlxLayerCache(spec, layer.keys.dtype, tracer)
    for length in (MAX_STEP + 1, 1):
        model(mx.zeros((1, length), mx.int32), cache=cache)
    return {index: tracer.seen[cache[index].spec] for index in full}


class _Tracer:
    """Kernels that only note what they are asked."""

    name = "tracer"

    def __init__(self) -> None:
        self.seen: dict[LayerSpec, FullAttention] = {}

    def encode(self, layout: PageLayout, rows: Any, first_page: int, shaping: Any) -> Any:
        raise AssertionError("a trace is shorter than a page")

    def attend(self, window: Window, queries: Any, scale: float, sinks: Any) -> Any:
        spec = window.spec
        self.seen[spec] = FullAttention(
            spec.heads, spec.format.dim, queries.dtype, queries.shape[1], sinks is not None
        )
        return queries
