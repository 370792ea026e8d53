"""mlx-lm's architectures on Anvil's cache."""

import logging

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models import base, llama
from mlx_lm.models.cache import KVCache, make_prompt_cache

import anvil_mlx
from anvil_mlx.kernels.reference import ReferenceKernels
from anvil_mlx.kv_cache.paged import PagedCache
from anvil_mlx.kv_cache.settings import EXACT
from anvil_mlx.native.calibration import key_profiles
from anvil_mlx.turboquant import pages
from anvil_mlx.turboquant.shaping import Shaping

from .support.oracles import feed, relative_error
from .support.tiny_models import PAGED, edit_json, random_tokens

TOKENS = random_tokens(170)
STEPS = [90, *[1] * 10, 60, 1]  # a chunk, steps over a page boundary, and again


class DecodeThenAttend(KVCache):
    """mlx-lm's own cache and attention, over keys and values that went through the codec."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec

    def update_and_fetch(self, keys, values):
        end = max(self.offset - 31, 0) // 64 * 64
        exact = super().update_and_fetch(
            *(x.astype(mx.float16).astype(x.dtype) for x in (keys, values))
        )
        seen = [np.array(side[0]) for side in exact]
        shaping = Shaping(*map(np.array, self.spec.shaping))
        for layout, rows in zip(
            (self.spec.format.keys, self.spec.format.values), seen, strict=True
        ):
            if end:
                words = pages.encode(layout, rows[:, :end], 0, shaping)
                rows[:, 4:end] = pages.dequantize(layout, words, shaping)[:, 4:]
        return tuple(mx.array(rows[None]) for rows in seen)


@pytest.mark.parametrize("architecture", PAGED)
def test_an_f16_cache_matches_stock_mlx_lm(architecture, tiny):
    stock, _ = mlx_lm.load(str(tiny(architecture)))
    expected = feed(stock, TOKENS, make_prompt_cache(stock), STEPS)
    model, _ = anvil_mlx.load(tiny(architecture), kernels="reference", preset="off")
    assert relative_error(feed(model, TOKENS, model.make_cache(), STEPS), expected) < 1e-5
    runner = model.loaded.runner
    paged = runner._layers_with(runner._layer_specs(EXACT, {}), ReferenceKernels())
    paged = [layer.for_model for layer in paged]
    assert relative_error(feed(model, TOKENS, paged, STEPS), expected) < 5e-3


@pytest.mark.parametrize("architecture", PAGED)
def test_a_compressed_cache_matches_decode_then_attend(architecture, tiny):
    model, _ = anvil_mlx.load(tiny(architecture), kernels="reference", preset="max")
    cache = anvil_mlx.make_prompt_cache(model)
    got = feed(model, TOKENS, cache, STEPS)
    stock, _ = mlx_lm.load(str(tiny(architecture)))
    oracle = [
        DecodeThenAttend(ours.spec) if isinstance(ours, PagedCache) else theirs
        for ours, theirs in zip(cache, make_prompt_cache(stock), strict=True)
    ]
    error = relative_error(got, feed(stock, TOKENS, oracle, STEPS))
    loss = relative_error(got, feed(stock, TOKENS, make_prompt_cache(stock), STEPS))
    assert error < 0.1 * loss
    full_layers = sum(type(layer) is KVCache for layer in make_prompt_cache(stock))
    assert sum(isinstance(layer, PagedCache) for layer in cache) == full_layers > 0


@pytest.mark.parametrize("architecture", ["gemma2", "deepseek_v3"])
def test_an_architecture_that_cannot_be_paged_runs_uncompressed_and_says_so(
    architecture, tiny, caplog
):
    with caplog.at_level(logging.WARNING):
        model, _ = anvil_mlx.load(tiny(architecture), kernels="reference")
    assert "uncompressed" in caplog.text
    assert (model.info.type_k, model.info.type_v) == ("f16", "f16")
    stock, _ = mlx_lm.load(str(tiny(architecture)))
    expected = feed(stock, TOKENS[:20], None, [20])
    assert relative_error(feed(model, TOKENS[:20], model.make_cache(), [15, 1]), expected) < 1e-4
    with pytest.raises(anvil_mlx.OptionError, match="cannot be compressed"):
        anvil_mlx.load(tiny(architecture), type_k="turbo4")


def test_a_model_from_mlx_lm_takes_the_cache_and_nothing_else_changes(tiny):
    model, tokenizer = mlx_lm.load(str(tiny()))
    expected = feed(model, TOKENS, make_prompt_cache(model), STEPS)
    cache = anvil_mlx.make_prompt_cache(model, type_k="turbo6", type_v="turbo6")
    assert 0 < relative_error(feed(model, TOKENS, cache, STEPS), expected) < 0.02
    np.testing.assert_array_equal(feed(model, TOKENS, make_prompt_cache(model), STEPS), expected)
    assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention
    cache = anvil_mlx.make_prompt_cache(model)
    mlx_lm.generate(model, tokenizer, TOKENS, max_tokens=3, prompt_cache=cache)
    assert cache[0].offset == len(TOKENS) + 3


def test_calibration_is_the_same_on_both_runners_and_is_kept(tiny, monkeypatch):
    folder = tiny("qwen3")
    on_cpu = anvil_mlx.load(folder, kernels="cpu")[0].loaded.runner.profiles
    on_mlx = anvil_mlx.load(folder, kernels="reference")[0].loaded.runner.profiles
    for layer, (balance, emphasis) in on_cpu.items():
        np.testing.assert_allclose(on_mlx[layer], (balance, emphasis), rtol=2e-3)
        np.testing.assert_allclose(balance[:, :16], balance[:, 16:], rtol=1e-5)  # RoPE's pairs
        assert balance.std() > 0.02
    monkeypatch.delattr(key_profiles, "measure")
    assert anvil_mlx.load(folder)[0].loaded.runner.profiles.keys() == on_cpu.keys()


def test_rope_settings_nested_by_transformers_5_are_obeyed(own_model):
    def logits(**config):
        edit_json(own_model / "config.json", **config)
        return feed(anvil_mlx.load(own_model, preset="off")[0], TOKENS, None, [200])

    flat = logits(rope_theta=500.0)
    nested = logits(rope_theta=None, rope_parameters={"rope_theta": 500.0, "rope_type": "default"})
    np.testing.assert_array_equal(nested, flat)


def test_weights_are_quantized_at_load_on_mlx(tiny):
    plain, q8 = (anvil_mlx.load(tiny(), kernels="reference", weights=w)[0] for w in (None, "q8"))
    assert q8.loaded.runner.weights_bytes < 0.35 * plain.loaded.runner.weights_bytes
    assert relative_error(*(feed(model, TOKENS[:9], None, [9]) for model in (q8, plain))) < 0.03


@pytest.mark.parametrize(
    ("architecture", "changes", "options", "cause"),
    [
        ("gemma2", {}, {"kernels": "cpu"}, "outside plain attention"),
        (
            "llama",
            {"quantization": {"bits": 4, "group_size": 32}},
            {"weights": "q8"},
            "already 4-bit",
        ),
        ("llama", {}, {"preset": "quality", "qjl": True}, "corrects turbo keys"),
        ("llama", {}, {"type_k": "q4_0"}, "choose from turbo2"),
        ("llama", {}, {"typek": "f16"}, "Did you mean type_k"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(architecture, changes, options, cause, tiny):
    with pytest.raises(anvil_mlx.OptionError, match=cause):
        anvil_mlx.load(tiny(architecture, **changes), **options)


def test_a_models_own_code_runs_only_when_trusted(own_model):
    ran = own_model / "ran"
    code = f"open({str(ran)!r}, 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs\n"
    (own_model / "custom.py").write_text(code)
    edit_json(own_model / "config.json", model_file="custom.py")
    with pytest.raises(anvil_mlx.AnvilError, match="--trust-remote-code"):
        anvil_mlx.load(own_model)
    assert not ran.exists()
    anvil_mlx.load(own_model, trust_remote_code=True)
    assert ran.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rms_norm_eps": "N/A"}, "rms_norm_eps is 'N/A'"),
        ({"rope_traditional": "no"}, "does not work"),
    ],
)
def test_a_config_that_cannot_run_is_named(own_model, changes, cause):
    edit_json(own_model / "config.json", **changes)
    with pytest.raises(anvil_mlx.AnvilError, match=cause):
        anvil_mlx.load(own_model)
