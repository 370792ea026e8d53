"""pull, add, list, show and rm."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from anvil_mlx.errors import AnvilError
from anvil_mlx.store import catalog, registry
from anvil_mlx.store.registry import Entry
from anvil_mlx.units import format_bytes

from ..flags import AsJson, ModelName, as_typed, model_argument
from ..terminal import print_json, print_table, say

NewName = Annotated[str | None, typer.Option("--as", metavar="NAME", help="The name to give it.")]


def pull(
    repository: Annotated[str, typer.Argument(metavar="hf:OWNER/REPO[:QUANT]")],
    name: NewName = None,
    as_json: AsJson = False,
) -> None:
    """Download a model from Hugging Face, and register it."""
    _report_ready(catalog.pull(repository, name, _warn_if_slow), as_json)


def add(path: Path, name: NewName = None, as_json: AsJson = False) -> None:
    """Register a model that is on disk. Nothing is copied."""
    _report_ready(catalog.add(path, name), as_json)


def list_models(as_json: AsJson = False) -> None:
    """List the registered models."""
    entries, damaged = registry.scan()
    if as_json:
        print_json([_summary(entry) for entry in entries])
    elif entries:
        rows = [(e.name, _size(e), e.repo or e.path, as_typed(e.flags)) for e in entries]
        print_table(("NAME", "SIZE", "SOURCE", "SAVED FLAGS"), rows)
    elif not damaged:
        say("No models yet. Try `anvil pull hf:HuggingFaceTB/SmolLM2-135M-Instruct`.")
    for error in damaged:
        say(f"Error: {error}", "red")
    raise typer.Exit(1 if damaged else 0)


def show(model: ModelName, as_json: AsJson = False) -> None:
    """Describe a model and its saved flags."""
    entry = catalog.resolve(model, may_download=False)
    files = entry.files
    details = {
        "architecture": files.config["model_type"],
        "layers": files.text_config.get("num_hidden_layers"),
        "max_ctx": files.max_ctx,
        "weights": files.weights_type,
    }
    if as_json:
        print_json(_summary(entry) | details | {"sampling_defaults": files.sampling_defaults})
        return
    shown = {"name": entry.name, "repository": entry.repo, "path": entry.path, "size": _size(entry)}
    shown |= details | {"sampling": as_typed(files.sampling_defaults) or "greedy"}
    shown["saved flags"] = as_typed(entry.flags)
    print_table((), [(key.replace("_", " "), str(value)) for key, value in shown.items() if value])


def remove(
    model: Annotated[str, model_argument("A registered model: its name, repository or path.")],
    keep_files: Annotated[bool, typer.Option("--keep-files", help="Only forget the name.")] = False,
) -> None:
    """Forget a model. Its files are deleted only if Anvil downloaded them."""
    name, freed = catalog.remove(model, keep_files)
    say(f"Removed {name}; " + (f"freed {format_bytes(freed)}." if freed else "its files are kept."))


def _summary(entry: Entry) -> dict[str, object]:
    return {
        "name": entry.name,
        "repo": entry.repo,
        "path": entry.path,
        "size_bytes": entry.files.disk_bytes,
        "flags": entry.flags,
    }


def _size(entry: Entry) -> str:
    size = entry.files.disk_bytes
    return format_bytes(size) if size else "missing"


def _warn_if_slow(folder: Path) -> None:
    from anvil_mlx.api.fitting import SLOW, fit

    with suppress(AnvilError):  # what is wrong with it is told once it is whole
        for note in fit(folder, draft="off").notes:
            if note.startswith(SLOW):
                say(note, "yellow")


def _report_ready(entry: Entry, as_json: bool) -> None:
    if as_json:
        print_json(_summary(entry))
    else:
        say(f"{entry.name} is ready ({_size(entry)}). Chat with `anvil {entry.name}`.", "green")
