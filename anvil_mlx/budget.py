"""How much of this machine a model may take."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from .units import format_bytes

_UNWIRED_BYTES = 6 * 2**30  # of RAM, that is always left for macOS to page as it likes
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Budget(NamedTuple):
    bytes: int
    source: str

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)} ({self.source})"


def memory_budget(asked: int | None) -> Budget:
    if asked:
        return Budget(asked, "--memory")
    if working_set := metal_working_set():
        return Budget(working_set, "Metal's recommended working set")
    free = psutil.virtual_memory().available
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    if limit.isdigit() and int(limit) < free:
        return Budget(int(limit), "this container's limit")
    return Budget(free, "free RAM")


def metal_working_set() -> int | None:
    if sys.platform != "darwin" or not find_spec("mlx"):
        return None
    import mlx.core as mx

    return mx.device_info()["max_recommended_working_set_size"] if mx.metal.is_available() else None


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def peak_memory() -> int:
    """Of the process, since the CPU kernels' memory is not MLX's; or Metal's, if that is more."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":
        return peak * 1024
    return max(peak, mx.get_peak_memory()) if (mx := sys.modules.get("mlx.core")) else peak


def wire(weights: int) -> None:
    """Keeps macOS from paging out the weights between tokens.

    Only as much as the weights: wiring memory that a cache churns through has panicked Macs.
    """
    if working_set := metal_working_set():
        import mlx.core as mx

        room = max(psutil.virtual_memory().total - _UNWIRED_BYTES, 0)
        mx.set_wired_limit(min(weights, working_set, room))
