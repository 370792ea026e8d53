"""Finds a build of llama.cpp, and learns what it can do."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..errors import AnvilError
from .devices import Device, detect, output_of

_BACKENDS = {
    "CUDA": "cuda",
    "ROCm": "hip",
    "Vulkan": "vulkan",
    "MTL": "metal",
    "Metal": "metal",
    "RPC": "rpc",
}
_TURBO_RELEASES = "https://github.com/AtomicBot-ai/atomic-llama-cpp-turboquant/releases"
_TURBO_ASSETS = {
    ("linux", "cuda"): "linux-x64-cuda-13.3",
    ("linux", "hip"): "linux-x64-rocm",
    ("linux", "vulkan"): "linux-x64-vulkan",
    ("win32", "cuda"): "windows-x64-cuda-13.3",
    ("win32", "hip"): "windows-x64-vulkan",
    ("win32", "vulkan"): "windows-x64-vulkan",
    ("win32", "cpu"): "windows-x64-cpu",
}


@dataclass(frozen=True)
class Build:
    server: str | None  # the program; None for llama-cpp-python, in this process
    devices: list[Device]
    help: str = ""

    @property
    def name(self) -> str:
        return (
            "llama-cpp-python"
            if not self.server
            else "llama-server" + ", turbo build" * self.has_turbo
        )

    @property
    def backend(self) -> str:
        return self.devices[0].backend if self.devices else "cpu"

    @property
    def has_turbo(self) -> bool:
        return "turbo3" in self.help

    def offers(self, word: str) -> bool:
        return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self.help) is not None


def probe(server: str, arguments: Sequence[str] = ()) -> Build | None:
    """None if the program does not run. `arguments` may add other machines' devices."""
    if not (help_text := output_of(server, "--help")):
        return None
    listing = output_of(server, *arguments, "--list-devices")
    listed = re.findall(
        r"^\s*([A-Za-z]+?)\d*: (.+) \(\d+ MiB, (\d+) MiB free\)", listing, re.MULTILINE
    )
    devices = [
        Device(_BACKENDS[kind], name, int(free) * 2**20)
        for kind, name, free in listed
        if kind in _BACKENDS
    ]
    return Build(server, devices, help_text)


def find(named: str | None, arguments: Sequence[str] = ()) -> Build | None:
    """The best there is: one that reaches a GPU, then a turbo build, then any server."""
    if named:
        program = shutil.which(str(Path(named).expanduser()))
        if not (program and (build := probe(program, arguments))):
            raise AnvilError(
                f"--llama-server {named} is not a program that runs. Try it with --help."
            )
        return build
    on_path = (shutil.which("llama-server", path=folder) for folder in os.get_exec_path())
    found = (probe(server, arguments) for server in dict.fromkeys(filter(None, on_path)))
    builds = list(filter(None, found))
    if find_spec("llama_cpp") and not any(build.devices or arguments for build in builds):
        import llama_cpp

        gpus = [Device("metal", "Apple GPU")] if sys.platform == "darwin" else detect()
        builds.append(Build(None, gpus if llama_cpp.llama_supports_gpu_offload() else []))
    return max(builds, key=lambda build: (bool(build.devices), build.has_turbo), default=None)


def how_to_get_one() -> str:
    backend = next((device.backend for device in detect()), "cpu")
    if asset := _TURBO_ASSETS.get((sys.platform, backend)):
        return (
            f"Unpack llama-turboquant-{asset} from {_TURBO_RELEASES}, "
            "and pass its llama-server with --llama-server."
        )
    if sys.platform == "darwin":
        return "Install it with `brew install llama.cpp`."
    return "Install it with `pip install llama-cpp-python`, which needs a C++ compiler."
