"""Finds an mlx-lm model's weight matrices, and runs the model with stand-ins for them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ...cpu_compiler.graph import UnsupportedError, Weight

_EMBEDDINGS = nn.Embedding, nn.QuantizedEmbedding
_BY_HEAD = MultiLinear, QuantizedMultiLinear
_EXPERTS = SwitchLinear, QuantizedSwitchLinear
_MATRICES = nn.Linear, nn.QuantizedLinear, *_EMBEDDINGS, *_BY_HEAD, *_EXPERTS
_FLOAT_KINDS = {mx.float32: "f32", mx.float16: "f16", mx.bfloat16: "bf16"}

# (the operation of `cpu_compiler.graph`, its weight, its operands, its result's shape) to a result
StandIn = Callable[[str, Weight, list[mx.array], tuple[int, ...]], mx.array]


def weights_of(model: nn.Module) -> dict[Weight, nn.Module]:
    modules = {id(m): m for m in model.modules() if type(m) in _MATRICES}
    return {describe(module): module for module in modules.values()}


def describe(module: nn.Module) -> Weight:
    """Codes lose nothing when they are widened, or when a group is split."""
    *experts, rows, columns = module.weight.shape
    if "scales" not in module:
        encoding, multiple = f"{_FLOAT_KINDS[module.weight.dtype]} 0", 16
    elif module.mode == "affine":
        group = 32 if module.bits in (5, 6) else min(module.group_size, 64)
        encoding, multiple = f"q{max(module.bits, 4)} {group}", 32
    elif module.mode == "mxfp4":
        encoding, multiple = "m4 64", 64
    else:
        raise UnsupportedError(f"its weights are {module.mode}")
    if (columns := columns * 32 // module.bits if "scales" in module else columns) % multiple:
        raise UnsupportedError(f"a layer's size, {columns}, is no multiple of {multiple}")
    return Weight(experts[0] if experts else 1, rows, columns, encoding)


@contextmanager
def standing_in(
    roots: list[nn.Module], weights: Mapping[Weight, nn.Module], stand_in: StandIn
) -> Iterator[None]:
    """Afterwards, every module of `roots` has its own class again, whatever else changed it."""
    classes = [(module, type(module)) for root in roots for module in root.modules()]
    own = {id(module): weight for weight, module in weights.items()}

    def linear(module: nn.Module, x: mx.array) -> mx.array:
        weight = own[id(module)]
        return stand_in("Product", weight, [x], (*x.shape[:-1], weight.rows))

    def look_up(module: nn.Module, ids: mx.array) -> mx.array:
        if ids.size > 1:
            raise UnsupportedError("it looks up several embeddings for a token")
        return stand_in("Lookup", own[id(module)], [ids], (*ids.shape, own[id(module)].columns))

    def experts(
        module: nn.Module, x: mx.array, ids: mx.array, sorted_indices: bool = False
    ) -> mx.array:
        return stand_in("Product", own[id(module)], [x, ids], (*ids.shape, 1, own[id(module)].rows))

    def by_head(module: nn.Module, x: mx.array, transpose: bool = True) -> mx.array:
        if not transpose:
            raise UnsupportedError("it expands its latent cache at every step")
        return experts(module, x, mx.arange(own[id(module)].experts)[None])

    def stand_in_class(cls: type) -> type:
        kinds = (_EMBEDDINGS, look_up), (_EXPERTS, experts), (_BY_HEAD, by_head)
        call = next((call for types, call in kinds if cls in types), linear)
        return type(cls.__name__, (cls,), {"__call__": call, "as_linear": linear})

    stand_ins = {cls: stand_in_class(cls) for cls in _MATRICES}
    try:
        for module, cls in classes:
            module.__class__ = stand_ins[cls] if id(module) in own else cls
        with mx.stream(mx.cpu):
            yield
    finally:
        for module, cls in classes:
            module.__class__ = cls
