"""`evaluate`: what each cache setting costs in quality on one model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import AnvilError
from ..kv_cache.sequence import SequenceCache
from ..kv_cache.settings import EXACT, CacheSettings
from ..native.calibration.divergence import Scores, compare
from ..native.loading.loader import LoadedModel
from ..turboquant.layout import PAGE
from .baselines import BASELINES

FEWEST_TOKENS = 512
NEEDLE_DEPTHS = 0.1, 0.3, 0.5, 0.7, 0.9
_NEEDLE_PLACES = "harbor", "library", "garden", "museum", "station"
_SNIPPET_TOKENS = 16


@dataclass(frozen=True)
class Quality:
    name: str
    type_k: str | None
    type_v: str | None
    tokens: int
    bits_per_value: float  # at this length, with every overhead
    kl_divergence: float
    top1_agreement: float
    perplexity: float
    perplexity_change: float  # against the exact cache; 0.01 is 1%
    recall_kl_divergence: float
    recall_accuracy: float
    needles: dict[str, bool]  # by depth: whether the model gave the whole number


def default_text() -> str:
    """Python's language reference, which is wherever Python is."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))


def recall_tokens(tokens: list[int], length: int) -> list[int]:
    """Shuffled snippets and then the same again, so the answer lies only in packed pages."""
    starts = np.arange(0, len(tokens) - _SNIPPET_TOKENS + 1, _SNIPPET_TOKENS)
    np.random.default_rng(0).shuffle(starts)
    half = [t for start in starts for t in tokens[start : start + _SNIPPET_TOKENS]][: length // 2]
    return half * 2


def evaluate(
    model: LoadedModel,
    text: str,
    length: int,
    settings: Mapping[str, CacheSettings],
    baselines: bool = False,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> list[Quality]:
    """The exact cache comes first. The second half of `length` tokens is scored."""
    if obstacle := model.structure.why_not_paged:
        raise AnvilError(f"This model's cache cannot be compressed: {obstacle}.")
    runner, source = model.runner, model.tokenizer.encode(text[: 32 * length])
    length = min(length, len(source))
    if length < FEWEST_TOKENS:
        raise AnvilError(f"An evaluation needs at least {FEWEST_TOKENS} tokens, and has {length}.")
    settings = {"off": EXACT} | {name: s for name, s in settings.items() if s.compressed}
    rivals = BASELINES if baselines else {}
    step = model.backend.scoring_step
    haystack, answers = _needle_tokens(model, source, length)
    done, total = 0, (2 * length + len(haystack)) * (len(settings) + len(rivals))

    def advance(tokens: int) -> None:
        nonlocal done
        progress(done := done + tokens, total)

    def run(tokens: list[int], scored_from: int) -> tuple[list[Scores], list[SequenceCache]]:
        caches = [runner.new_cache(s) for s in settings.values()]
        caches += [runner.rounding_cache(rival.rounding) for rival in rivals.values()]
        return compare(runner, tokens, caches, scored_from, step, advance), caches

    prose, caches = run(source[:length], length // 2)
    paged = model.structure.paged
    values = (length - 1) * sum(2 * layer.heads * layer.dim for layer in paged.values())
    bits = [8 * sum(c.layers[i].nbytes for i in paged) / values for c in caches[: len(settings)]]
    bits = [16.0, *bits[1:], *(rival.bits for rival in rivals.values())]
    del caches
    recall, _ = run(recall_tokens(source, length), length // 2)
    needles, _ = run(haystack, answers[0].start)

    perplexities = [float(np.exp(-scores.log_likelihood.mean())) for scores in prose]
    return [
        Quality(
            name=name,
            type_k=settings[name].type_k if name in settings else None,
            type_v=settings[name].type_v if name in settings else None,
            tokens=length,
            bits_per_value=bits[i],
            kl_divergence=float(prose[i].divergence.mean()),
            top1_agreement=float(prose[i].agrees.mean()),
            perplexity=perplexities[i],
            perplexity_change=perplexities[i] / perplexities[0] - 1,
            recall_kl_divergence=float(recall[i].divergence.mean()),
            recall_accuracy=float(recall[i].correct.mean()),
            needles={
                f"{depth:.0%}": bool(needles[i].correct[np.array(at) - answers[0].start].all())
                for depth, at in zip(NEEDLE_DEPTHS, answers, strict=True)
            },
        )
        for i, name in enumerate([*settings, *rivals])
    ]


def _needle_tokens(
    model: LoadedModel, source: list[int], length: int
) -> tuple[list[int], list[range]]:
    """A text with a number hidden at each depth, then a question for each.

    Also gives the positions that predict each answer.
    """

    def encode(text: str) -> list[int]:
        return model.tokenizer.encode(text, add_special_tokens=False)

    numbers = np.random.default_rng(0).integers(10_000, 100_000, len(NEEDLE_DEPTHS))
    leads = [encode(f"\nThe secret number of the {place} is") for place in _NEEDLE_PLACES]
    answers = [encode(f" {number}") for number in numbers]
    needles = [lead + answer + encode(".\n") for lead, answer in zip(leads, answers, strict=True)]
    filler = max(length - 2 * sum(map(len, needles)), 4 * PAGE)
    tokens = source[:filler]
    for depth, needle in reversed(list(zip(NEEDLE_DEPTHS, needles, strict=True))):
        tokens[int(depth * filler) : int(depth * filler)] = needle
    spans = []
    for lead, answer, needle in zip(leads, answers, needles, strict=True):
        spans.append(range(len(tokens) + len(lead) - 1, len(tokens) + len(lead) + len(answer) - 1))
        tokens += needle
    return tokens, spans
