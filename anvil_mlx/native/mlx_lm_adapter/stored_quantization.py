"""Which layers a checkpoint stores quantized, as far as its config tells."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from ..backends.memory_estimate import quantization

# Where the tools that quantize a checkpoint list the layers that they left as floats.
_EXEMPTION_KEYS = "modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers"


def quantize_as_stored(model: nn.Module, config: dict[str, Any], stored: dict[str, Any]) -> None:
    """`stored` is the scheme that mlx-lm derived from `config`, the language model's."""
    scheme = {key: stored[key] for key in ("bits", "group_size", "mode") if key in stored}
    foreign = {} if config.get("quantization") else config["quantization_config"]
    for group in list(foreign.get("config_groups", {}).values())[:1]:
        weights = group.get("weights") or {}
        scheme["bits"] = weights.get("num_bits") or scheme["bits"]
        scheme["group_size"] = weights.get("group_size") or scheme["group_size"]
    exempt = _exemptions(foreign.get("quantization", foreign))

    def scheme_of(path: str, module: nn.Module) -> Any:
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
