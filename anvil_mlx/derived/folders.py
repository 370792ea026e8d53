"""A derived folder, for files that another library must open: they are checked by a manifest."""

import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from . import entries, upkeep
from .entries import Kind, Label

_ALWAYS_READ = 2**25  # bytes. A larger file is read only if its size or its times have changed.


def remembered(
    kind: Kind, key: str, label: Label, source: Path, build: Callable[[Path], None]
) -> Path:
    """The folder for `key`, filled by `build` if need be. Raises OSError if it cannot be written.

    It takes the place of any that was made from an earlier state of `source`.
    """
    folder = kind.folder / key
    if _intact(folder):
        return folder
    kind.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(kind.folder / ".lock"):
        if _intact(folder):  # another process was at it
            return folder
        upkeep.remove(folder)
        upkeep.sweep(kind, lambda entry: entry.notes.get("source") == str(source))
        partial = entries.partial_path(folder)
        partial.mkdir()
        try:
            build(partial)
            files = {file.name: _synced(file) for file in partial.iterdir()}
            notes = {"source": str(source), "files": files}
            entries.write(partial / upkeep.MANIFEST, label, notes)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _intact(folder: Path) -> bool:
    if not (manifest := entries.find(folder / upkeep.MANIFEST)):
        return False
    with suppress(OSError):
        known = manifest.notes["files"]
        names = {file.name for file in folder.glob("[!.]*")} - {upkeep.MANIFEST}
        if names != known.keys():
            return False
        now = {name: [*_stamp(folder / name), known[name][-1]] for name in names}
        doubted = (
            name for name in names if now[name] != known[name] or now[name][0] < _ALWAYS_READ
        )
        if all(_checksum(folder / name) == known[name][-1] for name in doubted):
            if now != known:  # it was copied, or its permissions were changed
                entries.write(manifest.path, manifest.label, manifest.notes | {"files": now})
            manifest.touch()
            return True
    return False


def _synced(file: Path) -> list[int]:
    """Its stamp and checksum, once it is on the disk: until then a crash may leave zeros."""
    with file.open("r+b") as content:
        os.fsync(content)
    return [*_stamp(file), _checksum(file)]


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as content:
        while block := content.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
