"""One decoding step of attention on the CPU, for each cache type and head size."""

import timeit

import numpy as np

from anvil_mlx.cache_types import TYPE_BITS
from anvil_mlx.cpu_compiler.lone_attention import LoneAttention
from anvil_mlx.cpu_kernels.pool import Pool
from anvil_mlx.kernels.interface import LayerSpec
from anvil_mlx.kernels.synthetic import random_window
from anvil_mlx.turboquant.layout import PageFormat

HEAD_SIZES = 64, 80, 128, 256
QUERY_HEADS, HEADS, DEPTH = 32, 8, 16384


def step(pool, kind, dim):
    spec = LayerSpec(PageFormat(kind, kind, dim), HEADS, np.ones((HEADS, dim), np.float32), 0.0)
    attend, window = LoneAttention(spec, QUERY_HEADS, pool), random_window(spec, DEPTH, 1, "f2")
    rows = np.random.default_rng(0).standard_normal((QUERY_HEADS, 1, dim), np.float32)
    return lambda: attend(window, rows, rows[:HEADS], rows[:HEADS])


def main():
    pool = Pool(2)
    print("| head size, µs |", " | ".join(TYPE_BITS), "|")
    for dim in HEAD_SIZES:
        steps = [step(pool, kind, dim) for kind in TYPE_BITS]
        rounds = [[timeit.timeit(one, number=5) / 5 for one in steps] for _ in range(9)]
        print(f"| {dim} |", " | ".join(f"{t * 1e6:,.0f}" for t in np.median(rounds, axis=0)), "|")


if __name__ == "__main__":
    main()
