"""The key that a model's derived files share: its calibration, `auto`'s record and its prompts."""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm

from ...derived.keys import key, source_key
from ...options import ModelOptions
from ...store.files import ModelFiles, file_stamp

# In a model's or an adapter's folder, what the numbers depend on beside the model's config.
_READ = "*.safetensors", "*.py", "*quant*.json", "adapter_config.json", "tokenizer*", "vocab*"


@dataclass(frozen=True)
class Changes:
    """What `mlx_lm.load` lets a caller change about a model."""

    tokenizer_config: dict[str, Any] = field(default_factory=dict)
    model_config: dict[str, Any] = field(default_factory=dict)
    adapter_path: str | None = None


def model_key(files: ModelFiles, options: ModelOptions, changes: Changes | None = None) -> str:
    """Of the model as it is stored and changed, and of the code that runs it."""
    changes = changes or Changes()
    adapter = changes.adapter_path and _stamps(Path(changes.adapter_path))
    code = source_key("."), mx.__version__, mlx_lm.__version__
    return key(files_key(files), options.weights, changes, adapter, code)


def files_key(files: ModelFiles) -> str:
    return key(files.config, files.file_identity, _stamps(files.path))


def _stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file_stamp(f) for f in found if any(fnmatch(f.name, p) for p in _READ) and f.exists()]
