"""Builds a graph from a trace: merges equal nodes, and recognises what reads a sequence's state.

In a trace, attention takes the `Keys` and `Values` of a state, and a recurrent layer its `State`.
Those stand for arrays that grow or change in place, so none may be left in the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kv_cache.cpu_layers import ConvolutionSpec, RowSpec, StateSpec
from .graph import Graph, Node, UnsupportedError, Weight
from .primitives import COPIES, RESHAPES

_VIEWS = {*RESHAPES, *COPIES, "Broadcast", "Transpose"}
_MISUSES = {
    "Keys": "it computes on its keys outside plain attention",
    "Values": "it computes on its values outside plain attention",
    "State": "its kind of recurrence has no kernel",
}


class Rewriter:
    def __init__(
        self, states: dict[int, StateSpec], as_weight: Callable[[NDArray], Weight]
    ) -> None:
        """`as_weight` makes a matrix of a constant (rows, columns)."""
        self._states, self._as_weight = states, as_weight
        self._nodes: dict[object, Node] = {}
        self._next_states: dict[int, Callable[[Node], bool]] = {}  # tests of what the model keeps

    def constant(self, array: NDArray) -> Node:
        """Small ones that are equal are merged, so that all layers share RoPE's angles."""
        node = Node("Constant", (), (array,), array.shape)
        is_small = array.size <= 1024
        return self._nodes.setdefault((array.shape, array.tobytes()), node) if is_small else node

    def add(
        self,
        operation: str,
        inputs: tuple[Node, ...],
        arguments: tuple[Any, ...],
        shape: Sequence[int],
    ) -> Node:
        if operation in COPIES:
            return inputs[0]
        if (key := (operation, inputs, arguments, tuple(shape))) not in self._nodes:
            node = Node(*key)
            rewrite = getattr(self, f"_{operation.lower()}", None)
            self._nodes[key] = (rewrite and rewrite(node)) or node
        return self._nodes[key]

    def uniform_value(self, node: Node) -> float:
        if (source := _source(node)).operation != "Constant":
            raise UnsupportedError("it orders its own operations")
        return float(source.arguments[0].flat[0])

    def finish(self, inputs: list[Node], outputs: list[Node], kept: dict[int, Node]) -> Graph:
        """`kept` is what the model has left in each recurrent state."""
        used = set()
        for node in Graph(inputs, outputs, {}).nodes():
            if node.operation in _MISUSES:
                raise UnsupportedError(_MISUSES[node.operation])
            if node.operation in ("Attend", "Convolve", "Recur"):
                used.add(node.arguments[0])
        if not all(self._next_states[number](kept[number]) for number in used & kept.keys()):
            raise UnsupportedError(_MISUSES["State"])
        return Graph(inputs, outputs, {number: self._states[number] for number in sorted(used)})

    def _attention(self, node: Node) -> Node:
        (queries, keys, values, *rest), (scale, window, *names) = node.inputs, node.arguments
        extras, state = dict(zip(names, rest, strict=True)), keys.arguments[:1]
        if latent := extras.get("scores"):  # MLA adds its RoPE part's scores as a mask
            if (product := _source(latent)).operation != "Matmul" or values is not keys:
                raise UnsupportedError("its attention mask is not simply causal")
            values, size = _source(product.inputs[1]), product.inputs[0].size // queries.shape[1]
            rotary = self.add("Reshape", product.inputs[:1], (), (*queries.shape[:3], size))
            factor = self.add("Broadcast", (self.constant(np.array(scale)),), (), queries.shape)
            parts = self.add("Multiply", (queries, factor), (), queries.shape), rotary
            shape = (*queries.shape[:3], queries.shape[3] + size)
            queries, scale = self.add("Concatenate", parts, (3,), shape), 1.0
        if (keys.operation, values.operation, values.arguments) != ("Keys", "Values", state):
            raise UnsupportedError(_MISUSES["Keys"])
        spec = self._states[state[0]]
        assert isinstance(spec, RowSpec)
        if spec.key_size % 16 or spec.value_size % 16 or queries.shape[1] % spec.heads:
            raise UnsupportedError("its head size is no multiple of 16")
        window = min(filter(None, (window, spec.window)), default=None)
        appended = [x for x in keys.inputs if x.operation == "Append"]
        sinks = [extras["sinks"]] if "sinks" in extras else []
        return Node("Attend", (queries, *appended, *sinks), (*state, scale, window), node.shape)

    def _convolution(self, node: Node) -> Node | None:
        """Of each channel alone, over the state and then the new row."""
        (window, weights), (channels, taps, inputs_each) = node.inputs, node.inputs[1].shape
        is_causal = window.operation == "Concatenate" and window.shape == (1, taps, channels)
        if not is_causal or node.shape != (1, 1, channels) or inputs_each > 1 or channels % 16:
            return None
        state, new = window.inputs
        if state.operation != "State" or new.size != channels:
            return None
        (number,), shifted = state.arguments, ((0, 1, 0), window.shape, (1, 1, 1))
        self._states[number] = ConvolutionSpec(taps, channels)
        self._next_states[number] = lambda x: x.inputs == (window,) and x.arguments == shifted
        return Node("Convolve", (new, weights), (number,), node.shape)

    def _recurrence(self, node: Node) -> Node:
        (*operands, state), (spec,) = node.inputs, node.arguments
        if state.operation != "State" or spec.key_size % 16 or spec.value_size % 16:
            raise UnsupportedError(_MISUSES["State"])
        result = Node("Recur", tuple(operands), state.arguments, node.shape)
        self._states[state.arguments[0]] = spec
        self._next_states[state.arguments[0]] = lambda x: x.inputs == (result,)
        return result

    def _matmul(self, node: Node) -> Node | None:
        """A router is often a bare array, and not a layer."""
        x, matrix = node.inputs
        is_plain = matrix.operation == "Transpose" and matrix.inputs[0].operation == "Constant"
        if not is_plain or len(matrix.shape) != 2 or matrix.shape[0] % 16:
            return None
        return Node("Product", (x,), (self._as_weight(matrix.inputs[0].arguments[0]),), node.shape)


def _source(node: Node) -> Node:
    while node.operation in _VIEWS:
        node = node.inputs[0]
    return node
