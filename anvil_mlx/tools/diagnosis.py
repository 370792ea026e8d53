"""What `anvil doctor` finds: the machine, the kernels that would run, and their self-check."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import psutil

from .. import routing
from ..cache_types import PRESETS
from ..errors import AnvilError
from ..fallback import builds, devices
from ..memory.budget import memory_budget
from ..options import ModelOptions
from ..store.files import ModelFiles
from ..store.gguf_model import GgufModel
from ..units import format_bytes

_PACKAGES = "anvil-mlx", "mlx", "mlx-lm", "numba", "numpy", "transformers", "llama-cpp-python"
# (head size, query heads for each KV head, sinks): the shapes of Llama, Qwen3.5 and gpt-oss.
_COMMON_LAYERS = (128, 4, False), (256, 8, False), (64, 8, True)


@dataclass(frozen=True)
class Check:
    kernels: str
    variant: str
    passed: bool
    detail: str


def diagnose(options: ModelOptions, files: ModelFiles | None = None) -> dict[str, Any]:
    """With `files`, the checks are of that model's variants. It holds no private data."""
    report: dict[str, Any] = {
        "os": platform.platform(),
        "chip": platform.machine(),
        "cores": psutil.cpu_count(logical=False),
        "memory": format_bytes(psutil.virtual_memory().total),
        "budget": str(memory_budget(options.memory)),
        "python": platform.python_version(),
        "packages": package_versions(),
    }
    try:
        route = routing.choose(files, options)
    except AnvilError:
        if files:
            raise
        route = routing.Route("llama.cpp", "asked for" if find_spec("mlx_lm") else routing.NO_MLX)
    build = route.build or builds.find(options.llama_server)
    report["gpus"] = (
        ", ".join(f"{d.name} ({d.backend})" for d in devices.detect())
        or "no CUDA, HIP or Vulkan one"
    )
    report["llama.cpp"] = (
        f"{build.name} ({build.backend})" if build else f"none. {builds.how_to_get_one()}"
    )
    report |= {
        "engine": route.engine,
        "route": " ".join(filter(None, [route.reason + ".", route.advice])),
    }
    if route.engine != "native":
        return report | {"kernels": build and build.backend, "checks": []}
    return report | _diagnose_native(options, files)


def package_versions() -> dict[str, str]:
    return {name: found for name in _PACKAGES if (found := _version(name))}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _diagnose_native(options: ModelOptions, files: ModelFiles | None) -> dict[str, Any]:
    import mlx.core as mx

    from ..metal_kernels import selfcheck
    from ..native.backends import kernel_choice
    from ..native.loading.load_plan import LoadPlan, cache_settings
    from ..native.mlx_lm_adapter import checkpoint
    from ..native.runners.base import CacheSettings

    has_metal, obstacle = mx.metal.is_available(), None
    if files:
        is_gguf = isinstance(files, GgufModel)
        outline = (
            checkpoint.model_from_config(files)
            if is_gguf
            else checkpoint.lazy_model(files, options)
        )
        load_plan = LoadPlan(files, outline, options)
        kernels, obstacle = load_plan.kernels, load_plan.obstacle
        variants = kernel_choice.variants(
            load_plan.attention, cache_settings(load_plan.structure, options)
        )
    else:
        default = "metal" if has_metal else "cpu" if find_spec("numba") else "reference"
        kernels = default if options.kernels == "auto" else options.kernels
        settings = CacheSettings(*options.explicit_types or PRESETS["recommended"], options.qjl)
        variants = [
            selfcheck.Variant(settings.page_format(dim), group, "bfloat16", sinks)
            for dim, group, sinks in _COMMON_LAYERS
        ]
    checker = {"metal": _check_metal, "cpu": _check_cpu}.get(kernels)
    checks = [checker(variant) for variant in variants] if checker else []
    if options.kernels != "auto":
        reason = "asked for"
    elif kernels == "metal" and not all(check.passed for check in checks):
        kernels, reason = "reference", "the Metal kernels failed their self-check"
    else:
        reason = "an Apple GPU is present" if has_metal else obstacle or "there is no Apple GPU"
    machine = selfcheck.machine()
    return {
        "chip": machine["chip"],
        "kernel_source": machine["kernel_source"],
        "kernels": kernels,
        "reason": reason,
        "checks": list(map(asdict, checks)),
    }


def _check_metal(variant: Any) -> Check:
    from ..metal_kernels import selfcheck

    verdict = selfcheck.verdict(variant, refresh=True)
    if verdict.failure:
        return Check("metal", str(variant), False, verdict.failure)
    times = ", ".join(f"{name} {us:,.0f} µs" for name, us in (verdict.microseconds or {}).items())
    used = "4-magnitude" if verdict.by_magnitude else "full"
    return Check("metal", str(variant), True, f"error {verdict.error:.1e}; {used} table ({times})")


def _check_cpu(variant: Any) -> Check:
    if not find_spec("numba"):
        raise AnvilError("The CPU kernels need numba: pip install numba.")
    import mlx.core as mx
    import numpy as np

    from ..cpu_kernels.attention_steps import LoneAttention
    from ..cpu_kernels.pool import Pool
    from ..cpu_kernels.target import TARGET
    from ..kernels.interface import Buffers, LayerSpec
    from ..kernels.reference import ReferenceKernels
    from ..kernels.synthetic import random_window

    dim, heads = variant.format.dim, 2 * variant.group
    spec = LayerSpec(variant.format, 2, np.ones((2, dim), np.float32))
    window = random_window(spec, 700, 4, np.float16)
    rows = np.random.default_rng(0).standard_normal((heads + 4, 4, dim), np.float32)
    got = LoneAttention(spec, heads, Pool(2))(window, rows[:heads], rows[-4:-2], rows[-2:])
    on_mlx = window._replace(
        spec=LayerSpec(variant.format, 2, mx.array(spec.balance)),
        buffers=Buffers(*map(mx.array, window.buffers.arrays)),
    )
    expected = np.array(
        ReferenceKernels().attend(on_mlx, mx.array(rows[None, :heads]), dim**-0.5, None)
    )
    error = float(np.linalg.norm(got - expected[0]) / np.linalg.norm(expected))
    name = (
        f"{variant.format.type_k}/{variant.format.type_v}, head size {dim}, group {variant.group}"
    )
    return Check("cpu", name, error < 0.03, f"error {error:.1e}; {TARGET}")
