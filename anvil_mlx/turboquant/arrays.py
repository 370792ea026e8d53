"""The codec is written once, against the functions that NumPy and MLX share."""

from types import ModuleType
from typing import Any, TypeAlias

# A numpy.ndarray or an mlx.core.array. The two libraries' stubs have no type in common, and mypy
# cannot follow `namespace` from an array to its module, so this is not checked.
Array: TypeAlias = Any

FLOAT16_MAX = 65504.0


def namespace(array: Array) -> ModuleType:
    """The module that `array` belongs to: `numpy` or `mlx.core`."""
    return array.__array_namespace__()


def to_float16(x: Array) -> Array:
    """Saturates, since one infinity in the cache would turn every later output into NaN."""
    xp = namespace(x)
    return xp.clip(x.astype(xp.float32), -FLOAT16_MAX, FLOAT16_MAX).astype(xp.float16)
