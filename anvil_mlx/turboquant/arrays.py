"""The codec is written once, against the functions that NumPy and MLX share."""

from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    import mlx.core as mx

Array: TypeAlias = Union[np.ndarray, "mx.array"]

FLOAT16_MAX = 65504.0


def namespace(array: Array) -> ModuleType:
    """The module that `array` belongs to: `numpy` or `mlx.core`."""
    return array.__array_namespace__()


def to_float16(x: Array) -> Array:
    """Saturates, since one infinity in the cache would turn every later output into NaN."""
    xp = namespace(x)
    return xp.clip(x.astype(xp.float32), -FLOAT16_MAX, FLOAT16_MAX).astype(xp.float16)
