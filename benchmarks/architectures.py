"""Runs a tiny model of every mlx-lm architecture on the CPU kernels, against mlx-lm's logits.

python -m benchmarks.architectures [NAME ...]
"""

import sys

import numpy as np

from anvil_mlx.cpu_compiler.graph import UnsupportedError
from tests.support.compiled import agrees, errors_from_mlx_lm
from tests.support.every_architecture import CONFIGS, LEFT_OUT, build

# In mlx-lm, its window is one token wider for a prompt than for a step.
_STEP_BY_STEP = {"plamo3"}


def main(names):
    passed, wrong = [], []
    for name in names or CONFIGS:
        try:
            errors = errors_from_mlx_lm(build(name), name in _STEP_BY_STEP)
        except UnsupportedError as error:
            print(f"{name:24}not compiled: {error}", flush=True)
            continue
        (passed if agrees(errors) else wrong).append(name)
        verdict = "ok" if agrees(errors) else "WRONG"
        print(f"{name:24}{verdict}, with a median error of {np.median(errors):.1e}", flush=True)
    for name, reason in () if names else LEFT_OUT.items():
        print(f"{name:24}not tried: {reason}")
    count = len({CONFIGS[name]["model_type"] for name in passed})
    print(f"{count} architectures match mlx-lm, and {len(wrong)} are wrong.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
