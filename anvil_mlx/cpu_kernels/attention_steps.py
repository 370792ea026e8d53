"""The steps between a layer's qkv and output projections, and the tables that they read."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import CPU_CHUNK, LayerSpec, Window, exact_shift
from ..turboquant.layout import PAGE, TAIL
from . import append, attention, encode
from .compiler import CFunc, address, allocate
from .pool import Pool, Program
from .tables import Batch, CacheView, LayerArguments, Tile, format_name
from .vector import LANES

_MIN_SPLIT_PAGES = 4  # fewer are not worth a task of their own

Floats = NDArray[np.float32]
Windows = Sequence[Sequence[Window]]  # [sequence][layer]


class Work(IntEnum):
    """What a step's tasks divide between them."""

    TOKENS = 0
    ROWS = 1  # of a weight matrix
    TILES = 2
    PAGES_DUE = 3
    ATTENTION = 4


class PlannedStep(NamedTuple):
    work: Work
    kernel: CFunc
    arguments: tuple[int, ...]


class BatchProgram(Program):
    """A program whose tasks are counted anew for each batch."""

    def __init__(self, steps: Sequence[PlannedStep]) -> None:
        super().__init__([(step.kernel, step.arguments) for step in steps])
        self._work = np.array([step.work for step in steps])

    def steps_of(self, work: Work) -> list[int]:
        return np.flatnonzero(self._work == work).tolist()

    def divide(self, tokens: int, tasks: dict[Work, int]) -> None:
        self.tasks[:] = np.array([tasks.get(work, 0) for work in Work])[self._work]
        self.tokens[:] = tokens


def token_tasks(tokens: int, threads: int) -> int:
    return min(tokens // 8 + 1, threads)


class AttentionSteps:
    """Turns `qkv` (tokens, query heads + 2 * KV heads, dim) into `out`, and fills the cache."""

    def __init__(self, specs: Sequence[LayerSpec], query_heads: int, threads: int) -> None:
        heads, dim = specs[0].heads, specs[0].format.dim
        self.qkv = allocate((CPU_CHUNK, query_heads + 2 * heads, dim))
        self.out = allocate((CPU_CHUNK, query_heads, dim))
        self.page_counts = allocate((threads, 8), np.int64)
        self._specs, self._threads, self._group = specs, threads, query_heads // heads
        self._angles = allocate((CPU_CHUNK, dim))
        self._partials = allocate((CPU_CHUNK, query_heads, dim + LANES))
        self._views = allocate((len(specs), CPU_CHUNK, len(CacheView._fields)), np.int64)
        self._tiles = allocate((CPU_CHUNK, len(Tile._fields)), np.int64)
        self._batch = allocate(len(Batch._fields), np.int64)
        self._constants = allocate((len(specs), 2))
        self._constants[:] = [(math.log2(math.e) / dim**0.5, spec.skip_budget) for spec in specs]
        sizes = [attention.scratch_bytes(spec.format, self._group) for spec in specs]
        self._scratch = allocate((threads, max(encode.scratch_bytes(dim), *sizes)), np.uint8)

    def of_layer(self, index: int, head_norms: Floats | None = None) -> list[PlannedStep]:
        spec = self._specs[index]
        name, dim = format_name(spec.format), spec.format.dim
        shaping = spec.shaping if spec.format.keys.has_mean else None
        shared = LayerArguments(
            views=address(self._views[index]),
            tiles=address(self._tiles),
            batch=address(self._batch),
            heads=spec.heads,
            group=self._group,
            qkv=address(self.qkv),
            angles=address(self._angles),
            head_norms=address(head_norms),
            balances=address(shaping and np.asarray(shaping.balances)),
            metric=address(shaping and np.asarray(shaping.metric)),
            constants=address(self._constants[index]),
            partials=address(self._partials),
            out=address(self.out),
            counts=address(self.page_counts),
            scratch=address(self._scratch),
            scratch_stride=self._scratch.strides[0],
        )
        return [
            PlannedStep(Work.TILES, append.append_task(dim), shared),
            PlannedStep(Work.PAGES_DUE, encode.encode_task(name), shared),
            PlannedStep(Work.ATTENTION, attention.attend_task(name), shared),
            PlannedStep(Work.TOKENS, attention.merge_task(dim), shared),
        ]

    def prepare(self, windows: Windows, angles: Floats) -> dict[Work, int]:
        """Fill the tables for a batch, and count its tasks.

        `angles` (tokens, dim) are RoPE's cosines, then sines, at each token's position.
        """
        first_layer, tokens = [layers[0] for layers in windows], len(angles)
        # The kernels check no bounds, so this is the place to.
        if not 0 < tokens == sum(window.length for window in first_layer) <= CPU_CHUNK:
            raise ValueError(f"A pass takes 1 to {CPU_CHUNK} tokens, one for each new position.")
        self._angles[:tokens] = angles
        self._views.swapaxes(0, 1)[: len(windows)] = [
            [(*w.buffers.addresses, exact_shift(w.tail_page), w.due.start, w.due.stop) for w in row]
            for row in windows
        ]
        tiles = list(_tiles(first_layer))
        self._tiles[: len(tiles)] = tiles

        threads, heads = self._threads, self._specs[0].heads
        splits = min(
            threads // math.gcd(len(tiles) * heads, threads),  # evens out the threads' shares
            max(tile.pages for tile in tiles) // _MIN_SPLIT_PAGES or 1,
            CPU_CHUNK // tokens,
        )
        self._batch[:] = Batch(len(tiles), splits)
        return {
            Work.TOKENS: token_tasks(tokens, threads),
            Work.TILES: min(len(tiles), token_tasks(tokens, threads)),
            Work.PAGES_DUE: len(windows) * heads * any(window.due for window in first_layer),
            Work.ATTENTION: len(tiles) * heads * splits,
        }


class LoneAttention:
    """One layer's attention with no model round it and no RoPE, for checks and benchmarks."""

    def __init__(self, spec: LayerSpec, query_heads: int, pool: Pool) -> None:
        self._steps, self._pool = AttentionSteps([spec], query_heads, pool.threads), pool
        self._plan = BatchProgram(self._steps.of_layer(0))
        self._no_rope = np.repeat([1.0, 0.0], spec.format.dim // 2)

    def __call__(self, window: Window, queries: Floats, keys: Floats, values: Floats) -> Floats:
        """All are (heads, tokens, dim)."""
        self._steps.qkv[: window.length] = np.concatenate([queries, keys, values]).swapaxes(0, 1)
        angles = np.tile(self._no_rope, (window.length, 1))
        self._plan.divide(window.length, self._steps.prepare([[window]], angles))
        self._pool.run(self._plan)
        return self._steps.out[: window.length].swapaxes(0, 1).copy()


def _tiles(windows: Sequence[Window]) -> Iterator[Tile[int]]:
    token = 0
    for sequence, window in enumerate(windows):
        position, end = window.start, window.start + window.length
        while position < end:
            pages = window.pages_for(position)
            next_page_from = (pages + 1) * PAGE + TAIL - 1
            count = min(end, next_page_from, position + attention.TILE_TOKENS) - position
            yield Tile(sequence, token, count, position, pages)
            token, position = token + count, position + count
