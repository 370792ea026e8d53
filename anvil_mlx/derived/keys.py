"""Names for derived files, from what they depend on."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def key(*depends_on: object) -> str:
    """32 hex digits. Each argument's `repr` must hold its whole value, and nothing else."""
    return hashlib.sha256(ascii(depends_on).encode()).hexdigest()[:32]


@cache
def source_key(*parts: str) -> str:
    """Changes with Anvil's own source in these files and folders of the package."""
    digest = hashlib.sha256()
    for part in (_PACKAGE / name for name in parts):
        for file in sorted(part.rglob("*")) if part.is_dir() else [part]:
            if file.suffix in (".py", ".metal", ".txt"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
