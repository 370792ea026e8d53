"""The CPU kernels against float64 and stock mlx-lm, with guard bytes round every buffer."""

import os
import subprocess
import sys
import threading

import mlx_lm
import numpy as np
import pytest

import anvil_mlx
from anvil_mlx.cpu_kernels import attention_steps, decoder, weights
from anvil_mlx.cpu_kernels.pool import Pool
from anvil_mlx.cpu_kernels.target import TARGET, UNSIGNED_MAX
from anvil_mlx.kernels.interface import Buffers
from anvil_mlx.kv_cache.paged import PagedCache
from anvil_mlx.native.runners.base import Feed
from anvil_mlx.turboquant import pages

from .support import oracles
from .support.oracles import dequantized_pages, feed, random_rows, random_spec, relative_error
from .support.tiny_models import random_tokens

GUARD = 4096


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """Buffers and their guards start as NaNs, so a stray read shows as surely as a stray write."""
    made = []

    def allocate(shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        made.append(np.full(size + 2 * GUARD, 0xFF, np.uint8))
        return made[-1][GUARD:-GUARD].view(dtype).reshape(shape)

    for module in attention_steps, decoder, weights:
        monkeypatch.setattr(module, "allocate", allocate)
    yield allocate
    assert all((raw[:GUARD] == 0xFF).all() and (raw[-GUARD:] == 0xFF).all() for raw in made)


@pytest.fixture(scope="module")
def pool():
    return Pool(3)


def attend_in_steps(spec, query_rows, rows, steps, pool, allocate):
    cache, outputs = PagedCache(spec, np.float16), []
    attend = attention_steps.LoneAttention(spec, len(query_rows), pool)
    for count in steps:
        window = cache.open(count)
        cache.buffers = Buffers(*(allocate(a.shape, a.dtype) for a in window.buffers.arrays))
        for new, old in zip(cache.buffers.arrays, window.buffers.arrays, strict=True):
            new[:] = old
        at = slice(window.start, window.start + count)
        window = window._replace(buffers=cache.buffers)
        outputs.append(attend(window, query_rows[:, at], rows[0][:, at], rows[1][:, at]))
        cache.close(window)
    return cache, np.concatenate(outputs, axis=1)


@pytest.mark.parametrize(
    ("type_k", "type_v", "dim", "group", "qjl", "tolerance"),
    [
        ("turbo4", "turbo3", 64, 3, False, 0.02),
        ("turbo3", "turbo2", 128, 4, False, 0.02),
        ("turbo2", "turbo4", 80, 1, False, 0.02),
        ("turbo5", "turbo5", 96, 2, False, 0.02),
        ("turbo3", "turbo6", 32, 7, True, 0.02),
        ("q8_0", "turbo3", 256, 2, False, 0.02),
        ("turbo6", "turbo8", 192, 1, False, 1e-4),
        ("turbo8", "f16", 48, 1, False, 1e-4),
        ("f16", "q8_0", 512, 1, False, 1e-4),
    ],
)
def test_attention_and_encoding(type_k, type_v, dim, group, qjl, tolerance, pool, guarded):
    if tolerance > 1e-3 and UNSIGNED_MAX == 127:  # in simulation, a bit less is 1.6 times the noise
        tolerance *= 1.6
    steps = [1, 2, 3, 87, 1, 1, 1, 192, 60, 8, 192, 57, 8, 1]
    spec, length = random_spec(type_k, type_v, dim, qjl=qjl), sum(steps)
    rows = random_rows(2, length, dim, 1, centre=0.5), random_rows(2, length, dim, 2)
    queries = random_rows(2 * group, length, dim, 3)
    cache, got = attend_in_steps(spec, queries, rows, steps, pool, guarded)

    expected = oracles.attention(queries, rows, dequantized_pages(cache), 0, dim**-0.5)
    assert relative_error(got[:, :95], expected[:, :95]) < 1e-4
    assert max(relative_error(got[:, t], expected[:, t]) for t in range(length)) < tolerance
    layouts = spec.format.keys, spec.format.values
    for layout, side, words in zip(layouts, rows, cache.buffers.arrays, strict=False):
        assert (pages.encode(layout, side[:, :576], 0, spec.shaping) != words[:, :9]).mean() < 0.01


@pytest.mark.parametrize(("sink_share", "skips"), [(0.9, False), (0.9999, True)])
def test_sparse_v_drops_at_most_its_budget(sink_share, skips, pool, guarded):
    """A strong sink over many tokens of tiny weight, whose values all point one way."""
    length, dim = 40 * 192 + 1, 64
    keys, values = np.zeros((2, 1, length, dim), np.float32)
    keys[0, 0, 0] = np.log(length * sink_share / (1 - sink_share))
    values[0, 4:, 1] = 1
    queries = np.zeros((1, length, dim), np.float32)
    queries[..., 0] = dim**0.5
    outputs = [
        attend_in_steps(spec, queries, (keys, values), [192] * 40 + [1], pool, guarded)[1][0, -1, 1]
        for spec in (random_spec("turbo4", "turbo3", dim, 1, skip_budget=b) for b in (0, 0.01))
    ]
    assert outputs[0] == pytest.approx(1 - sink_share, 0.02)
    assert (outputs[1] < 0.1 * outputs[0]) if skips else (outputs[1] == outputs[0])


def test_extreme_rows_give_no_nan(pool, guarded):
    rows = np.zeros((2, 1, 192, 64), np.float32)
    rows[:, :, 10:20], rows[:, :, 70:80], rows[:, :, 80:90] = 1e9, 1.0, -6e4
    spec = random_spec("turbo4", "turbo3", 64, 1, skip_budget=0.01)
    _, out = attend_in_steps(spec, random_rows(1, 192, 64), rows, [192], pool, guarded)
    assert np.isfinite(out).all()


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("architecture", "changes", "weights_option", "tolerance"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3}, None, 1e-3),
        ("mistral", {"dtype": "float16", "intermediate_size": 96}, None, 2e-3),
        ("qwen2", {"dtype": "bfloat16", "rope_scaling": YARN}, None, 2e-3),
        ("qwen3", {"quantization": {"bits": 8, "group_size": 64}}, None, 3e-3),
        ("qwen2", {"quantization": {"bits": 8, "group_size": 128}}, None, 3e-3),
        ("qwen3", {"quantization": {"bits": 4, "group_size": 32}}, None, 0.03),
        ("qwen3", {"dtype": "bfloat16", "intermediate_size": 96}, "q8", 0.03),
        ("llama", {"dtype": "bfloat16"}, "q4", 0.3),
    ],
)
def test_decoder_matches_mlx_lm(architecture, changes, weights_option, tolerance, tiny):
    import mlx.core as mx

    folder, tokens = tiny(architecture, **changes), random_tokens(600)
    stock, _ = mlx_lm.load(str(folder))
    stock.set_dtype(mx.float32)
    expected = feed(stock, tokens, None, [600])
    model, _ = anvil_mlx.load(
        folder, kernels="cpu", preset="off", weights=weights_option, threads=3
    )
    got = feed(model, tokens, model.make_cache(), [1, 5, 200, 17, 300, 1])
    assert relative_error(got, expected) < tolerance


def test_sequences_in_one_pass_do_not_disturb_each_other(tiny):
    model, _ = anvil_mlx.load(tiny(), kernels="cpu")
    prompts = [random_tokens(length, length) for length in (400, 3, 96, 170)]
    alone = [feed(model, prompt, model.make_cache(), [400]) for prompt in prompts]
    feeds = []
    for prompt, new in zip(prompts, (1, 3, 2, 150), strict=True):
        feeds.append(
            Feed(prompt[-new:], model.loaded.runner.adopt(model.make_cache()), min(new, 2))
        )
        if prompt[:-new]:
            feed(model, prompt[:-new], feeds[-1].cache.for_model, [400])
    for got, expected in zip(model.loaded.runner.forward(feeds), alone, strict=True):
        assert relative_error(got, expected[-len(got) :]) < 1e-3


def test_a_foreign_or_uneven_cache_is_refused(tiny):
    (model, _), (other, _) = (anvil_mlx.load(tiny(), kernels="cpu") for _ in range(2))
    uneven = model.make_cache()
    feed(model, [1, 2], uneven, [2])
    uneven[0].trim(1)
    for cache in other.make_cache(), uneven, model.make_cache()[:1]:
        with pytest.raises(anvil_mlx.AnvilError, match="does not belong"):
            feed(model, [1], cache, [1])


def test_many_threads_agree_with_one_and_end_with_their_model(tiny):
    import gc

    gc.collect()
    before, tokens = threading.active_count(), random_tokens(300)
    models = [anvil_mlx.load(tiny(), kernels="cpu", threads=n, preset="off")[0] for n in (1, 16)]
    one, many = (feed(model, tokens, model.make_cache(), [250, 1]) for model in models)
    assert relative_error(many, one) < 1e-3
    assert threading.active_count() == before + 15
    del models
    gc.collect()
    assert threading.active_count() == before


OLDER_CPUS = {"avx2": ("haswell", "+avx,+avx2,+fma,+f16c"), "generic": ("x86-64", "+sse2")}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize("target", [target for target in OLDER_CPUS if target != TARGET])
def test_older_cpus(target):
    """The tests above have covered this machine's own target."""
    cpu, features = OLDER_CPUS[target]
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    check = f"from anvil_mlx.cpu_kernels.target import TARGET; assert TARGET == {target!r}"
    chosen = "turbo4-turbo3 or turbo3-turbo6 or turbo8-f16 or mistral or changes3 or changes5"
    script = f"{check}; import pytest; pytest.console_main()"
    command = [sys.executable, "-c", script, "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "6 passed" in result.stdout, result.stdout + result.stderr
