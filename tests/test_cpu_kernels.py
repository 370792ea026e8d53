"""The CPU kernels against stock mlx-lm, for each kind of weights, thread count and CPU."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import mlx_lm
import pytest

import anvil_mlx
from anvil_mlx.cpu_kernels.target import TARGET
from anvil_mlx.native.runners.base import Feed

from .support import guards
from .support.oracles import feed, relative_error
from .support.tiny_models import random_tokens

guarded = guards.guarded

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
    chosen += " or (test_logits and qwen3_5_moe) or (test_quantized and (m4 or q5))"
    files = sorted(map(str, Path(__file__).parent.glob("test_cpu_*.py")))
    script = f"{check}; import pytest; raise SystemExit(pytest.main())"
    command = [sys.executable, "-c", script, "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "9 passed" in result.stdout, result.stdout + result.stderr
