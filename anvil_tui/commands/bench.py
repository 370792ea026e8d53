"""bench: speed and memory by depth."""

from pathlib import Path
from typing import Annotated

import typer

from anvil_mlx.cache_types import PRESETS
from anvil_mlx.errors import AnvilError, OptionError
from anvil_mlx.home import user_path
from anvil_mlx.options import ModelOptions, Parser, choice, overlay, token_count, values_of
from anvil_mlx.store import catalog

from ..flags import AsJson, Flags, model_argument, takes_flags
from ..terminal import say, write_answer

_DEPTHS = "Comma-separated. Default: 64,512,4096, or 4k,32k,256k for --kernels-only."


@takes_flags(ModelOptions)
def bench(
    model: Annotated[str | None, model_argument()] = None,
    depths: Annotated[str | None, typer.Option(metavar="LIST", help=_DEPTHS)] = None,
    presets: Annotated[
        str | None, typer.Option(metavar="LIST", help="Default: recommended,max,off.")
    ] = None,
    peers: Annotated[
        str, typer.Option(metavar="LIST|none", help="Run beside Anvil, where installed.")
    ] = "mlx-lm,llama.cpp",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Timings of each figure.")] = 3,
    patience: Annotated[
        int,
        typer.Option(min=1, metavar="SECONDS", help="Leave out a peer's prompts that take longer."),
    ] = 45,
    kernels_only: Annotated[
        bool, typer.Option("--kernels-only", help="Time attention alone, with no model.")
    ] = False,
    imported: Annotated[
        Path | None, typer.Option("--import", metavar="FILE", help="Keep another's --json result.")
    ] = None,
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Time a model, print the result as Markdown, and keep it for `anvil dash`."""
    from anvil_mlx.tools.bench import results
    from anvil_mlx.tools.bench.suite import PEERS, Suite

    if [bool(model), kernels_only, bool(imported)].count(True) != 1:
        raise AnvilError("Give one of MODEL, --kernels-only and --import.")
    if "ctx" in flags:
        raise OptionError("A benchmark sets its own context. Use --depths in place of --ctx.")
    lengths = _listed(
        "--depths", depths or ("64,512,4096" if model else "4k,32k,256k"), token_count
    )
    if imported:
        run = results.read(user_path(imported))
    elif not model:
        run = Suite(flags, lengths, repeats, say, patience).attention_alone()
    else:
        entry = catalog.resolve(model, flags)
        chosen = values_of(ModelOptions, entry.flags)
        others = [p for p in _listed("--peers", peers, choice(*PEERS, "none")) if p != "none"]
        caches = _listed("--presets", presets, choice(*PRESETS)) if presets else []
        if caches:
            chosen = overlay(chosen, {"preset": caches[0]})
        elif not chosen.keys() & {"preset", "type_k", "type_v"}:
            from anvil_mlx.api.fitting import fit

            offered = fit(entry.path, **chosen).presets
            usual = ("recommended", "max") if chosen.get("qjl") else ("recommended", "max", "off")
            caches = [preset for preset in usual if preset in offered]
        suite = Suite(chosen, lengths, repeats, say, patience)
        run = suite.model(entry.display_name, Path(entry.path), caches, others)
    say(f"Saved as {run.save()}")
    write_answer(run.model_dump_json(indent=2) + "\n" if as_json else run.markdown())


def _listed(flag: str, text: str, parse: Parser) -> list:
    try:
        return list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))
    except ValueError as error:
        raise OptionError(f"{flag} cannot be {text!r}: {error}.") from None
