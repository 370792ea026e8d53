"""Listing and deleting derived files. Only names that Anvil itself gives are ever touched."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from . import entries
from .entries import SUFFIX, Entry, Kind, Label

MANIFEST = f"manifest{SUFFIX}"  # of a derived folder

_KEY = "[0-9a-f]{32}"
_PARTIAL = re.compile(rf"{_KEY}(?:-{_KEY})?\.[0-9a-f]{{8}}\.(\d{{1,9}})\.partial")
_CURRENT = re.compile(rf"{_KEY}(-{_KEY})?{re.escape(SUFFIX)}")
# What 0.1.0 wrote. Nothing reads these, but they take room, and prompts hold users' text.
_OUTDATED = {
    Kind.PROMPTS: r"[0-9a-f]{24}-[0-9a-f]{24}\.npz(\.\d+\.partial)?",
    Kind.REPACKS: rf"{_KEY}\.v1",
    Kind.CALIBRATIONS: rf"{_KEY}\.(v2\.safetensors|(stored|q8|q4)\.v2\.json)",
    Kind.SELF_CHECKS: rf"{_KEY}\.json",
    Kind.LOAD_TIMES: _KEY,
    Kind.KERNELS: r".+_[0-9a-f]{10}-\d+\.py\d+(\.nbi|\.\d+\.nbc)",
}


class Stored(NamedTuple):
    path: Path
    bytes: int
    used: float  # when, last
    usable: bool  # False if it is outdated, or a killed process left it half written

    @property
    def entry(self) -> Entry | None:
        return entries.find(self.path / MANIFEST if self.path.is_dir() else self.path)


def stored(kind: Kind) -> list[Stored]:
    """The least recently used first. What a live process is still writing is left out."""
    found = []
    for path in kind.folder.glob("*"):
        name, partial = path.name, _PARTIAL.fullmatch(path.name)
        usable = re.fullmatch(_KEY, name) if kind is Kind.REPACKS else _CURRENT.fullmatch(name)
        abandoned = partial and not psutil.pid_exists(int(partial[1]))
        if usable or abandoned or re.fullmatch(_OUTDATED[kind], name):
            with suppress(OSError):  # another process may be evicting
                inside = path.iterdir() if path.is_dir() else ()
                sizes = [file.lstat() for file in (*inside,) or [path]]
                total, used = sum(s.st_size for s in sizes), max(s.st_mtime for s in sizes)
                found.append(Stored(path, total, used, bool(usable)))
    return sorted(found, key=lambda item: item.used)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        entries.drop(path)


def sweep(kind: Kind, unwanted: Callable[[Entry], bool]) -> None:
    """Deletes the entries that are `unwanted`, and all that cannot be read."""
    for item in stored(kind):
        if not (item.usable and (entry := item.entry) and not unwanted(entry)):
            remove(item.path)


def shrink(kind: Kind, cap: int) -> None:
    """Deletes what is of no use, and the least recently used until `cap` bytes are left."""
    items = stored(kind)
    total = sum(item.bytes for item in items if item.usable)
    for item in items:
        if not item.usable:
            remove(item.path)
        elif total > cap:
            remove(item.path)
            total -= item.bytes


class Row(NamedTuple):
    label: Label
    bytes: int
    used: float


def describe() -> list[Row]:
    """The most recently used first. The many compiled kernels are one row."""
    rows = []
    for kind in Kind:
        items = stored(kind)
        if kind is Kind.KERNELS and items:
            size = sum(item.bytes for item in items)
            rows.append(Row(Label("any", "compiled CPU kernels"), size, items[-1].used))
            continue
        for item in items:
            entry = item.entry if item.usable else None
            label = entry.label if entry else Label("?", "a damaged or outdated entry")
            rows.append(Row(label, item.bytes, item.used))
    return sorted(rows, key=lambda row: -row.used)


def clear() -> None:
    for kind in Kind:
        for item in stored(kind):
            remove(item.path)
