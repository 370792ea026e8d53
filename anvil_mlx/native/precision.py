"""`--preset auto`: measures what a cache setting loses on this model, and keeps the result."""

import json
import logging
import time
from dataclasses import replace

import numpy as np

from ..cache_types import PRESETS
from ..home import home, write_atomically
from ..options import ModelOptions
from ..store.files import ModelFiles
from ..turboquant.layout import PAGE
from .divergence import FIRST_PACKED, compare
from .runner import EXACT, CacheSettings, Feed, Runner

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
BUDGET = 0.02  # mean KL divergence from an exact cache
# Keys first: theirs is the error that ruins a model.
LADDER = [
    PRESETS["recommended"],
    ("turbo5", "turbo3"),
    ("turbo6", "turbo3"),
    ("q8_0", "turbo4"),
    ("q8_0", "turbo6"),
    ("q8_0", "q8_0"),
]
UNMEASURED = "q8_0", "turbo4"
_MOST_SECONDS = 15  # for one measurement
_SAMPLE_TOKENS = 5 * PAGE


class Record:
    """The divergences measured on one model, and the kernels that were too slow to measure on."""

    def __init__(self, files: ModelFiles, options: ModelOptions) -> None:
        name = f"{files.fingerprint}.{options.weights or 'stored'}.v{FORMAT_VERSION}.json"
        self._path = home() / "calibration" / name
        try:
            content = json.loads(self._path.read_bytes())
            self.losses = {str(key): float(loss) for key, loss in content["losses"].items()}
            self.too_slow = list(content["too_slow"])
        except (OSError, AttributeError, KeyError, TypeError, ValueError):
            self.losses, self.too_slow = {}, []

    def save(self) -> None:
        write_atomically(
            self._path, json.dumps({"losses": self.losses, "too_slow": self.too_slow}).encode()
        )

    def choice(self, start: CacheSettings, kernels: str) -> CacheSettings | None:
        """What `auto` takes, or None if more must be measured."""
        unknown = self.next_to_measure(start)
        if unknown is None:
            passing = (s for s in _rungs(start) if self.losses[s.name] <= BUDGET)
            return next(passing, replace(EXACT, sparse_v=start.sparse_v))
        if kernels not in self.too_slow:
            return None
        return _rungs(start)[max(_rungs(start).index(unknown), LADDER.index(UNMEASURED))]

    def next_to_measure(self, start: CacheSettings) -> CacheSettings | None:
        for settings in _rungs(start):
            if settings.name not in self.losses:
                return settings
            if self.losses[settings.name] <= BUDGET:
                break
        return None


class PrecisionCheck:
    def __init__(
        self, files: ModelFiles, options: ModelOptions, runner: Runner, sample: list[int]
    ) -> None:
        self._record, self._runner = Record(files, options), runner
        # The sample and then the same again, which can only be predicted from packed pages.
        self._tokens = sample[:_SAMPLE_TOKENS] * 2
        self._timed = False

    def choose(self, start: CacheSettings) -> CacheSettings:
        record, kernels = self._record, self._runner.kernels(start)
        first_time = record.choice(start, kernels) is None
        while (chosen := record.choice(start, kernels)) is None:
            self._measure(record.next_to_measure(start) or start)
        loss, first_loss = record.losses.get(chosen.name), record.losses.get(start.name)
        if first_loss is None:
            why = "measuring what this model loses would take too long here"
        elif chosen == start:
            why = f"it loses little on this model (KL divergence {first_loss:.4f}, budget {BUDGET})"
        else:
            why = (
                f"{start.name} loses too much on this model "
                f"(KL divergence {first_loss:.3f}, budget {BUDGET})"
            )
            why += f", and this loses {loss:.4f}" if loss is not None else ""
        if first_time or chosen != start:
            log.log(
                logging.INFO if chosen == start else logging.WARNING,
                "auto chose %s: %s.",
                chosen.name,
                why,
            )
        return chosen

    def obey(self, settings: CacheSettings) -> CacheSettings:
        if settings.compressed and settings.name not in self._record.losses:
            self._measure(settings)
        if (loss := self._record.losses.get(settings.name, 0)) > BUDGET:
            log.warning(
                "Warning: a %s cache changes this model's answers (KL divergence %.3f, where auto "
                "allows %s). `anvil eval` compares the presets.", settings.name, loss, BUDGET,
            )  # fmt: skip
        return settings

    def _measure(self, settings: CacheSettings) -> None:
        record, runner = self._record, self._runner
        if runner.kernels(settings) in record.too_slow:
            return
        if self._timed or self._is_quick():
            self._timed = True
            caches = [runner.new_cache(EXACT), runner.new_cache(settings)]
            loss = compare(runner, self._tokens, caches, FIRST_PACKED)[1].divergence.mean()
            record.losses[settings.name] = float(np.nan_to_num(loss, nan=np.inf))
        else:
            record.too_slow += {runner.kernels(settings), runner.kernels(EXACT)}
        record.save()

    def _is_quick(self) -> bool:
        """A short feed that is already too slow saves waiting for a whole chunk."""
        chunks = 2 * len(self._tokens) / PAGE
        for size, timed in (1, False), (8, True), (PAGE, True):
            cache = self._runner.new_cache(EXACT)
            started = time.perf_counter()
            np.array(self._runner.forward([Feed(self._tokens[:size], cache, size)])[0])
            if timed and (time.perf_counter() - started) * chunks > _MOST_SECONDS:
                return False
        return True


def _rungs(start: CacheSettings) -> list[CacheSettings]:
    return [
        replace(start, type_k=type_k, type_v=type_v, qjl=start.qjl and type_k.startswith("turbo"))
        for type_k, type_v in LADDER
    ]
