"""OpenAI's /v1/completions: plain text, with no template."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import Field

from ...chat.answer import Answer
from ...chat.events import Finished
from ...chat.messages import Message
from ...chat.params import GenerationParams
from ...engine import Logprob
from ..models import Served
from .exchange import Block, Frames, Json, Many
from .openai_shared import Completion, CompletionBody

_ONE = Field(max_length=1)  # a batch of prompts


class _Body(CompletionBody):
    prompt: str | Many[int] | Annotated[Many[str], _ONE] | Annotated[Many[Many[int]], _ONE]
    max_tokens: int = Field(16, ge=1)  # OpenAI's default
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextCompletion(Completion):
    body_type = _Body
    body: _Body
    kinds = "cmpl-", "text_completion", "text_completion"
    _offset = 0  # characters streamed

    def read(self) -> tuple[list[Message], GenerationParams]:
        return [], replace(self.body.params(), logprobs=self.body.logprobs)

    def start(self, served: Served) -> Answer:
        prompt: Any = self.body.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = prompt[0]
        return Answer.to_text(served.engine, prompt, served.with_defaults(self.read()[1]))

    def delta(self, block: Block, text: str, logprobs: Sequence[Sequence[Logprob]]) -> Frames:
        yield self.envelope({"text": text, "logprobs": self._logprobs(logprobs, self._offset)})
        self._offset += len(text)

    def finish(self, done: Finished) -> Frames:
        return self.last_frames({"text": ""}, done)

    def keep_alive(self) -> Json:
        return self.envelope({"text": ""})

    def result(self, done: Finished) -> Json:
        logprobs = self._logprobs([token for block in self.blocks for token in block.logprobs], 0)
        return self.whole({"text": self.joined("content"), "logprobs": logprobs}, done)

    def _logprobs(self, tokens: Sequence[Sequence[Logprob]], offset: int) -> Json | None:
        if self.body.logprobs is None:
            return None
        texts = [token[0].token.decode(errors="replace") for token in tokens]
        return {
            "tokens": texts,
            "token_logprobs": [token[0].logprob for token in tokens],
            "top_logprobs": [
                {t.token.decode(errors="replace"): t.logprob for t in token} for token in tokens
            ],
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
        }
