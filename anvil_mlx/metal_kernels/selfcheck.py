"""Compares a kernel variant with the reference on this very machine, before it is first used.

Apple's compiler builds the kernels at run time, and differs from one macOS to the next. A verdict
is therefore kept for one chip, OS, MLX version and kernel source.
"""

import platform
import re
import time
from dataclasses import asdict, dataclass

import mlx.core as mx
import numpy as np

from ..derived import entries
from ..derived.keys import key, source_key
from ..kernels.interface import MAX_STEP, SPARSE_V_BUDGET, LayerSpec, Window
from ..kernels.reference import ReferenceKernels
from ..kernels.synthetic import random_window
from ..turboquant import pages
from ..turboquant.layout import PAGE, TAIL, PageFormat, PageLayout
from ..turboquant.shaping import Shaping
from .device import MetalKernels

_SOURCES = "metal_kernels", "turboquant", "kernels"
_TOLERANCE = 0.02  # bfloat16 rounds by 0.003; a wrong code or a lost page is far more
_CHECKED_TOKENS = 10 * PAGE + TAIL + 2  # several splits, and a step that crosses into a new page
_TIMED_TOKENS = 16384
_TIMED_LAYERS = 16
_CLEARLY_FASTER = 0.95


@dataclass(frozen=True)
class Variant:
    """All that the kernels of one kind of layer are compiled for."""

    format: PageFormat
    group: int  # query heads for each KV head
    dtype: str
    has_sinks: bool = False

    def __str__(self) -> str:
        f = self.format
        extras = (", QJL" if f.qjl else "") + (", sinks" if self.has_sinks else "")
        return f"{f.type_k}/{f.type_v}, head size {f.dim}, group {self.group}, {self.dtype}{extras}"


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    error: float | None = None  # the largest relative one
    by_magnitude: bool = False
    microseconds: dict[str, float] | None = None  # of each table look-up


def machine() -> dict[str, str]:
    return {
        "chip": str(mx.device_info().get("device_name", platform.machine())),
        "os": platform.platform(),
        "mlx": mx.__version__,  # type: ignore[attr-defined]  # not in MLX's stubs
        "kernel_source": source_key(*_SOURCES),
    }


def prefers_magnitudes(chip: str) -> bool:
    """Published figures have the 4-magnitude look-up ahead on M1 to M4, and level on M5."""
    return re.search(r"\bM[1-4]\b", chip) is not None


def verdict(variant: Variant, refresh: bool = False) -> Verdict:
    """Only a comparison that ran is kept. An error may pass, as when the GPU is out of memory."""
    path = entries.Kind.SELF_CHECKS.path(key(machine(), variant))
    if not refresh and (entry := entries.find(path)):
        return Verdict(**entry.notes)
    try:
        result = _check(variant)
    except (RuntimeError, ValueError) as error:  # Metal compiles, and so fails, at evaluation
        entries.drop(path)
        lines = str(error).splitlines() or [type(error).__name__]
        return Verdict(next((line for line in lines if "error" in line), lines[0]).strip()[:300])
    entries.write(path, entries.Label("any", f"the self-check of {variant}"), asdict(result))
    return result


def _check(variant: Variant) -> Verdict:
    errors = _errors(variant)
    for what, error in errors.items():
        if not error < _TOLERANCE:
            return Verdict(f"{what} is off by {error:.1%}")
    times = _time_look_ups(variant)
    by_magnitude = prefers_magnitudes(machine()["chip"])
    if times[not by_magnitude] < _CLEARLY_FASTER * times[by_magnitude]:
        by_magnitude = not by_magnitude
    microseconds = {"full": times[False] * 1e6, "4-magnitude": times[True] * 1e6}
    return Verdict(None, max(errors.values()), by_magnitude, microseconds)


def _inputs(
    variant: Variant, tokens: int, length: int
) -> tuple[Window, mx.array, float, mx.array | None]:
    random = np.random.default_rng(length)
    dtype, dim = getattr(mx, variant.dtype), variant.format.dim
    balance = mx.array(random.uniform(0.5, 2, (2, dim)).astype(np.float32))
    spec = LayerSpec(variant.format, 2, balance, SPARSE_V_BUDGET, random.lognormal(size=(2, dim)))
    exact_type = mx.bfloat16 if dtype == mx.bfloat16 else mx.float16
    window = random_window(spec, tokens, length, exact_type)
    queries = mx.array(random.normal(size=(1, 2 * variant.group, length, dim))).astype(dtype)
    sinks = mx.array(random.normal(5, 1, 2 * variant.group)).astype(dtype)
    return window, queries, dim**-0.5, sinks if variant.has_sinks else None


def _errors(variant: Variant) -> dict[str, float]:
    """Of both look-ups, since all of a model's variants run with the same one."""
    errors, kernels, by_magnitude = {}, MetalKernels(False), MetalKernels(True)
    for what, length in ("decoding", 1), ("verifying", MAX_STEP), ("prefill", 3 * MAX_STEP):
        inputs = _inputs(variant, _CHECKED_TOKENS, length)
        expected = ReferenceKernels().attend(*inputs)
        errors[what] = _relative_error(kernels.attend(*inputs), expected)
        if length <= MAX_STEP:
            errors[f"{what} by magnitude"] = _relative_error(by_magnitude.attend(*inputs), expected)

    spec, rows = inputs[0].spec, inputs[0].buffers.exact_keys[:, :PAGE]
    for side, layout in ("keys", spec.format.keys), ("values", spec.format.values):
        errors[f"encoding {side}"] = _extra_loss(kernels, spec, layout, mx.array(rows))
    return errors


def _extra_loss(
    kernels: MetalKernels, spec: LayerSpec, layout: PageLayout, rows: mx.array
) -> float:
    """Over the reference's. Codes cannot be compared: one tie changes all that follow it."""
    shaping, exact = Shaping(*map(np.array, spec.shaping)), np.array(rows.astype(mx.float32))
    key_weight = np.array(spec.balance) * np.sqrt(np.array(spec.emphasis))
    weight = key_weight[:, None] if layout.has_mean else 1
    ours, reference = (
        np.linalg.norm((pages.dequantize(layout, np.array(words), shaping) - exact) * weight)
        for words in (
            kernels.encode(layout, rows, 0, spec.shaping),
            pages.encode(layout, exact, 0, shaping),
        )
    )
    return float(abs(ours - reference) / max(float(reference), 1e-3))


def _relative_error(got: mx.array, expected: mx.array) -> float:
    ours, reference = (np.array(x.astype(mx.float32)) for x in (got, expected))
    return float(np.linalg.norm(ours - reference) / np.linalg.norm(reference))


def _time_look_ups(variant: Variant) -> dict[bool, float]:
    """Seconds for a decoding step. With no real GPU, only a small case is timed."""
    tokens, layers = (
        (_TIMED_TOKENS, _TIMED_LAYERS) if mx.metal.is_available() else (_CHECKED_TOKENS, 1)
    )
    inputs = _inputs(variant, tokens, 1)
    contenders = {by_magnitude: MetalKernels(by_magnitude) for by_magnitude in (False, True)}
    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(4):  # the first round compiles
        for by_magnitude, kernels in contenders.items():
            started = time.perf_counter()
            mx.eval([kernels.attend(*inputs) for _ in range(layers)])
            times[by_magnitude].append((time.perf_counter() - started) / layers)
    return {by_magnitude: min(seconds) for by_magnitude, seconds in times.items()}
