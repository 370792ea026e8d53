"""mlx-lm's model on MLX, with attention over pages in plain ops or in the Metal kernels."""

import logging
from collections.abc import Iterable
from functools import cache, partial

import mlx.core as mx
import mlx.nn as nn

from ...errors import AnvilError
from ...kernels.interface import MAX_STEP, MLX_CHUNK, Kernels
from ...kernels.reference import BLOCK_PAGES, ReferenceKernels
from ...kv_cache.settings import CacheSettings
from ...memory.budget import wire
from ...metal_kernels import device as metal
from ...metal_kernels import selfcheck
from ...metal_kernels.selfcheck import Variant
from ...turboquant.layout import PAGE
from ..mlx_lm_adapter import checkpoint
from ..mlx_lm_adapter.structure import FullAttention, ModelStructure
from ..mtp.head import MtpHead
from ..runners.mlx_runner import MlxRunner
from .base import Backend

log = logging.getLogger(__name__)

_FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


class MlxBackend(Backend):
    """The reference kernels, on MLX's GPU or on its very slow CPU backend."""

    kernels, chunk = "reference", MLX_CHUNK

    @property
    def can_measure(self) -> bool:
        return self.on_gpu

    @property
    def device_key(self) -> str:
        return str(selfcheck.machine())

    def prepare(self, module: nn.Module, repacked_type: str | None) -> None:
        """A GGUF has float32 norms beside float16 scales, which would make all else float32."""
        if repacked_type:
            for_codes = mx.bfloat16 if self.on_gpu else mx.float32
            checkpoint.cast_floats(module, _FLOATS.get(repacked_type, for_codes))

    def scratch_bytes(self, structure: ModelStructure, settings: CacheSettings, ctx: int) -> int:
        chunk = min(self.chunk, ctx)
        each = (self._attention_bytes(a, settings, chunk, ctx) for a in structure.paged.values())
        return _activation_bytes(structure, chunk) + max(each, default=metal.SCORE_BYTES // 8)

    def start(
        self, model: nn.Module, structure: ModelStructure, bits: int | None, mtp: MtpHead | None
    ) -> MlxRunner:
        if self.options.kernels == "auto" and not self.on_gpu:
            log.warning("Using the reference ops, which are slow. No CPU kernels: %s.", self.reason)
        modules = [model, mtp.module] if mtp else [model]
        for module in modules:
            checkpoint.load_weights(module, bits)
        if self.options.wire:
            wire(*modules)
        return self.runner(model, structure, mtp)

    def runner(
        self, model: nn.Module, structure: ModelStructure, mtp: MtpHead | None = None
    ) -> MlxRunner:
        """For a model whose weights are loaded already."""
        layers = [*structure.paged.values(), *(mtp.attention if mtp else ())]
        # Between prefills, their activations' room is free for MLX's pool of freed buffers. So is
        # that of the recurrent state which each step replaces.
        pool = _activation_bytes(structure, self.chunk) + structure.unpaged_bytes(1)[1]
        kind = mx.default_device().type.name.upper()
        device = "Apple GPU" if self.on_gpu else f"MLX on the {kind}"
        kernels_for = cache(partial(self._kernels_for, layers))
        return MlxRunner(model, structure, kernels_for, mtp, device, self.chunk, pool)

    def _kernels_for(self, layers: list[FullAttention], settings: CacheSettings) -> Kernels:
        return ReferenceKernels()

    def _attention_bytes(
        self, layer: FullAttention, settings: CacheSettings, chunk: int, ctx: int
    ) -> int:
        if not settings.compressed:
            return _score_bytes(layer, chunk, ctx)
        block = min(BLOCK_PAGES * PAGE, ctx)
        return 4 * block * (12 * layer.heads * layer.dim + 4 * layer.query_heads * chunk)


class MetalBackend(MlxBackend):
    kernels, scoring_step = "metal", MAX_STEP  # a longer pass never reaches the decoding kernels

    @property
    def can_measure(self) -> bool:
        return True

    def running(self, kernels: str) -> Backend:
        if kernels == self.kernels:
            return self
        return MlxBackend(self.options, "the Metal kernels failed their self-check", self.on_gpu)

    def check(self, variant: Variant) -> tuple[bool, str]:
        verdict = selfcheck.verdict(variant, refresh=True)
        if verdict.failure:
            return False, verdict.failure
        times = (f"{name} {us:,.0f} µs" for name, us in (verdict.microseconds or {}).items())
        used = "4-magnitude" if verdict.by_magnitude else "full"
        return True, f"error {verdict.error:.1e}; {used} table ({', '.join(times)})"

    def _kernels_for(self, layers: list[FullAttention], settings: CacheSettings) -> Kernels:
        """Metal's, once each variant has passed its self-check."""
        named, by_magnitude = self.options.kernels == self.kernels, False
        for variant in variants(layers, settings) if named or settings.compressed else ():
            verdict = selfcheck.verdict(variant)
            if cause := verdict.failure:
                problem = f"The Metal kernels failed their self-check for {variant}: {cause}"
                if named:
                    raise AnvilError(f"{problem}\nUse --kernels auto, and see `anvil doctor`.")
                log.warning("%s Using the slower reference ops; see `anvil doctor`.", problem)
                return ReferenceKernels()
            by_magnitude |= verdict.by_magnitude
        return metal.MetalKernels(by_magnitude)

    def _attention_bytes(
        self, layer: FullAttention, settings: CacheSettings, chunk: int, ctx: int
    ) -> int:
        scores = 0 if layer.dim in metal.FUSED_HEAD_SIZES else _score_bytes(layer, chunk, ctx)
        if not settings.compressed:
            return scores
        dequantized = 2 * layer.heads * ctx * layer.dim * layer.dtype.size
        return dequantized + min(scores, metal.SCORE_BYTES)


def variants(layers: Iterable[FullAttention], settings: CacheSettings) -> list[Variant]:
    """The different ones that these layers' kernels are compiled for."""
    names = metal.TYPE_NAMES
    found = (
        Variant(settings.page_format(a.dim), a.query_heads // a.heads, names[a.dtype], a.has_sinks)
        for a in layers
    )
    return list(dict.fromkeys(found))


def _activation_bytes(structure: ModelStructure, tokens: int) -> int:
    return tokens * 8 * 4 * structure.widest


def _score_bytes(layer: FullAttention, chunk: int, ctx: int) -> int:
    return metal.SCORE_COPIES * layer.query_heads * chunk * ctx * layer.dtype.size
