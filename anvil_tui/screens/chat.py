"""The chat: a transcript, a composer and a status line."""

import time
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

from anvil_mlx.chat.answer import Answer
from anvil_mlx.chat.attachments import Attachment
from anvil_mlx.chat.events import Content, Reasoning
from anvil_mlx.engine import Done, Engine, Prefill
from anvil_mlx.errors import AnvilError, ContextOverflowError
from anvil_mlx.store.chats import Chat

from ..answers import attachment_line, why_short
from ..backend import Backend, Idle, Loaded, Loading
from ..chat_commands import ARGUMENTS, Commands, is_command
from ..session import Session
from ..starting import summary
from ..terminal import explain, visible
from ..widgets.blocks import Note, Question, Reply
from ..widgets.composer import Composer
from ..widgets.status_line import StatusLine
from ..widgets.transcript import Transcript
from .choice import Choice

_TICK_SECONDS = 0.05
_DRAWING_SHARE = 0.03  # of the time, while an answer streams: the model needs every core


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop"),
        Binding("ctrl+r", "run('/retry')", "Retry"),
        Binding("ctrl+o", "run('/resume')", "Chats"),
        Binding("ctrl+t", "reasoning", "Reasoning", show=False),
        Binding("ctrl+n", "run('/clear')", "New chat", show=False),
        Binding("f1", "run('/help')", "Help"),
        Binding("f2", "dashboard", "Dashboard"),
        Binding("ctrl+q", "app.quit", "Quit"),
        Binding("pageup", "page(-1)", "Scroll up", show=False, priority=True),
        Binding("pagedown", "page(1)", "Scroll down", show=False, priority=True),
    ]
    keys_help = (
        "Enter sends, Ctrl-J breaks the line, Tab completes, Up edits the last message.\n"
        "Esc stops, PgUp and PgDn scroll, Ctrl-T unfolds reasoning, Ctrl-P has themes."
    )

    def __init__(self, session: Session, open_engine: Callable[[], Engine]) -> None:
        super().__init__()
        self.session, self.backend = session, Backend(session, open_engine)
        self.transcript, self.composer = Transcript(), Composer()
        self.status = StatusLine(session.name)
        self.busy = False
        self._commands = Commands(session, self)
        self._unsent: str | None = None  # goes back to the composer if it is refused
        self._reply, self._next_draw = Reply(), 0.0

    def compose(self) -> ComposeResult:
        yield self.transcript
        yield Static(id="attachments", markup=False)
        yield self.composer
        yield self.status
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.show_chat()
        self.show_attachments()
        self.set_interval(_TICK_SECONDS, self._collect_news)
        self.call_after_refresh(self.backend.start)

    def on_composer_submitted(self, message: Composer.Submitted) -> None:
        self.composer.clear()
        if not self.action_run(message.text):
            self.offer_text(message.text)

    def on_composer_pasted(self, message: Composer.Pasted) -> None:
        self.session.attachments.append(Attachment("pasted text", message.text))
        self.show_attachments()

    def action_run(self, line: str) -> bool:
        harmless = is_command(line) and line.split()[0] in ("/help", "/copy", "/exit")
        if self.busy and not harmless:
            self.notify("An answer is on its way. Esc stops it.")
            return False
        try:
            self._commands.handle(line)
        except (AnvilError, OSError) as error:
            self.transcript.add(Note(explain(error), is_error=True))
            return False
        return True

    def command(self, name: str) -> Callable[[], object]:
        if ARGUMENTS[name] == "PATH":
            return partial(self.offer_text, f"/{name} ")
        return partial(self.action_run, f"/{name}")

    def action_stop(self) -> None:
        if self.busy:
            self.backend.stop()
        elif self.session.replacing:
            self.session.replacing = False
            self.offer_text("")

    def action_reasoning(self) -> None:
        self.transcript.toggle_reasoning()

    def action_page(self, direction: int) -> None:
        self.transcript.scroll_relative(y=direction * self.transcript.size.height, animate=False)

    def action_dashboard(self) -> None:
        from .dashboard import Dashboard

        self.app.push_screen(Dashboard(self.backend.live_state))

    # What the commands ask of a view.

    def ask(self, text: str) -> None:
        self.busy, self._unsent = True, text
        self.composer.border_title = (
            None if self.backend.engine else "Sent once the model is loaded"
        )
        self.backend.ask(text)

    def note(self, text: str) -> None:
        self.transcript.add(Note(text))

    def show_chat(self) -> None:
        chat = self.session.chat
        self.transcript.show(
            Question(m["content"])
            if m["role"] == "user"
            else Reply(m["content"], m.get("reasoning_content", ""))
            for m in chat.messages
        )
        if chat.unsent:
            self.note(f"The first {chat.unsent} messages are no longer sent.")
        self.status.show_totals(None)

    def show_attachments(self) -> None:
        self._draw_attachments()
        self.backend.count_attachments()

    def offer_text(self, text: str) -> None:
        self.composer.border_title = "Editing; Esc cancels" if self.session.replacing else None
        self.composer.load_text(text)
        self.composer.move_cursor(self.composer.document.end)

    def offer_chats(self, saved: list[Chat]) -> None:
        labels = {f"/resume {c.id}": f"{c.title} · {c.model} · {c.id[:13]}" for c in saved}
        self.app.push_screen(Choice("Saved chats", labels), self._run_chosen)

    def copy_text(self, text: str) -> None:
        self.app.copy_to_clipboard(text)

    def leave(self) -> None:
        self.app.exit()

    def _run_chosen(self, line: str | None) -> None:
        if line:
            self.action_run(line)

    def _draw_attachments(self) -> None:
        box = self.query_one("#attachments", Static)
        box.update(visible("\n".join(map(attachment_line, self.session.attachments))))
        box.display = bool(self.session.attachments)

    def _collect_news(self) -> None:
        for item in self.backend.news():
            self._take(item)
        if (now := time.monotonic()) >= self._next_draw and self.is_current:
            started = time.thread_time()
            self.transcript.catch_up()
            self.status.tick(self.backend.engine if self.busy else None)

            def drawn() -> None:
                self._next_draw = now + min((time.thread_time() - started) / _DRAWING_SHARE, 1)

            if self.busy:
                self.call_after_refresh(drawn)

    def _take(self, item: object) -> None:
        match item:
            case Content(text) | Reasoning(text):
                self._reply.extend(text, isinstance(item, Reasoning))
            case Prefill():
                self.status.show_prefill(item)
            case Loading(seconds):
                self.status.show_loading(seconds)
            case Loaded(engine):
                self.status.show_engine(engine.info)
                if not self.busy:
                    self.note(summary(self.session.entry, engine.info))
            case Answer():
                self._begin_reply()
            case Done() if self.backend.engine:
                self.status.show_totals(item)
                if item.finish_reason != "stop":
                    self.note(why_short(item, self.backend.engine.info).capitalize())
            case Idle():
                self.busy, self._next_draw = False, 0.0
                self._reply.finish()
                if self._unsent is not None:
                    self.offer_text(self._unsent + self.composer.text)
            case Attachment():
                self._draw_attachments()
            case ContextOverflowError() if self.session.chat.messages[self.session.chat.unsent :]:
                self._offer_room(item)
            case Exception():
                self.status.show_loading(None)
                self.transcript.add(Note(explain(item), is_error=True))
            case str():
                self.note(item)

    def _begin_reply(self) -> None:
        self._unsent = self.composer.border_title = None
        messages = self.session.chat.messages
        self.transcript.keep_messages(self.session.last_question)
        self.transcript.add(Question(messages[self.session.last_question]["content"]))
        self._reply = Reply()
        self.transcript.add(self._reply)
        self._draw_attachments()

    def _offer_room(self, error: ContextOverflowError) -> None:
        def chosen(line: str | None) -> None:
            if line and self.action_run(line):
                self.composer.submit()

        ways = {
            "/trim": "Leave the older half out of the context (it stays saved)",
            "/clear": "Send it in a new chat",
            "": "Go back and shorten the message",
        }
        title = f"The context is full: {error.prompt_tokens:,} tokens of {error.ctx:,}"
        self.app.push_screen(Choice(title, ways), chosen)
