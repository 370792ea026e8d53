"""What the fork server imports. None of it is Anvil's, and none of it starts a thread."""

import gc
import importlib
import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # as the command does before it imports

for name in (
    *("gguf", "httpx", "llguidance", "mlx_lm", "numba", "psutil", "pydantic.main", "pytest"),
    *("rich.progress", "rich.table", "transformers.models.auto.tokenization_auto", "typer"),
):
    importlib.import_module(name)
importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()  # or each child's collections would copy every page
