"""What an engine is doing now."""

import asyncio
from collections.abc import Callable
from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Sparkline, Static

from anvil_mlx.errors import AnvilError
from anvil_mlx.units import format_bytes

from ..terminal import bar, visible

_CHARTS = {
    "decode_tps": ("Decode", "{:,.1f} tok/s"),
    "prefill_tps": ("Prefill", "{:,.0f} tok/s"),
    "first_token_seconds": ("First token", "{:.2f} s"),
}
_MEMORY = {"weights_bytes": "weights", "cache_bytes": "cache", "prefix_bytes": "prefixes"}


class Live(VerticalScroll):
    def __init__(self, source: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self._source = source

    def compose(self) -> ComposeResult:
        with Horizontal():
            for key in _CHARTS:
                yield Sparkline(id=key, classes="panel")
        yield Static(id="figures", classes="panel", markup=False)

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        while True:
            try:
                state = await asyncio.to_thread(self._source)
                text = "\n\n".join([*map(self._model, state["models"]), _totals(state["totals"])])
            except AnvilError as error:
                state, text = {"recent": []}, f"{error}\nWaiting for it. `anvil serve` starts one."
            self.query_one("#figures", Static).update(visible(text))
            for key, (name, form) in _CHARTS.items():
                chart = self.query_one(f"#{key}", Sparkline)
                values = [answer[key] for answer in state["recent"] if answer[key]]
                chart.data = [0] * max(chart.size.width // 2 - len(values), 1) + values
                chart.border_title = f"{name} {form.format(values[-1])}" if values else name
                chart.border_subtitle = f"last {len(values)}" if values else "no answer yet"
            await asyncio.sleep(1)

    def _model(self, model: dict[str, Any]) -> str:
        budget, width = model["budget_bytes"], min(max(self.size.width - 44, 10), 70)
        sizes = {name: model[key] for key, name in _MEMORY.items()}
        sizes["in all"] = sum(sizes.values())
        lines = ["{name} · {engine}, {kernels} · {type_k}/{type_v}".format(**model), ""]
        for name, size in sizes.items():
            lines.append(f"{name:<10}{bar(size / budget, width)}{format_bytes(size):>9}")
        lines[-1] += f" of {format_bytes(budget)}"
        busy, skipped = model["active"], model["sparse_v_skipped"]
        lines += [
            "",
            f"{'slots':<10}{len(busy)} of {model['slots']} busy, {model['queued']} queued",
        ]
        for slot in busy:
            form = "prefill {prefilled_tokens:,} of {prompt_tokens:,}, decode {generated_tokens:,}"
            lines.append(" " * 10 + form.format(**slot))
        sparse = "not counted" if skipped is None else f"{skipped:.0%} of value pages skipped"
        return "\n".join([*lines, f"{'Sparse V':<10}{sparse}"])


def _totals(totals: dict[str, int]) -> str:
    hits = "{prefix_hits:,} hits in {requests:,} requests, {cached_tokens:,} tokens"
    accepted, drafted = totals["accepted"], totals["drafted"]
    drafts = f"{accepted / drafted:.0%} of {drafted:,} accepted" if drafted else "none yet"
    return f"{'prefixes':<10}{hits.format(**totals)}\n{'drafts':<10}{drafts}"
