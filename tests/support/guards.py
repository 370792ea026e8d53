"""Guard bytes round the CPU kernels' buffers, for a test file with `guarded = guards.guarded`."""

import numpy as np
import pytest

from anvil_mlx.cpu_compiler import batch, launches
from anvil_mlx.cpu_kernels import weights

GUARD = 4096


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """Buffers and their guards start as NaNs, so a stray read shows as surely as a stray write."""
    made = []

    def allocate(shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        made.append(np.full(size + 2 * GUARD, 0xFF, np.uint8))
        return made[-1][GUARD:-GUARD].view(dtype).reshape(shape)

    for module in batch, launches, weights:
        monkeypatch.setattr(module, "allocate", allocate)
    yield allocate
    assert all((raw[:GUARD] == 0xFF).all() and (raw[-GUARD:] == 0xFF).all() for raw in made)
