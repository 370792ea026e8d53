"""The key that a model's derived files share: its calibration, `auto`'s record and its prompts."""

from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from ...derived.keys import key, source_key
from ...home import user_path
from ...options import ModelOptions
from ...store.files import ModelFiles, file_stamp
from ..changes import UNCHANGED, Changes

# In a model's or an adapter's folder, what the numbers depend on beside the model's config.
_READ = "*.safetensors", "*.py", "*quant*.json", "adapter_config.json", "tokenizer*", "vocab*"


def model_key(files: ModelFiles, options: ModelOptions, changes: Changes = UNCHANGED) -> str:
    """Of the model as it is stored and changed, and of the code that runs it."""
    adapter = changes.adapter_path and _stamps(user_path(changes.adapter_path))
    code = source_key("."), version("mlx"), version("mlx-lm")
    return key(files_key(files), options.weights, changes, adapter, code)


def files_key(files: ModelFiles) -> str:
    return key(files.config, files.file_identity, _stamps(files.path))


def _stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file_stamp(f) for f in found if any(fnmatch(f.name, p) for p in _READ) and f.exists()]
