"""Joins `vector` code to numba, and keeps what is compiled on disk."""

import inspect
import logging
import math
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import serialize
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from ..derived import entries
from ..derived.keys import key, source_key
from .target import TARGET
from .vector import F32, Pointer, Value, current_builder

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 5
_SOURCE_KEY = source_key("cpu_kernels", "turboquant", "kernels", "cache_types.py")
_TOOLS = sys.version, numba.__version__, llvmlite.__version__, np.__version__

# (address of the arguments, tokens in the batch, task, tasks, thread)
_TASK_SIGNATURE = (types.int64,) * 5, types.void
_OPTIONS = {"error_model": "numpy", "_nrt": False}

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# What numba asks of an intrinsic: its signature, and the function that emits its code.
_Intrinsic = tuple[Signature, Callable[..., ir.Value]]


def emitter(emit: Callable[..., Value | None]) -> Callable[..., int]:
    """Make `vector` code callable from numba.

    A parameter annotated `int` or `str` must be a compile-time constant, and arrives as such.
    A `Pointer` is given as an address, and points at floats. Anything else arrives as a `Value`,
    or as a named tuple of them. A result is an int64.
    """
    signature = inspect.signature(emit)
    parameters = list(signature.parameters.values())

    def typer(_: object, *argument_types: types.Type) -> _Intrinsic | None:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]
        ) -> ir.Value:
            current_builder.set(builder)
            result = emit(*map(_unbox, parameters, argument_types, args))
            return context.get_dummy_value() if result is None else result.ir

        for parameter, given in zip(parameters, argument_types, strict=True):
            if parameter.annotation in (int, str) and not isinstance(given, types.Literal):
                return None
        result_type = types.void if signature.return_annotation is None else types.int64
        return result_type(*argument_types), generate

    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    typer.__name__ = emit.__name__
    return intrinsic(prefer_literal=True)(typer)


def _unbox(parameter: inspect.Parameter, numba_type: types.Type, value: ir.Value) -> object:
    if parameter.annotation in (int, str):
        return numba_type.literal_value
    if isinstance(numba_type, types.BaseNamedTuple):
        fields = (current_builder.get().extract_value(value, i) for i in range(len(numba_type)))
        return numba_type.instance_class(*map(Value, fields))
    return Pointer(Value(value), F32) if parameter.annotation is Pointer else Value(value)


@intrinsic
def read_record(
    _: object, record_class: types.NamedTupleClass, address: types.Integer, index: types.Integer
) -> _Intrinsic:
    """The `index`th named tuple of int64s in an array of them."""
    cls = record_class.instance_class
    record = types.NamedUniTuple(types.int64, len(cls._fields), cls)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]
    ) -> ir.Value:
        records = builder.inttoptr(args[1], context.get_value_type(record).as_pointer())
        return builder.load(builder.gep(records, [args[2]]))

    return record(record_class, types.int64, types.int64), generate


class _Progress:
    """Says that kernels are being compiled, at the first one and then every few seconds."""

    _compiled, _said = 0, -math.inf

    def count(self) -> None:
        if time.monotonic() - self._said > _NOTICE_SECONDS:
            so_far = f"{self._compiled} so far" if self._compiled else "that is done once"
            log.info("Compiling CPU kernels: %s.", so_far)
            self._said = time.monotonic()
        self._compiled += 1


_progress = _Progress()


class _StoredCode(NullCache):
    """In place of numba's own cache, which trusts its files and sees edits to only one source."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        with suppress(entries.DamagedError):
            if entry := entries.find(self._path(signature, context)):
                return CompileResult._rebuild(context, *pickle.loads(entry.read()))
        _progress.count()
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        path, code = self._path(signature, result.target_context), serialize.dumps(result._reduce())
        entries.write(path, entries.Label("any", self._name), {}, [code])

    def _path(self, signature: object, context: BaseContext) -> Path:
        processor = context.codegen().magic_tuple()
        return entries.Kind.KERNELS.path(key(self._name, str(signature), processor, _TOOLS))


def _named(
    function: Callable[..., object], variant: tuple[str | int, ...]
) -> Callable[..., object]:
    parts = function.__name__, *variant, TARGET, _SOURCE_KEY
    function.__name__ = function.__qualname__ = "_".join(map(str, parts)).replace(" ", "_")
    return function


def task(*variant: str | int) -> Callable[[Callable[..., None]], CFunc]:
    """Compile a function that the thread pool can run. `variant` tells closures apart."""

    def compile_now(function: Callable[..., None]) -> CFunc:
        kernel = CFunc(_named(function, variant), _TASK_SIGNATURE, {}, dict(_OPTIONS))
        kernel._cache = _StoredCode(function)
        kernel.compile()
        return kernel

    return compile_now


def compiled(function: Callable[Parameters, Result], *variant: str) -> Callable[Parameters, Result]:
    """Compile a function that Python calls. It runs without the GIL."""
    dispatcher = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(_named(function, variant))
    dispatcher._cache = _StoredCode(function)
    return dispatcher


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray:
    """Zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def address(array: NDArray | None) -> int:
    return 0 if array is None else array.ctypes.data
