"""MLX's memory against the plan, with its pool of freed buffers unbounded, as it is on Metal.

The models have random weights and few layers, but caches as wide as real ones.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import mlx.core as mx

import anvil_mlx
from anvil_mlx.engine import Request, Text
from anvil_mlx.native.engine import NativeEngine
from anvil_mlx.native.loading import memory_estimate
from tests.support import tiny_models

_WIDE = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
_LONG = {"max_position_embeddings": 2**15}
MODELS = {
    "dense": ("llama", _WIDE | _LONG | {"num_hidden_layers": 4}),
    "sliding window": (
        "gemma4_text",
        _WIDE | _LONG | {"global_head_dim": 128, "sliding_window": 512, "num_kv_shared_layers": 0},
    ),
    "hybrid": (
        "qwen3_5",
        _WIDE | _LONG | {"linear_num_value_heads": 8, "linear_value_head_dim": 128},
    ),
}


class Watch:
    """The most that MLX has held, active and pooled, after any step of `engine`."""

    def __init__(self, folder, slots=1, **options):
        mx.clear_cache()
        self._before, self.most, self.most_pooled = mx.get_active_memory(), 0, 0
        loaded = anvil_mlx.load(folder, kernels="reference", **options)[0].loaded
        loaded.tokenizer.eos_token_ids = ()
        self.engine = NativeEngine(loaded, slots)
        # What the plan sets aside for Python and its libraries is not MLX's to use.
        self.runtime = memory_estimate.runtime_bytes(loaded.structure)

    def answers(self, requests):
        limit, answers = mx.set_cache_limit(4 << 30), []
        try:
            for generation in [self.engine.generate(request) for request in requests]:
                answers.append([])
                for event in generation:
                    answers[-1] += [event.token] if isinstance(event, Text) else []
                    held = mx.get_active_memory() + mx.get_cache_memory() - self._before
                    self.most = max(self.most, held)
                    self.most_pooled = max(self.most_pooled, mx.get_cache_memory())
        finally:
            mx.set_cache_limit(limit)
        return answers


def long_answer(folder, prompt, answer, preset):
    """(the most that was held, what `fit` allows MLX)"""
    watch = Watch(folder, preset=preset)
    tokens = tiny_models.random_tokens(prompt)
    watch.answers([Request(tokens, max_tokens=answer, boundaries=[prompt // 8, prompt - 9])])
    plan = anvil_mlx.fit(folder, ctx=prompt + answer, kernels="reference", preset=preset)
    return watch.most, plan.total_bytes - watch.runtime


def chats(folder, turns, turn_tokens, preset):
    """Six chats on four slots, in the memory that `fit` gives for one of twice their length."""
    options = {"preset": preset, "ctx": turns * (turn_tokens + 8) + 1}
    longer = options | {"ctx": 2 * options["ctx"]}
    memory = anvil_mlx.fit(folder, kernels="reference", **longer).total_bytes
    watch, texts, starts = Watch(folder, 4, memory=memory, **options), [[] for _ in range(6)], []
    for turn in range(turns):
        for chat, text in enumerate(texts):
            text += tiny_models.random_tokens(turn_tokens, 100 * turn + chat)
        starts = [*starts, len(texts[0]) - 4]
        requests = [Request(text[:], max_tokens=8, boundaries=starts) for text in texts]
        for text, answer in zip(texts, watch.answers(requests), strict=True):
            text += answer
    return watch.most, memory - watch.runtime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="recommended")
    preset = parser.parse_args().preset
    logging.disable(logging.WARNING)
    print("| model | a 4,000-token answer, of `fit`'s | chats on four slots, of `--memory`'s |")
    print("| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as home:
        os.environ["ANVIL_HOME"] = home
        for name, (architecture, changes) in MODELS.items():
            folder = tiny_models.write(Path(home, architecture), architecture, **changes)
            runs = long_answer(folder, 1000, 4000, preset), chats(folder, 8, 150, preset)
            cells = (f"{held / 2**20:.1f} of {allowed / 2**20:.1f} MiB" for held, allowed in runs)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
