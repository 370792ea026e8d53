"""What a decoded token costs the Mac's CPU, as far as it can be counted on any machine.

Both loops run inside an MLX trace, where graphs are built, with the real Metal kernels in them, and
nothing is evaluated. MLX's fused ops, which a CPU would expand, are each one op as on a Mac.
"""

import argparse
import io
import re
import tempfile
import time
from collections import Counter, deque
from itertools import islice
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear

import anvil_mlx
from anvil_mlx.metal_kernels.device import MetalKernels
from tests.support import tiny_models

DEPTH, TOKENS = 300, 64  # a page is sealed on the way. None of this grows with the depth.
VIEWS = {"Broadcast", "Depends", "ExpandDims", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
VIEWS |= {"Flatten", "Unflatten", "StopGradient"}
FUSED = {
    "rms_norm": lambda x, *_, **__: mx.negative(x),
    "rope": lambda x, *_, **__: mx.negative(x),
    "scaled_dot_product_attention": lambda q, k, v, **_: mx.negative(mx.depends(q, [k, v])),
}


def in_trace(work, evaluate=lambda *_: None):
    def trace(unused):
        results.append(work())
        return unused

    results = []
    with (
        mock.patch.multiple(mx, eval=evaluate, async_eval=evaluate),
        mock.patch.multiple(mx.fast, **FUSED),
        mock.patch.object(mx.array, "item", lambda _: ord("a")),
    ):
        mx.export_function(lambda _: None, trace, mx.zeros(1))
    return results[0]


def decoding(library, model, tokenizer, cache):
    prompt = tiny_models.random_tokens(DEPTH)
    parts = library.stream_generate(model, tokenizer, prompt, -1, prompt_cache=cache)
    next(parts)
    return parts


def ops_for_a_token(library, model, tokenizer):
    def graph_ops(part):
        mx.export_to_dot(graph := io.StringIO(), part.logprobs)
        return Counter(re.findall(r'label ="(\w+)"', graph.getvalue()))

    def work():
        parts = list(islice(decoding(library, model, tokenizer, model.make_cache()), 2 * TOKENS))
        return graph_ops(parts[-1]) - graph_ops(parts[-1 - TOKENS])

    return {op: count / TOKENS for op, count in in_trace(work).items()}


def seconds_for_a_token(library, model, tokenizer):
    cache, pauses = model.make_cache(), []

    def drop_graph(*outputs):
        """As evaluating would. A graph that is kept makes every later op slower."""
        started = time.perf_counter()
        for _, leaf in tree_flatten([outputs, [layer.state for layer in cache]]):
            if isinstance(leaf, mx.array):
                leaf[...] = mx.zeros(leaf.shape, leaf.dtype)
        pauses.append(time.perf_counter() - started)

    def work():
        parts, seconds = decoding(library, model, tokenizer, cache), 0.0
        recent = deque(maxlen=3)  # so that a graph is never freed while the clock runs
        pauses.clear()
        for _ in range(TOKENS):
            started = time.perf_counter()
            part = next(parts)
            seconds += time.perf_counter() - started
            recent.append(part)
        return (seconds - sum(pauses)) / TOKENS

    return in_trace(work, drop_graph)


def contenders(name):
    options = {"kernels": "reference", "preset": "recommended", "draft": "off"}
    ours, tokenizer = anvil_mlx.load(name, **options)
    for module in ours.loaded.runner.model.modules():
        if isinstance(module, SwitchLinear):
            module.__class__ = SwitchLinear  # without the casts that only a CPU needs
    ours.loaded.runner._kernels_for = lambda _: MetalKernels(by_magnitude=False)
    theirs = mlx_lm.load(str(ours.loaded.files.path))
    return {"Anvil": (anvil_mlx, ours, tokenizer), "mlx-lm": (mlx_lm, *theirs)}


def report(name, both):
    rounds = [[seconds_for_a_token(*setup) for setup in both.values()] for _ in range(9)]
    seconds = dict(zip(both, np.median(rounds, axis=0), strict=True))
    ops = {runner: ops_for_a_token(*setup) for runner, setup in both.items()}
    launches = {runner: sum(ops[runner][op] for op in ops[runner].keys() - VIEWS) for runner in ops}
    for runner in both:
        ratio, extra = seconds[runner] / seconds["mlx-lm"], launches[runner] - launches["mlx-lm"]
        print(
            f"| {name} | {runner} | {seconds[runner] * 1e6:,.0f} ({ratio:.2f}×) "
            f"| {sum(ops[runner].values()):,.0f} | {launches[runner]:,.0f} "
            f"| {extra / len(both['Anvil'][1].loaded.structure.paged):.2f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    print("| model | runner | Python, µs | ops | launches | more launches for each cached layer |")
    with tempfile.TemporaryDirectory() as folder:
        hybrid = {"num_hidden_layers": 40, "full_attention_interval": 4, "dtype": "bfloat16"}
        hybrid = tiny_models.write(Path(folder, "qwen3_5_moe"), "qwen3_5_moe", **hybrid)
        for name in args.model, hybrid:
            report(Path(name).name, contenders(name))


if __name__ == "__main__":
    main()
