"""The `model` of the Python API on the native engine: called as an mlx-lm model is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.sample_utils import greedy_sampler

from ..engine import Generation, Request, check_token_ids
from ..errors import AnvilError, ContextOverflowError
from ..options import ModelOptions
from ..turboquant.arrays import Array
from . import calibration, prompt_cache
from .anatomy import examine
from .blueprint import cache_settings
from .engine import NativeEngine
from .kernel_choice import MlxKernelChoice
from .loader import LoadedModel, as_drafter
from .mlx_runner import MlxRunner
from .runner import Cache, all_logits
from .sequence import NativeRequest

_SLOTS = 16  # generators that a script can read in turns


class Model:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.engine = NativeEngine(loaded, _SLOTS)
        self.info = self.engine.info
        self._drafted: dict[Model, NativeEngine] = {}

    def continuation(
        self,
        request: Request,
        draft_model: "Model | None" = None,
        sampler: Callable[..., mx.array] | None = None,
        logits_processors: Sequence[Callable[..., mx.array]] = (),
        prompt_cache: Cache | None = None,
        prefill_step_size: int | None = None,
    ) -> Generation:
        """With the arguments of mlx-lm's that only this engine can take."""
        own = (
            MlxLmSampler(request.tokens, sampler, logits_processors)
            if sampler or logits_processors
            else None
        )
        native = NativeRequest(
            **vars(request),
            cache=prompt_cache,
            sampler=own,
            keep_logits=True,
            drop_first_space=True,
            chunk=prefill_step_size,
        )
        return self._engine_with(draft_model).generate(native)

    def cached_length(self, cache: Cache) -> int:
        return prompt_cache.cached_length(cache)

    def cut_back(self, cache: Cache, length: int) -> None:
        if (extra := prompt_cache.cached_length(cache) - length) > 0:
            prompt_cache.trim(cache, extra)

    def log_probabilities(self, logits: Array) -> mx.array:
        return log_probabilities(logits)

    def _engine_with(self, draft_model: "Model | None") -> NativeEngine:
        """For mlx-lm's `draft_model` argument."""
        if draft_model is None:
            return self.engine
        if not isinstance(draft_model, Model):
            raise AnvilError("Load the draft model with anvil_mlx.load, on the native engine.")
        if draft_model not in self._drafted:
            if obstacle := self.loaded.why_no_drafts:
                raise AnvilError(f"This model cannot use a draft model: {obstacle}.")
            drafters = [
                as_drafter(
                    "draft_model", draft_model.loaded, self.loaded.tokenizer, self.info.vocabulary
                )
            ]
            self._drafted[draft_model] = NativeEngine(
                replace(self.loaded, drafters=drafters), _SLOTS
            )
        return self._drafted[draft_model]

    def make_cache(self) -> Cache:
        return self.loaded.runner.new_cache(self.loaded.settings)

    def __call__(self, inputs: mx.array, cache: Cache | None = None) -> mx.array:
        """Logits (batch, tokens, vocabulary) for ids (batch, tokens). A cache takes one row."""
        if inputs.ndim != 2 or not inputs.size or (cache is not None and len(inputs) > 1):
            raise AnvilError(f"Expected token ids of shape (1, tokens), not {inputs.shape}.")
        return mx.stack([self._logits(ids, cache or self.make_cache()) for ids in inputs.tolist()])

    def _logits(self, tokens: list[int], cache: Cache) -> mx.array:
        length = prompt_cache.cached_length(cache) + len(tokens)
        if length > self.info.ctx:
            raise ContextOverflowError(length, self.info.ctx)
        check_token_ids(tokens, self.info.vocabulary)
        runner = self.loaded.runner
        return mx.concatenate(list(map(mx.array, all_logits(runner, tokens, cache, runner.chunk))))


def adopt(model: nn.Module, options: ModelOptions, tokenizer: Any = None) -> Cache:
    """A compressed cache for a model that mlx-lm loaded. The model is calibrated once."""
    anatomy = examine(model)
    settings = cache_settings(anatomy, options)
    runner = MlxRunner(model, anatomy, MlxKernelChoice(anatomy.paged.values(), options.kernels))
    if settings.compressed:
        if "anvil_profiles" not in vars(model):
            # Loud channels are a trait of the weights, and show on random tokens too.
            noise = np.random.default_rng(0).integers(anatomy.vocabulary, size=calibration.TOKENS)
            sample = tokenizer.encode(calibration.sample_text()) if tokenizer else noise.tolist()
            vars(model)["anvil_profiles"] = calibration.measure(runner, model, sample)
        runner.profiles = vars(model)["anvil_profiles"]
    return runner.new_cache(settings)


def log_probabilities(logits: Array) -> mx.array:
    """Lazy, so a caller who does not look pays only for a copy."""
    logits = mx.array(logits)
    return logits - mx.logsumexp(logits, keepdims=True)


class MlxLmSampler:
    """Runs a sampler and logits processors written for mlx-lm as the scheduler's sampler."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Callable[..., mx.array] | None,
        processors: Sequence[Callable[..., mx.array]],
    ) -> None:
        self._tokens = mx.array(prompt)
        self._sampler = sampler or greedy_sampler
        self._processors = processors

    def __call__(self, logits: Array) -> Array:
        processed = mx.array(logits)[None]
        for processor in self._processors:
            processed = processor(self._tokens, processed)
        token = self._sampler(log_probabilities(processed)).reshape(1)
        if self._processors:
            self._tokens = mx.concatenate([self._tokens, token.astype(self._tokens.dtype)])
        return token
