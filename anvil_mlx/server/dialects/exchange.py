"""One request and its reply. A dialect says how to read the first and how to word the second."""

import codecs
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from ...chat.answer import Answer
from ...chat.cancellation import check_cancelled
from ...chat.events import Arguments, ChatEvent, Content, Finished, Reasoning, ToolCall
from ...chat.messages import Message
from ...chat.params import GenerationParams
from ...engine import Logprob
from ...errors import AnvilError
from ...options import Number, Sampling, options_of
from ..bodies import MAX_NESTING, JsonParser
from ..failures import HttpError
from ..models import Served

Json: TypeAlias = dict[str, object]
Frames: TypeAlias = Iterator[Json]
BlockKind: TypeAlias = Literal["reasoning", "content", "call"]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Item = TypeVar("Item")
# Every list in a request is one of these. Otherwise pydantic builds an error for each bad item.
Many: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]

_KINDS: dict[type, BlockKind] = {Reasoning: "reasoning", Content: "content", Arguments: "call"}


class Fields(BaseModel):
    """Unknown fields are ignored, and null means "not given"."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        check_cancelled()
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


def _sampling_field(name: str, alias: str | None = None) -> Any:
    """A field with the range of that option of `Sampling`."""
    allowed = options_of(Sampling)[name].parse
    assert isinstance(allowed, Number)
    return Field(None, ge=allowed.low, le=allowed.high, alias=alias)


class Body(Fields):
    """What every dialect takes. Some of it is llama.cpp's and vLLM's, and not the API's own."""

    model: str = ""
    stream: bool = False
    temp: float | None = _sampling_field("temp", alias="temperature")
    top_p: float | None = _sampling_field("top_p")
    min_p: float | None = _sampling_field("min_p")
    repetition_penalty: float | None = _sampling_field("repetition_penalty")
    presence_penalty: float | None = _sampling_field("presence_penalty")
    frequency_penalty: float | None = _sampling_field("frequency_penalty")
    # Clients send more than `Sampling` takes: -1 for no top-k, and negative seeds.
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] | None = None
    seed: Annotated[int, AfterValidator(lambda seed: seed % 2**64)] | None = None
    chat_template_kwargs: Json = {}
    reasoning_budget: int | None = Field(None, ge=0)

    def params(self) -> GenerationParams:
        """From these common fields. Each dialect adds its own."""
        return GenerationParams(
            sampling=self.model_dump(include=set(options_of(Sampling)), exclude_none=True),
            variables=self.chat_template_kwargs,
            reasoning_budget=self.reasoning_budget,
        )


class Part(Fields):
    type: str
    text: str = ""


def text_of(content: str | Sequence[Part]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            raise AnvilError(
                f"Content of type {part.type} is not supported: Anvil reads only text."
            )
    return "\n".join(part.text for part in content)


def arguments_of(text: str, parser: JsonParser | None = None) -> Json:
    """Templates and some clients want a dict, also when a model wrote nonsense."""
    try:
        parsed = (parser or JsonParser()).parse(
            bytearray(text or "{}", "utf-8", "backslashreplace")
        )
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": text}


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


@dataclass
class Block:
    """A run of one kind of output."""

    kind: BlockKind
    index: int
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Sequence[Logprob]] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Exchange(ABC):
    named_events: ClassVar[bool] = True  # whether each frame's `type` is also its SSE event name
    body_type: ClassVar[type[Body]]
    body: Body

    def __init__(self, text: bytearray) -> None:
        self.json = JsonParser()
        if text.startswith(codecs.BOM_UTF8):
            del text[: len(codecs.BOM_UTF8)]
        try:
            content = self.json.parse(text)
        except ValueError as error:
            raise HttpError(400, f"The body is not JSON: {error}.") from None
        except RecursionError:
            raise HttpError(
                400, f"The JSON is nested more than {MAX_NESTING} levels deep."
            ) from None
        self.body = self.body_type.model_validate(content)
        self.id, self.created = new_id(""), int(time.time())
        self.blocks: list[Block] = []
        self.model = ""
        self.prompt_tokens = 0

    @abstractmethod
    def read(self) -> tuple[list[Message], GenerationParams]: ...

    def start(self, served: Served) -> Answer:
        messages, params = self.read()
        return Answer.to_chat(
            served.template, served.with_system(messages), served.with_defaults(params)
        )

    def frames(self, event: ChatEvent) -> Frames:
        """Take in an event, and give what a stream says of it."""
        if isinstance(event, Finished):
            yield from self._close_last()
            yield from self.finish(event)
        elif isinstance(event, ToolCall):
            yield from self._begin(Block("call", len(self.blocks), event.name))
        elif isinstance(event, Reasoning | Content | Arguments):
            if not self.blocks or self.blocks[-1].kind != _KINDS[type(event)]:
                yield from self._begin(Block(_KINDS[type(event)], len(self.blocks)))
            logprobs = event.logprobs if isinstance(event, Content) else ()
            self.blocks[-1].pieces.append(event.text)
            self.blocks[-1].logprobs += logprobs
            yield from self.delta(self.blocks[-1], event.text, logprobs)

    def encode(self, frame: Json) -> str:
        name = f"event: {frame['type']}\n" if self.named_events else ""
        return f"{name}data: {json.dumps(frame, separators=(',', ':'))}\n\n"

    def joined(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def opening(self) -> Frames:
        yield from ()

    def open_block(self, block: Block) -> Frames:
        yield from ()

    def close_block(self, block: Block) -> Frames:
        yield from ()

    @abstractmethod
    def delta(self, block: Block, text: str, logprobs: Sequence[Sequence[Logprob]]) -> Frames: ...

    @abstractmethod
    def finish(self, done: Finished) -> Frames: ...

    @abstractmethod
    def keep_alive(self) -> Json:
        """A real event: clients' idle timers do not count comment lines."""

    @abstractmethod
    def result(self, done: Finished) -> Json:
        """The whole reply, where it is not streamed."""

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(
            error.status, "server_error" if error.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": error.message, "type": kind, "param": None, "code": error.code}
        }

    def error_frame(self, error: HttpError) -> Json:
        return self.error_body(error)

    def _begin(self, block: Block) -> Frames:
        yield from self._close_last()
        self.blocks.append(block)
        yield from self.open_block(block)

    def _close_last(self) -> Frames:
        for block in self.blocks[-1:]:
            yield from self.close_block(block)
