"""Stop strings, matched on text so that it does not matter how they were tokenized."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from ..engine import Done, Event, Generation, Text


def split_at_marker(text: str, markers: Sequence[str], last: bool) -> tuple[str, str | None, str]:
    """(the text before the first marker, that marker, the rest), for text that is still arriving.

    The first marker is the first to be complete, so it does not matter how the text was split.
    With none, the rest is what could be the start of one, unless this is the `last` of the text.
    """
    if found := [(at + len(m), at, m) for m in markers if (at := text.find(m)) >= 0]:
        end, start, marker = min(found)
        return text[:start], marker, text[end:]
    safe = len(text) if last or not markers else min(_partial_start(text, m) for m in markers)
    return text[:safe], None, text[safe:]


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that could go on to be `marker` starts."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class StopScanner:
    """Lets text through until a stop string, which is then `found`. Feed it nothing after that."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def feed(self, piece: str, last: bool = False) -> str:
        text, self.found, self._held = split_at_marker(self._held + piece, self._stops, last)
        return text


def until_stop(generation: Generation, stops: Sequence[str]) -> Generator[Event]:
    """The generation's events, ended before the first stop string."""
    if not stops:
        yield from generation
        return
    scanner, tokens = StopScanner(stops), 0
    for event in generation:
        if isinstance(event, Done) and scanner.found:
            yield replace(event, finish_reason="stop", generated_tokens=tokens)
        elif not isinstance(event, Text):
            yield event
        elif not scanner.found:
            tokens += 1
            text = scanner.feed(event.text, last=bool(event.finish_reason))
            if scanner.found:
                generation.cancel()
                event = replace(event, finish_reason="stop")
            yield replace(event, text=text)
