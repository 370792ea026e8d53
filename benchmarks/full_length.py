"""A tiny random model with head size 256, through the real engine to 262,144 tokens."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import anvil_mlx
from anvil_mlx.cpu_compiler.lone_attention import LoneAttention
from anvil_mlx.cpu_kernels.pool import Pool
from anvil_mlx.kernels.interface import exact_shift
from anvil_mlx.memory.budget import peak_memory
from anvil_mlx.turboquant import pages
from anvil_mlx.turboquant.layout import LEADING, PAGE
from tests.support import tiny_models

SHAPE = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
TIMED = 32  # tokens decoded at each depth


def attention_error(layer):
    """For a random query at the last position, against float64 over the dequantized cache."""
    spec, buffers, window = layer.spec, layer.buffers, layer.last_window()
    queries = np.random.default_rng(0).standard_normal((spec.heads, 1, spec.format.dim))
    last = window.start - exact_shift(window.tail_page)
    new_rows = (exact[:, last : last + 1] for exact in buffers.arrays[2:])
    got = LoneAttention(spec, spec.heads, Pool(1))(window, queries, *new_rows)[:, 0]
    packed = window.pages_for(layer.offset - 1)
    tail = slice(
        packed * PAGE - exact_shift(window.tail_page), layer.offset - exact_shift(window.tail_page)
    )

    def rows(layout, words, exact):
        blocks = np.array_split(words[:, :packed], 64, axis=1)
        decoded = np.concatenate(
            [pages.dequantize(layout, b, spec.shaping) for b in blocks], axis=1
        )
        return np.concatenate(
            [exact[:, :LEADING], decoded[:, LEADING:], exact[:, tail]], 1, dtype="f8"
        )

    keys = rows(spec.format.keys, buffers.key_pages, buffers.exact_keys)
    scores = np.einsum("htd,hd->ht", keys, queries[:, 0]) / spec.format.dim**0.5
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    values = rows(spec.format.values, buffers.value_pages, buffers.exact_values)
    expected = np.einsum("ht,htd->hd", weights / weights.sum(axis=1, keepdims=True), values)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def run(folder, options):
    model, tokenizer = anvil_mlx.load(folder, **options)
    tokenizer.eos_token_ids, cache, ctx = (), model.make_cache(), options["ctx"]
    print("| depth | prefill, tok/s | decode, ms | µs for 1,000 tokens of depth |")
    # The last step makes a nearly full cache grow, which is the worst moment for memory.
    for depth in ctx // 16, ctx // 8, ctx // 4, ctx // 2, ctx - ctx // 16, ctx:
        prompt = tiny_models.random_tokens(depth - TIMED - 2 - cache[0].offset, depth)
        parts = anvil_mlx.stream_generate(model, tokenizer, prompt, TIMED + 2, prompt_cache=cache)
        first, moments = next(parts), [time.perf_counter()]
        moments += [time.perf_counter() for _ in islice(parts, TIMED)]
        list(parts)
        step = np.median(np.diff(moments))
        cells = f"{first.prompt_tps:,.0f} | {step * 1e3:.2f} | {step * 1e9 / depth:.1f}"
        print(f"| {depth:,} | {cells} |", flush=True)
    peak, planned = peak_memory(), anvil_mlx.fit(folder, **options).total_bytes
    print(
        f"Peak {peak / 2**20:.0f} MiB, planned {planned / 2**20:.0f} MiB: {peak / planned - 1:+.1%}"
    )
    print(f"Relative error of attention: {attention_error(cache[-1]):.4f}")


def warm_up(folder, options):
    tiny_models.write(folder, "llama", max_position_embeddings=options["ctx"], **SHAPE)
    anvil_mlx.load(folder, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ctx", type=int, default=262144)
    options = {"ctx": parser.parse_args().ctx, "kernels": "cpu", "preset": "recommended"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        for work in warm_up, run:  # each in a new process: compiling has a peak of its own
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(work, folder, options | {"draft": "off"}).result()


if __name__ == "__main__":
    main()
