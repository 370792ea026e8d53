"""One chat as it goes on: what is attached, what is sent and what is saved. It draws nothing."""

import threading

from anvil_mlx import options
from anvil_mlx.chat.answer import Answer
from anvil_mlx.chat.attachments import Attachment, without_files
from anvil_mlx.chat.conversation import Conversation
from anvil_mlx.engine import Engine
from anvil_mlx.errors import AnvilError
from anvil_mlx.store.chats import Chat
from anvil_mlx.store.registry import Entry

_TITLE_LENGTH = 50
_COUNTED_CHARACTERS = 2**20  # of a longer attachment, the rest is taken to be alike


class Session:
    def __init__(
        self, entry: Entry, attachments: list[Attachment], chat: Chat | None = None
    ) -> None:
        self.entry, self.attachments = entry, attachments
        self.name = entry.display_name
        self.replacing = False  # the next message takes the last one's place
        self._answering: tuple[Answer, int] | None = None  # and its place among the messages
        self._saving = threading.RLock()
        self.switch_to(chat)

    def use(self, engine: Engine) -> None:
        self._conversation = Conversation(engine, self.entry.flags)

    def switch_to(self, chat: Chat | None) -> None:
        """None starts a new one."""
        self.chat = chat or Chat(self.name, self.entry.flags.get("system"))
        self.replacing = False

    @property
    def last_question(self) -> int:
        """Its place among the messages."""
        asked = [i for i, message in enumerate(self.chat.messages) if message["role"] == "user"]
        if not asked:
            raise AnvilError("There is no message yet.")
        return asked[-1]

    def count(self, attachment: Attachment) -> None:
        sample = attachment.text[:_COUNTED_CHARACTERS]
        tokens = self._conversation.engine.tokenize(sample, control=False)
        attachment.tokens = len(tokens) * len(attachment.text) // len(sample)

    def ask(self, text: str) -> Answer:
        """Start answering, and save the question. A refusal changes nothing."""
        try:
            chat, text = self.chat, options.text(text)
        except ValueError:
            raise AnvilError("The message is not UTF-8. Set the terminal to UTF-8.") from None
        question = "\n\n".join(filter(None, [*(a.text for a in self.attachments), text]))
        kept = chat.messages[: self.last_question] if self.replacing else chat.messages
        answer = self._conversation.ask(question, kept[chat.unsent :], chat.system, chat.own_id())
        chat.messages = [*kept, {"role": "user", "content": question}]
        chat.unsent = min(chat.unsent, len(kept))
        if not kept:
            chat.title = " ".join(without_files(text or question)[:999].split())[:_TITLE_LENGTH]
        self.attachments, self.replacing = [], False
        try:
            chat.save()
        except OSError:
            answer.cancel()
            raise
        self._answering = answer, len(chat.messages)
        return answer

    def save_answer(self) -> None:
        """As much as there is of the answer under way, if one is. Safe from any thread."""
        with self._saving:
            if self._answering:
                answer, place = self._answering
                reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
                message = {"role": "assistant", "content": answer.text} | reasoning
                self.chat.messages[place:] = [message]
                self.chat.save()

    def end_answer(self) -> None:
        """However it ended. If a signal cuts this short, it can be called again."""
        with self._saving:
            if self._answering:
                self._answering[0].cancel()
            try:
                self.save_answer()
            except OSError:
                self._answering = None  # the messages hold it, for the next save
                raise
            self._answering = None

    def undo(self) -> None:
        del self.chat.messages[self.last_question :]
        self.chat.unsent, self.replacing = min(self.chat.unsent, len(self.chat.messages)), False
        self.chat.save()

    def trim(self) -> None:
        """Stop sending the older half of the turns. They stay in the saved chat."""
        messages, unsent = self.chat.messages, self.chat.unsent
        starts = [i for i in range(unsent, len(messages)) if messages[i]["role"] == "user"]
        if not starts:
            raise AnvilError("There is no earlier turn to leave out.")
        self.chat.unsent = [*starts, len(messages)][(len(starts) + 1) // 2]
        self.chat.save()
