"""Decides which kernels run a model."""

import logging
from collections.abc import Iterable
from importlib.util import find_spec

import mlx.core as mx
import mlx.nn as nn

from ...errors import AnvilError, OptionError
from ...kernels.interface import Kernels
from ...kernels.reference import ReferenceKernels
from ...metal_kernels import selfcheck
from ...metal_kernels.device import TYPE_NAMES, MetalKernels
from ...options import ModelOptions
from ..mlx_lm_adapter.structure import FullAttention
from ..runners.base import CacheSettings

log = logging.getLogger(__name__)


def intended_kernels(
    model: nn.Module, options: ModelOptions, nodes: int = 1
) -> tuple[str, str | None]:
    """(cpu, metal or reference, what rules out something faster). Compiles nothing."""
    asked = options.kernels
    if asked in ("metal", "reference"):
        return asked, None
    if asked == "auto" and mx.metal.is_available():
        return "metal", None
    if options.hostfile or nodes > 1:
        obstacle: str | None = "they run on one machine"
    elif find_spec("numba"):
        from ..runners.cpu_weights import why_unsupported

        obstacle = why_unsupported(model)
    else:
        obstacle = "numba is not installed (pip install numba)"
    if obstacle and asked == "cpu":
        raise OptionError(f"The CPU kernels cannot run this model: {obstacle}. Use --kernels auto.")
    return "reference" if obstacle else "cpu", obstacle


def device_name(kernels: str) -> str:
    if kernels != "cpu":
        return str(selfcheck.machine())
    from ...cpu_kernels.target import TARGET

    return TARGET


def variants(layers: Iterable[FullAttention], settings: CacheSettings) -> list[selfcheck.Variant]:
    found = [
        selfcheck.Variant(
            settings.page_format(a.dim), a.query_heads // a.heads, TYPE_NAMES[a.dtype], a.has_sinks
        )
        for a in layers
    ]
    return list(dict.fromkeys(found))


class MlxKernelChoice:
    """The kernels on MLX arrays for each cache setting: Metal's, once they pass their check."""

    def __init__(self, layers: Iterable[FullAttention], asked: str) -> None:
        self._layers, self._asked = list(layers), asked
        self._chosen: dict[CacheSettings, Kernels] = {}

    def __call__(self, settings: CacheSettings) -> Kernels:
        if settings not in self._chosen:
            self._chosen[settings] = self._choose(settings)
        return self._chosen[settings]

    def _choose(self, settings: CacheSettings) -> Kernels:
        named = self._asked == "metal"
        if not (named or (self._asked == "auto" and mx.metal.is_available())):
            return ReferenceKernels()
        used = variants(self._layers, settings) if named or settings.compressed else []
        verdicts = {variant: selfcheck.verdict(variant) for variant in used}
        for variant, verdict in verdicts.items():
            if verdict.failure:
                problem = (
                    f"The Metal kernels failed their self-check for {variant}: {verdict.failure}"
                )
                if named:
                    raise AnvilError(f"{problem}\nUse --kernels auto, and see `anvil doctor`.")
                log.warning("%s Using the slower reference ops; see `anvil doctor`.", problem)
                return ReferenceKernels()
        return MetalKernels(any(verdict.by_magnitude for verdict in verdicts.values()))
