"""`--preset auto`: measures what a cache setting loses on this model, and keeps the result."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...cache_types import PRESETS
from ...derived import entries
from ...derived.keys import key
from ...kv_cache.sequence import SequenceCache
from ...kv_cache.settings import EXACT, CacheSettings
from ...turboquant.layout import PAGE
from ..runners.base import Runner
from .divergence import FIRST_PACKED, predictions

log = logging.getLogger(__name__)

BUDGET = 0.02  # mean KL divergence from an exact cache, beyond the model's own noise
# Keys first: theirs is the error that ruins a model.
LADDER = [
    PRESETS["recommended"],
    ("turbo5", "turbo3"),
    ("turbo6", "turbo3"),
    ("q8_0", "turbo4"),
    ("q8_0", "turbo6"),
    ("q8_0", "q8_0"),
]
SAFE = "q8_0", "turbo4"
WHY_SAFE = "it is a safe setting, and on MLX's CPU backend measuring would take too long"
_NOISE_MARGIN = 1.5  # the noise is itself an estimate, from a few hundred tokens
_SAMPLE_TOKENS = 5 * PAGE
_KEPT_TOKENS = 2048  # of each exact prediction, the likeliest. The rest count as one.
_NOTICE_SECONDS = 3  # between two notices of progress

# The loss of a setting, or for None the model's own noise. None if it is not known.
Losses = Callable[[CacheSettings | None], float | None]


class Record:
    """What has been measured on one model, on one device."""

    def __init__(self, identity: str, model: str) -> None:
        self._path = entries.Kind.CALIBRATIONS.path(key(identity, "losses"))
        self._label = entries.Label(model, "what cache settings lose")
        entry = entries.find(self._path)
        self._losses: dict[str, float] = entry.notes if entry else {}

    def known(self, settings: CacheSettings | None) -> float | None:
        return self._losses.get(repr(settings))

    def note(self, settings: CacheSettings | None, loss: float) -> float:
        self._losses[repr(settings)] = loss
        entries.write(self._path, self._label, self._losses)
        return loss


def safe(start: CacheSettings) -> CacheSettings:
    return _with_types(start, *SAFE)


def choice(start: CacheSettings, losses: Losses) -> CacheSettings | None:
    """The first rung that loses little enough. None if that takes a loss that is not known."""
    for settings in (_with_types(start, *types) for types in LADDER):
        if (passes := _passes(settings, losses)) is not False:
            return settings if passes else None
    return replace(EXACT, sparse_v=start.sparse_v)


def _passes(settings: CacheSettings, losses: Losses) -> bool | None:
    if (loss := losses(settings)) is None or loss <= BUDGET:
        return None if loss is None else True
    return None if (noise := losses(None)) is None else loss <= BUDGET + _NOISE_MARGIN * noise


def _with_types(start: CacheSettings, type_k: str, type_v: str) -> CacheSettings:
    qjl = start.qjl and type_k.startswith("turbo")
    return replace(start, type_k=type_k, type_v=type_v, qjl=qjl)


class Measurement:
    def __init__(self, record: Record, runner: Runner, sample: list[int], step: int) -> None:
        """`step` is the most tokens that one pass may score."""
        self._record, self._runner, self._step = record, runner, min(step, PAGE // 2)
        # The sample and then the same again, which can only be predicted from packed pages.
        self._tokens = sample[:_SAMPLE_TOKENS] * 2
        self._noticed: float | None = None  # when progress was last shown

    def choose(self, start: CacheSettings) -> CacheSettings:
        chosen, loss = choice(start, self._loss) or start, self._loss(start)
        figures = f"(KL divergence {loss:.4f}, {self._allowance()})"
        if chosen != start:
            also = f", and this loses {self._loss(chosen):.4f}" if chosen.compressed else ""
            why = f"{start.name} loses too much on this model {figures}{also}"
            log.warning("auto chose %s: %s.", chosen.name, why)
        elif self._noticed:
            log.info("auto chose %s: it loses little on this model %s.", chosen.name, figures)
        return chosen

    def obey(self, settings: CacheSettings) -> CacheSettings:
        """With a warning, if it is harmful."""
        if settings.compressed and not _passes(settings, self._loss):
            log.warning(
                "Warning: a %s cache changes this model's answers (KL divergence %.3f, %s). "
                "`anvil eval` compares the presets.",
                settings.name, self._loss(settings), self._allowance(),
            )  # fmt: skip
        return settings

    def _allowance(self) -> str:
        noise = self._record.known(None)
        return f"budget {BUDGET}" + (
            f" beside the model's own noise of {noise:.4f}" if noise else ""
        )

    def _loss(self, settings: CacheSettings | None) -> float:
        if (known := self._record.known(settings)) is not None:
            return known
        exact, runner, total = self._exact, self._runner, 0.0
        cache = runner.new_cache(settings) if settings else runner.noisy_cache()
        rows = self._predictions(cache, f"a {settings.name} cache" if settings else "its own noise")
        for (ids, p), row in zip(exact, rows, strict=True):
            total += np.exp(p) @ (p - _with_rest(row, ids))
        worst = np.inf if settings else 0.0  # a NaN fails a setting, and excuses none
        return self._record.note(settings, float(np.nan_to_num(total / len(exact), nan=worst)))

    @cached_property
    def _exact(self) -> list[tuple[NDArray, NDArray]]:
        """One pass serves every setting. All its logits would take half a gigabyte."""
        kept = []
        for row in self._predictions(self._runner.new_cache(EXACT), "an exact cache"):
            ids = np.argpartition(-row, min(_KEPT_TOKENS, len(row) - 1))[:_KEPT_TOKENS]
            kept.append((ids.astype(np.int32), _with_rest(row, ids).astype(np.float32)))
        return kept

    def _predictions(self, cache: SequenceCache, what: str) -> Iterator[NDArray]:
        """Log probabilities at each scored position."""
        if self._noticed is None:
            log.info("Measuring what compressing the cache costs this model. That is done once.")
            self._noticed = time.monotonic()
        for chunk, logs in predictions(self._runner, self._tokens, cache, FIRST_PACKED, self._step):
            yield from logs
            if time.monotonic() - self._noticed > _NOTICE_SECONDS:
                log.info("Measuring %s: %d%%", what, 100 * chunk.stop // (len(self._tokens) - 1))
                self._noticed = time.monotonic()


def _with_rest(logs: NDArray, ids: NDArray) -> NDArray:
    """The log probabilities of `ids`, and then that of all the other tokens together."""
    kept = np.maximum(logs[ids].astype(np.float64), -200)  # a masked token's is minus infinity
    return np.append(kept, np.log(np.delete(np.exp(logs), ids).sum(dtype=np.float64) + 1e-30))
