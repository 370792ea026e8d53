"""Tokenizes no more than it must: only what is new, and only the start of what cannot fit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..engine import Engine
from ..errors import ContextOverflowError
from .cancellation import check_cancelled

_SLICE = 2**14  # characters that are counted at a time
_CHARACTERS_PER_TOKEN = 6  # more than ordinary text has
_REMEMBERED = 16  # texts
_SHORTEST = 4096  # characters that are worth remembering


def refuse_if_far_too_long(engine: Engine, texts: Sequence[str], limit: int | None = None) -> None:
    """Tokenizing 64 MiB takes a minute and gigabytes, so count only until `limit` is well past."""
    limit = limit or engine.info.ctx
    length = sum(map(len, texts))
    if length < _CHARACTERS_PER_TOKEN * limit + _SLICE:
        return
    counted = tokens = 0
    for piece in _batches(texts):
        check_cancelled()
        counted, tokens = counted + len(piece), tokens + len(engine.tokenize(piece))
        if tokens > 1.1 * limit:  # each cut can add a token
            raise ContextOverflowError(tokens * length // counted, engine.info.ctx, estimated=True)


def slices(text: str, size: int) -> Iterator[str]:
    return (text[at : at + size] for at in range(0, len(text), size))


def _batches(texts: Iterable[str]) -> Iterator[str]:
    """The texts joined, in pieces of about `_SLICE` characters."""
    batch = ""
    for text in texts:
        for piece in slices(text, _SLICE):
            batch += piece
            if len(batch) >= _SLICE:
                yield batch
                batch = ""
    yield batch


class GrowingText:
    """Clients send the whole conversation at every turn, so this remembers how texts started.

    A control token starts afresh, so the tokens before one do not depend on what follows.
    """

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
