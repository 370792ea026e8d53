"""Deletes what Anvil downloaded into the Hugging Face cache, once nothing else uses it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from .. import registry
from ..registry import Entry
from . import cache, ownership
from .cache import link_chain
from .ownership import Record


def release(folder: Path, source: str, entry: Entry | None, keep_files: bool) -> int:
    """Give up the files of `entry`, and all fetched for `source`. Returns the bytes freed.

    Files that are still in use stay recorded, and go with the last model that uses them.
    """
    with ownership.editing(folder) as record:
        record.drop_stale()
        if entry and entry.downloaded:
            record.adopt(entry)
        entries, damaged = registry.scan()
        if damaged and not keep_files:  # any file may be a damaged entry's
            used = set(record.files)
        else:
            used = _reached(file for e in entries if e != entry for file in _files_of(e))
        own = _reached(cache.model_files(Path(entry.path))) if entry else set()
        for path, owned in record.files.items():
            pinned = not entry and (owned.source or "").startswith(f"{source.lower()}@")
            if path in own or owned.source == source.lower() or pinned:
                owned.source = None
        leaving = {path for path, owned in record.files.items() if not owned.source} - used
        freed = 0
        if not keep_files:
            linked = _reached(link for link in _links(folder.parent) if link not in leaving)
            leaving -= linked
            freed = _delete(folder, leaving, used | linked)
            _tidy(record, leaving)
        record.files = {path: owned for path, owned in record.files.items() if path not in leaving}
        if not record.files:
            record.earlier_refs = {}
    return freed


def _files_of(entry: Entry) -> list[Path]:
    """With those of a draft model that its saved flags name by path."""
    paths = entry.path, os.path.expanduser(entry.flags.get("draft") or "")  # noqa: PTH111
    found = (Path(path) for path in paths if os.path.lexists(path))
    return [file for path in found for file in cache.model_files(path)]


def _reached(paths: Iterable[Path]) -> set[Path]:
    return {hop for path in paths for hop in link_chain(path)}


def _links(root: Path) -> Iterator[Path]:
    for top in root.glob("*"):
        for parent, _, names in os.walk(top.resolve()):
            yield from filter(Path.is_symlink, (Path(parent, name) for name in names))


def _delete(folder: Path, paths: set[Path], used: set[Path]) -> int:
    """Links go before their blobs, so that none dangles if this is interrupted."""
    ends = {path: link_chain(path)[-1] for path in paths}
    stats = {end: end.stat() for end in ends.values() if end.is_file()}
    blobs = (folder / "blobs").resolve()
    for path in sorted(paths, key=lambda path: path.parent == blobs):
        if path.parent == blobs and path.is_symlink() and ends[path] not in used:
            # It leads into the cache-wide store, whose locks and manifests are the library's.
            none: frozenset[Path] = frozenset()
            blob = frozenset([folder / "blobs" / path.name])
            DeleteCacheStrategy(0, blob, none, none, none, cache_dir=folder.parent).execute()
        path.unlink(missing_ok=True)
    return sum(s.st_size for end, s in stats.items() if s.st_nlink == 1 and not end.exists())


def _tidy(record: Record, deleted: set[Path]) -> None:
    """Drop what only served the deleted files: empty folders, and the refs to those."""
    folder = record.folder
    snapshots = (folder / "snapshots").resolve()
    for path in deleted:
        for parent in (parent for parent in path.parents if snapshots in parent.parents):
            with suppress(OSError):  # it holds something else
                parent.rmdir()
    for commit in {p.relative_to(snapshots).parts[0] for p in deleted if snapshots in p.parents}:
        if not (snapshots / commit).exists():
            _forget_commit(record, commit)
    if deleted and not any([*snapshots.glob("*"), *folder.glob("blobs/*")]):
        with suppress(OSError):  # it holds something else, or is a link to another disk
            for part in sorted(folder.glob("*/**"), reverse=True):
                part.rmdir()
            folder.rmdir()
        if folder.exists():
            snapshots.mkdir(exist_ok=True)  # without it, the library calls the folder corrupt


def _forget_commit(record: Record, commit: str) -> None:
    """A branch goes back to where it was before Anvil moved it, if that is still there."""
    folder = record.folder
    for ref in list(folder.glob("refs/**/*")):
        revision = ref.relative_to(folder / "refs").as_posix()
        if ref.is_file() and ref.read_bytes() == commit.encode():
            earlier = record.earlier_refs.get(revision, [])
            if present := [old for old in earlier if (folder / "snapshots" / old).exists()]:
                cache.write_ref(folder, revision, present[-1])
            else:
                ref.unlink()
    (folder / "trees" / f"{commit}.json").unlink(missing_ok=True)
    shutil.rmtree(folder / ".no_exist" / commit, ignore_errors=True)
