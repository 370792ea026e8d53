"""Moves an mlx-lm model's matrices into the CPU kernels' order."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from ...cpu_compiler.graph import Weight
from ...cpu_kernels.pool import Pool
from ...cpu_kernels.weights import BLOCK, Encoding, Matrix, Stored, repack, symmetric
from ..mlx_lm_adapter.quantization import quantization, weight_bytes

# Half of each E8M0 scale, since the kernels' levels are twice mxfp4's values.
_MXFP4_SCALES = np.exp2(np.clip(np.arange(256) - 128, -24, 15)).astype(np.float16)


def take_matrices(
    wanted: Iterable[tuple[Weight, ...]],
    modules: Mapping[Weight, nn.Module],
    pool: Pool,
    bits: int | None,
) -> dict[tuple[Weight, ...], Matrix]:
    """Empties the modules one by one, the largest first, so that little is in memory twice.

    Float weights are quantized to `bits`, if given.
    """
    groups = sorted(set(wanted), key=lambda ws: -sum(w.experts * w.rows * w.columns for w in ws))
    uses, matrices = Counter(weight for group in groups for weight in group), {}
    for group in groups:
        encoding = Encoding.named(group[0].encoding)
        parts = [_stored(modules[weight], weight) for weight in group]
        if bits and (scheme := quantization(modules[group[0]], bits)):
            encoding = Encoding(f"q{bits}", scheme["group_size"])
        uses.subtract(group)
        for weight in group:
            if not uses[weight]:
                modules[weight].clear()
        with pool.lock:
            matrices[group] = repack(pool, parts, encoding)
        del parts
        mx.clear_cache()
    return matrices


def size_change(modules: Mapping[Weight, nn.Module], bits: int | None) -> int:
    """What the weights grow by in the kernels' blocks and encodings. Symmetric ones take less."""
    total = 0.0
    for weight, module in modules.items():
        stored = size = weight_bytes(module, bits)
        if (encoding := Encoding.named(weight.encoding)).group:
            size = weight.experts * weight.rows * encoding.block_lines(weight.columns) * 4
            size += module.bias.nbytes if "bias" in module else 0
        total += size * (1 + -weight.rows % BLOCK / weight.rows) - stored
    return int(total)


def _stored(module: nn.Module, weight: Weight) -> Stored:
    encoding, shape = Encoding.named(weight.encoding), (weight.experts, weight.rows, -1)
    words = _bytes_of(module.weight).view(np.uint32).reshape(shape)
    bias = np.array(module.bias.astype(mx.float32)).reshape(shape[:2]) if "bias" in module else None
    if not encoding.group:
        return Stored(words, encoding, bias=bias)
    if encoding.kind == "m4":
        return symmetric(
            words, encoding, _MXFP4_SCALES[_bytes_of(module.scales)].reshape(shape), bias
        )
    halves = (
        _bytes_of(x.astype(mx.float16)).view(np.float16) for x in (module.scales, module.biases)
    )
    splits = module.group_size // encoding.group
    scales, biases = ((x.repeat(splits) if splits > 1 else x).reshape(shape) for x in halves)
    return Stored(words, Encoding(f"q{module.bits}", encoding.group), scales, biases, bias)


def _bytes_of(array: mx.array) -> NDArray[np.uint8]:
    return np.asarray(memoryview(cast(bytes, mx.contiguous(array))).cast("B"))
