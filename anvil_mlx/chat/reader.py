"""Text that is still arriving, for parsers. Each is a generator that yields to wait for more."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from .stops import split_at_marker

Result = TypeVar("Result")
Parsing: TypeAlias = Generator[None, None, Result]


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def until(self, *markers: str, sink: Callable[[str], None]) -> Parsing[str | None]:
        """Pass text on as it comes, up to the first marker. Returns it, or None at the end."""
        while True:
            text, marker, self.unread = split_at_marker(self.unread, markers, self.ended)
            if text:
                sink(text)
            if marker or self.ended:
                return marker
            yield

    def gather(self, *markers: str) -> Parsing[tuple[str, str | None]]:
        """(all the text before the first marker, that marker or None at the end)"""
        pieces: list[str] = []
        marker = yield from self.until(*markers, sink=pieces.append)
        return "".join(pieces), marker

    def take(self, expected: str, after_space: bool = False) -> Parsing[bool]:
        """Read `expected` if it comes next. Otherwise nothing is read, not even the space."""
        while True:
            text = self.unread.lstrip() if after_space else self.unread
            if text.startswith(expected):
                self.unread = text[len(expected) :]
                return True
            if self.ended or not expected.startswith(text):
                return False
            yield

    def skip_space(self) -> Parsing[None]:
        while not (text := self.unread.lstrip()) and not self.ended:
            self.unread = ""
            yield
        self.unread = text
