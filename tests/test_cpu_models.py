"""Models compiled for the CPU kernels, against mlx-lm."""

import copy
import logging

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anvil_mlx
from anvil_mlx.cpu_compiler import primitives
from anvil_mlx.cpu_compiler.graph import UnsupportedError
from anvil_mlx.kv_cache.settings import EXACT
from anvil_mlx.native.mlx_lm_adapter.structure import examine
from anvil_mlx.native.runners.base import Feed
from anvil_mlx.native.runners.cpu_model import CpuModel

from .support import guards
from .support.compiled import (
    agrees,
    compiled,
    errors_by_token,
    errors_from_mlx_lm,
    logits_in_passes,
)
from .support.every_architecture import CONFIGS, build
from .support.tiny_models import random_tokens

guarded = guards.guarded

# DeltaNet and experts; windows and shared caches; sinks; MLA, grouped routing and interleaved RoPE;
# Mamba 2 beside attention in one layer; a decay for each channel; layer norm and learnt positions.
VARIED = [
    "qwen3_5_moe",
    "gemma4_text",
    "gpt_oss",
    "glm4_moe_lite",
    "falcon_h1",
    "kimi_linear",
    "gpt2",
]
STATEFUL = "qwen3_5_moe", "gemma4_text", "glm4_moe_lite", "falcon_h1"


@pytest.fixture(scope="module", params=STATEFUL)
def runner(request):
    return compiled(build(request.param))


@pytest.mark.parametrize("name", VARIED)
def test_logits_match_mlx_lm(name):
    assert agrees(errors_from_mlx_lm(build(name)))


def test_a_recurrent_state_of_several_strips(monkeypatch):
    monkeypatch.setitem(CONFIGS["qwen3_5"], "linear_value_head_dim", 128)
    assert agrees(errors_from_mlx_lm(build("qwen3_5")))


@pytest.mark.parametrize(
    ("scheme", "symmetric", "encoding", "tolerance"),
    [
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, False, "m4 64", 0.03),
        ({"bits": 4, "group_size": 32}, True, "s4 64", 0.03),
        ({"bits": 8, "group_size": 32}, True, "s8 64", 0.003),
        ({"bits": 3, "group_size": 64}, False, "q4 64", 0.03),
        ({"bits": 5, "group_size": 32}, False, "q5 32", 0.03),
        ({"bits": 6, "group_size": 64}, False, "q6 32", 0.03),
    ],
)
def test_quantized_experts(scheme, symmetric, encoding, tolerance):
    model, tokens = build("gpt_oss"), random_tokens(110)
    nn.quantize(model, **scheme)
    for module in (m for m in model.modules() if "biases" in m):
        module.scales = module.scales.astype(mx.float16).astype(mx.float32)
        module.biases = module.scales * -(2 ** (scheme["bits"] - 1)) if symmetric else module.biases
    expected, runner = np.array(model(mx.array([tokens]))[0]), compiled(model)
    assert {matrix.encoding.name for matrix in runner._matrices.values()} == {encoding}
    got = logits_in_passes(runner, tokens, runner.new_cache(EXACT), [1, 2, 3, 4, 100])
    assert np.quantile(errors_by_token(got, expected), 0.8) < tolerance


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 7)) | st.just((40, 1)), max_size=14))
def test_rejected_tokens_leave_no_trace(runner, passes):
    """Each pass ends in wrong tokens, which a trim or a snapshot takes back."""
    tokens, cache, at = random_tokens(600), runner.new_cache(EXACT), 0
    for index, (length, wrong) in enumerate(passes):
        kept = max(length - wrong, 1)
        runner.forward([feed := Feed(tokens[at : at + kept] + [1] * (length - kept), cache, 1)])
        if index % 3:
            runner.settle(feed, kept)
        else:
            snapshot = cache.snapshot(back=length - kept)
            runner.forward([Feed([2] * 20, cache, 0)])
            cache.restore(snapshot)
        at += kept
    straight = runner.new_cache(EXACT)
    expected = logits_in_passes(runner, tokens, straight, [1] * at + [2])[-2:]
    (got,) = runner.forward([Feed(tokens[at : at + 2], cache, 2)])
    assert errors_by_token(got, expected).max() < 5e-3


def test_a_batch_and_a_copy_give_what_each_gives_alone(runner):
    prompts = [random_tokens(length, length) for length in (150, 3, 97)]
    alone = [logits_in_passes(runner, p, runner.new_cache(EXACT), [len(p)]) for p in prompts]
    feeds = []
    for prompt, new in zip(prompts, (1, 3, 60), strict=True):
        cache = runner.new_cache(EXACT)
        if prompt[:-new]:
            runner.forward([Feed(prompt[:-new], cache, 0)])
        feeds.append(Feed(prompt[-new:], runner.adopt(copy.deepcopy(cache.for_model)), min(new, 2)))
        runner.forward([Feed([1] * 9, cache, 0)])
    for got, expected in zip(runner.forward(feeds), alone, strict=True):
        assert errors_by_token(got, expected[-len(got) :]).max() < 5e-3


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_text"])
def test_a_trim_that_a_layer_cannot_undo_is_refused(name):
    runner = compiled(build(name))
    runner.forward([Feed(random_tokens(150), cache := runner.new_cache(EXACT), 0)])
    with pytest.raises(anvil_mlx.AnvilError, match="that far"):
        cache.trim(20)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("gemma2", "outside plain attention"), ("mamba", "recurrence"), ("dbrx", "its Python")],
)
def test_what_cannot_be_compiled_is_refused_and_left_whole(name, reason):
    model, tokens = build(name), mx.array([[1, 2, 3]])
    before = model(tokens)
    with pytest.raises(UnsupportedError, match=reason):
        CpuModel(model, examine(model))
    assert mx.array_equal(model(tokens), before)


def test_fit_warns_of_a_model_that_the_kernels_cannot_run(tiny):
    slow, quick = (anvil_mlx.fit(tiny(name)).notes for name in ("gemma2", "gemma4_text"))
    if not mx.metal.is_available():
        assert any("very slow" in note and "outside plain attention" in note for note in slow)
    assert not any("very slow" in note for note in quick)


@pytest.mark.skipif(mx.metal.is_available(), reason="auto takes Metal")
def test_a_miscompiled_model_is_not_trusted(tiny, monkeypatch, caplog):
    """With RoPE turning the wrong way, which the first position cannot show."""
    monkeypatch.setitem(primitives._ELEMENTWISE, "Sin", lambda x: primitives.apply("sin", x * -1))
    folder = tiny(seed=77)
    with caplog.at_level(logging.WARNING):
        assert anvil_mlx.load(folder, preset="off")[0].info.kernels == "reference"
    assert "off mlx-lm's" in caplog.text
    with pytest.raises(anvil_mlx.AnvilError, match="off mlx-lm's"):
        anvil_mlx.load(folder, kernels="cpu")
