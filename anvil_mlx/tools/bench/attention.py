"""Times one layer's attention alone, on a made-up cache with a strong sink."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from ...cache_types import PRESETS
from ...errors import OptionError
from ...kernels.interface import SPARSE_V_BUDGET, LayerSpec
from ...kernels.synthetic import random_window
from ...memory.budget import usable_cores
from ...metal_kernels.device import MetalKernels
from ...native.backends import choose_backend
from ...options import ModelOptions
from ...turboquant.layout import PageFormat
from .results import Timing

QUERY_HEADS, HEADS, DIM = 32, 8, 128
SETUP = f"{QUERY_HEADS} query heads on {HEADS} of size {DIM}, with a strong sink"
_SINK = 12.0  # on every channel: with the queries below, a score of about 27
_QUERIES = np.random.default_rng(0).normal(0.2, 1, (QUERY_HEADS, 1, DIM)).astype(np.float32)
_CALLS = 8

Calls = Iterator[tuple[str, Callable[[], object]]]


def time_attention(options: ModelOptions, depths: Sequence[int], repeats: int) -> Iterator[Timing]:
    kernels = choose_backend(options, None).kernels
    timed: dict[str, Callable[[PageFormat, int], Calls]] = {
        "metal": _metal,
        "cpu": partial(_cpu, options.threads or usable_cores()),
    }
    if not (calls := timed.get(kernels)):
        raise OptionError("--kernels-only times the metal or the cpu kernels.")
    page_format = PageFormat(*options.explicit_types or PRESETS["recommended"], DIM, options.qjl)
    for depth in sorted(depths):
        for setting, call in calls(page_format, depth):
            timing = Timing(kernels, setting, depth)
            call()
            for _ in range(repeats):
                started = time.perf_counter()
                call()
                timing.decode_tps.append(_CALLS / (time.perf_counter() - started))
            yield timing


def _settings(page_format: PageFormat) -> list[tuple[str, PageFormat, float]]:
    name = f"{page_format.type_k}/{page_format.type_v}, Sparse V"
    return [(f"{name} on", page_format, SPARSE_V_BUDGET), (f"{name} off", page_format, 0.0)]


def _cpu(threads: int, page_format: PageFormat, depth: int) -> Calls:
    """Its table is one register, so it has only one look-up."""
    from ...cpu_compiler.lone_attention import LoneAttention
    from ...cpu_kernels.pool import Pool

    pool, row = Pool(threads), np.zeros((HEADS, 1, DIM), np.float32)
    for name, own, budget in [*_settings(page_format), ("f16", PageFormat("f16", "f16", DIM), 0.0)]:
        spec = LayerSpec(own, HEADS, np.ones((HEADS, DIM), np.float32), budget)
        window = random_window(spec, depth, 1, np.float16, _SINK)
        attend = partial(LoneAttention(spec, QUERY_HEADS, pool), window, _QUERIES, row, row)
        yield name, partial(_repeated, attend, list)


def _metal(page_format: PageFormat, depth: int) -> Calls:
    queries = mx.array(_QUERIES[None]).astype(mx.float16)
    for name, own, budget in _settings(page_format):
        spec = LayerSpec(own, HEADS, mx.ones((HEADS, DIM)), budget)
        window = random_window(spec, depth, 1, mx.float16, _SINK)
        for table, by_magnitude in ("full table", False), ("4-magnitude", True):
            attend = partial(MetalKernels(by_magnitude).attend, window, queries, DIM**-0.5, None)
            yield f"{name}, {table}", partial(_repeated, attend, mx.eval)
    keys, values = (mx.random.normal((1, HEADS, depth, DIM), mx.float16) for _ in range(2))
    attend = partial(mx.fast.scaled_dot_product_attention, queries, keys, values, scale=DIM**-0.5)
    yield "MLX's own, f16", partial(_repeated, attend, mx.eval)


def _repeated(attend: Callable[[], object], finish: Callable[[list], object]) -> None:
    finish([attend() for _ in range(_CALLS)])
