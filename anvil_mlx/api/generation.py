"""`load`, `generate` and `stream_generate`, called as mlx-lm's are."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import routing
from ..chat.stops import until_stop
from ..engine import Prefill, Request, Text, TokenTimer
from ..errors import AnvilError, OptionError
from ..memory.budget import peak_memory
from ..options import ModelOptions, Sampling, build, overlay, parse_options, texts
from ..store import catalog, open_files
from . import llama_cpp_model

_LLAMA_CPP_SLOTS = 1  # it allocates a whole context for each


@dataclass
class GenerationResponse:
    """One generated token. The fields are those of mlx-lm's class."""

    text: str
    token: int
    logprobs: Any  # a lazy mx.array over the vocabulary, before sampling; None on llama.cpp
    from_draft: bool
    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    peak_memory: float  # GB
    finish_reason: str | None = None


def load(
    path_or_hf_repo: str | Path,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """(model, tokenizer) for a name, folder or repository. `options` are the CLI's, as keywords.

    `lazy` is accepted and changes nothing: weights are converted a matrix at a time anyway.
    Prompts are cached on disk only if `disk_cache` is given.
    """
    given = parse_options(options, ModelOptions)
    entry = catalog.resolve(str(path_or_hf_repo), revision)
    files = open_files(entry.path)
    model_options = build(ModelOptions, overlay(entry.flags | {"disk_cache": 0}, given))
    route = routing.announced(routing.choose(files, model_options))
    config = [files.config] if return_config else []
    if route.engine != "native":
        if tokenizer_config or model_config or adapter_path:
            raise OptionError(
                "On llama.cpp, a model takes no adapter and no changes to its config."
            )
        engine = routing.open_llama_cpp(files, route, model_options, _LLAMA_CPP_SLOTS)
        return llama_cpp_model.Model(engine), llama_cpp_model.Tokenizer(engine), *config
    from ..native.loading import loader
    from ..native.loading.identity import Changes
    from .native_model import Model

    changes = Changes(tokenizer_config or {}, model_config or {}, adapter_path)
    loaded = loader.load(files, model_options, changes, route.reason)
    return Model(loaded), loaded.tokenizer, *config


def make_prompt_cache(model: Any, tokenizer: Any = None, **options: Any) -> list[Any]:
    """An empty cache: a list with an entry for each layer.

    A model from `load` gives the cache that it was loaded with, but for what `options` name.
    One from `mlx_lm.load` is calibrated first, on a sample text if its `tokenizer` is given.
    """
    if isinstance(model, llama_cpp_model.Model):
        return model()
    from .native_model import Model, adopt

    given = parse_options(options, ModelOptions)
    if isinstance(model, Model):
        return model.make_cache(**given)
    return adopt(model, build(ModelOptions, given), tokenizer)


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: Any,
    max_tokens: int = 256,
    draft_model: Any = None,
    *,
    num_draft_tokens: int | None = None,
    sampler: Callable[..., Any] | None = None,
    logits_processors: Sequence[Callable[..., Any]] | None = None,
    prompt_cache: list[Any] | None = None,
    prefill_step_size: int | None = None,
    prompt_progress_callback: Callable[[int, int], None] | None = None,
    stop: str | Sequence[str] = (),
    **sampling: Any,
) -> Iterator[GenerationResponse]:
    """Continue `prompt`, which is text or token ids. `max_tokens` of -1 fills the context.

    It is greedy unless given `sampling` options, such as `temp` and `seed`, or an mlx-lm `sampler`.
    `num_draft_tokens` is accepted and changes nothing: the depth of drafts is measured.
    """
    if max_tokens == 0:
        raise OptionError("max_tokens cannot be 0. Use -1 for no limit.")
    values, tokens = parse_options(sampling, Sampling), _token_ids(tokenizer, prompt)
    if values and (sampler or logits_processors):
        raise OptionError(f"Give {', '.join(values)} or mlx-lm's sampler and processors, not both.")
    if not hasattr(model, "continuation"):
        raise AnvilError("Load the model with anvil_mlx.load, or generate with mlx_lm.")
    request = Request(tokens, build(Sampling, values), max_tokens if max_tokens > 0 else None)
    extras = {
        "draft_model": draft_model,
        "sampler": sampler,
        "logits_processors": logits_processors,
        "prompt_cache": prompt_cache,
        "prefill_step_size": prefill_step_size,
    }
    timer, cached = TokenTimer(), None
    given, cut = (
        {name: v for name, v in extras.items() if v},
        partial(until_stop, stops=texts(stop)),
    )
    if isinstance(model, llama_cpp_model.Model):
        events = cut(model.continuation(request, **given))
    else:
        events = model.continuation(request, cut, **given)
    try:
        for event in events:
            if isinstance(event, Prefill):
                cached = event.done if cached is None else cached
                if prompt_progress_callback:
                    prompt_progress_callback(event.done, event.total)
            elif isinstance(event, Text):
                timer.tick()
                yield GenerationResponse(
                    text=event.text,
                    token=event.token,
                    logprobs=model.log_probabilities(event.logits),
                    from_draft=event.from_draft,
                    prompt_tokens=len(tokens),
                    prompt_tps=timer.prefill_tps(len(tokens) - (cached or 0)),
                    generation_tokens=timer.tokens,
                    generation_tps=timer.decode_tps,
                    peak_memory=peak_memory() / 1e9,
                    finish_reason=event.finish_reason,
                )
    finally:
        events.close()


def generate(model: Any, tokenizer: Any, prompt: Any, verbose: bool = False, **kwargs: Any) -> str:
    """The whole of `stream_generate`'s text. `verbose` prints it as it comes, then the speeds."""
    pieces = []
    for part in stream_generate(model, tokenizer, prompt, **kwargs):
        pieces.append(part.text)
        if verbose:
            print(part.text, end="", flush=True)
    if verbose:
        print(f"\nPrompt: {part.prompt_tokens} tokens, {part.prompt_tps:.1f} tok/s")
        print(f"Generation: {part.generation_tokens} tokens, {part.generation_tps:.1f} tok/s")
        print(f"Peak memory: {part.peak_memory:.3f} GB")
    return "".join(pieces)


def _token_ids(tokenizer: Any, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        return tokenizer.encode(prompt, add_special_tokens=not has_start)
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise AnvilError(
            "A prompt is text or a flat list of token ids. "
            "For messages, use tokenizer.apply_chat_template first."
        ) from None
