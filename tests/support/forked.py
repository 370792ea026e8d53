"""Runs `anvil` in a process forked from one that has already imported the slow libraries.

It is a real process, with its own pipes, folder, exit status and imports of Anvil's modules, and
it starts in a quarter of the time.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([f"{__package__}.preloaded"])
# Anvil reads its own when it needs them, and libraries set the others as they are imported.
_MAY_DIFFER = "ANVIL_", "PYTEST_", "TRANSFORMERS_", "TOKENIZERS_"
_STARTING_ENV = dict(os.environ)


def can_run(env):
    """Libraries read the environment as they are imported, and macOS's do not survive a fork."""
    unchanged = _fixed_part(env) == _fixed_part(os.environ) == _fixed_part(_STARTING_ENV)
    return unchanged and sys.platform == "linux"


def _fixed_part(env):
    return {name: value for name, value in env.items() if not name.startswith(_MAY_DIFFER)}


def run(arguments, stdin, env, timeout):
    """Like `subprocess.run`, with text in and out."""
    with chdir(Path(__file__).parents[2]):  # where the server finds this package
        forkserver.ensure_running()
    (their_in, our_in), (our_out, their_out), (our_err, their_err) = (
        _CONTEXT.Pipe(duplex=False) for _ in range(3)
    )
    theirs = their_in, their_out, their_err
    process = _CONTEXT.Process(target=_main, args=(arguments, env, theirs))
    process.start()
    for end in theirs:
        end.close()
    with ThreadPoolExecutor() as pool:
        pool.submit(_write, our_in, stdin)
        outputs = pool.map(_read, (our_out, our_err))
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)


def _write(end, text):
    with end, suppress(BrokenPipeError), open(end.fileno(), "w", closefd=False) as pipe:
        pipe.write(text)


def _read(end):
    with end, open(end.fileno(), closefd=False) as pipe:
        return pipe.read()


def _main(arguments, env, pipes):
    for descriptor, end in enumerate(pipes):
        os.dup2(end.fileno(), descriptor)
        end.close()
    sys.stdin = sys.__stdin__ = os.fdopen(0)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w")
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace")
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("anvil_tui", run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves without them
