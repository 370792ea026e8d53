"""`python -m ...rank BACKEND SOCKET`: one rank, which does as it is told on its part of a model."""

import json
import os
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...errors import AnvilError
from ...kv_cache.sequence import tree_bytes
from ...kv_cache.settings import CacheSettings
from ...memory.budget import memory_budget
from ...options import ModelOptions
from ...store import open_files
from ..backends import choose_backend
from ..calibration import key_profiles
from ..mlx_lm_adapter import checkpoint
from ..mlx_lm_adapter.structure import examine
from ..runners.base import Feed
from . import sharding
from .ranks import NEWS
from .runner import copy_identity

_IDLE_SECONDS = 0.02  # a rank that waits in a collective spins, so idle ones meet only this often


class Rank:
    """Caches and snapshots go by the numbers that the caller gave them."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self.logits: list[NDArray] = []
        self._group = group
        self._held: dict[int, Any] = {}
        self._feeds: dict[int, Feed] = {}

    def open(self, path: str, options: dict[str, Any]) -> list[object]:
        self._options = ModelOptions(**options)
        if not Path(path).exists():
            raise AnvilError(f"It has no {path}. Put the model there on every machine.")
        self._files = checkpoint.loadable(open_files(path), self._options, self._group.size())
        self._model = checkpoint.lazy_model(self._files, self._options)
        return [copy_identity(self._files), *memory_budget(self._options.memory)]

    def load(self, method: str, bits: int | None, batches: bool) -> None:
        backend = choose_backend(self._options, self._model, self._group.size())
        backend.prepare(self._model, self._files.config.get("repacked_type"))
        sharding.cut(self._model, method, self._group, bits)
        self._structure = replace(examine(self._model), batches=batches)
        self._runner = backend.start(self._model, self._structure, None, None)

    def calibrate(self, tokens: list[int]) -> None:
        self._runner.profiles = key_profiles.measure(
            self._runner, self._model, self._structure, tokens
        )

    def kernels(self, settings: list[Any]) -> str:
        return self._runner.kernels(CacheSettings(*settings))

    def new_cache(self, number: int, settings: list[Any] | None) -> bool:
        """With no settings, a noisy one."""
        runner = self._runner
        cache = runner.new_cache(CacheSettings(*settings)) if settings else runner.noisy_cache()
        self._held[number] = cache
        return cache.always_rewinds

    def forward(self, feeds: list[tuple[list[int], int, int]]) -> list[list[int]]:
        """For each feed, its cache's bytes, and what they would be uncompressed."""
        self._feeds = {n: Feed(tokens, self._held[n], outputs) for tokens, n, outputs in feeds}
        own = list(self._feeds.values())
        with self._runner.bounded_pool():
            pairs = zip(own, self._runner.forward(own), strict=True)
            # Every rank must evaluate the same collectives, in the same order.
            mx.eval(logits := [rows for feed, rows in pairs if feed.outputs])
        self.logits = list(map(np.asarray, logits)) if self._group.rank() == 0 else []
        return [[feed.cache.nbytes, feed.cache.nbytes_f16] for feed in own]

    def settle(self, number: int, kept: int) -> None:
        self._runner.settle(self._feeds.pop(number), kept)

    def reserve(self, number: int, tokens: int) -> None:
        self._held[number].reserve(tokens)

    def compact(self, number: int) -> None:
        self._held[number].compact()

    def trim(self, number: int, count: int) -> None:
        self._held[number].trim(count)

    def resume_point(self, number: int, length: int) -> int:
        return self._held[number].resume_point(length)

    def is_trimmable(self, number: int) -> bool:
        return all(layer.is_trimmable() for layer in self._held[number].for_model)

    def branch(self, number: int, new: int, length: int) -> None:
        self._held[new] = self._held[number].branch(length)

    def snapshot(self, number: int, new: int) -> int:
        self._held[new] = self._held[number].snapshot()
        return tree_bytes(self._held[new])

    def restore(self, number: int, snapshot: int) -> None:
        self._held[number].restore(self._held[snapshot])

    def forget(self, number: int) -> None:
        self._held.pop(number, None)


def _exchange(own: object) -> list[Any]:
    """Every rank's value. As JSON, and not as a pickle: MLX's connections have no key."""
    text = np.frombuffer(json.dumps(own).encode(), np.uint8)
    sizes = np.array(mx.distributed.all_gather(mx.array([len(text)]), stream=mx.cpu))
    padded = mx.array(np.pad(text, (0, max(sizes) - len(text))))[None]
    texts = np.array(mx.distributed.all_gather(padded, stream=mx.cpu))
    return [json.loads(row[:size].tobytes()) for row, size in zip(texts, sizes, strict=True)]


def _serve(rank: Rank, caller: Connection | None) -> None:
    while True:
        calls = _exchange(caller.recv() if caller and caller.poll(_IDLE_SECONDS) else [])[0]
        if not calls:
            time.sleep(0 if caller else _IDLE_SECONDS)
            continue
        rank.logits = []
        results = _exchange([getattr(rank, name)(*arguments) for name, *arguments in calls][-1])
        if caller:
            caller.send((results, rank.logits))


def _report(error: str | None = None) -> None:
    os.write(1, f"{NEWS}{json.dumps([int(os.environ['MLX_RANK']), error])}\n".encode())


def _show_life() -> None:
    while True:
        _report()
        time.sleep(1)


if __name__ == "__main__":
    backend, address = sys.argv[1:]
    threading.Thread(target=_show_life, daemon=True).start()
    try:
        group = mx.distributed.init(strict=True, backend=backend)
        _serve(Rank(group), Client(address) if group.rank() == 0 else None)
    except Exception as error:
        _report(checkpoint.gist(error) or type(error).__name__)
    os._exit(1)  # MLX would wait for a collective that no one will finish
