"""The slash commands, for both chats. A command's docstring is its help."""

import re
from pathlib import Path
from typing import Protocol

from anvil_mlx.chat.attachments import attach
from anvil_mlx.errors import AnvilError
from anvil_mlx.home import user_path
from anvil_mlx.store import chats

from .session import Session

ARGUMENTS = {
    "file": "PATH", "detach": "", "retry": "", "edit": "", "undo": "", "copy": "[N]", "trim": "",
    "clear": "", "resume": "[ID]", "export": "[PATH]", "help": "", "exit": "",
}  # fmt: skip
_ALIASES = {"quit": "exit", "bye": "exit", "new": "clear", "chats": "resume"}


class View(Protocol):
    keys_help: str

    def ask(self, text: str) -> None: ...

    def note(self, text: str) -> None: ...

    def show_chat(self) -> None:
        """The messages are no longer those that were shown."""

    def show_attachments(self) -> None: ...

    def offer_text(self, text: str) -> None: ...

    def offer_chats(self, saved: list[chats.Chat]) -> None: ...

    def copy_text(self, text: str) -> None: ...

    def leave(self) -> None: ...


def is_command(line: str) -> bool:
    return line.startswith("/") and not line.startswith("//")


def help_of(name: str) -> str:
    return getattr(Commands, name).__doc__


class Commands:
    def __init__(self, session: Session, view: View) -> None:
        self._session, self._view = session, view

    def handle(self, line: str) -> None:
        """A command, or a message."""
        if not is_command(line):
            if line.strip() or self._session.attachments:
                self._view.ask(line.removeprefix("/"))
            return
        typed, _, argument = line[1:].strip().partition(" ")
        name = _ALIASES.get(typed.lower(), typed.lower())
        if name not in ARGUMENTS:
            raise AnvilError(f"There is no command /{typed}. /help lists them.")
        if argument and not ARGUMENTS[name]:
            raise AnvilError(f"/{name} takes nothing after it.")
        if "\0" in argument:
            raise AnvilError(f"/{name} takes no NUL character.")
        unquoted = re.sub(r"""^(['"])(.*)\1$""", r"\2", argument.strip())
        getattr(self, name)(*([unquoted] if ARGUMENTS[name] else []))

    def file(self, path: str) -> None:
        """Attach a file or a folder to the next message"""
        if not path:
            raise AnvilError("Name a file or a folder: /file PATH.")
        self._session.attachments.append(attach(Path(path)))
        self._view.show_attachments()

    def detach(self) -> None:
        """Remove the attachments"""
        self._session.attachments = []
        self._view.show_attachments()

    def retry(self) -> None:
        """Answer the last message again"""
        self._view.ask(self._replace_last())

    def edit(self) -> None:
        """Change the last message"""
        question = self._replace_last()
        self._view.offer_text(f"/{question}" if question.startswith("/") else question)

    def undo(self) -> None:
        """Drop the last message and its answer"""
        self._session.undo()
        self._view.show_chat()

    def copy(self, block: str) -> None:
        """Copy the last reply, or its Nth code block"""
        from markdown_it import MarkdownIt

        replies = [m["content"] for m in self._session.chat.messages if m["role"] == "assistant"]
        if not replies:
            raise AnvilError("There is no reply yet.")
        codes = [t.content for t in MarkdownIt().parse(replies[-1]) if t.type == "fence"]
        choices = {"": replies[-1]} | {str(n): code for n, code in enumerate(codes, 1)}
        if block not in choices:
            raise AnvilError(f"The last reply has {len(codes)} code blocks.")
        self._view.copy_text(choices[block].encode(errors="backslashreplace").decode())
        self._view.note("Copied.")

    def trim(self) -> None:
        """Leave the older half of the chat out of the context"""
        self._session.trim()
        self._view.note(f"The first {self._session.chat.unsent} messages are no longer sent.")

    def clear(self) -> None:
        """Start a new chat"""
        self._session.switch_to(None)
        self._view.show_chat()

    def resume(self, which: str) -> None:
        """List the saved chats, or go on with one"""
        if which:
            self._session.switch_to(chats.find(which))
            self._view.show_chat()
            return
        saved, damaged = chats.scan()
        for error in damaged:
            self._view.note(str(error))
        if not saved:
            raise AnvilError("No chat is saved yet.")
        self._view.offer_chats(saved)

    def export(self, path: str) -> None:
        """Write this chat as Markdown"""
        target = user_path(path or f"chat-{self._session.chat.id}.md")
        with target.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(self._session.chat.markdown())
        self._view.note(f"Wrote {target}.")

    def help(self) -> None:
        """Show the commands and keys"""
        lines = [f"{f'/{name} {takes}':<16}{help_of(name)}" for name, takes in ARGUMENTS.items()]
        slashes = "To send a message that starts with /, write //."
        self._view.note("\n".join([*lines, "", self._view.keys_help, slashes]))

    def exit(self) -> None:
        """Leave"""
        self._view.leave()

    def _replace_last(self) -> str:
        question = self._session.chat.messages[self._session.last_question]["content"]
        self._session.replacing = True
        return question
