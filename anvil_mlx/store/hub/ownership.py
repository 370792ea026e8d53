"""The record of what Anvil put into the Hugging Face cache: one JSON file for a repository.

A file is recorded before it takes its place, so an interruption at any moment loses nothing.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, Field

from ...errors import AnvilError
from ...home import home, write_atomically
from .. import registry
from . import cache

FORMAT_VERSION = 1


class Owned(BaseModel):
    source: str | None  # the pull that fetched it; None once its model has been removed
    mtime_ns: int | None  # tells it from another program's later copy; None for a partial file


class _Versioned(BaseModel):
    version: int = FORMAT_VERSION


class Record(_Versioned):
    folder: Path  # the repository's, in the cache
    files: dict[Path, Owned] = Field(default_factory=dict)
    earlier_refs: dict[str, list[str]] = Field(default_factory=dict)  # commits, oldest first

    def add(self, path: Path, source: str, mtime_ns: int | None) -> None:
        self.files[cache.link_chain(path)[0]] = Owned(source=source.lower(), mtime_ns=mtime_ns)

    def has(self, path: Path) -> bool:
        return cache.link_chain(path)[0] in self.files

    def drop_stale(self) -> None:
        """Forget what is gone or was replaced. A blob that changed behind our link is ours."""
        same = [path for path, owned in self.files.items() if _is_unchanged(path, owned)]
        kept = {hop for path in same for hop in cache.link_chain(path)}
        self.files = {path: owned for path, owned in self.files.items() if path in kept}

    def adopt(self, entry: registry.Entry) -> None:
        """An entry of 0.1.0 says only that Anvil downloaded its weights."""
        for file in entry.files.weight_files:
            link, *targets = cache.link_chain(file)
            blobs = [path for path in targets if path.parent == (self.folder / "blobs").resolve()]
            for path in filter(os.path.lexists, [link, *blobs]):
                self.add(path, entry.repo or "", path.lstat().st_mtime_ns)


def read(folder: Path) -> Record:
    """A damaged record counts as empty, so that nothing is deleted on its word."""
    try:
        content = json.loads(_file(folder).read_bytes())
        if (version := _Versioned.model_validate(content).version) > FORMAT_VERSION:
            raise AnvilError(f"A newer Anvil wrote {_file(folder)}, in format {version}.")
        return Record.model_validate(content)
    except (FileNotFoundError, RecursionError, ValueError):
        return Record(folder=folder)


@contextmanager
def editing(folder: Path) -> Iterator[Record]:
    with registry.locked():
        record = read(folder)
        before = record.model_copy(deep=True)
        yield record
        if not (record.files or record.earlier_refs):
            _file(folder).unlink(missing_ok=True)
        elif record != before:
            write_atomically(_file(folder), _as_json(record))


def _as_json(record: Record) -> bytes:
    """pydantic's own JSON refuses a path that is not UTF-8."""
    files = {str(path): owned.model_dump() for path, owned in record.files.items()}
    content = dict(record) | {"folder": str(record.folder), "files": files}
    return json.dumps(content, indent=2).encode() + b"\n"


def _is_unchanged(path: Path, owned: Owned) -> bool:
    return os.path.lexists(path) and owned.mtime_ns in (None, path.lstat().st_mtime_ns)


def _file(folder: Path) -> Path:
    place = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    return home() / "downloads" / f"{place}.json"
