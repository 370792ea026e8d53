"""A whole benchmark run. Each contender has a process to itself, so its peak memory is its own."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...api import fitting, generation
from ...errors import AnvilError
from ...memory.budget import usable_cores
from ...options import ModelOptions, build
from ...store import open_files
from ...store.gguf_model import GgufModel
from ..diagnosis import package_versions
from . import chip, gguf_export
from .contenders import Anvil, AnvilOnLlamaCpp, LlamaCpp, MlxLm
from .results import Run, Timing
from .speed import DECODED_TOKENS, Contender, time_depths

PEERS = {"mlx-lm": "mlx_lm", "llama.cpp": "llama_cpp"}  # and their modules
_PROMPT = Path(__file__).parents[2] / "native" / "calibration" / "sample.txt"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Suite:
    flags: dict[str, Any]
    depths: Sequence[int]
    repeats: int
    progress: Callable[[str], None]  # is sent to other processes
    patience: float  # seconds that a peer may take for one prompt

    def attention_alone(self) -> Run:
        if not find_spec("mlx"):
            raise AnvilError("--kernels-only needs MLX, which is for Apple Silicon and Linux.")
        from .attention import SETUP, time_attention

        timings = time_attention(build(ModelOptions, self.flags), self.depths, self.repeats)
        return _run(None, SETUP, list(timings), chip.describe().bandwidth)

    def model(self, name: str, path: Path, presets: Sequence[str], peers: Sequence[str]) -> Run:
        """With no `presets`, the cache that the flags give."""
        ctx = max(self.depths) + DECODED_TOKENS * self.repeats + 8
        flags = {"draft": "off"} | self.flags | {"ctx": ctx, "disk_cache": 0}
        settings = [flags | {"preset": preset} for preset in presets] or [flags]
        tokens, on_cpu = _alone(_prepare, path, settings[0], max(self.depths))
        timings = []
        for own in settings:
            timings += _alone(self._time_anvil, path, own, tokens)
        with tempfile.TemporaryDirectory() as scratch:
            for make in self._peers(path, peers, ctx, Path(scratch)):
                try:
                    timings += _alone(self._time, make, tokens, self.patience)
                except Exception as error:  # a peer's failure must not cost Anvil's figures
                    self.progress(f"A peer failed, and is left out: {error}")
        setup = f"{flags.get('weights') or 'stored'} weights, {self._threads} threads"
        machine = _alone(chip.describe)
        applies = on_cpu or machine.name.startswith("Apple")  # other GPUs have their own memory
        return _run(name, setup, timings, machine.bandwidth if applies else None)

    @property
    def _threads(self) -> int:
        return self.flags.get("threads") or usable_cores()

    def _peers(
        self, path: Path, wanted: Sequence[str], ctx: int, scratch: Path
    ) -> list[Callable[[], Contender]]:
        files, weights = open_files(path), self.flags.get("weights")
        installed = [peer for peer in wanted if find_spec(PEERS[peer])]
        peers: list[Callable[[], Contender]] = []
        if "mlx-lm" in installed and not isinstance(files, GgufModel):
            peers.append(partial(MlxLm, path, weights))
        if "llama.cpp" not in installed:
            return peers
        if not isinstance(files, GgufModel):
            if not gguf_export.can_export(files):
                self.progress("llama.cpp is left out: it needs a GGUF of this model.")
                return peers
            path = _alone(gguf_export.export, files, weights, scratch / "model.gguf")
        return peers + [partial(LlamaCpp, path, ctx, self._threads, *s) for s in LlamaCpp.SETTINGS]

    def _time(
        self, make: Callable[[], Contender], tokens: list[int], patience: float
    ) -> list[Timing]:
        return list(time_depths(make(), tokens, self.depths, self.repeats, patience, self.progress))

    def _time_anvil(self, path: Path, flags: dict[str, Any], tokens: list[int]) -> list[Timing]:
        (model, tokenizer), files = generation.load(path, **flags), open_files(path)
        if model.info.engine == "native":
            timings = self._time(partial(Anvil, model, tokenizer), tokens, np.inf)
        else:
            make = partial(AnvilOnLlamaCpp, model.engine, files.end_tokens)
            timings = self._time(make, tokens, np.inf)
            model.engine.close()
        if not any("expert" in key and size for key, size in files.text_config.items()):
            types = {"type_k": model.info.type_k, "type_v": model.info.type_v}
            for timing in timings:
                plan = fitting.fit(path, **flags | types | {"ctx": timing.depth})
                timing.read_bytes = plan.weights_bytes + plan.kv_bytes
        return timings


def _prepare(path: Path, flags: dict[str, Any], length: int) -> tuple[list[int], bool]:
    """The prompt, and whether the CPU runs the model. A first load also compiles and calibrates."""
    model, tokenizer = generation.load(path, **flags)
    tokens = tokenizer.encode(_PROMPT.read_text("utf-8"))
    return np.resize(tokens, max(length, 16)).tolist(), model.info.kernels in ("cpu", "reference")


def _alone(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _run(model: str | None, setup: str, timings: list[Timing], bandwidth: float | None) -> Run:
    return Run(
        model=model,
        setup=setup,
        date=time.strftime("%Y-%m-%d %H:%M"),
        chip=chip.name(),
        bandwidth=bandwidth,
        packages=package_versions(),
        timings=timings,
    )
