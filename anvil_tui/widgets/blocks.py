"""What a transcript is made of, each drawn as lines of a given width."""

import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, RenderableType
from rich.markdown import Heading, Markdown
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text
from textual.strip import Strip

from anvil_mlx.chat.attachments import without_files

from ..terminal import visible

_PARSER = MarkdownIt("js-default").disable(["image", "reference"])  # HTML stays text
_CODE_LINES = 40  # of a growing code block, that are highlighted again and again
_QUESTION_LINES, _QUESTION_CHARACTERS = 20, 3000


def visible_segments(line: list[Segment]) -> list[Segment]:
    return [s if s.text.isprintable() else s._replace(text=visible(s.text)) for s in line]


class _Heading(Heading):
    LEVEL_ALIGN: ClassVar = Heading.LEVEL_ALIGN | {"h1": "left"}


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {"heading_open": _Heading}


class Look(NamedTuple):
    console: Console
    width: int
    dark: bool
    unfolded: bool  # reasoning

    def lines(self, renderable: RenderableType) -> list[Strip]:
        options = self.console.options.update(width=self.width, height=None)
        lines = self.console.render_lines(renderable, options, pad=False)
        return [Strip(visible_segments(line)) for line in lines]


class Block:
    def __init__(self, text: str = "") -> None:
        self.text, self.changed = text, False
        self._look: Look | None = None
        self._lines: list[Strip] = []

    def lines(self, look: Look) -> list[Strip]:
        if self.changed or look != self._look:
            self._lines = [*self._draw(look), Strip([])]
            self._look, self.changed = look, False
        return self._lines

    def _draw(self, look: Look) -> list[Strip]:
        raise NotImplementedError


class Note(Block):
    def __init__(self, text: str, is_error: bool = False) -> None:
        super().__init__(text)
        self._style = "bold #d9534f" if is_error else "#888888"

    def _draw(self, look: Look) -> list[Strip]:
        return look.lines(Text(visible(self.text), self._style))


class Question(Block):
    def _draw(self, look: Look) -> list[Strip]:
        whole = without_files(self.text).replace("]\n\n[", "] [")
        shown = "\n".join(whole[:_QUESTION_CHARACTERS].split("\n")[:_QUESTION_LINES])
        text = Text(visible(shown))
        if hidden := len(whole) - len(shown):
            text.append(f"\n… and {hidden:,} more characters", "italic")
        shade = "bold on #26303d" if look.dark else "bold on #cfdcec"
        return look.lines(Padding(text, (0, 1), style=shade))


class Reply(Block):
    """While it grows, only its last Markdown block is parsed and drawn again."""

    def __init__(self, text: str = "", reasoning: str = "") -> None:
        super().__init__(text)
        self.reasoning = reasoning
        self._settled: list[Strip] = []
        self._settled_characters = 0
        self._fence = ""  # the opening line of a code block whose start is settled

    def extend(self, text: str, is_reasoning: bool) -> None:
        self.reasoning += text * is_reasoning
        self.text += text * (not is_reasoning)
        self.changed = True

    def finish(self) -> None:
        """Draw it whole, since highlighting may have lost its place at a cut."""
        self._look, self.changed = None, True

    def _draw(self, look: Look) -> list[Strip]:
        if look != self._look:
            self._settled, self._settled_characters, self._fence = [], 0, ""
        lines = self._tail.split("\n")[:-1]  # a part of a line may yet change its kind
        tokens = _PARSER.parse(visible("\n".join([*lines, ""])))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1:
            self._settle(lines[: starts[-1]], look)
        elif look == self._look and _is_long_code(tokens):
            self._settle(lines[: _CODE_LINES // 2 + starts[0]], look, fence=lines[starts[0]] + "\n")
        tail = _markdown(self._tail, look)[bool(self._fence) :]
        return [*self._draw_reasoning(look), *self._settled, *tail]

    @property
    def _tail(self) -> str:
        return self._fence + self.text[self._settled_characters :]

    def _settle(self, lines: list[str], look: Look, fence: str = "") -> None:
        """Where a code block is cut, its parts lose the padding between them."""
        text = "\n".join([*lines, ""])
        drawn = _markdown(text, look)[bool(self._fence) :]
        self._settled += drawn[:-1] if fence else [*drawn, Strip([])]
        self._settled_characters += len(text) - len(self._fence)
        self._fence = fence

    def _draw_reasoning(self, look: Look) -> list[Strip]:
        if not self.reasoning:
            return []
        folded = f"▸ Reasoning, {len(self.reasoning.split()):,} words (Ctrl-T)"
        text = f"▾ Reasoning\n{visible(self.reasoning)}" if look.unfolded else folded
        return [*look.lines(Text(text, "italic #888888")), Strip([])]


def _is_long_code(tokens: list[Token]) -> bool:
    return [token.type for token in tokens] == ["fence"] and tokens[0].content.count(
        "\n"
    ) > _CODE_LINES


def _markdown(text: str, look: Look) -> list[Strip]:
    markdown = _Markdown("", "github-dark" if look.dark else "friendly", hyperlinks=False)
    markdown.parsed = _PARSER.parse(visible(text))
    for token in markdown.parsed:
        if token.children:
            token.children = list(_with_line_ends(token))
    lines = look.lines(markdown)
    return lines[1:] if lines and not lines[0].text else lines


def _with_line_ends(inline: Token) -> Iterator[Token]:
    """Models write poems, and code with no fence, so line ends and indents are kept."""
    indents = iter(re.findall(r"\n([ \t]*)", inline.content))
    for child in inline.children or ():
        if child.type in ("softbreak", "hardbreak"):
            yield Token("text", "", 0, content="\n" + next(indents, "").expandtabs(4))
        else:  # the parser has decoded entities, and the %-escapes of a link
            yield child.copy(content=visible(child.content))
