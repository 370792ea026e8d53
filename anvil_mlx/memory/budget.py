"""How much of this machine a model may take."""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ..units import format_bytes

if TYPE_CHECKING:
    import mlx.nn as nn

_UNWIRED_BYTES = 6 * 2**30  # of RAM, that is always left for macOS to page as it likes
# MLX's Metal allocator puts the smallest buffers in one heap, which counts against the limit too.
_HEAP_BYTES, _HEAP_BUFFER_BYTES = 2**20, 256
_UNWIRE_SECONDS = 1.0
_PROCESS = Path("/proc/self")

_wired_bytes = 0  # of all live models
_wiring = threading.Lock()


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
    if (left := min(_container_memory(), default=free)) < free:
        return Budget(max(left, 1), "what this container's limit leaves")
    return Budget(free, "free RAM")


def metal_working_set() -> int | None:
    if sys.platform != "darwin" or not find_spec("mlx"):
        return None
    import mlx.core as mx

    return mx.device_info()["max_recommended_working_set_size"] if mx.metal.is_available() else None


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return min(cores, allowed, *_container_cores())


def peak_memory() -> int:
    """Of the process, since the CPU kernels' memory is not MLX's; or Metal's, if that is more."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":
        return peak * 1024
    return max(peak, mx.get_peak_memory()) if (mx := sys.modules.get("mlx.core")) else peak


def release_freed_memory() -> None:
    """glibc keeps what a load has freed, and it would count against the budget for good."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def wire(*models: "nn.Module") -> None:
    """Keeps macOS from paging out these models' weights, once loaded, for as long as they live.

    Only as much as the weights: wiring memory that a cache churns through has panicked Macs.
    """
    if not (working_set := metal_working_set()):
        return
    import mlx.core as mx

    most = min(working_set, max(psutil.virtual_memory().total - _UNWIRED_BYTES, 0))

    def add(size: int) -> None:
        global _wired_bytes
        with _wiring:
            _wired_bytes += size
            mx.clear_cache()  # or buffers that loading left in the pool would take the room
            mx.set_wired_limit(min(_wired_bytes and _wired_bytes + _HEAP_BYTES, most))

    def give_back(size: int) -> None:
        # A lower limit unwires whichever buffers come first, so the model's own must be gone.
        later = threading.Timer(_UNWIRE_SECONDS, add, [-size])
        later.name, later.daemon = "unwire", True
        later.start()

    counted = set()  # a drafting head shares arrays with its model
    for model in models:
        pages = 0
        for array in (value for module in model.modules() for value in module.values()):
            if isinstance(array, mx.array) and id(array) not in counted:
                counted.add(id(array))
                if array.nbytes >= _HEAP_BUFFER_BYTES:
                    pages += math.ceil(array.nbytes / mmap.PAGESIZE)
        add(pages * mmap.PAGESIZE)
        weakref.finalize(model, give_back, pages * mmap.PAGESIZE).atexit = False


def _container_cores() -> Iterator[int]:
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if quota and quota[0].isdigit():  # "max" and -1 are no limit
            yield math.ceil(int(quota[0]) / int(quota[1]))


def _container_memory() -> Iterator[int]:
    """What each limit leaves. The page cache counts as used, but is given up on demand."""
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            lists = "active_file", "inactive_file"  # version 1 counts the children under total_
            cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in lists)
            yield int(limit[0]) - max(int(used[0]) - cached, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 and 2. The limits of all apply."""
    paths: dict[str, Path] = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))  # version 2 names none
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            root, point = mount.split(" ")[3:5]
            own = paths.get("" if kind == "cgroup2" else controller, Path(root))
            inner = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (Path(point, level) for level in [inner, *inner.parents])


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
