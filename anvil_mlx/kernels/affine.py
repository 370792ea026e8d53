"""MLX's packing of quantized weights: a little-endian stream of bits, in 32-bit words."""

from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray


def pack_codes(codes: NDArray, bits: int) -> NDArray[np.uint32]:
    """uint8 codes (rows, columns) to words (rows, columns * bits / 32)."""
    if bits == 4:
        pairs = np.ascontiguousarray(codes).view(np.uint16)
        return (pairs | pairs >> 4).astype(np.uint8).view(np.uint32)
    eights = np.ascontiguousarray(codes).view(np.uint64)
    if bits < 8:
        eights = reduce(or_, ((eights >> (8 * i) & 255) << (bits * i) for i in range(8)))
    stream = eights[..., None].view(np.uint8)[..., :bits]
    return np.ascontiguousarray(stream).reshape(len(codes), -1).view(np.uint32)
