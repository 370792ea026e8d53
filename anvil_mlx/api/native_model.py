"""The `model` of the Python API on the native engine: called as an mlx-lm model is."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.sample_utils import greedy_sampler

from ..chat.stops import until_stop
from ..engine import Engine, Event, Request, check_token_ids
from ..errors import AnvilError, ContextOverflowError
from ..kv_cache.sequence import SequenceCache
from ..native.backends import choose_backend
from ..native.backends.on_mlx import MlxBackend
from ..native.calibration import key_profiles
from ..native.engine import NativeEngine
from ..native.loading.load_plan import cache_settings
from ..native.loading.loader import as_drafter
from ..native.mlx_lm_adapter.structure import examine
from ..native.runners.base import all_logits
from ..native.speculation.speculator import Speculator
from ..options import ModelOptions
from ..turboquant.arrays import Array
from .borrowed_cache import BorrowedCache
from .model import MlxLmArguments, Model, PromptCacheLayer, Tokenizer


class NativeModel(Model):
    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine, NativeEngine)
        self.engine, self.loaded, self.info = engine, engine.model, engine.info
        self._speculators: dict[Model, Speculator] = {}  # by draft model
        # By the id of a cache's first layer, since callers may copy the list.
        self._borrowed: WeakValueDictionary[int, BorrowedCache] = WeakValueDictionary()

    def continuation(
        self, request: Request, stops: Sequence[str], arguments: MlxLmArguments
    ) -> Generator[Event]:
        draft_model, sampler, processors, prompt_cache, prefill_step_size = arguments
        engine, speculator = self.engine, self._speculator(draft_model)
        cache = self._adopt(prompt_cache) if prompt_cache else None
        theirs = (sampler or processors) and MlxLmSampler(request.tokens, sampler, processors or ())
        sequence = engine.sequence(
            request,
            cache.offset if cache else 0,
            sampler=theirs or None,
            chunk=prefill_step_size,
            keep_logits=True,
            drop_first_space=True,
        )
        if cache:
            borrowed = BorrowedCache(self.loaded.runner, cache, sequence)
            self._borrowed[id(cache.for_model[0])] = borrowed
            # The caller may stop reading inside an accepted draft, which a trim must then undo.
            speculator = speculator if cache.always_rewinds else Speculator()
            events = engine.run_alone(sequence, borrowed, speculator)
            return borrowed.watch(until_stop(events, stops))
        if draft_model:
            return until_stop(engine.run_alone(sequence, engine.caches, speculator), stops)
        return until_stop(engine.run(sequence), stops)

    @staticmethod
    def log_probabilities(logits: Array) -> mx.array:
        """Lazy, so a caller who does not look pays only for a copy."""
        logits = mx.array(logits)
        return logits - mx.logsumexp(logits, keepdims=True)

    def make_cache(self, **changes: Any) -> list[PromptCacheLayer]:
        settings = self.loaded.settings
        if changes:
            named = ModelOptions(preset=changes.get("preset", "auto")).explicit_types
            type_k, type_v = named or (settings.type_k, settings.type_v)
            qjl = settings.qjl and changes.get("type_k", type_k).startswith("turbo")
            kept = ModelOptions(type_k=type_k, type_v=type_v, qjl=qjl, sparse_v=settings.sparse_v)
            settings = cache_settings(self.loaded.structure, replace(kept, **changes))
        return self.loaded.runner.new_cache(settings).for_model

    def __call__(self, inputs: mx.array, cache: list[PromptCacheLayer] | None = None) -> mx.array:
        if inputs.ndim != 2 or not inputs.size or (cache is not None and len(inputs) > 1):
            raise AnvilError(f"Expected token ids of shape (1, tokens), not {inputs.shape}.")
        rows = np.array(inputs).tolist()
        return mx.stack([self._logits(ids, cache or self.make_cache()) for ids in rows])

    def _logits(self, tokens: list[int], layers: list[PromptCacheLayer]) -> mx.array:
        cache, runner = self._adopt(layers), self.loaded.runner
        if (length := cache.offset + len(tokens)) > self.info.ctx:
            raise ContextOverflowError(length, self.info.ctx)
        check_token_ids(tokens, self.info.vocabulary)
        return mx.concatenate(list(map(mx.array, all_logits(runner, tokens, cache, runner.chunk))))

    def _adopt(self, layers: list[PromptCacheLayer]) -> SequenceCache:
        """An unfinished stream on the same cache ends here."""
        if earlier := self._borrowed.get(id(layers[0])):
            earlier.give_back()
        return self.loaded.runner.adopt(layers)

    def _speculator(self, draft_model: Model | None) -> Speculator:
        if draft_model is None:
            return self.engine.speculator
        if not isinstance(draft_model, NativeModel):
            raise AnvilError("Load the draft model with anvil_mlx.load, on the native engine.")
        if obstacle := self.loaded.why_no_drafts:
            raise AnvilError(f"This model cannot use a draft model: {obstacle}.")
        if draft_model not in self._speculators:
            ours = self.loaded.tokenizer, self.info.vocabulary
            drafter = as_drafter("draft_model", draft_model.loaded, *ours)
            self._speculators[draft_model] = Speculator([drafter])
        return self._speculators[draft_model]


def cache_for_mlx_lm(
    model: nn.Module, options: ModelOptions, tokenizer: Tokenizer | None
) -> list[PromptCacheLayer]:
    """A compressed cache for a model that mlx-lm loaded. The model is calibrated once."""
    structure = examine(model)
    settings, backend = cache_settings(structure, options), choose_backend(options, None)
    if not isinstance(backend, MlxBackend):  # the CPU kernels would take its weights away
        backend = MlxBackend(options, "mlx-lm runs it", on_gpu=False)
    runner = backend.runner(model, structure)
    if settings.compressed:
        if "anvil_profiles" not in vars(model):
            # Loud channels are a trait of the weights, and show on random tokens too.
            ids = np.random.default_rng(0).integers(structure.vocabulary, size=key_profiles.TOKENS)
            sample = tokenizer.encode(key_profiles.sample_text()) if tokenizer else ids.tolist()
            vars(model)["anvil_profiles"] = key_profiles.measure(runner, model, structure, sample)
        runner.profiles = vars(model)["anvil_profiles"]
    return runner.new_cache(settings).for_model


class MlxLmSampler:
    """Runs a sampler and logits processors written for mlx-lm as the scheduler's sampler."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Callable[..., mx.array] | None,
        processors: Sequence[Callable[..., mx.array]],
    ) -> None:
        self._tokens = mx.array(list(prompt))
        self._sampler = sampler or greedy_sampler
        self._processors = processors

    def __call__(self, logits: Array) -> Array:
        processed = mx.array(logits)[None]
        for processor in self._processors:
            processed = processor(self._tokens, processed)
        token = self._sampler(NativeModel.log_probabilities(processed)).reshape(1)
        if self._processors:
            self._tokens = mx.concatenate([self._tokens, token.astype(self._tokens.dtype)])
        return token
