"""Times one contender at several depths."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol

import psutil

from ...memory.budget import peak_memory
from .results import Timing

DECODED_TOKENS = 48
_LONG_PROMPT_SECONDS = 3  # a slower prefill is timed only once
_DECODE_SECONDS = 2  # a slow contender decodes fewer tokens


class Contender(Protocol):
    runner: str
    setting: str

    def prefill(self, tokens: list[int]) -> None:
        """Prefill a prompt into an empty cache, as far as its first generated token."""

    def decode(self, count: int) -> float:
        """Seconds for `count` greedy tokens after the prompt. It can be asked again."""


def time_depths(
    contender: Contender,
    tokens: list[int],
    depths: Sequence[int],
    repeats: int,
    patience: float,
    progress: Callable[[str], None],
) -> Iterator[Timing]:
    """Leaves out depths whose prompt would take over `patience` seconds."""
    openings = count(1)  # a new first token each time, so that no cached prefix helps

    def prefill_tps(depth: int) -> float:
        prompt, started = [next(openings), *tokens[1:depth]], time.perf_counter()
        contender.prefill(prompt)
        return depth / (time.perf_counter() - started)

    prefill_tps(2)  # the first call pays for page faults and lazy set-up
    rate = prefill_tps(16)
    decoded = max(min(int(_DECODE_SECONDS * 2 / contender.decode(2)), DECODED_TOKENS), 2)
    for depth in sorted(depths):  # rising, so that the process's peak is this depth's
        label = f"{contender.runner} {contender.setting} at {depth:,}"
        if depth / rate > patience:
            progress(f"{label}: left out, since its prompt would take {depth / rate:,.0f} s")
            continue
        progress(label)
        timing = Timing(contender.runner, contender.setting, depth)
        for repeat in range(repeats):
            if not repeat or depth / rate < _LONG_PROMPT_SECONDS:
                timing.prefill_tps.append(rate := prefill_tps(depth))
            timing.decode_tps.append(decoded / contender.decode(decoded))
        servers = psutil.Process().children()
        timing.peak_bytes = peak_memory() + sum(server.memory_info().rss for server in servers)
        yield timing
