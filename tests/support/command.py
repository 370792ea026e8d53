"""Runs the real `anvil` command."""

import json
import os
import subprocess
import sys

from . import forked

ANVIL = [sys.executable, "-m", "anvil_tui"]


def anvil(*arguments, stdin="", env=None, cold=False):
    """`cold` asks for a new interpreter, which a command with its own `env` also gets."""
    arguments, env = list(map(str, arguments)), os.environ | (env or {})
    if forked.can_run(env) and not cold:
        result = forked.run(arguments, stdin, env, timeout=300)
    else:
        command = [*ANVIL, *arguments]
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=env, timeout=300
        )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def succeeds(*arguments, **options):
    result = anvil(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def report(*arguments, **options):
    return json.loads(succeeds(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    """The error message of a command that must fail cleanly."""
    result = anvil(*arguments, **options)
    assert result.returncode == 1, result.stderr
    message = result.stderr[result.stderr.index("Error: ") :]
    assert len(message.splitlines()) <= 2, message
    return message
