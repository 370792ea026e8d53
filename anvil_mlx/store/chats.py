"""Saved chats: one JSON file each, rewritten whole after every change."""

import json
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import AnvilError
from ..home import home, write_atomically
from .files import read_each, read_json_object

FORMAT_VERSION = 1


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M')}-{secrets.token_hex(3)}"


@dataclass
class Chat:
    model: str
    system: str | None = None
    messages: list[dict[str, str]] = field(default_factory=list)
    title: str = ""
    unsent: int = 0  # the first messages, which the user chose to leave out of the context
    id: str = field(default_factory=_new_id)
    stamp: int | None = None  # of the file, when it was last read or written here

    def own_id(self) -> str:
        """If another window has changed the file, this goes on as a chat of its own."""
        if _stamp(self.id) != self.stamp:
            self.id, self.stamp = _new_id(), None
        return self.id

    def save(self) -> None:
        content = {key: value for key, value in vars(self).items() if key not in ("id", "stamp")}
        text = json.dumps({"version": FORMAT_VERSION} | content)
        write_atomically(_file(self.own_id()), text.encode())
        self.stamp = _stamp(self.id)

    def markdown(self) -> str:
        parts = [f"# Chat with {self.model}"]
        if self.system:
            parts += ["## System", self.system]
        for message in self.messages:
            parts.append(f"## {message['role'].capitalize()}")
            if reasoning := message.get("reasoning_content"):
                parts.append("\n".join(f"> {line}" for line in reasoning.splitlines()))
            parts.append(message["content"])
        return "\n\n".join(parts) + "\n"


def ids() -> list[str]:
    """The last used comes first."""
    files = _file("x").parent.glob("[!.]*.json")
    return [file.stem for file in sorted(files, key=lambda f: -f.stat().st_mtime_ns)]


def find_id(text: str) -> str:
    """`text` is "last", or a part of one id."""
    found = ids()[:1] if text.lower() == "last" else [i for i in ids() if text.lower() in i]
    if len(found) != 1:
        raise AnvilError(f"{len(found)} saved chats match {text!r}. `anvil chats` lists them.")
    return found[0]


def find(text: str) -> Chat:
    return _read(find_id(text))


def scan() -> tuple[list[Chat], list[AnvilError]]:
    return read_each(_read, ids())


def remove(text: str) -> None:
    """Its cached prompts hold its text, so they go with it."""
    from ..derived import entries, upkeep

    _file(chat_id := find_id(text)).unlink()
    upkeep.sweep(entries.Kind.PROMPTS, lambda entry: entry.notes["chat"] == chat_id)


def exists(chat_id: str) -> bool:
    return _file(chat_id).exists()


def _read(chat_id: str) -> Chat:
    stamp, content = _stamp(chat_id), read_json_object(_file(chat_id))
    try:
        if content.pop("version") > FORMAT_VERSION:
            raise AnvilError(f"A newer Anvil wrote {_file(chat_id)}. Upgrade to open it.")
        chat = Chat(**content, id=chat_id, stamp=stamp)
        chat.markdown()  # reads every field of every message
    except (AttributeError, KeyError, TypeError) as error:
        raise AnvilError(f"The chat {_file(chat_id)} is damaged: {error!r}.") from None
    return chat


def _file(chat_id: str) -> Path:
    return home() / "chats" / f"{chat_id}.json"


def _stamp(chat_id: str) -> int | None:
    return _file(chat_id).stat().st_mtime_ns if _file(chat_id).exists() else None
