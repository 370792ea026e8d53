"""One derived file: how it is laid out, written and checked.

    part 0, part 1, ..., footer, the footer's size (8 bytes), the footer's CRC-32 (4 bytes)

The footer is JSON with the file's own name, its label, notes, and each part's size and CRC-32. So
a look-up reads only footers, and no byte is used before it has been checked.
"""

import json
import logging
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from ..home import home

log = logging.getLogger(__name__)

SUFFIX = ".anvil1"  # with the version of this layout
_TRAILER = struct.Struct("<QI")
_BYTECODE = Path(__file__).parents[1] / "cpu_kernels" / "__pycache__"


class Kind(Enum):
    PROMPTS = "prompts"
    REPACKS = "repacked"
    CALIBRATIONS = "calibration"  # and what `auto` has measured
    SELF_CHECKS = "selfcheck"
    LOAD_TIMES = "load-seconds"
    KERNELS = "kernels"

    @property
    def folder(self) -> Path:
        """Compiled kernels belong to the installation, and lie with its bytecode if they can."""
        if self is Kind.KERNELS and (chosen := os.environ.get("NUMBA_CACHE_DIR")):
            return Path(chosen, "anvil")
        if self is Kind.KERNELS and os.access(_BYTECODE.parent, os.W_OK):
            return _BYTECODE
        return home() / self.value

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{SUFFIX}"


class Label(NamedTuple):
    """What `anvil cache` says of an entry."""

    model: str
    holds: str


class DamagedError(Exception):
    """The file is not as it was written, or is gone. It has been dropped."""


class Entry(NamedTuple):
    path: Path
    label: Label
    notes: dict[str, Any]
    parts: list[tuple[int, int, int]]  # offset, size, CRC-32

    def read(self, part: int = 0) -> bytearray:
        offset, size, checksum = self.parts[part]
        content = bytearray(size)
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(content) == size and zlib.crc32(content) == checksum:
                return content
        drop(self.path)
        raise DamagedError(self.path)

    def touch(self) -> None:
        """Marks it as just used."""
        with suppress(OSError):
            os.utime(self.path)


def find(path: Path) -> Entry | None:
    """None if it is missing or damaged. Its parts are checked when they are read."""
    with suppress(OSError, ValueError, struct.error):
        if not path.is_file():  # opening a pipe would block
            return None
        with path.open("rb") as file:
            end = file.seek(-_TRAILER.size, os.SEEK_END)
            size, checksum = _TRAILER.unpack(file.read())
            file.seek(end - size)
            text = file.read(size)
        if zlib.crc32(text) == checksum and (footer := json.loads(text))["name"] == path.name:
            return Entry(path, Label(*footer["label"]), footer["notes"], footer["parts"])
    return None


def write(
    path: Path, label: Label, notes: Mapping[str, object], parts: Iterable[bytes | memoryview] = ()
) -> bool:
    """The file appears whole or not at all, and only its owner can read it. False if it cannot."""
    partial, places = partial_path(path), []
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for part in parts:
                places.append((file.tell(), file.write(part), zlib.crc32(part)))
            footer = {"name": path.name, "label": label, "notes": notes, "parts": places}
            text = json.dumps(footer).encode()
            file.write(text + _TRAILER.pack(len(text), zlib.crc32(text)))
        partial.replace(path)
    except OSError as error:
        log.debug("%s is not kept: %s", path, error)
        return False
    finally:
        drop(partial)
    return True


def remembered(path: Path, label: Label, make: Callable[[], bytes]) -> bytes:
    """The content kept at `path`, or else what `make` gives, which is then kept."""
    with suppress(DamagedError):
        if entry := find(path):
            return bytes(entry.read())
    write(path, label, {}, [content := make()])
    return content


def partial_path(path: Path) -> Path:
    """Where `path` is written first. The process's id tells later ones whether it still is."""
    return path.with_name(f"{path.stem}.{secrets.token_hex(4)}.{os.getpid()}.partial")


def drop(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
