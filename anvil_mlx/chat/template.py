"""Turns messages into token ids with the model's chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..engine import Engine
from ..errors import AnvilError, ContextOverflowError
from .messages import Message, teach_tools, tidy
from .parser import reasoning_marks
from .tokenizing import GrowingText
from .tool_formats import HERMES, Tool, own_tool_format

_SAMPLE_CHARACTERS = 2**20
_PROBE = [{"role": "user", "content": "Hello"}]


class Prompt(NamedTuple):
    tokens: list[int]
    boundaries: list[int]  # where the first message ends, and the last two turns start
    in_reasoning: bool  # the template has opened a reasoning block for the model


class ChatTemplate:
    """Only the template makes control tokens. In a message, `<|im_end|>` is just text."""

    def __init__(self, engine: Engine) -> None:
        info = engine.info
        if not info.chat_template:
            raise AnvilError(
                "This model has no chat template, so it is probably a base model. "
                "Use its Instruct version, or continue plain text with --raw -p TEXT."
            )
        self.engine = engine
        self.marks = reasoning_marks(info.chat_template)
        self._own_tools = own_tool_format(info)
        self.tool_format = self._own_tools or HERMES
        self._controls = sorted(info.control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, self._controls)) or r"(?!)")
        # While the template runs, a message's control token is a mark that no text can forge.
        self._mark = secrets.token_hex(12)
        self._marked = re.compile(rf"{self._mark}(\d+)x")

        closed, opened = self.render(_PROBE, add_generation_prompt=False), self.render(_PROBE)
        self._turn_start = engine.tokenize(opened.removeprefix(closed))[:1]
        self._growing = GrowingText(engine.tokenize, set(self._control.findall(opened)))
        try:
            self._has_system_role = "Be brief" in self.render(
                [{"role": "system", "content": "Be brief"}, *_PROBE]
            )
        except AnvilError:
            self._has_system_role = False

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """The prompt for the assistant's next turn. `variables` go to the template."""
        variables = dict(variables or {})
        if not self._own_tools:
            messages = teach_tools(messages, tools)
        elif tools:
            variables["tools"] = [tool.declaration() for tool in tools]
        text = self.render(
            self._masked(tidy(messages, self._has_system_role)), self._masked(variables)
        )
        refuse_if_far_too_long(self.engine, text)
        tokens: list[int] = []
        for index, piece in enumerate(self._marked.split(text)):
            if index % 2:
                tokens += self.engine.tokenize(self._controls[int(piece)], control=False)
            else:
                tokens += self._growing.tokenize(piece)
        turns = [at for at, token in enumerate(tokens) if token in self._turn_start and at > 1]
        in_reasoning = bool(self.marks and text.rstrip().endswith(self.marks.start))
        return Prompt(tokens, sorted({*turns[:1], *turns[-2:]}), in_reasoning)

    def render(
        self,
        messages: list[Any],
        variables: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # sandboxed

        info = self.engine.info
        # Merged in this order, no variable can replace the template or the messages.
        arguments = {**info.special_tokens, **(variables or {})} | {
            "conversations": [messages],
            "chat_template": info.chat_template,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return render_jinja_template(**arguments)[0][0]
        except Exception as error:  # a template is a program, and can raise anything
            raise AnvilError(f"The model's chat template failed: {error}") from error

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{self._mark}{self._controls.index(m[0])}x", value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item) for item in value]
        return value


def refuse_if_far_too_long(engine: Engine, text: str) -> None:
    """Tokenizing 64 MiB takes a minute and gigabytes, so judge a huge prompt by its start."""
    ctx = engine.info.ctx
    sample = text[: max(_SAMPLE_CHARACTERS, 8 * ctx)]
    if len(text) > 2 * len(sample) and (tokens := len(engine.tokenize(sample))) > ctx:
        raise ContextOverflowError(tokens * len(text) // len(sample), ctx, estimated=True)
