"""Tokenizes only what is new in a conversation. Clients send all of it at every turn."""

from collections import deque
from collections.abc import Callable, Iterable

_REMEMBERED = 16  # texts
_SHORTEST = 4096  # characters that are worth remembering


class GrowingText:
    """A control token starts afresh, so the tokens before one do not depend on what follows."""

    def __init__(self, tokenize: Callable[[str], list[int]], controls: Iterable[str]) -> None:
        self._tokenize = tokenize
        # Some tokens swallow the space before them.
        self._marks = tuple(
            mark
            for mark in controls
            if tokenize(f"a \n{mark}b") == tokenize("a \n") + tokenize(f"{mark}b")
        )
        self._known: deque[tuple[str, list[int]]] = deque(maxlen=_REMEMBERED)

    def tokenize(self, text: str) -> list[int]:
        last_mark = max(map(text.rfind, self._marks), default=0)
        if last_mark < _SHORTEST:
            return self._tokenize(text)
        starts = [
            (start, tokens)
            for start, tokens in self._known.copy()  # other requests may be adding
            if text.startswith(self._marks, len(start)) and text.startswith(start)
        ]
        start, tokens = max(starts, key=lambda known: len(known[0]), default=("", []))
        if len(start) < last_mark:
            tokens = tokens + self._tokenize(text[len(start) : last_mark])
            self._known.append((text[:last_mark], tokens))
        return tokens + self._tokenize(text[last_mark:])
