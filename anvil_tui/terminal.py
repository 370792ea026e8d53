"""Writing to the terminal. Whatever a model or a file name holds is shown, never acted on."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

# Control characters become their Unicode pictures, so an escape sequence reads as ␛[31m.
_VISIBLE = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
_VISIBLE |= {code: f"\\x{code:02x}" for code in range(0x7F, 0xA0)}
# Surrogates cannot be written at all. Some stand for a name's bytes that are not UTF-8.
_VISIBLE |= {code: f"\\u{code:04x}" for code in range(0xD800, 0xE000)}
_VISIBLE |= {0xDC00 + byte: f"\\x{byte:02x}" for byte in range(0x80, 0x100)}
_ONE_LINE = _VISIBLE | {ord("\n"): "␊", ord("\t"): "␉"}


def visible(text: str) -> str:
    return text.translate(_VISIBLE)


@cache
def console(stderr: bool = True) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(message: str, style: str = "dim", end: str = "\n") -> None:
    """A line for the user, on stderr: stdout is for answers and reports."""
    console().print(visible(message), style=style, soft_wrap=True, end=end)


def explain(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller --ctx, or --weights q4."
    return str(error) or type(error).__name__


def write_answer(text: str) -> None:
    """A pipe or a file gets the text exactly."""
    sys.stdout.write(visible(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def print_text(text: str) -> None:
    print(visible(text))


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut, so a name can be copied from them."""
    lines = [[cell.translate(_ONE_LINE) for cell in row] for row in [headers, *rows] if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def bar(share: float, width: int = 20) -> str:
    """More than the whole ends in an arrow."""
    filled = max(round(min(share, 1) * width), share > 0)
    return "█" * filled + "░" * (width - filled) + ("▶" if share > 1 else " ")


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage().rstrip()
            if record.exc_info and (error := record.exc_info[1]):
                message += f": {type(error).__name__}: {error}"
            say(message, "yellow" if record.levelno >= logging.WARNING else "dim")
        except Exception:  # as logging asks of a handler: it never fails its caller
            self.handleError(record)
