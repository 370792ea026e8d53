"""A stderr that never fails, and never holds up its writer for long."""

import atexit
import io
import os
import sys
import threading
from collections import deque
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_BACKLOG_BYTES = 2**20
_WRITE_SECONDS, _EXIT_SECONDS = 0.5, 2.0


class LogStream(io.RawIOBase):
    """A thread does the writing. What cannot be written is counted, and the count follows later."""

    def __init__(self, descriptor: int, in_order: bool) -> None:
        """With `in_order`, a write waits a moment for its turn, unless the log is already stuck."""
        self._descriptor, self._in_order = descriptor, in_order
        self._backlog: deque[bytes] = deque()  # the first is being written
        self._waiting_bytes = self._lost_bytes = 0
        self._stuck = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: "ReadableBuffer") -> int:
        content = bytes(data)
        with self._changed:
            if self._waiting_bytes > _BACKLOG_BYTES:
                self._lost_bytes += len(content)
                return len(content)
            self._backlog.append(content)
            self._waiting_bytes += len(content)
            self._changed.notify_all()
            if self._in_order and not self._stuck:
                self.drain(_WRITE_SECONDS)
        return len(content)

    def drain(self, seconds: float = _EXIT_SECONDS) -> None:
        with self._changed:
            self._stuck = not self._changed.wait_for(lambda: not self._backlog, seconds)

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                content = self._backlog[0]
                last, lost = len(self._backlog) == 1, self._lost_bytes
            unwritten = self._send(content)
            notice = f"[{lost:,} bytes of this log could not be written]\n".encode()
            told = lost and last and not unwritten and not self._send(notice)
            with self._changed:
                self._backlog.popleft()
                self._waiting_bytes -= len(content)
                self._lost_bytes += unwritten - (lost if told else 0)
                self._stuck = self._stuck and bool(self._backlog)
                self._changed.notify_all()

    def _send(self, content: bytes) -> int:
        """How many bytes did not go out."""
        try:
            while content:
                content = content[os.write(self._descriptor, content) :]
        except OSError:
            pass
        return len(content)


@cache
def guard_stderr(in_order: bool) -> None:
    """For every writer in the process: notices, progress bars, warnings and libraries' logs."""
    stream = LogStream(sys.stderr.fileno(), in_order)
    sys.stderr = io.TextIOWrapper(
        stream, sys.stderr.encoding, "backslashreplace", write_through=True
    )
    atexit.register(stream.drain)
