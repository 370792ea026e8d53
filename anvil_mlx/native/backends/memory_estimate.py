"""What a model needs in memory on the native engine, from its lazy form."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn

from ...kernels.interface import CPU_CHUNK, MLX_CHUNK
from ...kernels.reference import BLOCK_PAGES
from ...kv_cache import sizes as cache_sizes
from ...memory.plan import Sizes
from ...metal_kernels import device as metal
from ...turboquant.layout import PAGE
from ..mlx_lm_adapter.structure import FullAttention, ModelStructure
from ..runners.base import CacheSettings

# Python, MLX and transformers, measured on Linux with SmolLM2.
_RUNTIME_BYTES = 105 * 2**20
_NUMBA_BYTES = 95 * 2**20
# The tokenizer, and llguidance's, which a schema or logprobs build. Until then, a first start's
# measurements have its room.
_BYTES_PER_VOCABULARY_ENTRY = 1000 + 1100
# A snapshot of layers that cannot rewind is a whole copy of them: 0.8 GB on Gemma 4 31B.
_SNAPSHOTS = range(2, 7)  # that a sequence may hold
_SNAPSHOT_SHARE = 0.05  # of the model's own memory, that they may take beyond the fewest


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
class MemoryEstimate:
    structure: ModelStructure
    weights: int
    kernels: str  # cpu, metal or reference
    model_limit: int

    def sizes(self, settings: CacheSettings, ctx: int) -> Sizes:
        paged = self.structure.paged if settings.compressed or self.kernels == "cpu" else {}
        kv, state = _stock_bytes(self.structure, paged, ctx)
        for layer in paged.values():
            kv += cache_sizes.layer_bytes(settings.page_format(layer.dim), layer.heads, ctx)
        runtime = runtime_bytes(self.structure)
        working = self._cpu_scratch() if self.kernels == "cpu" else self._mlx_scratch(settings, ctx)
        growth = kv // len(self.structure.stock)  # a layer that grows is in memory twice
        copies = self.most_snapshots * self._snapshot_bytes(paged, ctx) + 2 * state
        return Sizes(self.weights, kv, state, runtime + working + growth, copies)

    @cached_property
    def most_snapshots(self) -> int:
        if all(layer.always_rewinds for layer in self.structure.stock):
            return 1
        each = self._snapshot_bytes(self.structure.paged, self.model_limit)
        affordable = int(_SNAPSHOT_SHARE * (self.weights + _RUNTIME_BYTES) / max(each, 1))
        return min(max(affordable, _SNAPSHOTS[0]), _SNAPSHOTS[-1])

    def _snapshot_bytes(self, paged: dict[int, FullAttention], ctx: int) -> int:
        exact = sum(cache_sizes.exact_bytes(layer.dim, layer.heads) for layer in paged.values())
        return exact + sum(layer.snapshot_bytes(ctx) for layer in self.structure.stock)

    def _cpu_scratch(self) -> int:
        """Activations, and a chunk's exact keys and values in every layer."""
        rows = sum(layer.heads * layer.dim for layer in self.structure.paged.values()) * 2 * 2
        return _NUMBA_BYTES + CPU_CHUNK * (4 * 4 * self.structure.widest + rows)

    def _mlx_scratch(self, settings: CacheSettings, ctx: int) -> int:
        chunk = min(MLX_CHUNK, ctx)
        attention = [
            self._attention_scratch(a, settings, chunk, ctx) for a in self.structure.paged.values()
        ]
        return _activation_bytes(self.structure, chunk) + max(
            attention, default=metal.SCORE_BYTES // 8
        )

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


def runtime_bytes(structure: ModelStructure) -> int:
    return _RUNTIME_BYTES + _BYTES_PER_VOCABULARY_ENTRY * structure.vocabulary


def pool_bytes(structure: ModelStructure) -> int:
    """What MLX may keep of freed buffers between prefills: the room of a prefill's activations,
    and the recurrent state that each step replaces."""
    return _activation_bytes(structure, MLX_CHUNK) + _stock_bytes(structure, structure.paged, 1)[1]


def f16_bytes(structure: ModelStructure, ctx: int) -> int:
    """Of the KV cache with nothing compressed, and nothing allocated ahead."""
    plain = sum(ctx * layer.heads * layer.dim * 2 * 2 for layer in structure.paged.values())
    return plain + _stock_bytes(structure, structure.paged, ctx)[0]


def _activation_bytes(structure: ModelStructure, tokens: int) -> int:
    return tokens * 8 * 4 * structure.widest


def _stock_bytes(
    structure: ModelStructure, paged: dict[int, FullAttention], ctx: int
) -> tuple[int, int]:
    """(keys and values, recurrent state) of the layers that are not paged."""
    sizes = [layer.bytes_at(ctx) for i, layer in enumerate(structure.stock) if i not in paged]
    return sum(kv for kv, _ in sizes), sum(state for _, state in sizes)
