"""Compares caches by what the model predicts through them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kv_cache.sequence import SequenceCache
from ...turboquant.layout import PAGE, TAIL
from ..runners.base import Feed, Runner

FIRST_PACKED = PAGE + TAIL - 1  # the first position that reads a page


class Scores(NamedTuple):
    """For each scored position."""

    divergence: NDArray  # KL, from the exact cache's distribution
    agrees: NDArray  # with the exact cache's best token
    log_likelihood: NDArray  # of the text's next token
    correct: NDArray  # the best token is the text's next


def decoding_chunks(length: int, scored_from: int, step: int = PAGE) -> Iterator[range]:
    """Chunks in which each token sees just what it would see if decoded alone.

    A prefill chunk reads the pages that its first token reads, so none may cross a position at
    which a page comes into view.
    """
    start = 0
    while start < length:
        next_page = FIRST_PACKED + max(start - FIRST_PACKED + PAGE, 0) // PAGE * PAGE
        end = min(next_page, length, scored_from if start < scored_from else start + step)
        yield range(start, end)
        start = end


def predictions(
    runner: Runner, tokens: list[int], cache: SequenceCache, scored_from: int, step: int
) -> Iterator[tuple[range, NDArray]]:
    """Each chunk's positions, and their log probabilities, of which an unscored chunk has none."""
    for chunk in decoding_chunks(len(tokens) - 1, scored_from, step):
        outputs = len(chunk) if chunk.start >= scored_from else 0
        feed = Feed(tokens[chunk.start : chunk.stop], cache, outputs)
        with runner.bounded_pool():
            logs = np.array(runner.forward([feed])[0])
        for row in logs:
            row -= row.max()
            row -= np.log(np.exp(row).sum())
        yield chunk, logs


def compare(
    runner: Runner,
    tokens: list[int],
    caches: Sequence[SequenceCache],
    scored_from: int,
    step: int = PAGE,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Scores]:
    """Scores for each cache, of which the first is exact. They go in step, so no logits pile up."""
    rows: list[list[Scores]] = [[] for _ in caches]
    passes = [predictions(runner, tokens, cache, scored_from, step) for cache in caches]
    for chunk, exact in passes[0]:
        following = tokens[chunk.start + 1 : chunk.stop + 1]
        for index, own in enumerate(rows):
            logs = next(passes[index])[1] if index else exact
            advance(len(chunk))
            if len(logs):
                best = logs.argmax(axis=1)
                divergence = (np.exp(exact) * (exact - logs)).sum(axis=1, dtype=np.float64)
                likelihood = logs[np.arange(len(logs)), following]
                agrees = best == exact.argmax(axis=1)
                own.append(Scores(divergence, agrees, likelihood, best == following))
    return [Scores(*map(np.concatenate, zip(*own, strict=True))) for own in rows]
