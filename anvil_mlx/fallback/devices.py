"""Finds CUDA, HIP and Vulkan GPUs, by asking the tools that come with their drivers."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

_MIB = 2**20


class Device(NamedTuple):
    backend: str  # such as cuda, hip, vulkan, metal, sycl, or rpc for another machine's
    name: str
    free_bytes: int | None = None


def output_of(*command: str, env: Mapping[str, str] | None = None) -> str:
    """Empty if the program is missing, fails or hangs."""
    if not shutil.which(command[0]):
        return ""
    try:
        result = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if result.returncode else result.stdout


def detect() -> list[Device]:
    """A GPU that has its maker's own backend is not also listed under Vulkan."""
    return _cuda() + _hip() or _vulkan()


def _cuda() -> list[Device]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    listing = output_of(
        "nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"
    )
    rows = [line.rpartition(", ") for line in listing.splitlines() if ", " in line]
    return [
        Device("cuda", name, int(free) * _MIB if free.isdigit() else None) for name, _, free in rows
    ]


def _hip() -> list[Device]:
    try:
        cards = json.loads(
            output_of("rocm-smi", "--showproductname", "--showmeminfo", "vram", "--json")
        )
        return [
            Device(
                "hip",
                card.get("Card Series") or card.get("Card series") or name,
                int(card["VRAM Total Memory (B)"]) - int(card["VRAM Total Used Memory (B)"]),
            )
            for name, card in cards.items()
            if name.startswith("card")
        ]
    except (KeyError, ValueError):
        return []


def _vulkan() -> list[Device]:
    """llama.cpp, too, takes a software renderer only when it is named."""
    found = re.findall(
        r"deviceType\s*= (\S+)\s+deviceName\s*= (.+)", output_of("vulkaninfo", "--summary")
    )
    named = "GGML_VK_VISIBLE_DEVICES" in os.environ
    return [
        Device("vulkan", name.strip()) for kind, name in found if kind.endswith("_GPU") or named
    ]
