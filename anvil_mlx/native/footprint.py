"""What a model needs in memory on the native engine, from its lazy form."""

import copy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, CacheList

from ..cache import sizes as cache_sizes
from ..kernels import CPU_CHUNK, MLX_CHUNK
from ..metal_kernels import device as metal
from ..plan import Sizes
from ..reference_kernels import BLOCK_PAGES
from ..turboquant.layout import PAGE
from .anatomy import Anatomy, FullAttention
from .runner import CacheSettings

# Python, MLX, transformers and a tokenizer, measured on Linux with SmolLM2.
_RUNTIME_BYTES = 105 * 2**20
_NUMBA_BYTES = 95 * 2**20
_BYTES_PER_VOCABULARY_ENTRY = 1000


def weight_bytes(model: nn.Module, bits: int | None = None) -> int:
    """Of every parameter, so of every expert, once float matrices are quantized to `bits`."""
    total = 0
    for module in model.modules():
        scheme = quantization(module, bits) if bits else None
        for name, value in module.items():
            if isinstance(value, mx.array) and not name.startswith("_"):
                scales = 2 * value.nbytes // scheme["group_size"] if scheme else 0
                quantized = scheme and name == "weight"
                total += value.size * (bits or 0) // 8 + scales if quantized else value.nbytes
    return total


def quantization(module: nn.Module, bits: int) -> dict[str, int] | None:
    """How `--weights` quantizes a module, if it does."""
    if not hasattr(module, "to_quantized") or module.weight.shape[-1] % 32:
        return None
    return {"bits": bits, "group_size": 32 if module.weight.shape[-1] % 64 else 64}


@dataclass(frozen=True)
class Footprint:
    anatomy: Anatomy
    weights: int
    kernels: str  # cpu, metal or reference

    def sizes(self, settings: CacheSettings, ctx: int) -> Sizes:
        paged = self.anatomy.paged if settings.compressed or self.kernels == "cpu" else {}
        kv, state = stock_bytes(
            [c for i, c in enumerate(self.anatomy.stock) if i not in paged], ctx
        )
        for layer in paged.values():
            kv += cache_sizes.layer_bytes(settings.page_format(layer.dim), layer.heads, ctx)
        runtime = _RUNTIME_BYTES + _BYTES_PER_VOCABULARY_ENTRY * self.anatomy.vocabulary
        working = self._cpu_scratch() if self.kernels == "cpu" else self._mlx_scratch(settings, ctx)
        growth = kv // len(self.anatomy.stock)  # a layer that grows is in memory twice
        return Sizes(self.weights, kv, state, runtime + working + growth)

    def _cpu_scratch(self) -> int:
        """Activations, and a chunk's exact keys and values in every layer."""
        rows = sum(layer.heads * layer.dim for layer in self.anatomy.paged.values()) * 2 * 2
        return _NUMBA_BYTES + CPU_CHUNK * (4 * 4 * self.anatomy.widest + rows)

    def _mlx_scratch(self, settings: CacheSettings, ctx: int) -> int:
        chunk = min(MLX_CHUNK, ctx)
        attention = [
            self._attention_scratch(a, settings, chunk, ctx) for a in self.anatomy.paged.values()
        ]
        return chunk * 8 * 4 * self.anatomy.widest + max(attention, default=metal.SCORE_BYTES // 8)

    def _attention_scratch(
        self, layer: FullAttention, settings: CacheSettings, chunk: int, ctx: int
    ) -> int:
        if settings.compressed and self.kernels == "reference":
            block = min(BLOCK_PAGES * PAGE, ctx)
            return 4 * block * (12 * layer.heads * layer.dim + 4 * layer.query_heads * chunk)
        fused = self.kernels == "metal" and layer.dim in metal.FUSED_HEAD_SIZES
        scores = (
            0 if fused else metal.SCORE_COPIES * layer.query_heads * chunk * ctx * layer.dtype.size
        )
        if not settings.compressed:
            return scores
        return 2 * layer.heads * ctx * layer.dim * layer.dtype.size + min(scores, metal.SCORE_BYTES)


def f16_bytes(anatomy: Anatomy, ctx: int) -> int:
    """Of the KV cache with nothing compressed, and nothing allocated ahead."""
    others = [layer for i, layer in enumerate(anatomy.stock) if i not in anatomy.paged]
    plain = sum(ctx * layer.heads * layer.dim * 2 * 2 for layer in anatomy.paged.values())
    return plain + stock_bytes(others, ctx)[0]


def stock_bytes(traced: list[Any], ctx: int) -> tuple[int, int]:
    """(keys and values, recurrent state) that some of mlx-lm's own caches hold at `ctx` tokens."""
    parts = [p for c in traced for p in (c.caches if isinstance(c, CacheList) else [c])]
    kv = sum(_filled_bytes(part, ctx) for part in parts if not isinstance(part, ArraysCache))
    return kv, sum(part.nbytes for part in parts if isinstance(part, ArraysCache))


def _filled_bytes(traced: Any, ctx: int) -> int:
    """Fills a copy of one of mlx-lm's caches lazily, as a prompt and then a token would."""
    if getattr(traced, "keys", None) is None:
        return traced.nbytes
    layer = copy.copy(traced)
    layer.trim(layer.offset)
    layer.keys = layer.values = None
    for tokens in ctx - 1, 1:
        if hasattr(layer, "maybe_trim_front"):  # a chunked cache's model calls this
            layer.maybe_trim_front()
        if tokens:
            sides = traced.keys, traced.values
            layer.update_and_fetch(
                *(mx.zeros((*x.shape[:2], tokens, x.shape[3]), x.dtype) for x in sides)
            )
    return layer.nbytes
