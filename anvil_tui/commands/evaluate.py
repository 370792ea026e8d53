"""eval: what each cache setting costs in quality."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from anvil_mlx import routing
from anvil_mlx.cache_types import PRESETS
from anvil_mlx.chat.attachments import read_file
from anvil_mlx.errors import OptionError
from anvil_mlx.options import ModelOptions, build
from anvil_mlx.store import catalog

from ..answers import progress_bar
from ..flags import AsJson, Flags, ModelName, takes_flags
from ..starting import loading
from ..terminal import bar, print_json, print_table

if TYPE_CHECKING:
    from anvil_mlx.tools.evaluation import Quality

_DEFAULT_TOKENS = 2048


@takes_flags(ModelOptions)
def evaluate(
    model: ModelName,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="TEXT", help="Default: Python's language reference."),
    ] = None,
    baselines: Annotated[
        bool, typer.Option("--baselines", help="Add mlx-lm's 4-bit cache and a rotated q4_0.")
    ] = False,
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Measure each preset, or the cache types given, against an exact cache.

    It reads --ctx tokens of the text, 2,048 by default, and scores the second half.
    """
    text = read_file(file) if file else None
    entry = catalog.resolve(model, flags)
    routing.choose(entry.files, ModelOptions(engine="native"))
    from anvil_mlx.native.loading import loader
    from anvil_mlx.native.loading.load_plan import cache_settings
    from anvil_mlx.tools import evaluation

    files = entry.files
    length = flags.get("ctx") or min(_DEFAULT_TOKENS, files.max_ctx or _DEFAULT_TOKENS)
    if flags.get("hostfile"):
        raise OptionError("`anvil eval` runs on one machine. Leave out --hostfile.")
    ignored = {"hostfile", "split"} - flags.keys()  # saved for running on a cluster
    exact = {name: value for name, value in entry.flags.items() if name not in ignored}
    exact |= {"preset": "off", "type_k": None, "type_v": None, "qjl": False}
    with loading(entry):
        loaded = loader.load(files, build(ModelOptions, exact | {"ctx": length, "draft": "off"}))
    if given := build(ModelOptions, flags).explicit_types:
        asked = {flags.get("preset", "/".join(given)): flags}
    else:
        turbo_keys = [name for name, (type_k, _) in PRESETS.items() if type_k.startswith("turbo")]
        presets = turbo_keys if flags.get("qjl") else list(PRESETS)
        asked = {name: flags | {"preset": name} for name in presets}
    settings = {
        name: cache_settings(loaded.structure, build(ModelOptions, f)) for name, f in asked.items()
    }

    with progress_bar() as progress:
        task = progress.add_task("Evaluating", total=None)
        results = evaluation.evaluate(
            loaded,
            evaluation.default_text() if text is None else text,
            length,
            settings,
            baselines,
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    if as_json:
        kernels = loaded.runner.kernels(loaded.settings)
        rows = list(map(asdict, results))
        print_json({"model": entry.display_name, "kernels": kernels, "results": rows})
    else:
        _show(results)


def _show(results: list["Quality"]) -> None:
    print(f"Against an exact cache, over the second half of {results[0].tokens:,} tokens\n")
    print_table(
        ("CACHE", "BITS", "KL", "TOP-1", "PERPLEXITY", "RECALL KL", "RECALL", "NEEDLES"),
        [
            (
                r.name,
                f"{r.bits_per_value:.2f}",
                f"{r.kl_divergence:.4f}",
                f"{r.top1_agreement:.1%}",
                f"{r.perplexity:.2f} {r.perplexity_change:+.2%}",
                f"{r.recall_kl_divergence:.4f}",
                f"{r.recall_accuracy:.1%}",
                "".join("✓" if found else "✗" for found in r.needles.values()),
            )
            for r in results
        ],
    )
    print(
        f"\nNeedles lie at depths of {', '.join(results[0].needles)}.\n"
        "\nKL divergence (less is better)"
    )
    worst = max(result.kl_divergence for result in results) or 1
    print_table(
        (),
        [(r.name, bar(r.kl_divergence / worst, 40), f"{r.kl_divergence:.4f}") for r in results[1:]],
    )
