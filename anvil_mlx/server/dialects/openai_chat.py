"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from ...chat.events import Finished
from ...chat.messages import Message
from ...chat.params import GenerationParams
from ...chat.tool_formats import Tool
from ...engine import Logprob
from ...errors import AnvilError
from ..bodies import JsonParser
from .exchange import Block, Fields, Frames, Json, Many, Part, arguments_of, text_of, tool_call
from .openai_shared import Completion, CompletionBody, logprob_entries, wants_reasoning


class _Function(Fields):
    name: str
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    arguments: str | Json = ""


class _WithFunction(Fields):
    """A tool, a call of one, or a choice of one."""

    type: Literal["function"] = "function"
    function: _Function
    id: str = ""


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[_WithFunction] = []
    tool_call_id: str = ""


class _JsonSchema(Fields):
    shape: Json = Field(alias="schema")


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _Body(CompletionBody):
    messages: Many[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Many[_WithFunction] = []
    tool_choice: Literal["auto", "none", "required"] | _WithFunction = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format(type="text")
    reasoning_effort: str | None = None
    modalities: Many[Literal["text"]] = []
    functions: None = None  # superseded by `tools`


class ChatCompletion(Completion):
    body_type = _Body
    body: _Body
    kinds = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self) -> tuple[list[Message], GenerationParams]:
        body, choice, wanted = self.body, self.body.tool_choice, self.body.response_format
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise AnvilError("response_format.json_schema is missing.")
        schema = wanted.json_schema.shape if wanted.json_schema else {"type": "object"}
        return [_message(message, self.json) for message in body.messages], replace(
            body.params(),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            schema=None if wanted.type == "text" else schema,
            tools=[
                Tool(t.function.name, t.function.description, t.function.parameters)
                for t in body.tools
            ],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            one_call=not body.parallel_tool_calls,
            think=wants_reasoning(body.reasoning_effort),
        )

    def opening(self) -> Frames:
        yield self.envelope({"delta": {"role": "assistant", "content": ""}})

    def open_block(self, block: Block) -> Frames:
        if block.kind == "call":
            yield self._call_delta(_call(block))

    def delta(self, block: Block, text: str, logprobs: Sequence[Sequence[Logprob]]) -> Frames:
        if block.kind == "call":
            yield self._call_delta({"function": {"arguments": text}})
        else:
            key = "content" if block.kind == "content" else "reasoning_content"
            yield self.envelope({"delta": {key: text}, "logprobs": self._logprobs(logprobs)})

    def finish(self, done: Finished) -> Frames:
        return self.last_frames({"delta": {}}, done)

    def keep_alive(self) -> Json:
        return self.envelope({"delta": {}})

    def result(self, done: Finished) -> Json:
        calls = [_call(block) for block in self.blocks if block.kind == "call"]
        message: Json = {
            "role": "assistant",
            "content": self.joined("content") or (None if calls else ""),
        }
        extras = {"reasoning_content": self.joined("reasoning"), "tool_calls": calls}
        message |= {name: value for name, value in extras.items() if value}
        logprobs = self._logprobs([token for block in self.blocks for token in block.logprobs])
        return self.whole({"message": message, "logprobs": logprobs}, done)

    def _call_delta(self, call: Json) -> Json:
        index = sum(block.kind == "call" for block in self.blocks) - 1
        return self.envelope({"delta": {"tool_calls": [{"index": index} | call]}})

    def _logprobs(self, tokens: Sequence[Sequence[Logprob]]) -> Json | None:
        return {"content": logprob_entries(tokens)} if self.body.logprobs else None


def _message(message: _Message, parser: JsonParser) -> Message:
    turn: Message = {"role": message.role, "content": text_of(message.content)}
    if reasoning := message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = reasoning
    for call in message.tool_calls:
        written = call.function.arguments
        arguments = arguments_of(written, parser) if isinstance(written, str) else written
        turn.setdefault("tool_calls", []).append(tool_call(call.id, call.function.name, arguments))
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    return turn


def _call(block: Block) -> Json:
    return {
        "id": f"call_{block.id}",
        "type": "function",
        "function": {"name": block.name, "arguments": block.text},
    }
