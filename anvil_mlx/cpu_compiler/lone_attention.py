"""One layer's attention with no model round it, for checks and benchmarks."""

from numpy.typing import NDArray

from ..cpu_kernels.pool import Pool
from ..kernels.interface import CPU_CHUNK, LayerSpec, Window
from ..kv_cache.cpu_layers import RowSpec
from .executable import Executable
from .graph import Graph, Node
from .launches import Memory
from .lowering import lower


class LoneAttention:
    def __init__(self, spec: LayerSpec, query_heads: int, pool: Pool) -> None:
        dim = spec.format.dim
        shapes = [(1, heads, 1, dim) for heads in (query_heads, spec.heads, spec.heads)]
        queries, *new = inputs = [Node("Input", (), (i,), x) for i, x in enumerate(shapes)]
        appended = Node("Append", tuple(new), (0,), (0,))
        out = Node("Attend", (queries, appended), (0, dim**-0.5, None), queries.shape)
        lowered = lower(Graph(inputs, [out], {0: RowSpec(spec.heads, dim, dim, None)}))
        memory = Memory(lowered, CPU_CHUNK, pool.threads)
        self._executable = Executable(lowered, memory, {0: spec}, pool, {})

    def __call__(self, window: Window, queries: NDArray, keys: NDArray, values: NDArray) -> NDArray:
        """All are (heads, tokens, dim)."""
        self._window, length = window, window.length
        inputs = [rows.swapaxes(0, 1) for rows in (queries, keys, values)]
        (out,) = self._executable.run([{0: self}], [(window.start, length)], inputs, [length])
        return out.reshape(length, len(queries), -1).swapaxes(0, 1)

    def open(self, length: int) -> Window:
        return self._window

    def close(self, window: Window) -> None:
        """The window's own cache is the caller's to close."""
