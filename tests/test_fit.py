"""The memory plan."""

import json
import subprocess
import sys

import mlx.core as mx
import pytest

import anvil_mlx
from anvil_mlx import budget, fit
from anvil_mlx.native import loader
from anvil_mlx.plan import MemoryBudgetError
from anvil_mlx.store import catalog

from .support.command import refusal, report, succeeds
from .support.tiny_models import ARCHITECTURES, PAGED, edit_json, random_tokens

GIB = 2**30
HYBRID_27B = {
    "model_type": "qwen3_5",
    "text_config": {
        "dtype": "bfloat16",
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


@pytest.fixture
def config_only(tmp_path):
    def folder(model_type="qwen3_5", **changes):
        text = HYBRID_27B["text_config"] | changes
        config = {
            "model_type": model_type,
            "text_config": {k: v for k, v in text.items() if v is not None},
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("preset", ["auto", "off"])
def test_predicted_bytes_are_the_real_ones(tiny, architecture, preset):
    folder = tiny(architecture, dtype="bfloat16")
    model, tokenizer = anvil_mlx.load(folder, preset=preset)
    cache = anvil_mlx.make_prompt_cache(model)
    anvil_mlx.generate(model, tokenizer, random_tokens(699), max_tokens=1, prompt_cache=cache)
    plan = fit(folder, ctx=700, preset=preset)
    assert plan.kv_bytes + plan.state_bytes == sum(layer.nbytes for layer in cache)
    assert plan.weights_bytes == pytest.approx(model.loaded.runner.weights_bytes, 0.03)
    assert (plan.kv_bytes < plan.kv_bytes_f16) == (
        architecture in [*PAGED, "mistral"] and preset == "auto"
    )


def test_a_long_context_hybrid(config_only):
    plan = fit(config_only(), ctx="256k", memory="64GB", preset="recommended")
    assert plan.kv_bytes_f16 == plan.presets["off"].kv_bytes == 16 * GIB
    assert plan.kv_bytes_f16 / plan.kv_bytes >= 4.25
    assert plan.kv_bytes_f16 / plan.presets["max"].kv_bytes >= 5.9
    assert plan.state_bytes == 48 * (48 * 128 * 128 * 4 + 3 * (2 * 2048 + 6144) * 2)
    assert plan.weights_bytes == pytest.approx(2 * 26.9e9, 0.01)
    assert plan.layers == {"recurrent": 48, "compressed": 16}
    assert (plan.verdict, plan.fits_with_turboquant) == ("turboquant+", True)
    assert fit(config_only(), ctx=4096, memory="64GB").verdict == "fits"
    assert fit(
        config_only(), ctx="256k", memory="24GB", weights="q4", kernels="metal"
    ).fits_with_turboquant


def test_every_expert_counts(config_only):
    experts = {"num_experts": 256, "num_experts_per_tok": 8, "intermediate_size": None}
    sizes = {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    folder = config_only("qwen3_5_moe", num_hidden_layers=48, hidden_size=3072, **experts, **sizes)
    plan = fit(folder, memory="48GB", weights="q4")
    assert plan.weights_bytes > 48 * 256 * 3 * 1024 * 3072 * 4.5 / 8
    assert (plan.verdict, plan.max_ctx) == ("too large", 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": None},
        {"num_key_value_heads": None},
        {"num_hidden_layers": 10**9},
        {"hidden_size": -4},
        {"head_dim": "256"},
        {"num_key_value_heads": 5},
    ],
)
def test_a_missing_or_absurd_field_is_named(config_only, changes):
    with pytest.raises(anvil_mlx.AnvilError, match=next(iter(changes))):
        fit(config_only(**changes))


@pytest.mark.parametrize("quantization", [None, {"bits": 4, "group_size": 32}])
def test_a_config_alone_gives_the_same_plan_as_the_whole_folder(tiny, tmp_path, quantization):
    folder = tiny("qwen3", dtype="bfloat16", quantization=quantization)
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    assert fit(tmp_path).total_bytes == fit(folder).total_bytes


def test_a_repository_is_planned_without_its_weights(hub, tiny):
    plan = report("fit", "acme/Tiny-Chat", "--ctx", "1k", env=hub.env)
    assert plan["total_bytes"] == fit(tiny(), ctx=1024).total_bytes
    assert hub.downloads("model.safetensors") == 0
    assert report("list") == []


def test_the_plan_guards_a_load(tiny, monkeypatch):
    memory = fit(tiny(), ctx=2000).total_bytes
    most = fit(tiny(), memory=memory).max_ctx
    assert 2000 <= most < 2200
    assert anvil_mlx.load(tiny(), memory=memory)[0].info.ctx == most
    monkeypatch.delattr(loader, "_make_runner")  # nothing may be allocated
    with pytest.raises(MemoryBudgetError, match=f"--ctx {most} would fit"):
        anvil_mlx.load(tiny(), memory=memory, ctx=most + 1)
    with pytest.raises(MemoryBudgetError, match="No context fits"):
        anvil_mlx.load(tiny(), memory="1MB")


def test_the_command(tiny, own_model):
    assert "No model is registered" in refusal("fit")
    catalog.add(tiny("qwen2"), "larger")
    catalog.add(own_model, "smaller")
    assert [plan["name"] for plan in report("fit")] == ["larger", "smaller"]
    assert "too large" in succeeds("fit", "smaller", "--memory", "1MB").stdout
    edit_json(own_model / "config.json", hidden_size=0)
    assert "hidden_size is 0" in refusal("fit", "smaller")


@pytest.mark.parametrize(
    ("wire", "ram", "wired"),
    [(True, 64 * GIB, "weights"), (True, 6 * GIB + 9, 9), (False, 64 * GIB, None)],
)
def test_on_a_mac_only_the_weights_are_wired(tiny, monkeypatch, wire, ram, wired):
    limits, memory = [], budget.psutil.virtual_memory()._replace(total=ram)
    monkeypatch.setattr(budget.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(budget.sys, "platform", "darwin")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 48 * GIB})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    model, tokenizer = anvil_mlx.load(tiny(), preset="off", wire=wire)
    anvil_mlx.generate(model, tokenizer, "hi", max_tokens=2)
    assert model.loaded.plan.budget.bytes == 48 * GIB
    weights = model.loaded.runner.weights_bytes
    assert limits == [weights if wired == "weights" else wired] * wire


@pytest.mark.skipif(sys.platform != "linux", reason="the figures are the CPU kernels'")
def test_the_predicted_peak_is_near_the_measured_one(smollm):
    script = (
        "import sys, anvil_mlx\n"
        "model, tokenizer = anvil_mlx.load(sys.argv[1], preset=sys.argv[2])\n"
        "list(anvil_mlx.stream_generate(model, tokenizer, [100] * int(sys.argv[3]), 2))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )

    def peak(preset, tokens):
        command = [sys.executable, "-c", script, smollm, preset, str(tokens)]
        return 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)

    peaks = {}
    for preset in "recommended", "off":
        peak(preset, 1)  # compiles and calibrates
        peaks[preset] = peak(preset, 6000)
        assert fit(smollm, ctx=6000, preset=preset).total_bytes == pytest.approx(
            peaks[preset], 0.15
        )
    plan = fit(smollm, ctx=6000)
    assert peaks["off"] - peaks["recommended"] > 0.8 * (plan.kv_bytes_f16 - plan.kv_bytes)
