"""Anvil's own CPU kernels. They are imported late, since numba is slow to import or absent."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...kernels.interface import CPU_CHUNK, Buffers, LayerSpec
from ...kernels.reference import ReferenceKernels
from ...kernels.synthetic import random_window
from ...kv_cache.settings import CacheSettings
from ...memory.budget import usable_cores
from ...metal_kernels.selfcheck import Variant
from ..mlx_lm_adapter.structure import ModelStructure
from ..mtp.head import MtpHead
from ..runners.base import Runner
from .base import Backend

_NUMBA_BYTES = 95 * 2**20


class CpuBackend(Backend):
    kernels, chunk, always_pages = "cpu", CPU_CHUNK, True

    @staticmethod
    def why_unsupported(model: nn.Module) -> str | None:
        from ..runners.cpu_weights import why_unsupported

        return why_unsupported(model)

    @property
    def device_key(self) -> str:
        from ...cpu_kernels.target import TARGET

        return TARGET

    def weight_bytes(self, model: nn.Module, bits: int | None) -> int:
        from ..runners.cpu_weights import widening_bytes

        return super().weight_bytes(model, bits) + widening_bytes(model)

    def scratch_bytes(self, structure: ModelStructure, settings: CacheSettings, ctx: int) -> int:
        """Activations, and a chunk's exact keys and values in every layer."""
        rows = sum(layer.heads * layer.dim for layer in structure.paged.values()) * 2 * 2
        return _NUMBA_BYTES + self.chunk * (4 * 4 * structure.widest + rows)

    def start(
        self, model: nn.Module, structure: ModelStructure, bits: int | None, mtp: MtpHead | None
    ) -> Runner:
        from ..runners.cpu_runner import CpuRunner

        return CpuRunner(model, self.options.threads or usable_cores(), bits)

    def check(self, variant: Variant) -> tuple[bool, str]:
        from ...cpu_kernels.attention_steps import LoneAttention
        from ...cpu_kernels.pool import Pool

        dim, heads = variant.format.dim, 2 * variant.group
        spec = LayerSpec(variant.format, 2, np.ones((2, dim), np.float32))
        window = random_window(spec, 700, 4, np.float16)
        rows = np.random.default_rng(0).standard_normal((heads + 4, 4, dim), np.float32)
        got = LoneAttention(spec, heads, Pool(2))(window, rows[:heads], rows[-4:-2], rows[-2:])
        on_mlx = window._replace(
            spec=LayerSpec(variant.format, 2, mx.array(spec.balance)),
            buffers=Buffers(*map(mx.array, window.buffers.arrays)),
        )
        queries = mx.array(rows[None, :heads])
        expected = np.array(ReferenceKernels().attend(on_mlx, queries, dim**-0.5, None))[0]
        error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
        return error < 0.03, f"error {error:.1e}; {self.device_key}"
