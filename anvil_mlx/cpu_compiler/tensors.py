"""Lazy tensors: elementwise expressions over views of buffers.

A view is a NumPy view, so NumPy does the arithmetic of strides. Reshaping, slicing and broadcasting
move no data: they are applied to each view in an expression.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .graph import UnsupportedError

_MOST_ELEMENTS = 2**22  # in one statement, for each token


class Buffer:
    """Floats that each token has, or a constant."""

    def __init__(self, array: NDArray, is_constant: bool) -> None:
        """Unless it is constant, `array` only stands for one token's floats, and is never read."""
        self.array, self.is_constant, self.size = array, is_constant, array.size
        self.start = array.__array_interface__["data"][0]


class View(NamedTuple):
    buffer: Buffer
    array: NDArray

    @property
    def offset(self) -> int:
        return (self.array.__array_interface__["data"][0] - self.buffer.start) // 4


class Call(NamedTuple):
    operation: str  # NumPy's name for it
    operands: tuple["Expression", ...]


Expression: TypeAlias = View | Call | float


class Store(NamedTuple):
    target: View  # broadcast along the axes that are reduced
    value: Expression
    reduction: str = "add"


def _operator(
    name: str, reflected: bool = False
) -> Callable[["Tensor", "Tensor | float"], "Tensor"]:
    return lambda x, y: apply(name, y, x) if reflected else apply(name, x, y)


class Tensor:
    def __init__(self, shape: tuple[int, ...], value: Expression) -> None:
        self.shape, self.value = shape, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)

    @property
    def constant(self) -> NDArray | None:
        is_constant = isinstance(self.value, View) and self.value.buffer.is_constant
        return self.value.array if isinstance(self.value, View) and is_constant else None

    def viewed(self, change: Callable[[NDArray], NDArray]) -> "Tensor":
        """`change` must not copy."""
        shapes = []

        def changed(value: Expression) -> Expression:
            if isinstance(value, Call):
                return Call(value.operation, tuple(map(changed, value.operands)))
            if isinstance(value, View):
                shapes.append((array := change(value.array)).shape)
                return View(value.buffer, array)
            return value

        value = changed(self.value)
        return Tensor(shapes[0], value)


def constant(array: NDArray | float) -> Tensor:
    own = np.array(array, np.float32, order="C")
    return Tensor(own.shape, View(Buffer(own, is_constant=True), own))


def new_view(shape: tuple[int, ...]) -> View:
    array = np.empty(shape, np.float32)
    return View(Buffer(array, is_constant=False), array)


def apply(operation: str, *operands: Tensor | float) -> Tensor:
    """The tensors have one shape. On constants, it is computed at once."""
    known = [x.constant if isinstance(x, Tensor) else x for x in operands]
    if all(x is not None for x in known):
        with np.errstate(all="ignore"):
            return constant(getattr(np, operation)(*known))
    shape = next(x.shape for x in operands if isinstance(x, Tensor))
    values = (x.value if isinstance(x, Tensor) else float(x) for x in operands)
    return Tensor(shape, Call(operation, tuple(values)))


class Writer:
    """The operations that must store their results. It collects their statements."""

    def __init__(self) -> None:
        self.stores: list[Store] = []

    def store(self, target: View, x: Tensor, reduction: str = "add") -> None:
        if prod(x.shape) > _MOST_ELEMENTS:
            raise UnsupportedError("it does too much work outside its linear layers and attention")
        if prod(x.shape):
            self.stores.append(Store(target, x.value, reduction))

    def copied(self, x: Tensor) -> View:
        self.store(target := new_view(x.shape), x)
        return target

    def computed(self, x: Tensor) -> Tensor:
        """As a view, so that using it again does not compute it again."""
        return x if isinstance(x.value, View) else Tensor(x.shape, self.copied(x))

    def contiguous(self, x: Tensor) -> View:
        """In a token's own floats, as the heavy steps take them."""
        is_ready = (
            x.constant is None and isinstance(x.value, View) and x.value.array.flags.c_contiguous
        )
        return x.value if isinstance(x.value, View) and is_ready else self.copied(x)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        try:
            return x.viewed(lambda array: array.reshape(shape, copy=False))
        except ValueError:
            fresh = Tensor(x.shape, self.copied(x)) if x.constant is None else constant(x.constant)
            return self.reshape(fresh, shape)

    def broadcast(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if prod(shape) == prod(x.shape):
            return self.reshape(x, shape)
        return self.computed(x).viewed(lambda array: np.broadcast_to(array, shape))

    def reduce(self, reduction: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        """The axes stay, with size 1."""
        if x.constant is not None:
            return constant(getattr(np, reduction).reduce(x.constant, axes, keepdims=True))
        reduced = {axis % len(x.shape) for axis in axes}
        result = new_view(shape := tuple(1 if i in reduced else n for i, n in enumerate(x.shape)))
        self.store(View(result.buffer, np.broadcast_to(result.array, x.shape)), x, reduction)
        return Tensor(shape, result)

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        if len(known := [x.constant for x in parts if x.constant is not None]) == len(parts):
            return constant(np.concatenate(known, axis))
        shape, start = list(parts[0].shape), 0
        shape[axis] = sum(x.shape[axis] for x in parts)
        result = new_view(tuple(shape))
        for x in parts:
            place = (slice(None),) * (axis % len(shape)) + (slice(start, start + x.shape[axis]),)
            self.store(View(result.buffer, result.array[place]), x)
            start += x.shape[axis]
        return Tensor(tuple(shape), result)
