"""`mlx.launch`, which with its ranks never outlives the process that started it."""

import os
import select
import signal
import sys
import threading
import time
from importlib.metadata import entry_points


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    (script,) = entry_points(group="console_scripts", name="mlx.launch")
    launch = script.load()
    # It polls for a rank's stdin to be writable, which takes a whole core. Ours read nothing.
    vars(sys.modules[script.module])["select"] = lambda readers, _, errors, timeout: select.select(
        readers, [], errors, timeout
    )
    launch()
