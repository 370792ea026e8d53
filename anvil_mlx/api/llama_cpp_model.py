"""The `model` and `tokenizer` of the Python API on llama.cpp."""

import weakref
from collections.abc import Sequence
from typing import Any

from ..chat.template import ChatTemplate
from ..engine import Generation, Request
from ..errors import AnvilError
from ..fallback.engine import LlamaCppEngine


class Model:
    def __init__(self, engine: LlamaCppEngine) -> None:
        self.engine, self.info = engine, engine.info
        weakref.finalize(self, engine.close)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise AnvilError(
            "Logits and caches need the native engine, and this model is on llama.cpp."
        )

    def continuation(self, request: Request, **extras: Any) -> Generation:
        for name in extras:
            raise AnvilError(f"{name} needs the native engine, and this model is on llama.cpp.")
        return self.engine.generate(request)

    def log_probabilities(self, logits: None) -> None:
        """llama.cpp keeps its logits to itself."""


class Tokenizer:
    """The part of a transformers tokenizer that scripts use."""

    def __init__(self, engine: LlamaCppEngine) -> None:
        self._engine = engine
        self.chat_template = engine.info.chat_template
        self.bos_token, self.eos_token = map(
            engine.info.special_tokens.get, ("bos_token", "eos_token")
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [*self._engine.info.start_tokens] * add_special_tokens + self._engine.tokenize(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._engine.detokenize(tokens)

    def apply_chat_template(
        self,
        messages: list[Any],
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        text = ChatTemplate(self._engine).render(messages, variables, add_generation_prompt)
        return self._engine.tokenize(text) if tokenize else text
