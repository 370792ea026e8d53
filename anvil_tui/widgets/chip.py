"""This machine, and how near decoding comes to its memory's limit."""

from functools import cache

from textual import work
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from anvil_mlx.tools.bench import chip, results

from ..terminal import bar, visible

_describe = cache(chip.describe)


class ThisChip(VerticalScroll):
    def compose(self) -> ComposeResult:
        yield Static("Measuring…", id="machine", classes="panel", markup=False)
        shares = Static(id="shares", classes="panel", markup=False)
        shares.border_title = "Decoding, as a share of the bandwidth limit (an estimate)"
        yield shares

    @work(thread=True)
    def on_show(self) -> None:
        found = _describe()
        machine = [
            f"chip        {found.name}",
            f"CPU cores   {found.cores}",
            f"GPU         {found.gpu or 'none found'}",
            f"bandwidth   {found.bandwidth / 1e9:,.0f} GB/s ({found.bandwidth_source})",
        ]
        lines = []
        latest = {(run.model, run.setup): run for run in reversed(results.scan()[0])}
        for run in (run for run in latest.values() if run.chip == found.name):
            rows = [
                f"{t.setting:<14}{t.depth:>8,} {t.decode:>7,.1f} tok/s  {bar(share)}{share:4.0%}"
                for t in run.timings
                if (share := run.bandwidth_share(t))
            ]
            lines += [f"{run.model}, {run.setup}", *rows, ""] if rows else []
        how = "Each token is taken to read the weights and the cache once."
        lines.append(how if lines else "Time a model under Benchmarks to see this.")
        for name, text in ("#machine", machine), ("#shares", lines):
            self.call_later(self.query_one(name, Static).update, visible("\n".join(text)))
