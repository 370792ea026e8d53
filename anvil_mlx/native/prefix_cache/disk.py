"""The prefix cache's tier on disk, which outlives the process.

An entry's first part is its tokens, which with its notes are enough for a look-up. Its last part is
JSON for the cache and its snapshots, which names the arrays in between by their numbers.
"""

import json
import logging
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from numpy.typing import NDArray

from ...derived import entries, upkeep
from ...derived.entries import DamagedError, Entry, Kind, Label
from ...derived.keys import key
from ...kv_cache.sequence import SequenceCache
from ...store import chats
from ...turboquant.arrays import namespace
from ...turboquant.layout import PAGE
from .memory import Prefix, continues, shared_length

log = logging.getLogger(__name__)

FEWEST_TOKENS = 256  # a shorter prompt is prefilled again sooner than its cache would be read
_GROWTH = 1.25  # a conversation is written again when it is this much longer, not at every turn
_FREE_DISK = 2**30  # is always left
_FOOTER_BYTES = 2**18  # at most


@dataclass
class _Stored:
    entry: Entry
    tokens: NDArray
    new_cache: Callable[[], SequenceCache]
    damaged: bool = False

    @property
    def nbytes(self) -> int:
        return sum(size for _, size, _ in self.entry.parts)

    def reusable(self, prompt: NDArray) -> int:
        """Give or take a page."""
        shared, notes = shared_length(self.tokens, prompt), self.entry.notes
        stops = [at for at in (*notes["snapshots"], len(self.tokens)) if at <= shared]
        return shared if notes["rewinds"] else max(stops, default=0)

    def load(self) -> Prefix | None:
        try:
            saved, snapshots = json.loads(self.entry.read(-1), object_hook=self._array)
        except DamagedError:
            self.damaged = True  # also where the file cannot be deleted
            return None
        self.entry.touch()
        (cache := self.new_cache()).load(saved)
        by_length = dict(zip(self.entry.notes["snapshots"], snapshots, strict=True))
        return Prefix(cache, self.tokens, by_length)

    def _array(self, node: dict[str, Any]) -> object:
        if node.keys() != {"part", "shape", "dtype", "mlx"}:
            return node
        raw = np.frombuffer(self.entry.read(node["part"]), np.uint8)
        flat = (
            mx.array(raw).view(getattr(mx, node["dtype"]))
            if node["mlx"]
            else raw.view(node["dtype"])
        )
        return flat.reshape(node["shape"])


@dataclass
class _Write:
    """The arrays are the prefix's own memory, so the write is given up before that changes."""

    arrays: deque[NDArray[np.uint8]] = field(default_factory=deque)
    given_up: bool = False
    done: Future[None] = field(default_factory=Future)

    def add(self, leaf: object) -> object:
        """What stands for a leaf in the JSON. MLX arrays are read here, on their own thread."""
        if not isinstance(leaf, np.ndarray | mx.array):
            return leaf
        on_mlx, dtype = isinstance(leaf, mx.array), str(leaf.dtype).rpartition(".")[2]
        flat = leaf.reshape(-1)  # as bytes, since NumPy has no bfloat16
        self.arrays.append(np.ascontiguousarray(flat.view(namespace(leaf).uint8)))
        return {"part": len(self.arrays) - 1, "shape": leaf.shape, "dtype": dtype, "mlx": on_mlx}

    def parts(self) -> Iterator[memoryview]:
        with suppress(IndexError):
            while True:
                yield self.arrays.popleft().data
        if self.given_up:
            raise CancelledError


class DiskPrefixes:
    def __init__(
        self, identity: str, model: str, cap: int, new_cache: Callable[[], SequenceCache]
    ) -> None:
        """`identity` is a key of all that the cached numbers depend on, beside their tokens."""
        self._identity, self._model, self._cap, self._new_cache = identity, model, cap, new_cache
        self._known: dict[str, _Stored] = {}  # by file name
        self._listing: list[str] = []
        self._writes: dict[Prefix, _Write] = {}
        self._writer = ThreadPoolExecutor(1, "anvil-disk")  # so that no stream waits for the disk
        upkeep.shrink(Kind.PROMPTS, cap)

    def find(self, prompt: NDArray, longer_than: int) -> _Stored | None:
        if len(prompt) <= longer_than:
            return None
        asked = prompt[:-1]
        best = max(self._stored(), key=lambda stored: stored.reusable(asked), default=None)
        return best if best and best.reusable(asked) > longer_than else None

    def save(self, prefix: Prefix, last_chance: bool) -> None:
        if len(prefix.tokens) < FEWEST_TOKENS or prefix in self._writes:
            return
        stored = self._stored()
        saved = max((other.reusable(prefix.tokens) for other in stored), default=0)
        if len(prefix.tokens) < (saved + 2 * PAGE if last_chance else saved * _GROWTH):
            return
        write = _Write()
        write.add(prefix.tokens)
        try:
            tree = tree_map(write.add, [prefix.cache.save(), list(prefix.snapshots.values())])
            write.add(np.frombuffer(json.dumps(tree).encode(), np.uint8))
        except (RuntimeError, TypeError) as error:  # a model's cache may hold what JSON cannot
            log.warning("A prompt could not be cached on disk: %s.", error)
            return
        replaced = [
            other.entry.path
            for other in stored
            if continues(prefix.tokens, other.tokens, other.entry.notes["snapshots"])
        ]
        path = Kind.PROMPTS.path(f"{self._identity}-{key(prefix.chat, prefix.tokens.tobytes())}")
        notes = {"snapshots": list(prefix.snapshots), "rewinds": prefix.cache.always_rewinds}
        self._known.pop(path.name, None)
        self._listing, self._writes[prefix] = [], write
        write.done = self._writer.submit(self._write, prefix, write, path, notes, replaced)

    def writing(self) -> list[Prefix]:
        return list(self._writes)

    def end_write(self, prefix: Prefix, wait: bool) -> None:
        if write := self._writes.get(prefix):
            if wait:
                write.done.exception()
            write.given_up = True
            write.arrays.clear()
            self._writes.pop(prefix, None)

    def _write(
        self,
        prefix: Prefix,
        write: _Write,
        path: Path,
        notes: dict[str, object],
        replaced: list[Path],
    ) -> None:
        label = Label(self._model, f"a prompt of {len(prefix.tokens):,} tokens")
        size = prefix.nbytes + prefix.tokens.nbytes + _FOOTER_BYTES
        try:
            if write.given_up or not self._make_room(size):
                return
            if entries.write(path, label, notes | {"chat": prefix.chat}, write.parts()):
                for other in set(replaced) - {path}:
                    entries.drop(other)
            if prefix.chat and not chats.exists(prefix.chat):  # it was deleted in the meantime
                entries.drop(path)
        finally:
            self._writes.pop(prefix, None)

    def _make_room(self, size: int) -> bool:
        """False if a file of `size` bytes would pass the cap, or nearly fill the disk."""
        if size > self._cap:
            return False
        upkeep.shrink(Kind.PROMPTS, self._cap - size)
        on_disk = next(filter(Path.exists, (Kind.PROMPTS.folder / "x").absolute().parents))
        return shutil.disk_usage(on_disk).free - size > _FREE_DISK

    def _stored(self) -> list[_Stored]:
        """Other processes write here too, so the folder is listed each time."""
        listing = []
        with suppress(OSError):
            listing = os.listdir(Kind.PROMPTS.folder)  # noqa: PTH208  (Paths are slow)
        if listing != self._listing:
            own = (name for name in listing if name.startswith(self._identity))
            found = {name: self._known.get(name) or self._read_index(name) for name in own}
            self._listing, self._known = listing, {n: s for n, s in found.items() if s}
        return [stored for stored in self._known.values() if not stored.damaged]

    def _read_index(self, name: str) -> _Stored | None:
        with suppress(DamagedError):
            if entry := entries.find(Kind.PROMPTS.folder / name):
                return _Stored(entry, np.frombuffer(entry.read(0), np.int32), self._new_cache)
        return None
