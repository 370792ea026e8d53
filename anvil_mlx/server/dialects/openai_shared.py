"""What OpenAI's APIs have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from ...chat.events import Finished
from ...chat.params import GenerationParams
from ...engine import Logprob
from .exchange import Body, Exchange, Frames, Json, Many, Stop


class CompletionBody(Body):
    """What the two completion APIs share."""

    max_tokens: int | None = Field(None, ge=1)
    stop: Stop | Annotated[Many[Stop], Field(max_length=256)] = []
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^\d{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, fail_fast=True)
    n: Literal[1] = 1
    stream_options: Json = {}

    def params(self) -> GenerationParams:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        bias = {int(token): bias for token, bias in self.logit_bias.items()}
        return replace(super().params(), max_tokens=self.max_tokens, stop=stop, logit_bias=bias)


class Completion(Exchange):
    """The wording that the two completion APIs share."""

    named_events = False
    body: CompletionBody
    kinds: tuple[str, str, str]  # the id's prefix, and `object` in a reply and in a chunk

    def envelope(self, choice: Json | None, streamed: bool = True) -> Json:
        blank: Json = {"index": 0, "logprobs": None, "finish_reason": None}
        choices = [] if choice is None else [blank | choice]
        prefix, whole, chunk = self.kinds
        head = {"id": prefix + self.id, "object": chunk if streamed else whole}
        return head | {"created": self.created, "model": self.model, "choices": choices}

    def last_frames(self, choice: Json, done: Finished) -> Frames:
        # Some clients stop reading at the finish reason, so its chunk has llama.cpp's timings.
        seconds = done.generated_tokens / done.decode_tps if done.decode_tps else 0
        timings = {
            "prompt_n": done.prompt_tokens,
            "predicted_n": done.generated_tokens,
            "predicted_ms": 1000 * seconds,
        }
        yield self.envelope(choice | {"finish_reason": done.finish_reason}) | {"timings": timings}
        if self.body.stream_options.get("include_usage"):
            yield self.envelope(None) | {"usage": _usage(done)}
        yield {}

    def whole(self, choice: Json, done: Finished) -> Json:
        return self.envelope(choice | {"finish_reason": done.finish_reason}, False) | {
            "usage": _usage(done)
        }

    def encode(self, frame: Json) -> str:
        return super().encode(frame) if frame else "data: [DONE]\n\n"


def wants_reasoning(effort: object) -> bool | None:
    """None if the request gives no effort."""
    return None if effort is None else bool(effort) and effort != "none"


def logprob_entries(tokens: Sequence[Sequence[Logprob]]) -> list[Json]:
    def entry(one: Logprob) -> Json:
        return {
            "token": one.token.decode(errors="replace"),
            "logprob": one.logprob,
            "bytes": list(one.token),
        }

    return [entry(own) | {"top_logprobs": list(map(entry, top))} for own, *top in tokens]


def _usage(done: Finished) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.generated_tokens,
        "total_tokens": done.prompt_tokens + done.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }
