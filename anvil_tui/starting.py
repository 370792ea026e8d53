"""Loading a model for a command, and saying what was chosen."""

from contextlib import AbstractContextManager
from pathlib import Path

from anvil_mlx.engine import Engine, EngineInfo
from anvil_mlx.home import readable
from anvil_mlx.options import ModelOptions, build
from anvil_mlx.store.registry import Entry

from .flags import Flags
from .terminal import console, say, visible


def display_name(entry: Entry) -> str:
    return entry.name or entry.repo or readable(Path(entry.path).name)


def loading(entry: Entry) -> AbstractContextManager[object]:
    from rich.text import Text

    return console().status(Text(f"Loading {visible(display_name(entry))}", "dim"))


def start_engine(entry: Entry, flags: Flags, slots: int = 1) -> Engine:
    with loading(entry):
        engine = open_quietly(entry, flags, slots)
    say(summary(entry, engine.info))
    return engine


def open_quietly(entry: Entry, flags: Flags, slots: int = 1) -> Engine:
    from anvil_mlx.routing import open_engine

    return open_engine(Path(entry.path), build(ModelOptions, flags), slots)


def summary(entry: Entry, info: EngineInfo) -> str:
    return (
        f"{display_name(entry)} · {info.engine} engine, {info.kernels} kernels ({info.reason}) · "
        f"cache {info.type_k}/{info.type_v} · context {info.ctx:,}"
    )
