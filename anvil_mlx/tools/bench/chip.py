"""This machine's processor and its memory bandwidth, found with no special rights."""

import platform
import re
import sys
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...fallback import devices
from ...memory.budget import usable_cores

# Apple's published GB/s. Where a chip comes in two widths, it is keyed by its GPU cores.
_APPLE: dict[str, int | dict[int, int]] = {
    "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800,
    "M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800,
    "M3": 100, "M3 Pro": 150, "M3 Max": {30: 300, 40: 400}, "M3 Ultra": 819,
    "M4": 120, "M4 Pro": 273, "M4 Max": {32: 410, 40: 546},
    "M5": 153,
}  # fmt: skip
_PROBE_BYTES = 2**29  # well past any cache


class Chip(NamedTuple):
    name: str
    cores: int
    gpu: str | None
    bandwidth: float  # bytes a second
    bandwidth_source: str


def describe() -> Chip:
    chip, gpu_cores = name(), _apple_gpu_cores()
    gpu = f"{gpu_cores} cores" if gpu_cores else ", ".join(d.name for d in devices.detect())
    published = _APPLE.get(chip.removeprefix("Apple "))
    if figure := published.get(gpu_cores) if isinstance(published, dict) else published:
        return Chip(chip, usable_cores(), gpu, figure * 1e9, "Apple's published figure")
    return Chip(chip, usable_cores(), gpu or None, _measure_bandwidth(), "measured, from the CPU")


def name() -> str:
    if sys.platform == "darwin":
        return devices.output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string").strip()
    listing = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    found = re.search(r"model name\s*: (.+)", listing)
    return found[1] if found else platform.processor() or platform.machine()


def _apple_gpu_cores() -> int:
    listing = devices.output_of("/usr/sbin/ioreg", "-r", "-d", "1", "-c", "AGXAccelerator")
    found = re.search(r'"gpu-core-count" = (\d+)', listing)
    return int(found[1]) if found else 0


def _measure_bandwidth() -> float:
    """A matrix times a vector, which BLAS spreads over every core, as decoding does."""
    vector, matrix = (
        np.ones(4096, np.float32),
        np.ones((_PROBE_BYTES // 4 // 4096, 4096), np.float32),
    )
    return matrix.nbytes / min(timeit.repeat(lambda: matrix @ vector, repeat=7, number=1))
