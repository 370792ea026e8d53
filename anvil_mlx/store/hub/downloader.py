"""Brings files from the hub into its cache, as huggingface_hub would lay them out."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub.file_download import are_symlinks_supported

from ...errors import AnvilError
from ...units import format_bytes
from . import cache, client, ownership
from .client import HubFile

log = logging.getLogger(__name__)


class Downloader:
    """Files of one commit. What it adds to the cache is recorded as fetched for `source`."""

    def __init__(self, files: list[HubFile], source: str) -> None:
        self._files, self._source = files, source
        self._repo, self._commit = files[0].repo, files[0].commit
        self._folder = cache.repo_folder(self._repo)
        self._cache = self._folder.parent
        self._warned = False
        self.snapshot = self._folder / "snapshots" / self._commit

    def fetch(self) -> None:
        """What is missing or damaged: in turn and on this thread, so that Ctrl-C is obeyed."""
        try:
            self._check_disk_space()
            for file in self._files:
                if not _intact(self.snapshot / file.name, file):
                    self._fetch(file)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise AnvilError(
                f"The disk of {self._cache} is full. Make room and pull {self._repo} again."
            ) from None

    def finish(self, revision: str) -> None:
        """Point the branch at the commit, and drop partial files of this model's older commits."""
        earlier = cache.read_ref(self._folder, revision)

        def update(record: ownership.Record) -> None:
            if earlier and earlier != self._commit:
                record.earlier_refs.setdefault(revision, []).append(earlier)
            for path, owned in list(record.files.items()):
                if owned.mtime_ns is None and owned.source == self._source.lower():
                    path.unlink(missing_ok=True)
                    del record.files[path]

        self._record(update)
        if earlier != self._commit:
            cache.write_ref(self._folder, revision, self._commit)

    def _fetch(self, file: HubFile) -> None:
        pointer, blob, partial = self.snapshot / file.name, self._blob(file), self._partial(file)
        lock = self._cache / ".locks" / self._folder.name / f"{file.digest}.lock"  # the library's
        for folder in self.snapshot.parent, blob.parent, lock.parent:
            folder.mkdir(parents=True, exist_ok=True)
        with hf.utils.WeakFileLock(lock):
            if _intact(pointer, file):  # fetched by whoever had the lock
                return
            self._record(lambda record: record.add(partial, self._source, None))
            linking = are_symlinks_supported(self._cache)
            if not _intact(blob, file):
                _download(file, partial)
                if blob.exists() and blob.resolve().is_relative_to(self._cache / "blobs"):
                    partial.replace(blob.resolve())  # mends it for all that share it
                    linking = True
                elif linking:
                    self._place(partial, blob)
            elif not linking:
                shutil.copyfile(blob, partial)
            if linking:
                target = os.path.relpath(blob, pointer.parent)
                if pointer.is_symlink() and str(pointer.readlink()) == target:
                    return
                partial.unlink(missing_ok=True)
                partial.symlink_to(target)
            self._place(partial, pointer)

    def _place(self, new: Path, path: Path) -> None:
        """To mend another program's file does not make it Anvil's."""
        mending, mtime_ns = os.path.lexists(path), new.lstat().st_mtime_ns

        def update(record: ownership.Record) -> None:
            if not mending or record.has(path):
                record.add(path, self._source, mtime_ns)

        self._record(update)
        path.parent.mkdir(parents=True, exist_ok=True)
        new.replace(path)

    def _record(self, update: Callable[[ownership.Record], None]) -> None:
        """A model must run even where ANVIL_HOME cannot be written."""
        try:
            with ownership.editing(self._folder) as record:
                update(record)
        except (AnvilError, OSError) as error:
            if not self._warned:
                log.warning("`anvil rm` will keep this download, which is not recorded: %s", error)
            self._warned = True

    def _blob(self, file: HubFile) -> Path:
        return self._folder / "blobs" / file.digest

    def _partial(self, file: HubFile) -> Path:
        return self._folder / "blobs" / f"{file.digest}.anvil.incomplete"

    def _check_disk_space(self) -> None:
        needed = 0
        for file in self._files:
            copies = self.snapshot / file.name, self._blob(file), self._partial(file)
            needed += max(file.size - max(map(_size, copies)), 0)
        self._cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._cache).free):
            raise AnvilError(
                f"{self._repo} needs {format_bytes(needed)} of disk space, and {self._cache} has "
                f"{format_bytes(free)} free. Make room, or set HF_HOME to a larger disk."
            )


def _download(file: HubFile, partial: Path) -> None:
    if partial.is_symlink():  # a pull was killed as it made a link
        partial.unlink()
    for last_try in False, True:
        _append_the_rest(file, partial)
        if _intact(partial, file):
            return
        partial.unlink(missing_ok=True)
        if not last_try:
            log.warning("%s does not match its checksum; fetching it again.", file.name)
    raise AnvilError(f"{file.name} of {file.repo} arrived damaged twice. Try later.")


def _append_the_rest(file: HubFile, partial: Path) -> None:
    start = _size(partial)
    bar = hf.utils.tqdm(
        desc=file.name, total=file.size, initial=start, unit="B", unit_scale=True, disable=None
    )
    try:
        with partial.open("ab") as content, bar:
            for chunk in client.read(file, start):
                content.write(chunk)
                content.flush()
                bar.update(len(chunk))
            os.fsync(content.fileno())
    except BaseException:
        if not _size(partial):
            partial.unlink(missing_ok=True)
        raise


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _intact(path: Path, file: HubFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    git_blob = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    digest = git_blob if len(file.digest) == 40 else hashlib.sha256()
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() == file.digest
