"""A `Runner` whose model and caches are in the ranks."""

import weakref
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import AnvilError
from ...kernels.interface import MLX_CHUNK
from ...kv_cache.sequence import SequenceCache
from ...kv_cache.settings import CacheSettings, Profiles
from ...memory.budget import Budget
from ...options import ModelOptions
from ...store.files import ModelFiles
from ..runners.base import Feed, Runner, not_this_models
from .ranks import Ranks
from .sharding import Split

if TYPE_CHECKING:
    from .hostfile import Hostfile

_numbers = count()


def copy_identity(files: ModelFiles) -> str:
    """What must be the same on every machine."""
    config = {key: value for key, value in files.config.items() if not key.startswith("repacked")}
    return repr([config, files.disk_bytes, *map(version, ("anvil-mlx", "mlx", "mlx-lm"))])


class _Held:
    """Something that every rank keeps for as long as this lives. `nbytes` is the fullest rank's."""

    def __init__(self, ranks: Ranks) -> None:
        self.number, self.nbytes = next(_numbers), 0
        weakref.finalize(self, ranks.queue, "forget", self.number)


class _Snapshot(NamedTuple):
    offset: int
    held: _Held


class RemoteCache(_Held):
    """All the layers of one sequence's cache, as one `LayerCache`."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.offset = self.nbytes_f16 = 0
        self.bytes_by_rank: Sequence[int] = ()
        self.always_rewinds = True
        self._ranks = ranks

    @property
    def for_model(self) -> Self:
        return self

    def compact(self) -> None:
        self._ranks.queue("compact", self.number)

    def save(self) -> NoReturn:
        raise NotImplementedError("Across machines, prompts are cached in memory only.")

    def load(self, saved: object) -> NoReturn:
        self.save()

    def reserve(self, tokens: int) -> None:
        self._ranks.queue("reserve", self.number, tokens)

    def is_trimmable(self) -> bool:
        return self.always_rewinds or all(self._ranks.call("is_trimmable", self.number)[0])

    def trim(self, count: int) -> int:
        count = min(count, self.offset)
        self._ranks.queue("trim", self.number, count)
        self.offset -= count
        return count

    def resume_point(self, length: int) -> int:
        return min(self._ranks.call("resume_point", self.number, length)[0])

    def branch(self, length: int) -> Self:
        twin = type(self)(self._ranks)
        vars(twin).update(vars(self), number=twin.number)
        self._ranks.queue("branch", self.number, twin.number, length)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.branch(self.offset)

    def snapshot(self) -> _Snapshot:
        snapshot = _Held(self._ranks)
        snapshot.nbytes = max(self._ranks.call("snapshot", self.number, snapshot.number)[0])
        return _Snapshot(self.offset, snapshot)

    def restore(self, snapshot: _Snapshot) -> None:
        self.offset = snapshot.offset
        self._ranks.queue("restore", self.number, snapshot.held.number)


class ClusterRunner(Runner):
    chunk = MLX_CHUNK
    lookahead = 0

    def __init__(
        self, hostfile: "Hostfile", source: str, files: ModelFiles, options: ModelOptions
    ) -> None:
        """Starts the ranks, which read no weights yet. `files` are `source`, made loadable."""
        self.profiles: Profiles = {}  # each rank has its own
        self._ranks = Ranks(hostfile)
        weakref.finalize(self, self._ranks.stop)
        found, _ = self._ranks.call("open", source, asdict(replace(options, draft="off")))
        budgets = []
        for rank, (identity, size, origin) in enumerate(found):
            if identity != copy_identity(files):
                raise AnvilError(
                    f"{hostfile.hosts[rank].ssh} has another copy of the model, or another version "
                    "of Anvil, mlx or mlx-lm. Make them the same."
                )
            sharing = 1 if options.memory else hostfile.ranks_on(rank)
            budgets.append(Budget(size // sharing, f"{origin}, for rank {rank}"))
        self.budget = min(budgets)

    def load(self, split: Split, bits: int | None) -> None:
        self.device = f"{len(split.parts)} ranks, split by {split.method}"
        self.weights_bytes = max(part.weights for part in split.parts)
        self._ranks.call("load", split.method, bits, all(p.structure.batches for p in split.parts))

    def calibrate(self, tokens: list[int]) -> None:
        self._ranks.call("calibrate", tokens)

    @property
    def healthy(self) -> bool:
        return not self._ranks.failure

    def close(self) -> None:
        self._ranks.stop()

    def kernels(self, settings: CacheSettings) -> str:
        """The slowest that any rank has to use."""
        used = self._ranks.call("kernels", astuple(settings))[0]
        return "reference" if "reference" in used else "metal"

    def new_cache(self, settings: CacheSettings) -> SequenceCache[RemoteCache]:
        return self._remote_cache(astuple(settings))

    def noisy_cache(self) -> SequenceCache[RemoteCache]:
        return self._remote_cache(None)

    def _remote_cache(self, settings: tuple[object, ...] | None) -> SequenceCache[RemoteCache]:
        cache = RemoteCache(self._ranks)
        cache.always_rewinds = all(self._ranks.call("new_cache", cache.number, settings)[0])
        return SequenceCache([cache])

    def adopt(self, layers: list[Any]) -> SequenceCache[RemoteCache]:
        if [getattr(layer, "_ranks", None) for layer in layers] != [self._ranks]:
            raise not_this_models()
        return SequenceCache(layers)

    def bytes_by_rank(self, cache: SequenceCache[RemoteCache]) -> list[int]:
        return [size for layer in cache.layers for size in layer.bytes_by_rank]

    def forward(self, feeds: Sequence[Feed]) -> list[NDArray]:
        asked = [(list(feed.tokens), feed.cache.layers[0].number, feed.outputs) for feed in feeds]
        sizes, logits = self._ranks.call("forward", asked)
        for feed, by_rank in zip(feeds, zip(*sizes, strict=True), strict=True):
            (cache,), (packed, plain) = feed.cache.layers, zip(*by_rank, strict=True)
            cache.bytes_by_rank, cache.nbytes, cache.nbytes_f16 = packed, max(packed), sum(plain)
            cache.offset += len(feed.tokens)
        return [logits.pop(0) if feed.outputs else np.empty((0, 0)) for feed in feeds]

    def settle(self, feed: Feed, kept: int) -> None:
        feed.cache.layers[0].offset -= len(feed.tokens) - kept
        self._ranks.queue("settle", feed.cache.layers[0].number, kept)
