"""How the kernels are launched, on any GPU that can run their text."""

from typing import Protocol

from ..kernels import Window
from ..turboquant.arrays import Array
from ..turboquant.layout import PAGE, PageFormat, PageLayout
from ..turboquant.packing import RUN
from ..turboquant.shaping import Shaping
from .sources import Kernel, kernel

KEYS, VALUES = 0, 2  # as in common.metal
CHUNK = 4  # pages, as in packed.metal
NO_SINK = -1e30


class Gpu(Protocol):
    busy_groups: int  # threadgroups that keep it busy

    def launch(
        self,
        kernel: Kernel,
        inputs: list[Array],
        groups: tuple[int, int, int],
        shape: tuple[int, ...],
        dtype: str,
    ) -> Array:
        """The kernel's output. `T` in its text is `dtype`."""

    def constants(self, values: tuple[float, ...], dtype: str) -> Array: ...


def tile_rows(dim: int, group: int, length: int) -> int:
    """Query rows that share one decode of a page.

    Each value is a variant to compile and check, so there is one for a single token, and one for
    any number of drafts.
    """
    most = 8 if dim <= 256 else 4
    if length > 1:
        return min(most, 4 * group)
    return _ceil_divide(group, _ceil_divide(group, most))


class Flash:
    """`by_magnitude` picks the table look-up: sign and magnitude, or the full table."""

    def __init__(self, gpu: Gpu, by_magnitude: bool) -> None:
        self._gpu = gpu
        self.by_magnitude = by_magnitude

    def encode(self, layout: PageLayout, rows: Array, first_page: int, shaping: Shaping) -> Array:
        first, heads, pages = layout.planes[0], len(rows), rows.shape[1] // PAGE
        page_format = PageFormat(first.kind, first.kind, layout.dim, qjl=len(layout.planes) > 1)
        return self._gpu.launch(
            kernel(
                "encode", page_format, "uint32", SIDE=KEYS if first.lanes_are_tokens else VALUES
            ),
            [rows, *shaping, self._gpu.constants((first_page,), "int32")],
            (pages, heads, 1),
            (heads, pages, layout.words),
            "uint32",
        )

    def decode(self, window: Window, dtype: str) -> list[Array]:
        """Keys and values (1, heads, tokens, dim) as a prefill sees them."""
        spec, buffers, tokens = window.spec, window.buffers, window.start + window.length
        sizes = tokens, window.pages_for(window.start), window.tail_page
        sizes = self._gpu.constants(
            (*sizes, buffers.key_pages.shape[1], buffers.exact_keys.shape[1]), "int32"
        )
        return [
            self._gpu.launch(
                kernel("decode", spec.format, dtype, SIDE=side),
                [pages, exact, spec.shaping.balances, sizes],
                (_ceil_divide(tokens, PAGE), spec.heads, 1),
                (1, spec.heads, tokens, spec.format.dim),
                dtype,
            )
            for side, pages, exact in (
                (KEYS, buffers.key_pages, buffers.exact_keys),
                (VALUES, buffers.value_pages, buffers.exact_values),
            )
        ]

    def attend(
        self, window: Window, queries: Array, scale: float, sinks: Array | None, dtype: str
    ) -> Array:
        """TurboFlash, for a decoding step that sees at least one page: three launches."""
        gpu, spec, buffers = self._gpu, window.spec, window.buffers
        page_format, query_heads, length = spec.format, queries.shape[1], window.length
        dim, group, rows = page_format.dim, query_heads // spec.heads, query_heads * length
        tile = tile_rows(dim, group, length)
        tiles = _ceil_divide(group * length, tile)
        chunks = _ceil_divide(window.pages_for(window.start + length - 1), CHUNK)
        split_chunks = _ceil_divide(chunks, max(gpu.busy_groups // (tiles * spec.heads), 1))
        splits = _ceil_divide(chunks, split_chunks)

        capacity, exact_rows = buffers.key_pages.shape[1], buffers.exact_keys.shape[1]
        sizes = gpu.constants(
            (
                window.start,
                length,
                window.tail_page,
                capacity,
                exact_rows,
                split_chunks * CHUNK,
                splits,
            ),
            "int32",
        )
        factors = gpu.constants((scale, spec.skip_budget), "float32")
        if sinks is None:
            sinks = gpu.constants((NO_SINK,) * query_heads, "float32")
        row_size = (2 + len(page_format.keys.planes)) * _ceil_divide(dim, RUN) * RUN + 4

        prepared = gpu.launch(
            kernel("exact", page_format, "float32", GROUP=group),
            [
                queries,
                buffers.exact_keys,
                buffers.exact_values,
                spec.shaping.balances,
                sinks,
                sizes,
                factors,
            ],
            (rows, 1, 1),
            (rows, row_size),
            "float32",
        )
        partials = gpu.launch(
            kernel(
                "packed",
                page_format,
                "float32",
                GROUP=group,
                ROWS=tile,
                BY_MAGNITUDE=int(self.by_magnitude),
            ),
            [buffers.key_pages, buffers.value_pages, prepared, sizes, factors],
            (tiles, splits, spec.heads),
            (rows, splits, dim + 2),
            "float32",
        )
        merge = kernel("merge", page_format, dtype)
        return gpu.launch(merge, [partials, prepared, sizes], (rows, 1, 1), queries.shape, dtype)


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)
