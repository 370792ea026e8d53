"""A tiny model on the CPU kernels, beside mlx-lm's own logits."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from anvil_mlx.kv_cache.settings import EXACT
from anvil_mlx.native.mlx_lm_adapter.structure import examine
from anvil_mlx.native.runners.base import Feed
from anvil_mlx.native.runners.cpu_check import TOLERANCE
from anvil_mlx.native.runners.cpu_model import CpuModel
from anvil_mlx.native.runners.cpu_runner import CpuRunner

from .tiny_models import random_tokens

PASSES = 1, 5, 70, 1, 1, 20, 8, 3, 1  # prefills and steps, past the sliding window and a page


def compiled(model, threads=3):
    """Empties `model`."""
    runner = CpuRunner(CpuModel(model, examine(model)), threads)
    assert runner.difference_from(model) < TOLERANCE / 5
    runner.load(None)
    return runner


def logits_in_passes(runner, tokens, cache, passes):
    ends = np.cumsum(passes)
    feeds = (Feed(tokens[end - n : end], cache, n) for n, end in zip(passes, ends, strict=True))
    return np.concatenate([runner.forward([feed])[0] for feed in feeds])


def errors_by_token(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def errors_from_mlx_lm(model, step_by_step=False):
    tokens, cache = random_tokens(sum(PASSES)), make_prompt_cache(model)
    parts = [[token] for token in tokens] if step_by_step else [tokens]
    expected = [np.array(model(mx.array([part]), cache=cache)[0]) for part in parts]
    runner = compiled(model)
    got = logits_in_passes(runner, tokens, runner.new_cache(EXACT), PASSES)
    return errors_by_token(got, np.concatenate(expected))


def agrees(errors):
    """The cache is float16, which now and then makes a router pick another expert."""
    return np.quantile(errors, 0.9) < 0.01 and np.median(errors) < 0.003
