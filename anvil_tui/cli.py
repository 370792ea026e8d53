"""The `anvil` command."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from anvil_mlx.errors import AnvilError, EngineError

from .commands import bench, cache, chats, connect, dash, doctor, evaluate, fit, models, run, serve
from .log_stream import guard_stderr
from .terminal import NoticeHandler, explain, say

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chats": chats.chats,
    "pull": models.pull,
    "add": models.add,
    "list": models.list_models,
    "show": models.show,
    "rm": models.remove,
    "serve": serve.serve,
    "connect": connect.connect,
    "cache": cache.cache,
    "fit": fit.fit,
    "eval": evaluate.evaluate,
    "bench": bench.bench,
    "dash": dash.dash,
    "doctor": doctor.doctor,
}

app = typer.Typer(
    rich_markup_mode=None,  # plain help starts twice as fast
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"anvil {version('anvil-mlx')}")
        raise typer.Exit


@app.callback()
def anvil(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language models locally, with a KV cache 4 to 6 times smaller than fp16.

    `anvil MODEL` is short for `anvil run MODEL`. With no arguments, it offers a list of models.
    """


def _prepare_streams(serving: bool) -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed, so the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    guard_stderr(not serving)  # a server does not wait for its log at all


def main() -> None:
    gc.set_threshold(50_000)  # or a start keeps searching the imported modules for cycles
    arguments = sys.argv[1:]
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        arguments.insert(0, "run")
    _prepare_streams(serving=arguments[:1] == ["serve"])
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that torch is missing
    logger = logging.getLogger("anvil_mlx")
    logger.addHandler(NoticeHandler())
    logger.setLevel(logging.INFO)
    try:
        if not arguments and sys.stdin.isatty() and sys.stdout.isatty():
            from .apps import pick_model

            arguments = ["run", pick_model() or sys.exit()]
        app(arguments, prog_name="anvil")
    except (AnvilError, EngineError, MemoryError, OSError) as error:
        say(f"Error: {explain(error)}", "red")
        sys.exit(1)
    except SystemExit as exit_:
        if exit_.code == 130:  # Ctrl-C: do not wait for threads that are downloading or loading
            sys.stdout.flush()
            os._exit(130)
        raise
