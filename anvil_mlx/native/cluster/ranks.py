"""Starts the ranks, calls them, and notices when one is gone."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from ...errors import EngineError, OptionError

if TYPE_CHECKING:
    from .hostfile import Hostfile

NEWS = "anvil-rank "  # starts a line that a rank prints: JSON [rank, its error or null]
_START_PATIENCE = 90  # seconds of a rank's silence; ssh may take this long to give up
_PATIENCE = 15  # once it has joined: a machine that is switched off closes no connection
_PORTS = range(20000, 32000)  # the ring takes a run of them


class Ranks:
    """A call is [method of `rank.Rank`, its arguments...], and every rank runs it."""

    def __init__(self, hostfile: "Hostfile") -> None:
        if not (first := hostfile.hosts[0]).is_this_machine:
            raise OptionError(
                f"The hostfile's first host is {first.ssh}, at {first.ips[0]}. "
                "Run Anvil there, or put this machine first."
            )
        self.failure: str | None = None
        self._names = [f"Rank {rank} ({host.ssh})" for rank, host in enumerate(hostfile.hosts)]
        self._heard = [time.monotonic()] * len(self._names)
        self._patience = _START_PATIENCE
        self._queued: deque[list[object]] = deque()
        self._calling = threading.Lock()
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/rank0")  # only this user can enter the folder
            listener.listen()
            Path(folder, "hosts.json").write_text(hostfile.model_dump_json())
            self._launch(f"{folder}/hosts.json", hostfile.backend.removesuffix("-ring"), address)
            self._wait_for(listener)
            self._rank0 = Connection(listener.accept()[0].detach())
        self._heard, self._patience = [time.monotonic()] * len(self._names), _PATIENCE

    def queue(self, *call: object) -> None:
        """It goes with the next `call`. Safe in a finalizer."""
        self._queued.append(list(call))

    def call(self, *call: object) -> tuple[list[Any], list[NDArray]]:
        """(each rank's result, rank 0's logits)."""
        with self._calling:
            self._raise_any_failure()
            calls = [self._queued.popleft() for _ in range(len(self._queued))]
            try:
                self._rank0.send([*calls, list(call)])
                self._wait_for(self._rank0)
                return self._rank0.recv()
            except (EOFError, OSError):
                self._reader.join(3)  # the launcher knows which rank went first
                self._fail(f"{self._names[0]} has stopped.")
            except BaseException:  # its reply would be taken for the next call's
                self.stop()
                raise

    def stop(self) -> None:
        """A rank on another machine ends when its ssh does."""
        self.failure = self.failure or "The ranks were stopped."
        if self._launcher.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS, if all are zombies
                os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.wait()

    def _launch(self, hostfile: str, backend: str, address: str) -> None:
        python = [sys.executable, "-P", "-m"]
        self._launcher = subprocess.Popen(
            [
                *(*python, f"{__package__}.launcher", "--hostfile", hostfile),
                *("--starting-port", str(random.SystemRandom().choice(_PORTS)), "--"),
                *(*python, f"{__package__}.rank", backend, address),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a Ctrl-C meant for one answer must not reach the ranks
        )
        self._reader = threading.Thread(target=self._read_news, daemon=True)
        self._reader.start()

    def _read_news(self) -> None:
        last_words = ""
        for raw in self._launcher.stdout or ():
            line = raw.decode(errors="replace").strip()
            if news := re.search(rf"{NEWS}(\[.*\])$", line):
                rank, error = json.loads(news[1])
                self._heard[rank] = time.monotonic()
                if error:
                    self.failure = self.failure or f"{self._names[rank]} failed: {error}"
            elif ended := re.search(r"Node with rank (\d+) exited with code (-?\d+)", line):
                hint = "Check that ssh reaches it with no password." if ended[2] == "255" else ""
                cause = f"has stopped, with status {ended[2]}. {last_words or hint}".strip()
                self.failure = self.failure or f"{self._names[int(ended[1])]} {cause}"
            elif line and "Node with rank" not in line:
                last_words = line[:300]
        self.failure = self.failure or f"mlx.launch has stopped. {last_words}"

    def _wait_for(self, source: Connection | socket.socket) -> None:
        while not wait([source], 0.2):
            self._raise_any_failure()
            quiet = min(range(len(self._heard)), key=self._heard.__getitem__)
            if time.monotonic() - self._heard[quiet] > self._patience:
                self._fail(f"{self._names[quiet]} has been silent for {self._patience} s.")

    def _raise_any_failure(self) -> None:
        if self.failure:
            self._fail(self.failure)

    def _fail(self, cause: str) -> NoReturn:
        self.failure = self.failure or cause
        self.stop()
        raise EngineError(self.failure)
