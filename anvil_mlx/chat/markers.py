"""Keeps a marker in somebody's text, such as `<|im_end|>` or `</think>`, from becoming its token.

A marker is a control token, or a tag that the vocabulary has as one token. Tokenizers match the
second kind wherever they see it, and have no switch for that. So it takes two steps:

1. Before the template runs, `flag` puts a secret number after each character of a message that
   could start a marker. The flag stays with it however the template joins or trims the text.
2. `tokenize` takes the flags out, and cuts the text inside each marker that starts at one. The
   pieces are tokenized apart, so no tokenizer sees the marker whole.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

from ..engine import Engine
from .cancellation import check_cancelled
from .tokenizing import slices

_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[A-Z/][A-Z_\d]{2,64}\]")
_TAG_START = r"<|\[(?![^A-Z/\s])"
_LIKE_HTML = re.compile(r"</?(?!think)([a-z]+|h[1-6])>")
_WORD_END = re.compile(r"\w\W")
_SLICE = 2**16  # characters that one regular expression may hold the GIL for


class Markers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._controls = frozenset(filter(None, engine.info.control_tokens))
        others = sorted((c for c in self._controls if not _TAG.fullmatch(c)), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, others), _TAG.pattern]))
        self._start = re.compile("|".join({_TAG_START, *map(_start_of, others)}))
        self._flag = str(10**13 + secrets.randbelow(9 * 10**13))  # no filter changes digits
        self._newline = engine.tokenize("\n")
        self._is_one_token = lru_cache(maxsize=2**12)(
            lambda tag: len(self._following(tag, engine.tokenize)) == 1
        )

    def flag(self, value: Any) -> Any:
        """A copy of JSON-like `value`, with all its text flagged."""
        check_cancelled()
        if isinstance(value, str):
            if len(value) > _SLICE:
                return "".join(map(self.flag, slices(value, _SLICE)))
            return self._start.sub(lambda start: start[0] + self._flag, value)
        if isinstance(value, Mapping):
            return {self.flag(key): self.flag(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.flag(item) for item in value]
        return value

    def unflag(self, text: str) -> str:
        return text.replace(self._flag, "")

    def tokenize(
        self, flagged: str, tokenize: Callable[[str], list[int]], follows: bool = True
    ) -> list[int]:
        """`follows`: the text is not the start of the prompt."""
        tokens: list[int] = []
        for piece in filter(None, self._split(flagged)):
            check_cancelled()
            if len(piece) == 1:  # it may be a marker, of the one kind that cannot be cut
                tokens += self._following(piece, partial(self._engine.tokenize, control=False))
            else:
                tokens += self._following(piece, tokenize) if follows or tokens else tokenize(piece)
        return tokens

    def _split(self, flagged: str) -> Iterator[str]:
        """The text without its flags, in pieces that hold none of the flagged markers."""
        parts = flagged.split(self._flag)
        text, cuts = "".join(parts), {0}
        for end in accumulate(map(len, parts[:-1])):
            check_cancelled()
            found = self._marker.match(text, start := end - 1)
            if found and self._is_marker(marker := found[0]):
                # Tokenizers split at the end of a word anyway, so a cut there changes nothing else.
                word_end = _WORD_END.search(marker)
                cuts.add(start + (word_end.start() if word_end else 0) + 1)
                if len(marker) == 1:
                    cuts.add(start)
        return (text[start:end] for start, end in pairwise([*sorted(cuts), len(text)]))

    def _following(self, piece: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """As it is tokenized after other text. Alone, SentencePiece would put a space before it."""
        tokens, skipped = tokenize(f"\n{piece}"), len(self._newline)
        return tokens[skipped:] if tokens[:skipped] == self._newline else tokenize(piece)

    def _is_marker(self, text: str) -> bool:
        if text in self._controls:
            return True
        if not re.search(r"\w|\|.\|", text):  # as `<?>`, which an ordinary merge can make
            return False
        if _LIKE_HTML.fullmatch(text) and self._is_one_token("<table>"):
            # Gemma has HTML's tags as tokens, and has read them as ordinary text.
            return text in (self._engine.info.chat_template or "") and self._is_one_token(text)
        return self._is_one_token(text)


def _start_of(control: str) -> str:
    """Matches its first character. A letter counts only before all the rest: keys are text too."""
    first, rest = re.escape(control[0]), control[1:]
    if re.match(r"[\w\s]", control, re.ASCII):
        return f"{first}(?={re.escape(rest)})"
    return rf"{first}(?={re.escape(rest[:1])}|\s|$)"
