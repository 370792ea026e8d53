"""Loading a model for a command, and saying what was chosen."""

from contextlib import AbstractContextManager
from pathlib import Path

from anvil_mlx.engine import Engine, EngineInfo
from anvil_mlx.store.registry import Entry

from .terminal import console, say, visible


def loading(entry: Entry) -> AbstractContextManager[object]:
    from rich.text import Text

    return console().status(Text(f"Loading {visible(entry.display_name)}", "dim"))


def start_engine(entry: Entry, slots: int = 1) -> Engine:
    with loading(entry):
        engine = open_quietly(entry, slots)
    say(summary(entry, engine.info))
    return engine


def open_quietly(entry: Entry, slots: int = 1) -> Engine:
    from anvil_mlx.routing import open_engine

    return open_engine(Path(entry.path), entry.options, slots)


def summary(entry: Entry, info: EngineInfo) -> str:
    return (
        f"{entry.display_name} · {info.engine} engine, {info.kernels} kernels ({info.reason}) · "
        f"cache {info.type_k}/{info.type_v} · context {info.ctx:,}"
    )
