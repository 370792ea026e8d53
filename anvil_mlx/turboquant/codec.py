"""Quantizing single vectors. `pages` builds the cache format on top of this."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import FLOAT16_MAX, Array, namespace
from .codebooks import codebook, midpoints
from .packing import pack, unpack
from .rotation import fwht, signs

TINY = 1e-30  # keeps a zero vector from dividing by zero


def nearest_codes(x: Array, levels: NDArray) -> Array:
    """The index of the level nearest to each element."""
    xp = namespace(x)
    return xp.searchsorted(xp.array(midpoints(levels).astype(np.float32)), x)


def root_mean_square(x: Array) -> Array:
    return namespace(x).sqrt((x * x).mean(axis=-1, keepdims=True))


def unbiased_scale(x: Array, rounded: Array) -> Array:
    """The scale that gives `scale * rounded` the same inner product with `x` as `x` has.

    The norm would shrink every attention score by the codebook's distortion.
    """
    overlap = (x * rounded).sum(axis=-1, keepdims=True)
    return (x * x).sum(axis=-1, keepdims=True) / namespace(x).maximum(overlap, TINY)


@dataclass(frozen=True)
class Packed:
    """Quantized vectors."""

    words: NDArray[np.uint32]  # (..., ceil(dim / 32) * bits)
    scales: NDArray  # (..., 1); float16, or float32 where they are outside its range
    bits: int
    dim: int

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes


def quantize(x: ArrayLike, bits: int, *, unbiased: bool = False) -> Packed:
    """Quantize the vectors along the last axis to `bits` bits a coordinate.

    The default scale gives the published squared error. An `unbiased` one, which the cache
    uses, has a little more, and keeps inner products right on average.
    """
    vectors = np.asarray(x, dtype=np.float64)  # the square of a large float32 is no float32
    if not np.isfinite(vectors).all():
        raise ValueError("Cannot quantize NaN or infinity.")
    dim = vectors.shape[-1]
    levels = codebook(bits, dim)
    rotated = fwht(vectors * signs(dim))
    scales = root_mean_square(rotated)
    codes = nearest_codes(rotated / np.maximum(scales, TINY), levels)
    if unbiased:
        scales = unbiased_scale(rotated, levels[codes])
    in_range = (scales == 0) | ((scales >= np.finfo(np.float16).tiny) & (scales <= FLOAT16_MAX))
    scale_type = np.float16 if in_range.all() else np.float32
    return Packed(np.asarray(pack(codes, bits)), np.asarray(scales, scale_type), bits, dim)


def dequantize(packed: Packed) -> NDArray[np.float32]:
    levels = codebook(packed.bits, packed.dim)
    rotated = levels[unpack(packed.words, packed.bits, packed.dim)] * packed.scales
    limit = np.finfo(np.float32).max
    return np.clip(fwht(rotated) * signs(packed.dim), -limit, limit).astype(np.float32)
