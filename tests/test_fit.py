"""The memory plan."""

import gc
import json
import mmap
import subprocess
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest

import anvil_mlx
from anvil_mlx import fit
from anvil_mlx.memory import budget
from anvil_mlx.memory.plan import MemoryBudgetError
from anvil_mlx.native.backends.cpu import CpuBackend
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
def test_predicted_bytes_are_the_real_ones(tiny, architecture, preset, either_runner):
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
    plan = fit(config_only(), ctx="256k", memory="64GB", preset="recommended", kernels="metal")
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
    monkeypatch.delattr(CpuBackend, "start")  # nothing may be allocated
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


def unwired():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "unwire":
            thread.join()


@pytest.fixture
def mac(monkeypatch):
    """`mac(ram)` makes this a Mac, and gives the wired limits as they are set."""

    def with_ram(ram=64 * GIB):
        unwired()  # the models of earlier tests
        limits, memory = [], budget.psutil.virtual_memory()._replace(total=ram)
        monkeypatch.setattr(budget.psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(budget, "metal_working_set", lambda: 48 * GIB)
        monkeypatch.setattr(budget, "_UNWIRE_SECONDS", 0)
        monkeypatch.setattr(budget, "_wired_bytes", 0)
        monkeypatch.setattr(mx, "set_wired_limit", limits.append)
        return limits

    yield with_ram
    unwired()


@pytest.mark.parametrize("ram", [64 * GIB, 6 * GIB + 9])
def test_the_wired_limit_is_the_pages_of_all_live_models(mac, ram):
    limits, page, heap = mac(ram), mmap.PAGESIZE, 2**20
    first, second, head = nn.Linear(page // 4 + 1, 1), nn.Linear(page // 4, 100), nn.Module()
    head.shared = second.weight
    budget.wire(first)  # two pages, and a bias that lies in the heap
    budget.wire(second, head)  # a hundred pages, and one for the bias
    del first
    unwired()
    assert limits[-1] == min(heap + 101 * page, ram - 6 * GIB)
    assert max(limits) == min(heap + 103 * page, ram - 6 * GIB)
    del second, head
    unwired()
    assert limits[-1] == 0


@pytest.mark.parametrize("wire", [True, False])
def test_on_a_mac_only_the_weights_are_wired(tiny, mac, wire):
    limits = mac()
    model, tokenizer = anvil_mlx.load(tiny(), preset="off", kernels="reference", wire=wire)
    anvil_mlx.generate(model, tokenizer, "hi", max_tokens=2)
    assert model.loaded.plan.budget.bytes == 48 * GIB
    weights = model.loaded.runner.weights_bytes
    assert [weights < limit < weights + 2**21 for limit in limits] == ([True] if wire else [])


MIB = 2**20
CGROUPS = {
    "cgroup2 cgroup2 rw": {
        "pod/cpu.max": "250000 100000",
        "pod/app/cpu.max": "max 100000",
        "pod/memory.max": 90 * MIB,
        "pod/memory.current": 50 * MIB,
        "pod/memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {9 * MIB}\n",
        "pod/app/memory.max": "max",
        "pod/app/memory.current": MIB,
    },
    "cgroup cgroup rw,cpu,cpuacct,memory": {
        "cpu.cfs_quota_us": -1,
        "cpu.cfs_period_us": 100000,
        "pod/app/cpu.cfs_quota_us": 150000,
        "pod/app/cpu.cfs_period_us": 50000,
        "pod/app/memory.limit_in_bytes": 2**63 - 4096,
        "pod/app/memory.usage_in_bytes": MIB,
        "memory.limit_in_bytes": 90 * MIB,
        "memory.usage_in_bytes": 50 * MIB,
        "memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}\n",
    },
}


@pytest.mark.parametrize("system", CGROUPS)
@pytest.mark.parametrize("root", ["", "/host"])
def test_a_containers_limits_apply_at_any_level(tmp_path, monkeypatch, system, root):
    (tmp_path / "fs/pod/app").mkdir(parents=True)
    for name, content in CGROUPS[system].items():
        (tmp_path / "fs" / name).write_text(f"{content}\n")
    controllers = system.partition("rw,")[2]
    (tmp_path / "cgroup").write_text(f"3:pids:/other\n0:{controllers}:{root}/pod/app\n")
    (tmp_path / "mountinfo").write_text(f"1 2 0:3 {root or '/'} {tmp_path}/fs rw a:1 - {system}\n")
    monkeypatch.setattr(budget, "_PROCESS", tmp_path)
    monkeypatch.setattr(budget, "metal_working_set", lambda: None)
    monkeypatch.setattr(budget.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(budget.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert budget.usable_cores() == 3
    assert budget.memory_budget(None).bytes == 50 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="the figures are the CPU kernels'")
def test_the_predicted_peak_is_near_the_measured_one(smollm):
    script = (
        "import sys, anvil_mlx\n"
        "model, tokenizer = anvil_mlx.load(sys.argv[1], preset=sys.argv[2], threads=1)\n"
        "list(anvil_mlx.stream_generate(model, tokenizer, [100] * int(sys.argv[3]), 2))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )

    def peak(preset, tokens):
        command = [sys.executable, "-c", script, smollm, preset, str(tokens)]
        return 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)

    peaks = {}
    for preset in "recommended", "off":
        anvil_mlx.load(smollm, preset=preset)  # compiles and calibrates
        peaks[preset] = peak(preset, 3000)
        assert fit(smollm, ctx=3000, preset=preset).total_bytes == pytest.approx(
            peaks[preset], 0.15
        )
    plan = fit(smollm, ctx=3000)
    assert peaks["off"] - peaks["recommended"] > 0.8 * (plan.kv_bytes_f16 - plan.kv_bytes)
