"""What `mlx_lm.load` lets a caller change about a model."""

from collections.abc import Mapping
from typing import NamedTuple


class Changes(NamedTuple):
    tokenizer_config: Mapping[str, object] = {}
    model_config: Mapping[str, object] = {}
    adapter_path: str | None = None


UNCHANGED = Changes()
