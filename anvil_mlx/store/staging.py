"""Hands a model's folder to libraries that would misread its path or its files.

mlx-lm takes the path for a glob pattern, and knows weights only by a name in lower case. MLX and
tokenizers take only paths that are UTF-8. None of them reads a JSON file that has a BOM.
"""

import codecs
import glob
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..home import readable
from .files import read_json


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """The folder itself, or a temporary one of links. A file that is open outlives its link."""
    folder = folder.absolute()
    files = {file.name: file for file in folder.iterdir()}
    if not any(name.endswith(".safetensors") for name in files):
        files = {n.lower() if is_safetensors(file) else n: file for n, file in files.items()}
    marked = {name for name, file in files.items() if name.endswith(".json") and _has_bom(file)}
    renamed = any(name != file.name for name, file in files.items())
    if not (marked or renamed) and readable(glob.escape(str(folder))) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="anvil-") as stage:
        for name, file in files.items():
            if name in marked:
                Path(stage, name).write_text(json.dumps(read_json(file)))
            else:
                Path(stage, name).symlink_to(file)
        yield Path(stage)


def is_safetensors(file: Path) -> bool:
    return file.suffix.lower() == ".safetensors"


def _has_bom(file: Path) -> bool:
    try:
        with file.open("rb") as content:
            return content.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
    except OSError:  # the library will say so, if it needs the file
        return False
