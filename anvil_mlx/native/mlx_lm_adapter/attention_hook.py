"""Puts Anvil's attention into one loaded mlx-lm model, with no fork and no global patch.

mlx-lm has no extension point for attention, but nearly all its models call one helper by name. So
each method that mentions the name is rebuilt from its own code object, with globals in which the
name is ours, on a subclass that only this model's modules are given.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base

from ...kv_cache.batch import Rows
from ...kv_cache.mlx_layer import PackedKV, UnsupportedAttentionError


def install(model: nn.Module) -> None:
    """The model still works with mlx-lm's own caches afterwards."""
    rebind(model, "scaled_dot_product_attention", attend)


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    # Goes by the keys, not the cache: Gemma 4's shared layers pass another layer's, and no cache.
    if isinstance(keys, Rows):
        masks = mask if isinstance(mask, Rows) else [mask] * len(keys)
        each = zip(mx.split(queries, len(keys)), keys, values, masks, strict=True)
        return mx.concatenate([attend(q, k, v, None, scale, m, sinks) for q, k, v, m in each])
    if not isinstance(keys, PackedKV):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    if isinstance(mask, mx.array):
        raise UnsupportedAttentionError("its attention mask is not simply causal")
    return keys.kernels.attend(keys.window, queries, scale, sinks)


def rebind(model: nn.Module, name: str, replacement: Callable[..., Any]) -> None:
    for module in model.modules():
        module.__class__ = _rebound(type(module), name, replacement)  # type: ignore[arg-type]


@cache
def _rebound(cls: type, name: str, replacement: Callable[..., Any]) -> type:
    members = {key: value for owner in reversed(cls.__mro__) for key, value in vars(owner).items()}
    methods = {
        key: _with_global(value, name, replacement)
        for key, value in members.items()
        if isinstance(value, FunctionType)
        and name in value.__code__.co_names
        and value.__globals__.get(name, replacement) is not replacement
    }
    return type(cls.__name__, (cls,), methods | {"__module__": cls.__module__}) if methods else cls


def _with_global(function: FunctionType, name: str, value: Any) -> FunctionType:
    namespace = function.__globals__ | {name: value}
    rebuilt = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt
