"""Turns messages into token ids with the model's chat template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..engine import Engine
from ..errors import AnvilError, ContextOverflowError
from .cancellation import check_cancelled
from .markers import Markers
from .messages import OWN_MARKERS, Message, teach_tools, tidy
from .parser import reasoning_marks
from .tokenizing import GrowingText, refuse_if_far_too_long
from .tool_formats import HERMES, Tool, own_tool_format
from .tool_schemas import well_formed

_PROBE: list[Message] = [{"role": "user", "content": "Hello"}]
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 120.0  # that a template is given
_TOKENS_PER_MESSAGE = 5  # a guess, for a conversation that is too long to count
_TAGS = 2_000_000  # each is flagged, even in text that the template leaves out
# What templates look for in an earlier answer, to find its reasoning.
_REASONING_START = re.compile(r"\s*(<[\w:]{0,16}think>|\[THINK\]|<\|channel>)")
_REASONING_END = re.compile(r"</[\w:]{0,16}think>|\[/THINK\]|<channel\|>|\[BEGIN FINAL RESPONSE\]")


class Prompt(NamedTuple):
    tokens: list[int]
    boundaries: list[int]  # where the first message ends, and the last two turns start
    in_reasoning: bool  # the template has opened a reasoning block for the model


class ChatTemplate:
    """Only the template makes markers' tokens. In a message, `<|im_end|>` is just text."""

    def __init__(self, engine: Engine) -> None:
        info = engine.info
        if not info.chat_template:
            raise AnvilError(
                "This model has no chat template, so it is probably a base model. "
                "Use its Instruct version, or continue plain text with --raw -p TEXT."
            )
        self.engine, self._source = engine, info.chat_template
        self.marks = reasoning_marks(self._source)
        self._own_tools = own_tool_format(info)
        self.tool_format = self._own_tools or HERMES
        self._markers = Markers(engine)
        self._own_controls = [marker for marker in OWN_MARKERS if marker in info.control_tokens]
        self._reasoning_end = [*_REASONING_END.findall(self._source), "</think>"][0]

        closed, opened = self.render(_PROBE, add_generation_prompt=False), self.render(_PROBE)
        self._turn_start = engine.tokenize(opened.removeprefix(closed))[:1]
        self._growing = GrowingText(
            engine.tokenize, {c for c in info.control_tokens if c in opened}
        )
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
        variables: Mapping[str, object] | None = None,
        limit: int | None = None,
    ) -> Prompt:
        """The prompt for the assistant's next turn. `variables` go to the template.

        A prompt of far more than `limit` tokens, by default the context, is refused uncounted.
        """
        limit = limit or self.engine.info.ctx
        refuse_if_far_too_long(self.engine, list(self._kept_texts(messages, tools)), limit)
        if sum(text.count("<") + text.count("[") for text in _texts([messages, variables])) > _TAGS:
            raise AnvilError(f"The conversation has more than {_TAGS:,} brackets. Shorten it.")
        try:
            text = self._flagged_prompt(messages, tools, variables or {}, limit)
        except AnvilError as error:
            # A model can make sense of a malformed schema, but some templates cannot print one.
            mended = [replace(tool, parameters=well_formed(tool.parameters)) for tool in tools]
            if mended == list(tools) or isinstance(error, ContextOverflowError):
                raise
            text = self._flagged_prompt(messages, mended, variables or {}, limit)
        refuse_if_far_too_long(self.engine, [self._markers.unflag(text)], limit)
        tokens = self._markers.tokenize(text, self._growing.tokenize, follows=False)
        turns = [at for at, token in enumerate(tokens) if token in self._turn_start and at > 1]
        in_reasoning = bool(self.marks and text.rstrip().endswith(self.marks.start))
        return Prompt(tokens, sorted({*turns[:1], *turns[-2:]}), in_reasoning)

    def encode_opening(self, text: str) -> list[int]:
        """The first words of an answer, which a caller has written."""
        refuse_if_far_too_long(self.engine, [text])
        return self._markers.tokenize(self._flagged_answer(text), self.engine.tokenize)

    def encode_reasoning(self, text: str) -> list[int]:
        """A model's own reasoning with its marks, which may quote a marker from the prompt."""
        flagged = self._markers.flag(text)
        for mark in filter(None, self.marks or ()):
            flagged = flagged.replace(self._markers.flag(mark), mark, 1)
        return self._markers.tokenize(flagged, self.engine.tokenize)

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        from . import sandbox  # Jinja is slow to import

        # Merged in this order, no variable can replace the messages.
        arguments: dict[str, object] = {"tools": None, "documents": None}
        arguments |= {**self.engine.info.special_tokens, **(variables or {})}
        arguments |= {
            "messages": list(map(_with_thinking, messages)),
            "add_generation_prompt": add_generation_prompt,
        }
        # Some templates look through the whole conversation at each message.
        seconds = min(_LEAST_SECONDS + (len(messages) / 250) ** 2, _MOST_SECONDS)
        characters = 2**22 + 8 * sum(len(text) + 8 for text in _texts(arguments))
        try:
            return sandbox.render(self._source, arguments, seconds, characters)
        except AnvilError as error:  # it may quote a message
            raise AnvilError(self._markers.unflag(str(error))) from None

    def _flagged_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, object],
        limit: int,
    ) -> str:
        """Text is flagged first, so that the markers that Anvil then adds are not."""
        flag = self._markers.flag
        variables = flag(variables)
        tools = [Tool(**flag(vars(tool))) for tool in tools]
        messages = list(map(self._flagged_message, messages))
        if not self._own_tools:
            messages = teach_tools(messages, tools)
        elif tools:
            variables = {**variables, "tools": [tool.declaration() for tool in tools]}
        messages = tidy(messages, self._has_system_role)
        if len(messages) > limit:
            tokens = _TOKENS_PER_MESSAGE * len(messages)
            raise ContextOverflowError(tokens, self.engine.info.ctx, estimated=True)
        for control in self._own_controls:  # to this model it means something else
            for message in messages:
                message["content"] = message["content"].replace(control, flag(control))
        return self.render(messages, variables)

    def _flagged_message(self, message: Message) -> Message:
        if message["role"] != "assistant" or message.get("reasoning_content"):
            return self._markers.flag(message)
        content = self._flagged_answer(message["content"])
        return self._markers.flag(message | {"content": ""}) | {"content": content}

    def _flagged_answer(self, text: str) -> str:
        """The marks around its reasoning stay marks. The first may have been in the prompt."""
        flag = self._markers.flag
        start = found[0] if (found := _REASONING_START.match(text)) else ""
        reasoning, end, answer = text[len(start) :].partition(self._reasoning_end)
        if start or reasoning.endswith("\n") or answer.startswith("\n"):
            return start + flag(reasoning) + end + flag(answer)
        return flag(text)  # it only quotes the mark, as JSON or prose may

    def _kept_texts(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Iterator[str]:
        """What every template writes. Most leave out earlier reasoning."""
        for message in messages:
            check_cancelled()
            content = message["content"]
            is_answer = message["role"] == "assistant"
            yield content.rpartition(self._reasoning_end)[2] if is_answer else content
            for call in message.get("tool_calls", ()):
                yield json.dumps(call["function"], ensure_ascii=False)
        for tool in tools:
            yield json.dumps(vars(tool), ensure_ascii=False)


def _with_thinking(message: Message) -> Mapping[str, object]:
    """gpt-oss's template reads reasoning under that name."""
    if "reasoning_content" in message:
        return {"thinking": message["reasoning_content"], **message}
    return message


def _texts(value: object) -> Iterator[str]:
    """One for each thing in JSON-like `value`: its text, or an empty one."""
    left = [value]
    while left:
        check_cancelled()
        item = left.pop()
        yield item if isinstance(item, str) else ""
        if isinstance(item, dict):
            left += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            left += item
