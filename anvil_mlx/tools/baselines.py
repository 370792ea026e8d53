"""Other runners' 4-bit caches, as a rounding of each key and value on its way in."""

from typing import NamedTuple

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..errors import AnvilError
from ..native.runners.base import Rounding
from ..turboquant.arrays import Array
from ..turboquant.rotation import fwht, hadamard_size


class Baseline(NamedTuple):
    rounding: Rounding
    bits: float


def _block(rows: Array) -> int:
    if rows.shape[-1] % 32:
        raise AnvilError(f"Baselines need a head size in multiples of 32, not {rows.shape[-1]}.")
    return min(hadamard_size(rows.shape[-1]), 64)


def _affine(rows: Array, is_key: bool) -> NDArray:
    words, scales, biases = mx.quantize(mx.array(rows), _block(rows), bits=4)
    return np.array(mx.dequantize(words, scales, biases, _block(rows), bits=4))


def _rotated_q4_0(rows: Array, is_key: bool) -> NDArray:
    """llama.cpp turns keys by the largest Hadamard block that fits, and values by one of 64."""
    block, kind = _block(rows), gguf.GGMLQuantizationType.Q4_0
    rotated = fwht(np.array(rows).reshape(-1, hadamard_size(rows.shape[-1]) if is_key else block))
    return fwht(gguf.dequantize(gguf.quantize(rotated, kind), kind)).reshape(rows.shape)


BASELINES = {
    "mlx-lm 4-bit": Baseline(_affine, 4.5),
    "rotated q4_0": Baseline(_rotated_q4_0, 4.5),
}
