"""One turn of a chat, from messages to understood events, on any engine."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from ..engine import Done, Engine, Logprob, Prefill, Request, Text
from ..options import Sampling, build
from .cancellation import check_cancelled
from .events import ChatEvent, Content, Finished, Piece, Reasoning, ToolCall
from .forced_calls import call_schema, parse_forced_call
from .messages import Message
from .params import GenerationParams
from .parser import ReplyParser
from .stops import Scanner
from .template import ChatTemplate
from .tokenizing import refuse_if_far_too_long


class Answer:
    """It starts when it is made, so a prompt that is refused is refused at once.

    Closing a reasoning block early, or holding what follows it to a schema, takes a second request
    that continues the first. The prefix cache makes that cheap, and no engine needs to know.
    """

    def __init__(
        self,
        engine: Engine,
        tokens: list[int],
        params: GenerationParams,
        parser: ReplyParser | None = None,
        boundaries: Sequence[int] = (),
        closing: str = "",
        schema_waits: bool = False,
        encode_reasoning: Callable[[str], list[int]] | None = None,
    ) -> None:
        """`closing` ends a reasoning block. With `schema_waits`, reasoning or a call may lead."""
        sampling = build(Sampling, {**engine.info.sampling_defaults, **params.sampling})
        self._request = Request(
            tokens,
            sampling,
            params.max_tokens,
            params.logit_bias,
            params.logprobs,
            params.schema,
            boundaries,
            params.chat,
        )
        self._engine, self._params, self._closing = engine, params, closing
        self._encode_reasoning = encode_reasoning or engine.tokenize
        self._parser = parser or ReplyParser(None, False)
        self._schema_waits = schema_waits and params.schema is not None
        if params.schema is not None:
            from ..decoding.grammar import compile_schema

            compile_schema(params.schema)
        check_cancelled()
        self._generation = engine.generate(
            replace(self._request, schema=None) if self._schema_waits else self._request
        )
        self._scanner = Scanner(params.stop)
        self._pieces: list[Piece] = []
        self._logprobs: list[Sequence[Logprob]] = []
        self._written: list[str] = []  # as the model wrote it
        self._reasoning_tokens = self._calls = 0
        self._cut: str | None = None  # why the rest of the generation is not wanted
        self._stop_string: str | None = None
        self._cancelled = False

    @classmethod
    def to_chat(
        cls, template: ChatTemplate, messages: Sequence[Message], params: GenerationParams
    ) -> "Answer":
        engine, marks, calls = template.engine, template.marks, template.tool_format
        forced = params.tool_choice == "required"
        variables = params.template_variables
        prompt = template.encode(messages, params.tools, variables)
        tokens, in_reasoning = prompt.tokens, prompt.in_reasoning
        closing = f"\n{marks.end}\n\n" if marks else ""
        if (
            in_reasoning and variables.get("enable_thinking") is False
        ):  # the template cannot turn it off
            tokens, in_reasoning = tokens + engine.tokenize(closing), False
        tokens = tokens + template.encode_opening(params.opening)

        may_call = bool(params.tools) and params.tool_choice != "none"
        if forced:
            calls = calls._replace(parse=parse_forced_call)
        parser = ReplyParser(
            marks, in_reasoning, calls if may_call else None, params.tools, not params.opening
        )
        if forced:
            params = replace(params, schema=call_schema(params))
            tokens = tokens + engine.tokenize(calls.opening)
            parser.feed(calls.opening)
        elif params.tools and not may_call and len(start := engine.tokenize(calls.start)) == 1:
            params = replace(params, logit_bias={**params.logit_bias, start[0]: -100.0})
        waits = not forced and (
            in_reasoning
            or may_call
            or bool(marks and variables.get("enable_thinking") is not False)
        )
        return cls(
            engine,
            tokens,
            params,
            parser,
            prompt.boundaries,
            closing,
            waits,
            template.encode_reasoning,
        )

    @classmethod
    def to_text(cls, engine: Engine, text: str, params: GenerationParams) -> "Answer":
        """Continues plain text, with no template."""
        refuse_if_far_too_long(engine, [text])
        tokens, start = engine.tokenize(text), list(engine.info.start_tokens)
        return cls(engine, tokens if tokens[: len(start)] == start else start + tokens, params)

    @property
    def prompt_tokens(self) -> int:
        return len(self._request.tokens)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if isinstance(piece, Content))

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._pieces if isinstance(piece, Reasoning))

    def cancel(self) -> None:
        self._cancelled = True
        self._generation.cancel()

    def __iter__(self) -> Iterator[ChatEvent]:
        first = done = yield from self._read()
        while self._cut in ("reasoning", "schema") and not self._cancelled:
            if not (yield from self._continue()):
                done = replace(done, finish_reason="length")
                break
            done = yield from self._read(show_prefill=False)
        if self._cut is None:
            yield from self._deliver(self._parser.feed("", last=True))
        if held := self._scanner.flush() * (self._cut != "stop"):
            yield from self._hand_out(Content(held))
        yield self._finished(first, done)

    def _read(self, show_prefill: bool = True) -> Generator[ChatEvent, None, Done]:
        for event in self._generation:
            if isinstance(event, Prefill) and show_prefill:
                yield event
            elif isinstance(event, Text) and not self._cut:
                was_reasoning = self._parser.in_reasoning
                self._written.append(event.text)
                pieces = self._parser.feed(event.text)
                if was_reasoning or self._parser.in_reasoning:
                    self._reasoning_tokens += 1
                elif event.logprobs and event.finish_reason != "stop":
                    self._logprobs.append(event.logprobs)
                yield from self._deliver(pieces)
                budget = self._params.reasoning_budget
                if (
                    self._parser.in_reasoning
                    and budget is not None
                    and self._reasoning_tokens >= budget
                ):
                    self._cut = "reasoning"
                if self._cut:
                    self._generation.cancel()
        assert isinstance(event, Done)
        return event

    def _deliver(self, pieces: list[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if isinstance(piece, ToolCall) and self._calls and self._params.one_call:
                self._cut = "call"
            elif isinstance(piece, Content) and self._schema_waits and not self._calls:
                self._cut = "schema"  # it has begun to answer freely
            if self._cut:
                return
            if isinstance(piece, Content):
                text, self._stop_string = self._scanner.feed(piece.text)
                self._cut = "stop" if self._stop_string else None
                piece = Content(text)
            self._calls += isinstance(piece, ToolCall)
            yield from self._hand_out(piece)

    def _hand_out(self, piece: Piece) -> Iterator[Piece]:
        if isinstance(piece, Content):
            if not piece.text:
                return
            piece, self._logprobs = Content(piece.text, self._logprobs), []
        self._pieces.append(piece)
        yield piece

    def _continue(self) -> Generator[Piece, None, bool]:
        """Close the reasoning, and ask for the answer proper. False if there is no room for one."""
        reasoning = "".join(self._written[: self._reasoning_tokens])
        del self._written[self._reasoning_tokens :]
        cut, self._cut, self._logprobs = self._cut, None, []
        if cut == "reasoning":
            yield from self._deliver(self._parser.feed(self._closing))
            self._written[-1] += self._closing
            reasoning += self._closing
        if cut == "schema" or not self._params.tools:
            self._schema_waits = False
        if cut == "schema":
            self._parser = ReplyParser(None, False)
        tokens = [*self._request.tokens, *self._encode_reasoning(reasoning)]
        left = (self._params.max_tokens or self._engine.info.ctx) - len(self._written)
        if left < 1 or len(tokens) >= self._engine.info.ctx:
            return False
        schema = None if self._schema_waits else self._params.schema
        self._generation = self._engine.generate(
            replace(self._request, tokens=tokens, max_tokens=left, schema=schema)
        )
        if self._cancelled:
            self._generation.cancel()
        return True

    def _finished(self, first: Done, last: Done) -> Finished:
        reason = "stop" if self._cut in ("stop", "call") else last.finish_reason
        return replace(
            Finished(**vars(last)),
            finish_reason="tool_calls" if reason == "stop" and self._calls else reason,
            prompt_tokens=first.prompt_tokens,
            cached_tokens=first.cached_tokens,
            prefill_tps=first.prefill_tps,
            generated_tokens=len(self._written),
            reasoning_tokens=self._reasoning_tokens,
            stop_string=self._stop_string,
        )
