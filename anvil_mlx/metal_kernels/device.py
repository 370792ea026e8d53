"""The Metal kernels behind the `Kernels` interface."""

from functools import lru_cache
from typing import Any, cast

import mlx.core as mx

from ..kernels.interface import MAX_STEP, Window
from .flash import Flash, Launcher
from .sources import Kernel

SCORE_BYTES = 512 * 2**20  # a prefill's scratch, beside one layer's dequantized keys and values
SCORE_COPIES = 4  # MLX's unfused attention holds scores, masked scores, weights and the mask
FUSED_HEAD_SIZES = 64, 80, 128  # for which it builds no scores
_FUSED_SCORES = 2**30  # in one dispatch: macOS kills one that runs for seconds
_WAIT_FROM_BYTES = 16 * 2**20  # of dequantized keys: more must not pile up across layers

TYPE_NAMES = {mx.float16: "float16", mx.bfloat16: "bfloat16", mx.float32: "float32"}


class MetalGpu:
    busy_groups = 512

    def __init__(self) -> None:
        self._compiled: dict[Kernel, Any] = {}  # MLX's stubs do not say that these can be called

    def launcher(
        self, kernel: Kernel, groups: tuple[int, int, int], shape: tuple[int, ...], dtype: str
    ) -> Launcher:
        if kernel not in self._compiled:
            self._compiled[kernel] = mx.fast.metal_kernel(
                name=kernel.name,
                input_names=list(kernel.inputs),
                output_names=[kernel.output],
                source=kernel.body,
                header=kernel.header,
            )
        compiled, shapes, types = self._compiled[kernel], [shape], [getattr(mx, dtype)]
        template, threads = [("T", *types)], (kernel.threads, 1, 1)
        grid = groups[0] * kernel.threads, groups[1], groups[2]  # MLX counts threads
        return lambda inputs: compiled(
            inputs=inputs,
            template=template,
            grid=grid,
            threadgroup=threads,
            output_shapes=shapes,
            output_dtypes=types,
        )[0]

    @staticmethod
    @lru_cache(maxsize=64)  # most are the same from step to step
    def constants(values: tuple[float, ...], dtype: str) -> mx.array:
        return mx.array(values, getattr(mx, dtype))


class MetalKernels:
    name = "metal"

    def __init__(self, by_magnitude: bool) -> None:
        self._flash = Flash(MetalGpu(), by_magnitude)
        self.encode = self._flash.encode

    def attend(
        self, window: Window, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        end, step = window.start + window.length, window.length <= MAX_STEP
        dtype = TYPE_NAMES[queries.dtype]
        if not (window.tail_page or window.pages_for(end - 1 if step else window.start)):
            exact = window.buffers.exact_keys, window.buffers.exact_values
            keys, values = (cast(mx.array, a)[None, :, :end].astype(queries.dtype) for a in exact)
        elif step:
            return cast(mx.array, self._flash.attend(window, queries, scale, sinks, dtype))
        else:
            keys, values = cast(list[mx.array], self._flash.dequantize(window, dtype))
        return _attend_in_parts(queries, keys, values, scale, sinks)


def _attend_in_parts(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, sinks: mx.array | None
) -> mx.array:
    """MLX's own attention, which has the matrix units, in parts of bounded memory and time."""
    _, query_heads, length, dim = queries.shape
    _, heads, tokens, _ = keys.shape
    group = query_heads // heads
    fused = dim in FUSED_HEAD_SIZES
    most = _FUSED_SCORES if fused else SCORE_BYTES // (SCORE_COPIES * queries.itemsize)
    rows = max(min(most // (group * tokens), length), 1)
    heads_at_once = max(min(most // (group * tokens * rows), heads), 1)
    wait = (rows, heads_at_once) != (length, heads) or keys.nbytes >= _WAIT_FROM_BYTES

    def part(head: int, row: int) -> mx.array:
        own = slice(head * group, (head + heads_at_once) * group)
        seen = tokens - length + min(row + rows, length)
        result = mx.fast.scaled_dot_product_attention(
            queries[:, own, row : row + rows],
            keys[:, head : head + heads_at_once, :seen],
            values[:, head : head + heads_at_once, :seen],
            scale=scale,
            mask="causal" if length > 1 else None,
            sinks=None if sinks is None else sinks[own],
        )
        if wait:
            mx.eval(result)
        return result

    parts = [[part(h, r) for r in range(0, length, rows)] for h in range(0, heads, heads_at_once)]
    return mx.concatenate([mx.concatenate(row, axis=2) for row in parts], axis=1)
