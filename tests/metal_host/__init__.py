"""Runs `mx.fast.metal_kernel` on a Linux CPU.

MLX generates the very source that a Mac would compile (`source`). clang checks it against Metal's
rules (`lint`), compiles it with sanitizers, and runs it with a fiber for each GPU thread, in a
shuffled order (`runner`, `metal.h`, `threads.cpp`). It needs clang 19 or later, and x86-64.
"""

from .runner import HostMetal, KernelFaultError, why_unavailable
from .source import CompileError, static_assert

__all__ = ["CompileError", "HostMetal", "KernelFaultError", "static_assert", "why_unavailable"]
