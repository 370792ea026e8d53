"""Finding, starting and surviving llama.cpp."""

import json
import os
from contextlib import closing
from types import SimpleNamespace

import httpx
import psutil
import pytest

from anvil_mlx import fit, generate, load, routing
from anvil_mlx.engine import Request, Text
from anvil_mlx.errors import AnvilError
from anvil_mlx.fallback import builds, devices, server_engine
from anvil_mlx.fallback.process import ServerProcess
from anvil_mlx.fallback.settings import MemoryEstimator
from anvil_mlx.options import ModelOptions
from anvil_mlx.store.gguf_model import GgufModel

from .support import ggufs
from .support.command import report
from .support.server import anvil_serve, wait_until

TURBO_HELP = """\
-ctk,  --cache-type-k TYPE   allowed values: f32, f16, bf16, q8_0, q4_0, turbo2, turbo3, turbo4
-fa,   --flash-attn [on|off|auto]
--spec-type none,draft-simple,draft-mtp,ngram-simple"""
LISTINGS = {
    "cuda": "  CUDA0: NVIDIA GeForce RTX 4090 (24080 MiB, 23500 MiB free)",
    "hip": "  ROCm0: AMD Radeon RX 7900 XTX (24560 MiB, 23500 MiB free)",
    "vulkan": "  Vulkan0: Intel(R) Arc(tm) A770 Graphics (DG2) (16288 MiB, 14000 MiB free)",
    "sycl": "  SYCL0: Intel(R) Arc(TM) B580 Graphics (12216 MiB, 12000 MiB free)",
    "cann": "  CANN0: Ascend910B3 (62432 MiB, 62000 MiB free)",
    "opencl": "  GPUOpenCL: QUALCOMM Adreno(TM) 830 (7500 MiB, 6500 MiB free)",
    "cpu": "  BLAS: MKL (0 MiB, 0 MiB free)",
}


@pytest.fixture
def model(tiny, tmp_path):
    return ggufs.write(tiny(head_dim=128), tmp_path / "tiny.gguf", "Q8_0")


def fake_server(folder, backend="cuda", help=TURBO_HELP):
    body = f"""
said = {{"--help": {help!r}, "--list-devices": "Available devices:\\n" + {LISTINGS[backend]!r}}}
if "--rpc" in sys.argv:
    said["--list-devices"] += "\\n  RPC0: studio:50052 (65536 MiB, 60000 MiB free)"
print(said[sys.argv[-1]]) if sys.argv[-1] in said else sys.exit("error: cudaMalloc failed")"""
    return str(ggufs.fake_program(folder / "bin", "llama-server", body))


@pytest.fixture
def started(monkeypatch):
    """The command line and environment of the last server, which is not really started."""
    seen = {}

    def record(command, env):
        seen.update(command=" ".join(command), env=env)
        slots = int(command[command.index("--parallel") + 1])
        return SimpleNamespace(slots=slots, slot_ctx=int(command[command.index("--ctx-size") + 1]))

    monkeypatch.setattr(server_engine, "ServerProcess", record)
    return seen


@pytest.mark.parametrize(
    "backend, types",
    [("cuda", "q8_0 turbo3"), ("hip", "q8_0 turbo3"), ("vulkan", "q8_0 q8_0"), ("cpu", "f16 f16")],
)
def test_auto_takes_what_the_turbo_build_does_well(model, tmp_path, started, backend, types):
    options = ModelOptions(llama_server=fake_server(tmp_path, backend))
    info = routing.open_engine(model, options).info
    assert (info.kernels, f"{info.type_k} {info.type_v}") == (backend, types)
    assert f"--cache-type-k {info.type_k} --cache-type-v {info.type_v}" in started["command"]


def test_options_become_the_turbo_builds_flags(tmp_path, started):
    options = ModelOptions(llama_server=fake_server(tmp_path), preset="max", llama_args="-ts 1,1")
    assert routing.open_engine(ggufs.TINY_QWEN, options).info.draft == "mtp"
    for flags in "-k turbo3", "-v turbo2", "--flash-attn on", "--spec-type draft-mtp", "-ts 1,1":
        assert flags in started["command"]
    assert started["env"]["TURBO_LAYER_ADAPTIVE"] == "0"
    assert " -md " not in started["command"]


@pytest.mark.parametrize("backend, free", [("sycl", 12000), ("cann", 62000), ("opencl", None)])
def test_any_listed_device_is_planned_as_what_it_is(model, tmp_path, started, backend, free):
    server = fake_server(tmp_path, backend)
    engine = routing.open_engine(model, ModelOptions(llama_server=server))
    assert (engine.info.kernels, engine.info.type_v) == (backend, "q8_0")
    budget = engine.config.plan.budget
    assert (budget.bytes >> 20 if "GPU" in budget.source else None) == free
    unused = ModelOptions(llama_server=server, llama_args="--device none")
    assert routing.open_engine(model, unused).info.kernels == "cpu"


def test_no_sparse_v_is_refused_only_where_the_build_always_skips(model, tmp_path, started):
    options = {"llama_server": fake_server(tmp_path), "sparse_v": False}
    assert routing.open_engine(model, ModelOptions(**options)).info.type_v == "turbo3"
    with pytest.raises(AnvilError, match="always skips q8_0"):
        routing.open_engine(model, ModelOptions(**options, type_k="q8_0", type_v="q8_0"))


def test_latent_attention_has_one_cache_type(model):
    latent = GgufModel(model)
    latent.metadata["llama.attention.key_length_mla"] = 192
    cuda = [devices.Device("cuda", "GPU", 2**34)]
    assert MemoryEstimator(latent, builds.Build("x", cuda, TURBO_HELP), ModelOptions()).types() == (
        "q8_0",
        "q8_0",
    )
    unequal = ModelOptions(type_k="f16", type_v="q8_0")
    with pytest.raises(AnvilError, match="of one type"):
        MemoryEstimator(latent, builds.Build("x", cuda), unequal).types()


def test_the_users_settings_do_not_reach_the_server(tmp_path, monkeypatch):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("[*]\ndevice = none\n")
    for name in "XDG_CONFIG_HOME", "LLAMA_ARG_DEVICE", "AIP_MODE":
        monkeypatch.setenv(name, str(tmp_path))
    body = f"""
config = os.environ.get("XDG_CONFIG_HOME", "") + "/llama.cpp/config.ini"
if os.path.exists(config) or {{"LLAMA_ARG_DEVICE", "AIP_MODE"}} & set(os.environ):
    sys.exit("error: configured")
print({LISTINGS["cuda"]!r})"""
    program = str(ggufs.fake_program(tmp_path / "bin", "llama-server", body))
    assert builds.find(program).backend == "cuda"
    with pytest.raises(AnvilError, match=r"exit status 0"):
        ServerProcess([program], {})


def test_a_named_server_is_the_one_that_was_named(tmp_path, monkeypatch):
    fake_server(tmp_path, "sycl")
    monkeypatch.chdir(tmp_path / "bin")
    assert builds.find("./llama-server").backend == "sycl"
    with pytest.raises(AnvilError, match="not a program"):
        builds.find("~nouser/x")


def test_rpc_servers_are_passed_on_and_their_memory_is_planned_with(
    model, tmp_path, monkeypatch, started
):
    fake_server(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    engine = routing.open_engine(model, ModelOptions(llama_args="--rpc studio:50052 -sm layer"))
    assert started["command"].endswith("--rpc studio:50052 -sm layer")
    assert engine.stats().budget_bytes == (23500 + 60000) * 2**20


def test_llama_args_that_cannot_be_used_are_refused(model, tiny):
    for path, options, cause in [
        (tiny(), {}, "only GGUF"),
        (model, {"engine": "native"}, "is for llama.cpp"),
        (model, {"llama_args": "-ts '1"}, "No closing quotation"),
    ]:
        with pytest.raises(AnvilError, match=cause):
            load(path, **{"llama_args": "-ts 1,1"} | options)


def test_a_turbo_type_on_a_plain_build_names_the_nearest(model, tmp_path):
    with pytest.raises(AnvilError, match=r"no turbo4 cache.*nearest is q8_0"):
        load(model, llama_server=fake_server(tmp_path, help="-ctk f16, q8_0"), preset="recommended")


def test_a_server_that_does_not_start_is_quoted(model, tmp_path):
    with pytest.raises(AnvilError, match=r"did not start.*cudaMalloc failed"):
        load(model, llama_server=fake_server(tmp_path))


AMD = {"Card Series": "Radeon RX 7900 XTX", "VRAM Total Memory (B)": "25753026560"}
AMD["VRAM Total Used Memory (B)"] = "26560"
VULKAN = """GPU0:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
\tdeviceName         = Intel(R) Arc(tm) A770
GPU1:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_CPU
\tdeviceName         = llvmpipe (LLVM 19.1.7, 256 bits)"""


@pytest.mark.parametrize(
    "tool, output, device",
    [
        (
            "nvidia-smi",
            "NVIDIA H100 80GB HBM3, 81080",
            ("cuda", "NVIDIA H100 80GB HBM3", 81080 << 20),
        ),
        ("rocm-smi", json.dumps({"card0": AMD}), ("hip", "Radeon RX 7900 XTX", 25753000000)),
        ("vulkaninfo", VULKAN, ("vulkan", "Intel(R) Arc(tm) A770", None)),
    ],
)
def test_a_gpu_is_found_and_decides_the_route(model, tmp_path, monkeypatch, tool, output, device):
    ggufs.fake_program(tmp_path / "bin", tool, f"print({output!r})")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(routing, "metal_working_set", lambda: None)
    monkeypatch.setattr(builds, "find_spec", lambda _: None)
    assert devices.detect() == [device]
    route = routing.choose(GgufModel(model), ModelOptions())
    assert route.engine == "native" and "must be built for it" in route.advice
    fake_server(tmp_path, device[0])
    assert routing.choose(GgufModel(model), ModelOptions()).engine == "llama.cpp"


def test_the_python_api_and_fit_work_on_a_real_server(smollm_gguf):
    options = {"llama_server": ggufs.program("llama-server"), "ctx": 512, "threads": 1}
    model, tokenizer = load(smollm_gguf("Q8_0"), **options)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert "Paris" in generate(model, tokenizer, prompt, max_tokens=12)
    model.engine.close()
    plan = fit(smollm_gguf("Q8_0"), preset="off", **options)
    assert (plan.engine, plan.kv_bytes) == ("llama.cpp", 30 * 3 * 64 * 2 * 2 * 512)


def test_a_dead_server_fails_one_request_and_is_restarted(smollm_gguf):
    options = ModelOptions(llama_server=ggufs.program("llama-server"), ctx=2048, threads=1)
    with closing(routing.open_engine(smollm_gguf("Q8_0"), options)) as engine:
        keyless = httpx.post(engine.process.http.base_url.join("/completion"), trust_env=False)
        assert keyless.status_code == 401
        tokens, server = engine.tokenize("1, 2, 3, 4,"), psutil.Process(engine.process.pid)
        with pytest.raises(RuntimeError, match="llama-server stopped"):
            for event in engine.generate(Request(tokens)):
                if isinstance(event, Text) and server.is_running():
                    server.kill()
        *_, done = engine.generate(Request(tokens, max_tokens=3))
        assert done.generated_tokens == 3


def test_without_mlx_chat_and_server_work_and_leave_nothing_behind(smollm_gguf, tmp_path):
    model = smollm_gguf("Q8_0")
    ggufs.program("llama-server")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(mlx=None, mlx_lm=None)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert report("run", model, "-p", "hi", "--max-tokens", 3, env=env)["engine"] == "llama.cpp"
    with anvil_serve(tmp_path / "log", model, env=env) as (process, clients):
        assert clients.chat(max_tokens=3).json()["usage"]["completion_tokens"] == 3
        children = psutil.Process(process.pid).children()
        assert any("llama-server" in child.name() for child in children)
        process.kill()
    wait_until(lambda: not any(map(_lives, children)))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(psutil.MACOS, reason="lavapipe is for Linux")
def test_the_vulkan_route_runs_on_a_software_device(tiny, tmp_path):
    path = ggufs.write(tiny(), tmp_path / "tiny.gguf")
    arguments = "run", path, "--raw", "-p", "1, 2, 3,", "--max-tokens", 4, "--temp", 0
    arguments += "--ctx", 256, "--preset", "off"
    arguments += "--llama-server", ggufs.program("llama-server")
    on_vulkan = report(*arguments, env={"GGML_VK_VISIBLE_DEVICES": "0"})
    assert on_vulkan["kernels"] == "vulkan"
    assert on_vulkan["text"] == report(*arguments)["text"] != ""
