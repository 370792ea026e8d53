"""Runs a dense decoder on the CPU kernels, with NumPy arrays in its cache."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from ...cpu_kernels.decoder import Decoder
from ...cpu_kernels.pool import shared_pool
from ...cpu_kernels.target import TARGET
from ...kernels.interface import CPU_CHUNK, LayerSpec, Window, exact_shift
from ...kv_cache.paged import PagedCache
from ...kv_cache.sequence import SequenceCache
from ...kv_cache.settings import EXACT, CacheSettings, KeyProfile, Profiles
from .base import Feed, Observation, Rounding, Runner, not_this_models
from .cpu_weights import take_weights

_ANGLE_BLOCK = 512  # positions whose RoPE angles are computed at once


class CpuRunner(Runner):
    chunk = CPU_CHUNK
    chunks_answer = True
    lookahead = 0

    def __init__(self, model: nn.Module, threads: int, bits: int | None) -> None:
        """Takes the weights out of `model`."""
        self.profiles: Profiles = {}
        self.device = f"{TARGET}, {threads} thread{'s' * (threads > 1)}"
        self._pool = shared_pool(threads)
        self._weights = take_weights(model, self._pool, bits)
        self.weights_bytes = self._weights.nbytes
        self._angles = _Angles(model.layers[0].self_attn.rope, self._weights.head_size)
        self._specs: dict[CacheSettings, list[LayerSpec]] = {}
        self._decoders: dict[LayerSpec, Decoder] = {}  # by their first layer's spec

    def kernels(self, settings: CacheSettings) -> str:
        return "cpu"

    def new_cache(self, settings: CacheSettings) -> SequenceCache[PagedCache]:
        if settings not in self._specs:
            weights = self._weights
            flat = KeyProfile.flat(weights.kv_heads, weights.head_size)
            specs = [
                settings.layer_spec(self.profiles[index] if settings.compressed else flat, np)
                for index in range(len(weights.layers))
            ]
            self._decoders[specs[0]] = Decoder(weights, specs, self._pool)
            self._specs[settings] = specs
        return SequenceCache([PagedCache(spec, np.float16) for spec in self._specs[settings]])

    def adopt(self, layers: list[Any]) -> SequenceCache[PagedCache]:
        if [getattr(layer, "spec", None) for layer in layers] not in self._specs.values():
            raise not_this_models()
        return SequenceCache(layers)

    def forget_caches(self) -> None:
        self._specs, self._decoders = {}, {}

    def rounding_cache(self, rounding: Rounding) -> SequenceCache[PagedCache]:
        def round_new_rows(layer: int, window: Window, queries: NDArray) -> None:
            row = window.start - exact_shift(window.tail_page)
            for exact, is_key in zip(window.buffers.arrays[2:], (True, False), strict=True):
                new = exact[:, row : row + window.length]
                new[:] = rounding(np.array(new, np.float32), is_key)

        return _WatchedCache(self.new_cache(EXACT), round_new_rows)

    def forward(self, feeds: Sequence[Feed]) -> list[NDArray]:
        """Caches of the same settings go through the model together."""
        groups: dict[LayerSpec, list[Feed]] = {}
        for feed in feeds:
            groups.setdefault(feed.cache.layers[0].spec, []).append(feed)
        logits = {spec: iter(self._run(self._decoders[spec], own)) for spec, own in groups.items()}
        return [next(logits[feed.cache.layers[0].spec]) for feed in feeds]

    def _run(self, decoder: Decoder, feeds: list[Feed]) -> list[NDArray]:
        if any(len({layer.offset for layer in feed.cache.layers}) > 1 for feed in feeds):
            raise not_this_models()  # the kernels check no bounds
        tokens: list[int] = []
        rows: list[int] = []  # of the tokens that need logits
        spans = []
        for feed in feeds:
            tokens += map(int, feed.tokens)
            spans.append(slice(len(rows), len(rows) + feed.outputs))
            rows += range(len(tokens) - feed.outputs, len(tokens))
        angles = np.concatenate([self._angles(f.cache.offset, len(f.tokens)) for f in feeds])
        windows = [[layer.open(len(feed.tokens)) for layer in feed.cache.layers] for feed in feeds]
        with self._pool.lock:
            watch = getattr(feeds[0].cache, "watch", None)
            pause = watch and (lambda layer, queries: watch(layer, windows[0][layer], queries))
            decoder.forward(tokens, windows, angles, pause)
            logits = decoder.logits(rows)
        for feed, own in zip(feeds, windows, strict=True):
            for layer, window in zip(feed.cache.layers, own, strict=True):
                layer.close(window)
        return [logits[span] for span in spans]

    def settle(self, feed: Feed, kept: int) -> None:
        if rejected := len(feed.tokens) - kept:
            feed.cache.trim(rejected)

    def skipped_share(self) -> float | None:
        met, read = np.sum([d.page_counts for d in list(self._decoders.values())], axis=0).tolist()
        return 1 - read / met if met else None

    def observe(self, tokens: list[int]) -> Iterable[Observation]:
        seen = []

        def note(layer: int, window: Window, queries: NDArray) -> None:
            keys = window.buffers.exact_keys[:, : window.length]
            seen.append(Observation(layer, queries.copy(), np.array(keys, np.float32)))

        self.forward([Feed(tokens, _WatchedCache(self.new_cache(EXACT), note), outputs=0)])
        return seen


class _WatchedCache(SequenceCache[PagedCache]):
    """Fed alone, it has `watch(layer, window, queries)` called before each layer attends."""

    def __init__(
        self, cache: SequenceCache[PagedCache], watch: Callable[[int, Window, NDArray], None]
    ) -> None:
        super().__init__(cache.layers)
        self.watch = watch


class _Angles:
    """Cosines and sines read off the model's own RoPE, so every kind of scaling comes with them."""

    def __init__(self, rope: nn.Module, dim: int) -> None:
        mx.eval(rope)

        @lru_cache(maxsize=32)
        def block(index: int) -> NDArray:
            unit = mx.broadcast_to(mx.arange(dim) < dim // 2, (1, _ANGLE_BLOCK, dim))
            return np.array(rope(unit.astype(mx.float32), offset=index * _ANGLE_BLOCK)[0])

        self._block = block

    def __call__(self, start: int, count: int) -> NDArray:
        index, first = divmod(start, _ANGLE_BLOCK)
        angles = self._block(index)[first : first + count]
        if len(angles) < count:
            return np.concatenate([angles, self(start + len(angles), count - len(angles))])
        return angles
