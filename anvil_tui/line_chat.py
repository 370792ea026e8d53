"""A chat on plain lines."""

import base64
import contextlib
import sys

from anvil_mlx.chat.attachments import without_files
from anvil_mlx.engine import Engine
from anvil_mlx.errors import ContextOverflowError
from anvil_mlx.store.chats import Chat

from .answers import attachment_line, stream
from .chat_commands import Commands
from .session import Session
from .signals import on_termination
from .terminal import explain, say


class LineChat:
    keys_help = '""" starts and ends a message of several lines. Ctrl-C stops an answer.'

    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._info = session, engine.info
        session.use(engine)

    def run(self) -> None:
        with on_termination(sys.exit):
            try:
                self._converse()
            finally:
                self._session.end_answer()

    def _converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        say("Type a message. /help lists the commands.")
        if self._session.chat.messages:
            self.show_chat()
        commands = Commands(self._session, self)
        while True:
            try:
                commands.handle(self._read())
            except KeyboardInterrupt:
                self._session.replacing = False
                say("\nCtrl-D or /exit leaves.")
            except EOFError:
                say("")
                return
            except ContextOverflowError as error:
                say(f"{error}\nThe chat is unchanged. /trim, /undo or /clear makes room.", "red")
            except Exception as error:  # an engine can fail in any way, and the chat goes on
                say(explain(error), "red")

    def ask(self, text: str) -> None:
        try:
            answer = self._session.ask(text)
        finally:
            self._session.replacing = False
        try:
            stream(answer, self._info)
        finally:
            self._session.end_answer()

    def note(self, text: str) -> None:
        say(text)

    def show_chat(self) -> None:
        messages = self._session.chat.messages
        say(f"The chat has {len(messages)} messages." if messages else "A new chat.")
        for message in messages[-2:]:
            say(f"{message['role']}: {without_files(message['content'])}")

    def show_attachments(self) -> None:
        for attachment in self._session.attachments:
            self._session.count(attachment)
        say("\n".join(map(attachment_line, self._session.attachments)) or "Nothing is attached.")

    def offer_text(self, text: str) -> None:
        say(f"Your next message replaces this one, unless you press Ctrl-C:\n{without_files(text)}")

    def offer_chats(self, saved: list[Chat]) -> None:
        say("\n".join(f"/resume {chat.id}  {chat.model}: {chat.title}" for chat in saved))

    def copy_text(self, text: str) -> None:
        sys.stdout.write(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a")  # OSC 52

    def leave(self) -> None:
        raise EOFError

    def _read(self) -> str:
        text = _line("> ")
        if not text.startswith('"""'):
            return text
        text = text[3:]
        while not text.endswith('"""'):
            text += "\n" + _line("… ")
        return text[:-3].strip("\n")


def _line(prompt: str) -> str:
    try:
        return input(prompt)
    except OSError:  # the terminal is gone
        raise EOFError from None
