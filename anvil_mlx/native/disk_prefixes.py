"""Prefixes on disk, which outlive the process.

An entry is a NumPy `.npz` file, whose zip checksums are verified as it is read. `index` is JSON
that is enough for a look-up, beside `tokens`; `tree` is JSON that names the other arrays.
"""

import fnmatch
import hashlib
import json
import logging
import os
import zipfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from numpy.typing import NDArray

from .. import disk_cache
from ..turboquant import layout
from . import prompt_cache
from .prefixes import Prefix, continues, shared_length
from .runner import Cache

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FEWEST_TOKENS = 256  # a shorter prompt is read again sooner than its cache would be
_GROWTH = 1.25  # a conversation is written again when it is this much longer, not at every turn


class _Index(NamedTuple):
    tokens: NDArray
    snapshots: list[int]
    rewinds: bool

    def reusable(self, prompt: NDArray) -> int:
        """Give or take a page."""
        shared = shared_length(self.tokens, prompt)
        stops = [at for at in (*self.snapshots, len(self.tokens)) if at <= shared]
        return shared if self.rewinds else max(stops, default=0)


class DiskPrefixes:
    def __init__(self, identity: Any, model: str, cap: int, new_cache: Callable[[], Cache]) -> None:
        """`identity` is all that the cached numbers depend on. `model` is for people to read."""
        versions = FORMAT_VERSION, layout.FORMAT_VERSION
        self._key = hashlib.sha256(repr((versions, identity)).encode()).hexdigest()[:24]
        self._model, self._cap, self._new_cache = model, cap, new_cache
        self._known: dict[Path, _Index] = {}
        self._listing: list[str] = []
        disk_cache.shrink(cap)

    def load(self, prompt: NDArray, longer_than: int) -> Prefix | None:
        if len(prompt) <= longer_than:
            return None
        asked = prompt[:-1]
        lengths = ((index.reusable(asked), path) for path, index in self._indexes().items())
        length, path = max(lengths, key=itemgetter(0), default=(0, None))
        if not path or length <= longer_than:
            return None
        try:
            with np.load(path) as file:
                tree = json.loads(file["tree"].tobytes(), object_hook=lambda d: _thawed(d, file))
            cache = prompt_cache.fill(self._new_cache(), tree["cache"])
            path.touch()
        except disk_cache.DAMAGE:
            path.unlink(missing_ok=True)
            return None
        index = self._known[path]
        return Prefix(
            index.tokens, cache, dict(zip(index.snapshots, tree["snapshots"], strict=True))
        )

    def save(self, prefix: Prefix, last_chance: bool) -> None:
        if len(prefix.tokens) < FEWEST_TOKENS:
            return
        indexes = self._indexes()
        saved = max((index.reusable(prefix.tokens) for index in indexes.values()), default=0)
        if len(prefix.tokens) < (saved + 2 * layout.PAGE if last_chance else saved * _GROWTH):
            return
        try:
            if disk_cache.make_room(prefix.nbytes + prefix.tokens.nbytes + 2**18, self._cap):
                self._write(prefix)
                for path, index in indexes.items():
                    if continues(prefix.tokens, index.tokens, index.snapshots):
                        path.unlink(missing_ok=True)
        except (OSError, TypeError) as error:  # a model's cache may hold what JSON cannot
            log.warning("A prompt could not be cached on disk: %s.", error)

    def _write(self, prefix: Prefix) -> None:
        name = f"{self._key}-{hashlib.sha256(prefix.tokens.tobytes()).hexdigest()[:24]}.npz"
        rewinds = prompt_cache.always_rewinds(prefix.cache)
        with disk_cache.writing(name) as file, zipfile.ZipFile(file, "w") as archive:

            def add(name: str, array: NDArray) -> str:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.ascontiguousarray(array))
                return name

            def frozen(leaf: Any) -> Any:
                if isinstance(leaf, np.ndarray):
                    return {"array": add(str(len(archive.filelist)), leaf), "mlx": None}
                if isinstance(leaf, mx.array):  # as bytes, since NumPy has no bfloat16
                    dtype = str(leaf.dtype).rpartition(".")[2]
                    return frozen(np.array(leaf.view(mx.uint8))) | {"mlx": dtype}
                return leaf

            index = {"model": self._model, "snapshots": list(prefix.snapshots), "rewinds": rewinds}
            tree = {
                "cache": prompt_cache.contents(prefix.cache),
                "snapshots": [*prefix.snapshots.values()],
            }
            add("tokens", prefix.tokens)
            for part, content in ("index", index), ("tree", tree_map(frozen, tree)):
                add(part, np.frombuffer(json.dumps(content).encode(), np.uint8))

    def _indexes(self) -> dict[Path, _Index]:
        """Other processes write here too, so the folder is listed each time."""
        folder = disk_cache.prompts_folder()
        listing = os.listdir(folder) if folder.exists() else []  # noqa: PTH208  (Paths are slow)
        if listing != self._listing:
            known = {}
            for path in (folder / name for name in fnmatch.filter(listing, f"{self._key}-*.npz")):
                try:
                    known[path] = self._known.get(path) or _read_index(path)
                except disk_cache.DAMAGE:
                    path.unlink(missing_ok=True)
            self._listing, self._known = listing, known
        return self._known


def _read_index(path: Path) -> _Index:
    tokens, index = disk_cache.read_index(path)
    return _Index(tokens, index["snapshots"], index["rewinds"])


def _thawed(node: dict[str, Any], file: Any) -> Any:
    if node.keys() != {"array", "mlx"}:
        return node
    array = file[node["array"]]
    return mx.array(array).view(getattr(mx, node["mlx"])) if node["mlx"] else array
