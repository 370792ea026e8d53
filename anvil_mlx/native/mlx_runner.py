"""Runs an mlx-lm model as it is, with paged caches in its full-attention layers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ..cache.mlx_layer import MlxLayerCache
from ..kernels import MAX_STEP, MLX_CHUNK, Kernels, LayerSpec, Window
from ..reference_kernels import ReferenceKernels
from . import rollback, rows, seam
from .anatomy import Anatomy
from .drafters.heads import Head
from .footprint import weight_bytes
from .prompt_cache import cached_length
from .rollback import Tape
from .runner import (
    EXACT,
    Cache,
    CacheSettings,
    Feed,
    KeyProfile,
    Observation,
    Profiles,
    Rounding,
    Runner,
)


class MlxRunner(Runner):
    chunk = MLX_CHUNK
    lookahead = 1

    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        choose_kernels: Callable[[CacheSettings], Kernels],
        head: Head | None = None,
    ) -> None:
        self.model = model
        on_metal, kind = mx.metal.is_available(), mx.default_device().type.name.upper()
        self.device = "Apple GPU" if on_metal else f"MLX on the {kind}"
        self.weights_bytes = weight_bytes(model)
        self.profiles: Profiles = {}
        self._anatomy, self._choose_kernels, self._head = anatomy, choose_kernels, head
        self._layers = len(anatomy.stock)  # a head's come after these
        own = head.attention[: head.own_layers] if head else []
        self._paged = anatomy.paged | dict(enumerate(own, self._layers))
        self._tapes: dict[int, tuple[Tape, int]] = {}  # of the last pass, and the row, by feed
        self._specs: dict[CacheSettings, dict[int, LayerSpec]] = {}
        rollback.install(model)
        if head:
            seam.install(head.module)
            rollback.tap_hidden_states(head.target.model.norm)

    def kernels(self, settings: CacheSettings) -> str:
        return self._choose_kernels(settings).name

    def new_cache(self, settings: CacheSettings) -> Cache:
        """Uncompressed, mlx-lm's own cache is the fastest there is."""
        if settings.compressed and settings not in self._specs:
            self._specs[settings] = self._layer_specs(settings, self.profiles)
        cache = self._cache_with(self._specs.get(settings, {}), self._choose_kernels(settings))
        return [*cache, self._head.new_carry()] if self._head else cache

    def rounding_cache(self, rounding: Rounding) -> Cache:
        layers = enumerate(make_prompt_cache(self.model))
        return [_RoundingCache(rounding) if i in self._anatomy.paged else c for i, c in layers]

    def forward(self, feeds: Sequence[Feed]) -> list[mx.array]:
        """Decoding steps of the same length go through the model together."""
        groups: dict[int, list[Feed]] = {}
        for index, feed in enumerate(feeds):
            step = 0 < feed.outputs == len(feed.tokens) <= MAX_STEP and len(feeds) > 1
            joins = step and self._anatomy.batches and cached_length(feed.cache) > 0
            groups.setdefault(len(feed.tokens) if joins else -index, []).append(feed)
        self._tapes = {}
        results: dict[int, mx.array] = {}
        for group in groups.values():
            results.update(zip(map(id, group), self._forward_together(group), strict=True))
        return [results[id(feed)] for feed in feeds]

    def settle(self, feed: Feed, kept: int) -> None:
        tape, row = self._tapes.pop(id(feed))
        if kept < len(feed.tokens):
            rollback.roll_back(feed.cache[: self._layers], tape, row, len(feed.tokens), kept)
        if self._head:
            hidden = tape.hidden[0][row : row + 1, :kept]
            self._head.follow(feed.cache, mx.array(feed.tokens)[None, :kept], hidden)
            # Nothing else asks for these while drafts are off, and their graph would grow.
            mx.async_eval([layer.state for layer in feed.cache[self._layers :]])

    def launch(self, arrays: Iterable[mx.array]) -> None:
        mx.async_eval(list(arrays))

    def _forward_together(self, feeds: list[Feed]) -> list[mx.array]:
        tokens = mx.stack([mx.array(feed.tokens).astype(mx.int32) for feed in feeds])
        caches, (_, length) = [feed.cache[: self._layers] for feed in feeds], tokens.shape
        cache = rows.join(caches) if len(feeds) > 1 else caches[0]
        outputs, is_step = feeds[0].outputs, length <= MAX_STEP and feeds[0].outputs
        with rollback.recording(recurrence=bool(is_step) and length > 1) as tape:
            logits = self.model(tokens, cache=cache)[:, length - outputs :].astype(mx.float32)
        if len(feeds) > 1:
            rows.hand_back(cache, caches)
        self._tapes.update({id(feed): (tape, row) for row, feed in enumerate(feeds)})
        if not is_step:  # only now can the chunk's exact keys and values be freed
            mx.eval([layer.state for layer in cache], logits if outputs else [])
            mx.clear_cache()
        return list(logits)

    def observe(self, tokens: list[int]) -> Iterable[Observation]:
        observer = _Observer()
        specs = self._layer_specs(EXACT, {})
        cache = self._cache_with(specs, observer)[: self._layers]
        logits = self.model(mx.array([tokens]), cache=cache)
        mx.eval(logits, [seen[1:] for seen in observer.seen])  # at once, or ranks would part ways
        layer_of = {spec: index for index, spec in specs.items()}
        for spec, queries, keys in observer.seen:
            yield Observation(layer_of[spec], np.array(queries), np.array(keys))

    def _layer_specs(self, settings: CacheSettings, profiles: Profiles) -> dict[int, LayerSpec]:
        """A head's layers are not calibrated, since it only guesses."""
        return {
            index: settings.layer_spec(profiles.get(index) or KeyProfile.flat(a.heads, a.dim), mx)
            for index, a in self._paged.items()
        }

    def _cache_with(self, specs: dict[int, LayerSpec], kernels: Kernels) -> Cache:
        own_layers = self._head.own_layers if self._head else 0
        cache = [*make_prompt_cache(self.model), *(KVCache() for _ in range(own_layers))]
        for index, spec in specs.items():
            cache[index] = MlxLayerCache(spec, self._paged[index].dtype, kernels)
        return cache


class _RoundingCache(KVCache):
    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self._rounding = rounding

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        def rounded(rows: mx.array, is_key: bool) -> mx.array:
            return mx.array(self._rounding(np.array(rows.astype(mx.float32)), is_key), rows.dtype)

        return super().update_and_fetch(rounded(keys, True), rounded(values, False))


class _Observer(ReferenceKernels):
    def __init__(self) -> None:
        self.seen: list[tuple[LayerSpec, mx.array, mx.array]] = []

    def attend(self, window: Window, queries: Any, scale: float, sinks: Any) -> Any:
        keys = window.buffers.exact_keys[:, : window.length]
        self.seen.append((window.spec, queries[0].astype(mx.float32), keys.astype(mx.float32)))
        return super().attend(window, queries, scale, sinks)
