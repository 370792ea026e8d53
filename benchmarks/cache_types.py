"""Attention on the CPU for each cache type and head size: a decoding step, then a prefill."""

import sys
import timeit

import numpy as np

from anvil_mlx.cache_types import TYPE_BITS
from anvil_mlx.cpu_compiler.lone_attention import LoneAttention
from anvil_mlx.cpu_kernels.pool import Pool
from anvil_mlx.kernels.interface import LayerSpec
from anvil_mlx.kernels.synthetic import random_window
from anvil_mlx.turboquant.layout import PageFormat

HEAD_SIZES = 64, 80, 128, 256
QUERY_HEADS, HEADS = 32, 8
JOBS = {"step": (16384, 1), "prefill": (4096, 32)}  # depth, new tokens


def attention(pool, kind, dim, depth, tokens):
    spec = LayerSpec(PageFormat(kind, kind, dim), HEADS, np.ones((HEADS, dim), np.float32), 0.0)
    attend, window = (
        LoneAttention(spec, QUERY_HEADS, pool),
        random_window(spec, depth, tokens, "f2"),
    )
    rows = np.random.default_rng(0).standard_normal((QUERY_HEADS, tokens, dim), np.float32)
    return lambda: attend(window, rows, rows[:HEADS], rows[:HEADS])


def main(kinds):
    pool = Pool(2)
    for name, job in JOBS.items():
        print(f"| head size, µs a {name} |", " | ".join(kinds), "|")
        for dim in HEAD_SIZES:
            calls = [attention(pool, kind, dim, *job) for kind in kinds]
            rounds = [[timeit.timeit(call, number=5) / 5 for call in calls] for _ in range(9)]
            times = np.median(rounds, axis=0)
            print(f"| {dim} |", " | ".join(f"{t * 1e6:,.0f}" for t in times), "|")


if __name__ == "__main__":
    main(sys.argv[1:] or list(TYPE_BITS))
