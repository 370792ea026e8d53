"""How evenly a pass divides over many threads, measured on a machine that has few.

    python -m benchmarks.threads MODEL [THREADS]

Every task of a pass for that many threads is timed alone. A step then takes as long as its busiest
thread, when each thread claims the next task as it comes free. Waiting and bandwidth are left out.
"""

import ctypes
import heapq
import sys
import time

import numpy as np

import anvil_mlx
from anvil_mlx.native.runners.base import Feed

_TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_DEPTH = 512


def task_times(program, steps):
    for row in program.table:
        function, tasks, tokens = row[:3].tolist()
        call, arguments, times = _TASK(function), row[3:].ctypes.data, []
        for task in range(tasks):
            started = time.perf_counter()
            call(arguments, tokens, task, tasks, 0)
            times.append(time.perf_counter() - started)
        steps.append(times)


def busiest(times, threads):
    loads = [0.0] * threads
    for seconds in times:
        heapq.heapreplace(loads, loads[0] + seconds)
    return max(loads)


def main(name, threads=16):
    options = {"preset": "recommended", "draft": "off", "ctx": 4096, "threads": int(threads)}
    loaded = anvil_mlx.load(name, **options)[0].loaded
    runner, threads, steps = loaded.runner, int(threads), []
    runner._pool.run = lambda program: task_times(program, steps)
    tokens = np.random.default_rng(0).integers(loaded.structure.vocabulary, size=_DEPTH).tolist()
    for label, length, repeats in ("prefill", runner.chunk, 3), ("decode", 1, 15):
        cache, rounds = runner.new_cache(loaded.settings), []
        for start in range(0, _DEPTH if length == 1 else 0, runner.chunk):
            runner.forward([Feed(tokens[start : start + runner.chunk], cache, 0)])
        for repeat in range(repeats):
            steps.clear()
            runner.forward([Feed(tokens[repeat : repeat + length], cache, 1)])
            rounds.append(list(steps))
        # The median of each task's times, since one interruption would pass for an uneven share.
        usual = [r for r in rounds if list(map(len, r)) == list(map(len, rounds[-1]))]
        medians = [np.median(step, axis=0) for step in zip(*usual, strict=True)]
        even = sum(map(np.sum, medians)) / threads
        path, serial = (
            sum(busiest(t, threads) for t in medians),
            sum(t[0] for t in medians if len(t) == 1),
        )
        print(
            f"{label}: {path / even:.2f} times an even split; {serial / even:.2f} of it is serial"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
