"""Names for models, with their saved flags: one JSON file each, so damage never spreads."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import AnvilError
from ..home import home, write_atomically
from ..options import ALL_GROUPS, overlay, parse_options
from .files import read_each, read_json_object

FORMAT_VERSION = 1
# `anvil NAME` would run the command and not the model.
RESERVED_NAMES = {"add", "bench", "cache", "connect", "dash", "doctor", "eval", "fit", "list"}
RESERVED_NAMES |= {"chats", "pull", "rm", "run", "serve", "show"}


class DamagedEntryError(AnvilError):
    """The file is left as it is: only `remove` touches it."""


@dataclass(frozen=True)
class Entry:
    name: str
    path: str
    repo: str | None = None  # None for a model added by path
    downloaded: bool = False  # by Anvil, which may then delete it
    flags: dict[str, Any] = field(default_factory=dict)


def clean_name(name: str) -> str:
    name = name.lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,199}", name):
        raise AnvilError(
            f"{name!r} cannot name a model. Choose letters, digits and . _ + - with --as NAME."
        )
    if name in RESERVED_NAMES:
        raise AnvilError(f"{name!r} is a command. Choose another name with --as NAME.")
    return name


def names() -> list[str]:
    return sorted(file.stem for file in _folder().glob("[!.]*.json"))


def match(text: str) -> str:
    """The registered name that `text` is, or is the only start of."""
    known = names()
    candidates = [name for name in known if text and name.startswith(text.lower())]
    if text.lower() in known:
        return text.lower()
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise AnvilError(f"{text!r} could be {', '.join(candidates)}. Type more of the name.")
    registered = f"Registered: {', '.join(known)}." if known else "None is registered yet."
    raise AnvilError(
        f"No model is called {text!r}. {registered}\n"
        "Get one with `anvil pull hf:OWNER/REPO` or `anvil add PATH`."
    )


def get(name: str) -> Entry:
    file = _file(name)
    try:
        content = read_json_object(file)
        version = content.pop("version")
        if version > FORMAT_VERSION:
            raise AnvilError(f"a newer Anvil wrote it, in format {version}.")
        entry = Entry(name=name, **content)
        Path(entry.path)
        return replace(entry, flags=parse_options(entry.flags, *ALL_GROUPS))
    except (AnvilError, AttributeError, KeyError, TypeError) as error:
        cause = f"it has no {error}." if isinstance(error, KeyError) else error
        raise DamagedEntryError(
            f"The registry entry {file} is damaged: {cause}\n"
            f"Mend it, or drop it with `anvil rm {name}`."
        ) from None


def scan() -> tuple[list[Entry], list[AnvilError]]:
    return read_each(get, names())


def claim(name: str, repo: str | None, path: str | None = None) -> Entry | None:
    """Refuse a name that another model has. Returns this model's own entry, if it has one."""
    if name not in names():
        return None
    old = get(name)
    if (old.repo or old.path).lower() != (repo or path or "").lower():
        raise AnvilError(
            f"The name {name} belongs to {old.repo or old.path}. "
            f"Choose another with --as NAME, or free it with `anvil rm {name}`."
        )
    return old


def register(entry: Entry) -> Entry:
    """Add a model, or bring its entry up to date and keep its flags."""
    with _locked():
        if old := claim(entry.name, entry.repo, entry.path):
            ours = old.downloaded and old.path == entry.path
            entry = replace(entry, flags=old.flags, downloaded=entry.downloaded or ours)
        _write(entry)
    return entry


def save_flags(name: str, given: dict[str, Any]) -> None:
    with _locked():
        entry = get(name)
        _write(replace(entry, flags=overlay(entry.flags, given)))


def remove(name: str) -> None:
    with _locked():
        _file(name).unlink()


def _folder() -> Path:
    return home() / "models"


def _file(name: str) -> Path:
    return _folder() / f"{name}.json"


def _write(entry: Entry) -> None:
    content = {"version": FORMAT_VERSION} | asdict(entry)
    del content["name"]
    write_atomically(_file(entry.name), json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def _locked() -> Iterator[None]:
    from filelock import FileLock  # slow to import, and `anvil list` has no need of it

    _folder().mkdir(parents=True, exist_ok=True)
    with FileLock(_folder() / ".lock"):
        yield
