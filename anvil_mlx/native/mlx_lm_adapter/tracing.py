"""Takes the graph of one token's pass out of an mlx-lm model, with `mx.export_function`.

Matrices, attention and recurrences are replaced by stand-ins. Each leaves a marker in the graph: a
`Depends` of its operands on an array that is filled with the call's number. The position is an
input of the graph, so a model whose Python depends on it fails here, and is never miscompiled.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import ssm
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from ...cpu_compiler.graph import Graph, Node, UnsupportedError, Weight
from ...cpu_compiler.patterns import Rewriter
from ...kv_cache.cpu_layers import RecurrentSpec, RowSpec, StateSpec
from . import attention_hook
from .checkpoint import BAD_CONFIG
from .matrices import describe, standing_in

_MOST_CONSTANTS = 2**24  # in one array that is no known kind of matrix
# The length that a cache seems to have. Python that cuts or picks a long one then shows itself.
_CACHED = 2**18 + 3


class Traced(NamedTuple):
    graph: Graph
    weights: dict[Weight, nn.Module]
    layers: list[list[int]]  # for each of the model's caches, the numbers of its states


@dataclass
class Tracer:
    token: mx.array = field(default_factory=lambda: mx.array([[0]]))
    position: mx.array = field(default_factory=lambda: mx.array(0))
    calls: list[tuple[str, tuple[object, ...]]] = field(default_factory=list)
    states: dict[int, StateSpec] = field(default_factory=dict)
    slots: dict[int, tuple[ArraysCache, int]] = field(default_factory=dict)  # of recurrent states
    layers: list[list[int]] = field(default_factory=list)

    def mark(
        self, operation: str, shape: Sequence[int], operands: list[mx.array], *arguments: object
    ) -> mx.array:
        self.calls.append((operation, arguments))
        return mx.depends(mx.full(shape, float(len(self.calls) - 1)), operands or [self.token])

    def caches(self, stock: Sequence[object]) -> list[Any]:
        """Stand-ins for mlx-lm's caches, which must have seen a token."""
        stand_ins = []
        for cache in stock:
            self.layers.append([])
            stand_ins.append(self._cache(cache))
        return stand_ins

    def rows(self, number: int, spec: RowSpec, appended: list[mx.array]) -> list[mx.array]:
        """The keys and values of a state."""
        self.states[number] = spec
        sides = ("Keys", spec.key_size), ("Values", spec.value_size)
        return [self.mark(side, (1, spec.heads, _CACHED, n), appended, number) for side, n in sides]

    def _number(self) -> int:
        self.layers[-1].append(number := sum(map(len, self.layers)))
        return number

    def _cache(self, stock: Any) -> object:
        if type(stock) is CacheList:
            return CacheList(*map(self._cache, stock.caches))
        if type(stock) is KVCache or (type(stock) is RotatingKVCache and not stock.keep):
            return _AttentionCache(self, self._number(), getattr(stock, "max_size", None))
        if type(stock) is not ArraysCache:
            raise UnsupportedError(f"it keeps a {type(stock).__name__}")
        cache = ArraysCache(len(stock.cache))
        for slot, state in enumerate(stock.cache):
            if state is not None:
                self.slots[number := self._number()] = cache, slot
                cache[slot] = self.mark("State", state.shape, [], number)
        return cache


_tracer: ContextVar[Tracer] = ContextVar("tracer")


class _Window(NamedTuple):
    """Stands in for the mask of a sliding window."""

    size: int


class _AttentionCache:
    def __init__(self, tracer: Tracer, number: int, window: int | None) -> None:
        self._tracer, self._number, self.max_size = tracer, number, window
        self.offset = tracer.position

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        (_, heads, _, key_size), tracer = keys.shape, self._tracer
        appended = tracer.mark("Append", (1,), [keys, values], self._number)
        spec = RowSpec(heads, key_size, values.shape[-1], self.max_size)
        self.state, self.offset = tracer.rows(self._number, spec, [appended]), self.offset + 1
        return self.state

    def keys_and_values(self) -> list[mx.array]:
        return self.state

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> _Window | None:
        return _Window(window_size) if window_size else None


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: object,
    scale: float,
    mask: mx.array | _Window | None,
    sinks: mx.array | None = None,
) -> mx.array:
    extras = {
        name: x for name, x in (("scores", mask), ("sinks", sinks)) if isinstance(x, mx.array)
    }
    shape, operands = (
        (*queries.shape[:3], values.shape[-1]),
        [queries, keys, values, *extras.values()],
    )
    window = mask.size if isinstance(mask, _Window) else None
    return _tracer.get().mark("Attention", shape, operands, float(scale), window, *extras)


def _recur(operands: list[mx.array], state: mx.array) -> tuple[mx.array, mx.array]:
    tracer, (_, heads, value_size, key_size) = _tracer.get(), state.shape
    spec = RecurrentSpec(heads, key_size, value_size)
    out = tracer.mark("Recurrence", (1, 1, heads, value_size), [*operands, state], spec)
    return out, tracer.mark("NextState", state.shape, [out])


def _gated_delta(*operands: mx.array) -> tuple[mx.array, mx.array]:
    """Takes q, k, v, g, beta, the state and a mask."""
    return _recur(list(operands[:5]), operands[5])


def _mamba2(
    x: mx.array,
    a_log: mx.array,
    b: mx.array,
    c: mx.array,
    d: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: mx.array,
    limits: tuple[float, float],
    **_: object,
) -> tuple[mx.array, mx.array]:
    dt = ssm.compute_dt(dt, dt_bias, limits)
    out, state = _recur([c, b, x * dt[..., None], mx.exp(-mx.exp(a_log) * dt)], state)
    return out + x * d[:, None], state


_exportable_mx = ModuleType("mx")  # MLX cannot export `contiguous`, which changes no value
vars(_exportable_mx).update(vars(mx), contiguous=lambda x, *_, **__: x)

_STAND_INS = {
    "mx": _exportable_mx,
    "scaled_dot_product_attention": _attention,
    "gated_delta_ops": _gated_delta,
    "ssm_attn": _mamba2,
}


def trace(
    roots: list[nn.Module],
    weights: Mapping[Weight, nn.Module],
    function: Callable[..., list[mx.array]],
    *more_inputs: mx.array,
) -> Traced:
    """Of `function(tracer, *more_inputs)`, which calls the modules of `roots`."""
    tracer, weights = Tracer(), dict(weights)
    events: list[dict[str, Any]] = []
    matrices = set(map(id, weights.values()))
    others = [m for root in roots for m in root.modules() if id(m) not in matrices]
    constants = [x for module in others for x in module.values() if isinstance(x, mx.array)]
    if any(x.size > _MOST_CONSTANTS for x in constants):
        raise UnsupportedError("it has a kind of linear layer of its own")
    mx.eval(constants)

    def traced(token: mx.array, position: mx.array, *more: mx.array) -> list[mx.array]:
        tracer.token, tracer.position = token, position
        return [*function(tracer, *more), *(cache[slot] for cache, slot in tracer.slots.values())]

    def as_weight(matrix: np.ndarray) -> Weight:
        (module := nn.Module()).weight = mx.array(matrix)
        weights[weight := replace(describe(module), is_bare=True)] = module
        return weight

    reset = _tracer.set(tracer)
    try:
        with standing_in(roots, weights, lambda op, w, xs, shape: tracer.mark(op, shape, xs, w)):
            for root in roots:
                attention_hook.rebind(root, **_STAND_INS)
            mx.export_function(events.append, traced, tracer.token, tracer.position, *more_inputs)
    except BAD_CONFIG as error:
        raise UnsupportedError("its Python depends on values or on the cache's layout") from error
    finally:
        _tracer.reset(reset)
    rewriter = Rewriter(tracer.states, as_weight)
    inputs, outputs = _parse(events, tracer.calls, rewriter)
    count = len(outputs) - len(tracer.slots)
    graph = rewriter.finish(
        inputs, outputs[:count], dict(zip(tracer.slots, outputs[count:], strict=True))
    )
    layers = [[number for number in layer if number in graph.states] for layer in tracer.layers]
    return Traced(graph, weights, layers)


def _parse(
    events: list[dict[str, Any]], calls: list[tuple[str, tuple[object, ...]]], rewriter: Rewriter
) -> tuple[list[Node], list[Node]]:
    """The inputs and the outputs."""
    by_type, add = {event["type"]: event for event in events}, rewriter.add
    inputs = by_type["inputs"]["inputs"]
    nodes = {name: add("Input", (), (i,), shape) for i, (name, shape, _) in enumerate(inputs)}
    for name, array in by_type["constants"]["constants"]:
        if array.size > _MOST_CONSTANTS:
            raise UnsupportedError("it computes on a matrix outside its layer")
        floats = array.astype(mx.float32) if array.dtype == mx.bfloat16 else array
        nodes[name] = rewriter.constant(np.array(floats, np.float32))
    for event in (event for event in events if event["type"] == "primitive"):
        operation, arguments = event["name"], tuple(map(_hashable, event["arguments"]))
        sources, start = tuple(nodes[name] for name, _, _ in event["inputs"]), 0
        if operation == "Depends":
            operation, arguments = calls[int(rewriter.uniform_value(sources[0]))]
            sources = sources[1:]
        elif operation == "AsType":
            (*_, old), (*_, new) = event["inputs"][0], event["outputs"][0]
            loses_fraction = mx.issubdtype(new, mx.integer) and mx.issubdtype(old, mx.floating)
            operation = "NotZero" if new == mx.bool_ else "Truncate" if loses_fraction else "AsType"
            arguments = ()
        for name, shape, _ in event["outputs"]:
            if operation == "Split":
                first = tuple(start if i == arguments[1] else 0 for i in range(len(shape)))
                bounds = first, tuple(np.add(first, shape).tolist()), (1,) * len(shape)
                nodes[name], start = (
                    add("Slice", sources, bounds, shape),
                    start + shape[arguments[1]],
                )
            else:
                nodes[name] = add(operation, sources, arguments, shape)
    outputs = [nodes[name] for name, _, _ in by_type["outputs"]["outputs"]]
    return [nodes[name] for name, _, _ in inputs], outputs


def _hashable(argument: object) -> object:
    return tuple(argument) if isinstance(argument, list) else argument
