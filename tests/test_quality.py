"""eval, the auto preset and QJL."""

import itertools
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import QuantizedKVCache

import anvil_mlx
from anvil_mlx.derived import entries, upkeep
from anvil_mlx.kv_cache.settings import EXACT, CacheSettings
from anvil_mlx.metal_kernels import selfcheck
from anvil_mlx.native.backends.on_mlx import MlxBackend
from anvil_mlx.native.calibration import auto_preset
from anvil_mlx.native.calibration.divergence import compare
from anvil_mlx.native.runners.cpu_runner import CpuRunner
from anvil_mlx.tools import evaluation
from anvil_mlx.tools.baselines import BASELINES
from anvil_mlx.turboquant import pages
from anvil_mlx.turboquant.layout import PageFormat

from .support.command import refusal, report, succeeds
from .support.oracles import feed, kl_divergence, log_softmax, random_rows
from .support.tiny_models import random_tokens


@pytest.fixture
def sensitive(own_model):
    """Attention so sharp that a small error in a key picks another token."""
    file = str(own_model / "model.safetensors")
    tensors = mx.load(file)
    gains = {"q_proj": 6, "o_proj": 3, "lm_head": 1}
    tensors = {name: tensor * gains.get(name.split(".")[-2], 1) for name, tensor in tensors.items()}
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    return own_model


def test_auto_keeps_recommended_on_smollm_and_measures_once(smollm, caplog, monkeypatch):
    entries.Kind.CALIBRATIONS.folder.unlink()  # which other tests have filled
    with caplog.at_level(logging.INFO):
        info = anvil_mlx.load(smollm, kernels="cpu")[0].info
    assert (info.type_k, info.type_v) == ("turbo4", "turbo3")
    assert "auto chose turbo4/turbo3: it loses little" in caplog.text
    monkeypatch.delattr(auto_preset, "predictions")
    assert anvil_mlx.load(smollm, kernels="cpu")[0].info == info


def test_auto_steps_up_on_a_sensitive_model_and_fit_knows(sensitive, caplog):
    model, _ = anvil_mlx.load(sensitive)
    assert model.info.type_k != "turbo4"
    assert "turbo4/turbo3 loses too much" in caplog.text
    assert anvil_mlx.fit(sensitive).type_k == model.info.type_k
    tokens = random_tokens(400)
    exact, chosen = (
        feed(model, tokens, anvil_mlx.make_prompt_cache(model, preset=p), [400])[200:]
        for p in ("off", None)
    )
    assert kl_divergence(exact, chosen) < 1.5 * auto_preset.BUDGET


def test_a_harmful_setting_is_obeyed_with_its_measured_loss(sensitive, caplog):
    assert anvil_mlx.load(sensitive, preset="max")[0].info.type_k == "turbo3"
    assert "turbo3/turbo2 cache changes this model's answers (KL divergence 0." in caplog.text


def test_auto_measures_however_slow_the_model_with_one_exact_pass(sensitive, monkeypatch, caplog):
    clock, made, new_cache = itertools.count(0, 100), [], CpuRunner.new_cache
    monkeypatch.setattr(auto_preset, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(CpuRunner, "new_cache", lambda r, s: made.append(s) or new_cache(r, s))
    with caplog.at_level(logging.INFO):
        info = anvil_mlx.load(sensitive)[0].info
    assert "Measuring a turbo4/turbo3 cache: 100%" in caplog.text
    assert len(set(made) - {EXACT}) > 1 and made[-1].type_k == info.type_k
    assert made.count(EXACT) == 4  # for the check, the calibration, the exact pass and the noise


def test_on_mlxs_cpu_backend_auto_is_safe_says_so_and_stores_no_verdict(tiny, caplog):
    info = anvil_mlx.load(tiny(), kernels="reference")[0].info
    assert (info.type_k, info.type_v) == ("q8_0", "turbo4")
    assert "auto chose q8_0/turbo4 for this run" in caplog.text
    assert anvil_mlx.fit(tiny(), kernels="reference").type_k == "q8_0"
    kept = [item.entry.label.holds for item in upkeep.stored(entries.Kind.CALIBRATIONS)]
    assert kept == ["a calibration"]
    assert anvil_mlx.load(tiny(), kernels="cpu")[0].info.type_k == "turbo4"


def test_auto_allows_for_a_models_own_noise(tiny, tmp_path, monkeypatch):
    """Loud experts behind a router that nearly ties: any rounding at all changes the answer."""
    folder = shutil.copytree(tiny("gpt_oss", dtype="bfloat16"), tmp_path / "flipping")
    tensors = mx.load(file := str(folder / "model.safetensors"))
    for name, tensor in tensors.items():
        if "router" in name:
            tensors[name] = tensor[:1] + tensor / 100
        elif "down_proj" in name or "lm_head" in name:
            tensors[name] = tensor * 4
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    monkeypatch.setattr(MlxBackend, "can_measure", True)
    loaded = anvil_mlx.load(folder, kernels="reference")[0].loaded
    assert loaded.settings.compressed
    caches = map(loaded.runner.new_cache, (EXACT, CacheSettings(*auto_preset.LADDER[-1])))
    finest = compare(loaded.runner, random_tokens(300), list(caches), 100)[1]
    assert finest.divergence.mean() > auto_preset.BUDGET


def test_on_metal_auto_measures_through_the_decoding_kernels(host, tiny, monkeypatch):
    host.mode = "fast"
    monkeypatch.setattr(auto_preset, "_SAMPLE_TOKENS", 64)
    monkeypatch.setattr(selfcheck, "verdict", lambda _: selfcheck.Verdict(None))
    assert anvil_mlx.load(tiny(), kernels="metal")[0].info.type_k == "turbo4"
    assert any(launch.name.startswith("anvil_packed") for launch in host.launches)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_scores_are_those_of_decoding_a_token_at_a_time(tiny, kernels):
    model, _ = anvil_mlx.load(tiny(), kernels=kernels, preset="max")
    runner, tokens = model.loaded.runner, random_tokens(240)
    settings = EXACT, model.loaded.settings
    _, scores = compare(runner, tokens, list(map(runner.new_cache, settings)), scored_from=120)
    exact, packed = (
        feed(model, tokens[:-1], runner.new_cache(s).for_model, [1])[120:] for s in settings
    )
    assert scores.divergence.mean() == pytest.approx(kl_divergence(exact, packed), 0.03)
    likelihood = log_softmax(packed)[np.arange(119), tokens[121:]]
    assert np.abs(scores.log_likelihood - likelihood).mean() < 0.01


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_the_mlx_lm_baseline_loses_what_mlx_lms_own_cache_loses(tiny, kernels):
    import mlx_lm

    stock, tokens = mlx_lm.load(str(tiny()))[0], random_tokens(300)
    quantized = [QuantizedKVCache(group_size=32, bits=4) for _ in stock.layers]
    expected = kl_divergence(
        feed(stock, tokens, None, [300]), feed(stock, tokens, quantized, [300])
    )
    runner = anvil_mlx.load(tiny(), kernels=kernels, preset="off")[0].loaded.runner
    caches = [runner.new_cache(EXACT), runner.rounding_cache(BASELINES["mlx-lm 4-bit"].rounding)]
    assert compare(runner, tokens, caches, 0)[1].divergence.mean() == pytest.approx(expected, 0.15)


def test_smollm_recalls_and_finds_needles(smollm):
    model = anvil_mlx.load(smollm, kernels="cpu", preset="off", threads=1)[0].loaded
    text, worst = evaluation.default_text(), CacheSettings("turbo2", "turbo2")
    exact, good = evaluation.evaluate(model, text, 512, {"good": CacheSettings("turbo4", "turbo3")})
    assert min(exact.recall_accuracy, good.recall_accuracy) > 0.85
    assert sum(good.needles.values()) >= 4

    caches = list(map(model.runner.new_cache, (EXACT, replace(worst, qjl=True), worst)))
    _, qjl, worst = compare(model.runner, model.tokenizer.encode(text[:9000])[:512], caches, 256)
    assert exact.kl_divergence == 0 < good.kl_divergence < qjl.divergence.mean()
    assert qjl.divergence.mean() < worst.divergence.mean()


def test_the_command(tiny, tmp_path):
    results = report("eval", tiny(), "--ctx", 600, "--baselines")["results"]
    names = ["off", "recommended", "quality", "high", "max", "mlx-lm 4-bit", "rotated q4_0"]
    assert [result["name"] for result in results] == names
    assert "q8_0/f16" in succeeds("eval", tiny(), "--type-k", "q8_0", "--type-v", "f16").stdout
    (tmp_path / "short.txt").write_text("too short")
    assert "at least 512 tokens" in refusal("eval", tiny(), "-f", tmp_path / "short.txt")


def test_qjls_inner_product_estimate_is_unbiased():
    """For a fixed query and key, averaged over the rotation: here, over random frames for both."""
    dim, count = 64, 64 * 200
    keys, other = random_rows(2, count, dim)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    other -= (other * keys).sum(axis=1, keepdims=True) * keys
    other /= np.linalg.norm(other, axis=1, keepdims=True)
    keys = np.concatenate([keys.reshape(-1, 32, dim), -keys.reshape(-1, 32, dim)], axis=1)  # mean 0
    queries = 0.6 * keys + 0.8 * np.tile(other.reshape(-1, 32, dim), (1, 2, 1))
    spreads = []
    for qjl in False, True:
        layout = PageFormat("turbo2", "turbo2", dim, qjl).keys
        decoded = pages.dequantize(layout, pages.encode(layout, keys, 1))
        errors = (decoded * queries).sum(axis=-1)[:, :32] - 0.6
        assert abs(errors.mean()) < 4 * errors.std() / count**0.5
        spreads.append(errors.std())
    assert spreads[1] < spreads[0]
