"""Cuts a lazy model down to one rank's part, with mlx-lm's own tensor or pipeline sharding."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ...errors import OptionError
from ...store.files import ModelFiles
from ..backends.memory_estimate import weight_bytes
from ..mlx_lm_adapter import checkpoint
from ..mlx_lm_adapter.structure import ModelStructure, examine

METHODS = "tensor", "pipeline"  # in the order that `auto` tries them


class Part(NamedTuple):
    structure: ModelStructure
    weights: int  # bytes


class Split(NamedTuple):
    method: str
    parts: list[Part]  # by rank


def cut(model: nn.Module, method: str, group: Any, bits: int | None) -> None:
    if bits:
        checkpoint.quantize(model, bits)  # now, since a sharded layer cannot be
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
    part = copy.deepcopy(model)
    cut(part, method, group, bits)
    with _shapes_only(group.size()):
        return Part(examine(part), weight_bytes(part))


@contextmanager
def _shapes_only(size: int) -> Iterator[None]:
    """MLX's collectives need a real group. For this thread and this while, they need none."""
    from unittest import mock  # slow to import

    thread = threading.current_thread()

    def stand_in(real: Callable[..., mx.array], copies: int) -> Callable[..., mx.array]:
        def collective(x: mx.array, *more: Any, **options: Any) -> mx.array:
            ours = threading.current_thread() is thread
            return mx.concatenate([x] * copies) if ours else real(x, *more, **options)

        return collective

    copies = {"all_sum": 1, "all_max": 1, "send": 1, "recv_like": 1, "all_gather": size}
    stand_ins: dict[str, Any] = {
        name: stand_in(getattr(mx.distributed, name), n) for name, n in copies.items()
    }
    with mock.patch.multiple(mx.distributed, **stand_ins):
        yield


class _StandInGroup:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size
