"""Benchmark runs as they are saved, exported and imported."""

import secrets
import time
from dataclasses import field
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic.dataclasses import dataclass

from ...errors import AnvilError, first_problem
from ...home import home, write_atomically
from ...store.files import read_each, read_json_object
from ...units import format_bytes

# Bounded, so that an imported figure can be divided by, summed and plotted.
_Rate = Annotated[float, Field(gt=1e-9, lt=2**63)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass
class Timing:
    runner: str
    setting: str
    depth: Annotated[_Count, Field(gt=0)]
    prefill_tps: list[_Rate] = field(default_factory=list)  # one for each repeat
    decode_tps: list[_Rate] = field(default_factory=list)  # or calls of attention alone
    peak_bytes: _Count | None = None
    read_bytes: _Count | None = None  # for each token: an estimate, from the weights and the cache
    # A peer's, if it took turns with Anvil: Anvil's speed over its own, in each round.
    prefill_ratios: list[_Rate] = field(default_factory=list)
    decode_ratios: list[_Rate] = field(default_factory=list)

    @property
    def prefill(self) -> float | None:
        return median(self.prefill_tps) if self.prefill_tps else None

    @property
    def decode(self) -> float | None:
        return median(self.decode_tps) if self.decode_tps else None


class Run(BaseModel):
    version: Literal[1] = 1
    model: str | None  # None for attention alone
    setup: str
    date: str
    chip: str
    bandwidth: _Rate | None  # bytes a second
    packages: dict[str, str]
    timings: list[Timing]

    @property
    def title(self) -> str:
        return f"{self.model or 'attention alone'}, {self.setup} · {self.chip} · {self.date}"

    def bandwidth_share(self, timing: Timing) -> float | None:
        if self.bandwidth and timing.read_bytes and timing.decode:
            return timing.read_bytes * timing.decode / self.bandwidth
        return None

    def save(self) -> Path:
        path = _folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.json"
        write_atomically(path, self.model_dump_json(indent=1).encode())
        return path

    def markdown(self) -> str:
        timings = sorted(self.timings, key=lambda timing: timing.depth)
        rows = [self._model_row(t) if self.model else _kernel_row(t) for t in timings]
        lines = [rows[0], dict.fromkeys(rows[0], "---").values()] if rows else []
        table = "\n".join(f"| {' | '.join(r)} |" for r in [*lines, *(r.values() for r in rows)])
        packages = ", ".join(f"{name} {version}" for name, version in self.packages.items())
        return "\n\n".join([self.title, table, *self._ratios(), packages]) + "\n"

    def _model_row(self, timing: Timing) -> dict[str, str]:
        share = self.bandwidth_share(timing)
        return {
            "depth": f"{timing.depth:,}",
            "runner": f"{timing.runner} {timing.setting}",
            "prefill, tok/s": _spread(timing.prefill_tps),
            "decode, tok/s": _spread(timing.decode_tps),
            "first token": f"{timing.depth / timing.prefill:.2f} s" if timing.prefill else "",
            "peak memory": format_bytes(timing.peak_bytes) if timing.peak_bytes else "",
            "of bandwidth (est.)": f"{share:.0%}" if share else "",
        }

    def _ratios(self) -> list[str]:
        """Anvil's first setting against each peer's best, depth by depth."""
        lines = []
        ours = [t for t in self.timings if t.setting == self.timings[0].setting]
        for peer in sorted({t.runner for t in self.timings} - {"anvil"}):
            for work in "prefill", "decode":
                ratios, in_turns = [], True
                for own in (t for t in ours if t.runner == "anvil" and getattr(t, work)):
                    theirs = [t for t in self.timings if (t.runner, t.depth) == (peer, own.depth)]
                    if theirs := [t for t in theirs if getattr(t, work)]:
                        ratio = min(_ratio(own, timing, work) for timing in theirs)
                        ratios.append(f"{ratio:.2f}× at {own.depth:,}")
                        in_turns &= all(getattr(t, f"{work}_ratios") for t in theirs)
                if ratios:
                    how = "in turns" if in_turns else "one after another"
                    lines.append(f"Against {peer}'s best {work}: {', '.join(ratios)}, timed {how}.")
        return lines


def _ratio(own: Timing, theirs: Timing, work: str) -> float:
    rounds: list[float] = getattr(theirs, f"{work}_ratios")
    return median(rounds or [getattr(own, work) / getattr(theirs, work)])


def read(path: Path) -> Run:
    try:
        return Run.model_validate(read_json_object(path))
    except ValidationError as error:
        raise AnvilError(f"{path} is no benchmark result: {first_problem(error)}.") from None


def scan() -> tuple[list[Run], list[AnvilError]]:
    """The newest comes first."""
    return read_each(read, sorted(_folder().glob("[!.]*.json"), reverse=True))


def _folder() -> Path:
    return home() / "benchmarks"


def _kernel_row(timing: Timing) -> dict[str, str]:
    return {
        "depth": f"{timing.depth:,}",
        "kernel": f"{timing.runner} {timing.setting}",
        "µs for one layer": _spread([1e6 / calls for calls in timing.decode_tps]),
    }


def _spread(values: list[float]) -> str:
    """The median, and half the range."""
    if not values:
        return ""
    middle = median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 else ""
    return f"{middle:,.{int(middle < 100)}f}{spread}"
