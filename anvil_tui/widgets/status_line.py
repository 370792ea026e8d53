"""Two lines: what runs the model; and its progress, or the last answer's figures."""

import time

from rich.text import Text
from textual.widgets import Static

from anvil_mlx.engine import Done, Engine, EngineInfo, Prefill
from anvil_mlx.units import format_bytes

from ..terminal import bar, visible


class StatusLine(Static):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.text = ""
        self._model, self._setup, self._ctx = visible(model), "", 0
        self._done: Done | None = None
        self._loading: tuple[float, float] | None = None  # when it began, and its likely length
        self._prefill: list[tuple[float, Prefill]] = []  # the first report and the latest
        self._decode: tuple[float, int] | None = None  # a moment, and the tokens by then

    def show_loading(self, seconds: float | None) -> None:
        self._loading = None if seconds is None else (time.monotonic(), seconds)

    def show_engine(self, info: EngineInfo) -> None:
        self._setup = f" · {info.engine}, {info.kernels} · {info.type_k}/{info.type_v}"
        self._ctx, self._loading = info.ctx, None

    def show_prefill(self, progress: Prefill) -> None:
        self._prefill[1:] = [(time.monotonic(), progress)]

    def show_totals(self, done: Done | None) -> None:
        self._done = done

    def tick(self, working: Engine | None) -> None:
        if not working:
            self._prefill, self._decode = [], None
        figures = self._load_progress() or (working and self._work(working)) or self._totals()
        if (text := f"{self._model}{self._setup}\n{figures}") != self.text:
            self.text = text
            self.update(Text(text, no_wrap=True, overflow="ellipsis"), layout=False)

    def _load_progress(self) -> str | None:
        if not self._loading:
            return None
        spent, expected = int(time.monotonic() - self._loading[0]), self._loading[1]
        if spent >= expected:
            return f"Loading, {spent} s so far"
        return f"Loading {bar(spent / expected)}about {_duration(expected - spent)} left"

    def _work(self, engine: Engine) -> str | None:
        slot, now = next(iter(engine.stats().active), None), time.monotonic()
        if slot and slot.generated_tokens:
            self._decode = since, before = self._decode or (now, slot.generated_tokens)
            speed = (slot.generated_tokens - before) / (now - since) if now > since else None
            used = self._fill(slot.prompt_tokens + slot.generated_tokens)
            return f"{used} · {speed:,.0f} tok/s" if speed else used
        if self._decode or not self._prefill:
            return None
        (began, first), (then, last) = self._prefill[0], self._prefill[-1]
        line = f"Prefill {bar(last.done / last.total)}{last.done:,} of {last.total:,}"
        if last.done > first.done:
            left = (last.total - last.done) * (then - began) / (last.done - first.done)
            line += f" · about {_duration(left)} left"
        return line

    def _totals(self) -> str:
        if not (done := self._done):
            return f"ctx {self._ctx:,}" if self._ctx else ""
        parts = [
            self._fill(done.prompt_tokens + done.generated_tokens),
            f"cache {format_bytes(done.cache_bytes)} (fp16 {format_bytes(done.cache_bytes_f16)})",
            f"{done.decode_tps:,.0f} tok/s",
        ]
        if done.drafted:
            parts.append(f"drafts {done.accepted / done.drafted:.0%}")
        return " · ".join(parts)

    def _fill(self, used: int) -> str:
        return f"ctx {used:,}/{self._ctx:,}"


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
