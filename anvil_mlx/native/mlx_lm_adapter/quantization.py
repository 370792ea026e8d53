"""Quantized weights: what `--weights` does to a model, and what a checkpoint's config says."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...errors import OptionError

# Where the tools that quantize a checkpoint list the layers that they left as floats.
_EXEMPTION_KEYS = "modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers"


def quantization(module: nn.Module, bits: int) -> dict[str, int] | None:
    """How `--weights` quantizes a module, if it does."""
    if not hasattr(module, "to_quantized") or module.weight.shape[-1] % 32:
        return None
    return {"bits": bits, "group_size": 32 if module.weight.shape[-1] % 64 else 64}


def bits_to_quantize(model: nn.Module, weights: str | None) -> int | None:
    if not weights:
        return None
    bits = int(weights[1:])
    stored = {module.bits for module in model.modules() if "scales" in module}
    if stored and bits not in stored:
        raise OptionError(
            f"--weights {weights} is for unquantized weights, and these are already "
            f"{min(stored)}-bit. Leave it out."
        )
    return None if stored else bits


def quantize(model: nn.Module, bits: int) -> None:
    nn.quantize(model, class_predicate=lambda _, module: quantization(module, bits) or False)


def weight_bytes(model: nn.Module, bits: int | None = None) -> int:
    """Of every parameter, so of every expert, once float matrices are quantized to `bits`."""
    total = 0
    for module in model.modules():
        scheme = quantization(module, bits) if bits else None
        for name, value in module.items():
            if not isinstance(value, mx.array) or name.startswith("_"):
                continue
            if scheme and name == "weight":
                total += value.size * scheme["bits"] // 8 + 2 * value.nbytes // scheme["group_size"]
            else:
                total += value.nbytes
    return total


def quantize_as_stored(model: nn.Module, config: dict[str, Any], stored: dict[str, Any]) -> None:
    """`stored` is the scheme that mlx-lm derived from `config`, the language model's."""
    scheme = {key: stored[key] for key in ("bits", "group_size", "mode") if key in stored}
    foreign = {} if config.get("quantization") else config["quantization_config"]
    for group in list(foreign.get("config_groups", {}).values())[:1]:
        weights = group.get("weights") or {}
        scheme["bits"] = weights.get("num_bits") or scheme["bits"]
        scheme["group_size"] = weights.get("group_size") or scheme["group_size"]
    exempt = _exemptions(foreign.get("quantization", foreign))

    def scheme_of(path: str, module: nn.Module) -> dict[str, object] | bool:
        if not quantization(module, 8) or module.weight.shape[-1] % scheme["group_size"]:
            return False
        if foreign and (isinstance(module, nn.Embedding) or exempt(path)):
            return False
        return stored.get(path, scheme)

    nn.quantize(model, class_predicate=scheme_of)


def _exemptions(settings: dict[str, Any]) -> Callable[[str], bool]:
    """An entry is `re:` and a regular expression, a glob pattern, or some parts of a path."""
    entries = ["lm_head", *(entry for key in _EXEMPTION_KEYS for entry in settings.get(key) or ())]
    expressions = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    names = {_unwrapped(entry) for entry in entries}
    globs = [name for name in names if "*" in name]

    def exempt(path: str) -> bool:
        path = _unwrapped(path).replace("switch_mlp", "experts.0")  # as transformers names it
        parts = path.split(".")
        runs = {".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
        return (
            not names.isdisjoint(runs)
            or any(fnmatch.fnmatchcase(path, f"{glob}*") for glob in globs)
            or any(each.match(path) or each.match(f"model.{path}") for each in expressions)
        )

    return exempt


def _unwrapped(path: str) -> str:
    """transformers and mlx-lm nest a language model in different ways."""
    return re.sub(r"^((language_)?model\.)+", "", path)
