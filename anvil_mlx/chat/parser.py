"""Sorts a model's text into reasoning, content and tool calls, as it streams."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .events import Content, Piece, Reasoning
from .reader import Parsing, Reader
from .tool_formats import Tool, ToolFormat


class ReasoningMarks(NamedTuple):
    start: str
    end: str
    direct: str = ""  # opens an answer that has no reasoning

    @property
    def closing(self) -> str:
        """What Anvil writes to end a reasoning block for the model."""
        return f"\n{self.end}\n\n"


# Each key is text by which a family's chat templates can be recognised.
_REASONING_MARKS = {
    "<|channel>thought": ReasoningMarks("<|channel>thought", "<channel|>"),
    "<|channel|>analysis": ReasoningMarks(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
    ),
    "</think>": ReasoningMarks("<think>", "</think>"),
    "<think>": ReasoningMarks("<think>", "</think>"),
}


def reasoning_marks(template: str) -> ReasoningMarks | None:
    return next((marks for sign, marks in _REASONING_MARKS.items() if sign in template), None)


class ReplyParser:
    def __init__(
        self,
        marks: ReasoningMarks | None,
        in_reasoning: bool,
        tool_format: ToolFormat | None = None,
        tools: Sequence[Tool] = (),
        new_turn: bool = False,
    ) -> None:
        """`in_reasoning`: the prompt has already opened it. `new_turn`: no words come before."""
        self._new_turn = new_turn
        self.in_reasoning = in_reasoning
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._space = ""
        self._parsing = self._parse(marks, tool_format, tools)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        self._reader.unread += text
        self._reader.ended = last
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _parse(
        self, marks: ReasoningMarks | None, tool_format: ToolFormat | None, tools: Sequence[Tool]
    ) -> Parsing[None]:
        reader, calls, found = self._reader, [tool_format.start] if tool_format else [], None
        if self._new_turn:
            yield from reader.take(" ")  # SentencePiece starts every word with one
        if marks and (self.in_reasoning or (yield from reader.take(marks.start, after_space=True))):
            self.in_reasoning = True
            yield from reader.skip_space()
            found = yield from reader.until(marks.end, *calls, sink=self._trimmed(Reasoning))
            self.in_reasoning = False
            yield from reader.skip_space()
        elif marks and marks.direct:
            yield from reader.take(marks.direct)
        while tool_format:
            self._space = ""
            if found != tool_format.start and not (
                yield from reader.until(*calls, sink=self._trimmed(Content))
            ):
                if self._space:
                    self._emit(Content(self._space))
                return
            found = None
            yield from tool_format.parse(reader, self._emit, tools)
            yield from reader.skip_space()
        yield from reader.until(sink=lambda text: self._emit(Content(text)))

    def _emit(self, piece: Piece) -> None:
        self._pieces.append(piece)

    def _trimmed(self, kind: type[Reasoning | Content]) -> Callable[[str], None]:
        """Space waits for what follows it, since before a marker it is only layout."""

        def sink(text: str) -> None:
            if words := text.rstrip():
                self._emit(kind(self._space + words))
                self._space = ""
            self._space += text[len(words) :]

        return sink
