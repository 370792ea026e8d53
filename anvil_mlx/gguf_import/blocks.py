"""ggml's quantized blocks as MLX's, in groups of 32.

All but MXFP4 become affine: `weight = scale * code + bias`. MXFP4 stays what it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from ..kernels.affine import pack_codes

GROUP = 32
Groups = tuple[NDArray, ...]  # codes (n, 32), then scales (n, 1) and perhaps biases (n, 1)


def _half(blocks: NDArray, at: int) -> NDArray:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _nibbles(packed: NDArray) -> NDArray:
    """All the low nibbles come first."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1)


def _q8_0(blocks: NDArray) -> Groups:
    scale = _half(blocks, 0)
    return blocks[:, 2:] ^ 128, scale, -128 * scale


def _legacy(bits: int, has_minimum: bool) -> Callable[[NDArray], Groups]:
    """A scale, perhaps a minimum, for 5 bits a word of top bits, and then the nibbles."""

    def unpack(blocks: NDArray) -> Groups:
        scale, codes = _half(blocks, 0), _nibbles(blocks[:, -16:])
        if bits == 5:
            codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
        return codes, scale, _half(blocks, 2) if has_minimum else -(2 ** (bits - 1)) * scale

    return unpack


def _k_quant(bits: int) -> Callable[[NDArray], Groups]:
    """Eight groups, whose scales and minimums are 6-bit multiples of the block's."""

    def unpack(blocks: NDArray) -> Groups:
        scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
        codes = _nibbles(blocks[:, -128:].reshape(-1, 4, GROUP)).reshape(-1, 8, GROUP)
        if bits == 5:
            codes |= ((blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None]) & 1) << 4
        scales, biases = _half(blocks, 0) * scales, -_half(blocks, 2) * minimums
        return codes.reshape(-1, GROUP), scales.reshape(-1, 1), biases.reshape(-1, 1)

    return unpack


def _q6_k(blocks: NDArray) -> Groups:
    """Its groups are of 16, which MLX lacks, so it is rounded again to 8 bits: 0.4% of error."""
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q6_K).reshape(-1, GROUP)
    scale = (np.abs(weights).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    codes = np.rint(weights / np.where(scale, scale, 1)).clip(-128, 127) + 128
    return codes.astype(np.uint8), scale, -128 * scale


def _mxfp4(blocks: NDArray) -> Groups:
    """An exponent, and then 4-bit floats. MLX reads both as ggml does."""
    return _nibbles(blocks[:, 1:]), blocks[:, :1]


class Quantized(NamedTuple):
    bits: int
    unpack: Callable[[NDArray], Groups]
    sides: tuple[str, ...] = ("scales", "biases")
    side_type: str = "F16"


QUANTIZED = {
    "Q8_0": Quantized(8, _q8_0),
    "Q4_0": Quantized(4, _legacy(4, has_minimum=False)),
    "Q4_1": Quantized(4, _legacy(4, has_minimum=True)),
    "Q5_0": Quantized(5, _legacy(5, has_minimum=False)),
    "Q5_1": Quantized(5, _legacy(5, has_minimum=True)),
    "Q4_K": Quantized(4, _k_quant(4)),
    "Q5_K": Quantized(5, _k_quant(5)),
    "Q6_K": Quantized(8, _q6_k),
    "MXFP4": Quantized(4, _mxfp4, ("scales",), "U8"),
}
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}  # NumPy has no bfloat16
DTYPES = FLOATS | {"U32": np.uint32, "U8": np.uint8}  # by safetensors' names


def to_mlx(rows: NDArray, type_name: str) -> list[NDArray]:
    """Rows of ggml's bytes as MLX's packed words and their sides."""
    kind = QUANTIZED[type_name]
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
    groups = kind.unpack(rows.reshape(-1, block_bytes))
    codes, *sides = (array.reshape(len(rows), -1) for array in groups)
    return [pack_codes(codes, kind.bits), *(side.astype(DTYPES[kind.side_type]) for side in sides)]
