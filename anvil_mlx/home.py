"""Where Anvil keeps its state, how it writes it, and how it reads and names a user's paths."""

import os
import tempfile
from pathlib import Path

import platformdirs


def home() -> Path:
    chosen = os.environ.get("ANVIL_HOME")
    return user_path(chosen).absolute() if chosen else platformdirs.user_data_path("anvil", False)


def user_path(typed: str | Path) -> Path:
    """A leading ~ is a home folder, unless there is no such user or only the plain name exists."""
    expanded = os.path.expanduser(typed)  # noqa: PTH111  (Path's raises for an unknown user)
    plain = os.path.lexists(typed) and not os.path.lexists(expanded)
    return Path(typed if plain else expanded)


def readable(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8 are spelled out, as in caf\\xe9."""
    return os.fsencode(name).decode(errors="backslashreplace")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whatever happens. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
