"""Cuts a lazy model down to one rank's part, with mlx-lm's own tensor or pipeline sharding."""

import copy
from functools import cache
from types import ModuleType
from typing import NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn

from ...errors import OptionError
from ...store.files import ModelFiles
from ..mlx_lm_adapter import attention_hook, checkpoint, quantization
from ..mlx_lm_adapter.structure import ModelStructure, examine

METHODS = "tensor", "pipeline"  # in the order that `auto` tries them


class Part(NamedTuple):
    structure: ModelStructure
    weights: int  # bytes


class Split(NamedTuple):
    method: str
    parts: list[Part]  # by rank


def cut(model: nn.Module, method: str, group: mx.distributed.Group, bits: int | None) -> None:
    if bits:
        quantization.quantize(model, bits)  # now, since a sharded layer cannot be
    if method == "tensor":
        model.shard(group)
    else:
        model.model.pipeline(group)


def rehearse(
    files: ModelFiles, model: nn.Module, nodes: int, asked: str, bits: int | None
) -> Split:
    """Traces every rank's part in this process. What cannot be split is refused."""
    obstacles = []
    for method in METHODS if asked == "auto" else [asked]:
        if not (obstacle := _known_obstacle(files, model, method, nodes)):
            try:
                groups = (_StandInGroup(rank, nodes) for rank in range(nodes))
                return Split(method, [_trace_part(model, method, g, bits) for g in groups])
            except checkpoint.BAD_CONFIG as error:
                obstacle = f"its sizes do not divide ({checkpoint.gist(error)[:100]})"
        obstacles.append(f"by {method}, {obstacle}")
    raise OptionError(
        f"{files.name} cannot be split over {nodes} machines: {'; '.join(obstacles)}.\n"
        "Try another number of machines, or a GGUF on llama.cpp with --llama-args='--rpc ...'."
    )


def _known_obstacle(files: ModelFiles, model: nn.Module, method: str, nodes: int) -> str | None:
    layers = getattr(model, "model", None)
    if not (hasattr(model, "shard") if method == "tensor" else hasattr(layers, "pipeline")):
        return f"mlx-lm has no way for {files.config['model_type']}"
    heads = files.text_config.get("num_attention_heads") or nodes
    if method == "tensor" and heads % nodes:  # which a trace may not show
        return f"its {heads} heads do not divide"
    return None


def _trace_part(model: nn.Module, method: str, group: "_StandInGroup", bits: int | None) -> Part:
    part, without_group = copy.deepcopy(model), _mlx_without_group(group.size())
    attention_hook.rebind(part, mx=without_group)
    cut(part, method, cast(mx.distributed.Group, group), bits)
    attention_hook.rebind(part, mx=without_group)  # the layers that the cut has made
    return Part(examine(part), quantization.weight_bytes(part))


@cache
def _mlx_without_group(size: int) -> ModuleType:
    """MLX's collectives need a real group. In this copy of `mlx.core` they only give shapes."""
    core, distributed = ModuleType("core"), ModuleType("distributed")
    same_shape = dict.fromkeys(("all_sum", "all_max", "send", "recv_like"), lambda x, *_, **__: x)
    gather = {"all_gather": lambda x, **_: mx.concatenate([x] * size)}
    vars(distributed).update(vars(mx.distributed) | same_shape | gather)
    vars(core).update(vars(mx), distributed=distributed)
    return core


class _StandInGroup:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size
