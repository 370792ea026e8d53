"""Repacks a GGUF once, a tensor at a time, and keeps the copy."""

import errno
import json
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..derived import folders
from ..derived.entries import Kind, Label
from ..derived.keys import key, source_key
from ..store.folder import ModelFolder
from ..store.gguf_header import Tensor
from ..store.gguf_model import NATIVE_ARCHITECTURES, GgufModel
from ..units import format_bytes
from . import blocks, names, tokenizer

log = logging.getLogger(__name__)

_SOURCES = "gguf_import", "kernels/affine.py", "store/gguf_model.py", "store/gguf_header.py"
_SLICE_BYTES = 2**21  # of a tensor, that are unpacked at a time
_SPARE_DISK = 2**28


class _Part(NamedTuple):
    """One tensor of the safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype.endswith("32") else 2)


def why_not_native(model: GgufModel) -> str | None:
    """Anything not on the tested list goes to llama.cpp."""
    if model.architecture not in NATIVE_ARCHITECTURES:
        return f"its architecture, {model.architecture}, is not one that the native engine reads"
    if not tokenizer.is_known(model.metadata):
        kind, pre = (model.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
        return f"its tokenizer, {kind}/{pre}, is not one that the native engine reads"
    if any("hadamard" in key for key in model.metadata):
        return "its weights are rotated"
    for tensor in model.tensors.values():
        if tensor.type_name not in blocks.QUANTIZED.keys() | blocks.FLOATS.keys():
            return f"the native engine does not read {tensor.type_name} tensors ({tensor.name})"
        if tensor.name != names.ROPE_FACTORS and not names.mlx_name(tensor.name, model.config):
            return f"the native engine has no place for its tensor {tensor.name}"
    return None


def repacked_bytes(model: GgufModel) -> int:
    return sum(
        part.nbytes for tensor in model.tensors.values() for part in _parts(tensor, model.config)
    )


class UnsavedRepack(ModelFolder):
    """A repack that cannot be kept. Its small files are temporary, and its weights in memory."""

    def __init__(self, model: GgufModel) -> None:
        self._model, self._folder = model, tempfile.TemporaryDirectory(prefix="anvil-")
        super().__init__(Path(self._folder.name))
        _write_small_files(model, self.path)

    def check(self) -> None:
        self._model.check()

    def arrays(self, named: str = "") -> Iterator[tuple[_Part, NDArray]]:
        """The tensors whose names hold `named`, converted as they are read."""
        return _converted(self._model, named)


def repacked(model: GgufModel) -> ModelFolder:
    model.check()
    name = key(model.file_identity, model.name, source_key(*_SOURCES))
    label, source = Label(model.name, "repacked weights"), model.path.resolve()
    try:
        build = partial(_repack, model)
        return ModelFolder(folders.remembered(Kind.REPACKS, name, label, source, build))
    except OSError as error:
        log.warning(
            "A repacked copy of %s cannot be kept in %s: %s. It is converted in memory instead.",
            model.name, Kind.REPACKS.folder, error.strerror,
        )  # fmt: skip
        return UnsavedRepack(model)


def _repack(model: GgufModel, folder: Path) -> None:
    size, free = repacked_bytes(model), shutil.disk_usage(folder).free
    if size + _SPARE_DISK > free:
        cause = f"it needs {format_bytes(size)} of disk, and {format_bytes(free)} is free"
        raise OSError(errno.ENOSPC, cause)
    notice = "Repacking %s for the native engine, once. The copy takes %s; `anvil cache` clears it."
    if any(tensor.type_name == "Q6_K" for tensor in model.tensors.values()):
        notice += " Its Q6_K tensors are widened to 8 bits."
    log.warning(notice, model.name, format_bytes(size))
    with (folder / "model.safetensors").open("wb") as file:
        _write_weights(model, file)
    _write_small_files(model, folder)


def _write_small_files(model: GgufModel, folder: Path) -> None:
    tokenizer.write(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(model.generation_config))
    (folder / "config.json").write_text(json.dumps(_config(model)))


def _config(model: GgufModel) -> dict[str, object]:
    config = model.config | {"repacked_from": model.name, "repacked_type": model.main_type}
    if any(tensor.type_name in blocks.QUANTIZED for tensor in model.tensors.values()):
        config["quantization"] = {"group_size": blocks.GROUP, "bits": 8}  # mlx-lm infers each one's
    if factors := model.tensors.get(names.ROPE_FACTORS):  # Llama 3's, which LongRoPE can express
        listed = next(_arrays(model, factors, "rope.weight")).tolist()
        config["rope_scaling"] = {
            "type": "longrope",
            "long_factor": listed,
            "short_factor": listed,
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
    return config


def _parts(tensor: Tensor, config: dict[str, object]) -> list[_Part]:
    if not (name := names.mlx_name(tensor.name, config)):
        return []
    *lead, columns = tensor.shape
    if name.endswith("conv1d.weight"):
        return [_Part(name, tensor.type_name, (*tensor.shape, 1))]
    lead = [1] if name.endswith("shared_expert_gate.weight") else lead
    if tensor.type_name in blocks.FLOATS:
        return [_Part(name, tensor.type_name, (*lead, columns))]
    stem, bits = name.removesuffix(".weight"), blocks.QUANTIZED[tensor.type_name].bits
    sides = [
        _Part(f"{stem}.{side}", "F16", (*lead, columns // blocks.GROUP))
        for side in ("scales", "biases")
    ]
    return [_Part(name, "U32", (*lead, columns * bits // 32)), *sides]


def _write_weights(model: GgufModel, file: IO[bytes]) -> None:
    """Safetensors, written here since its library wants every tensor in memory at once."""
    header, offset = {}, 0
    for part in (p for tensor in model.tensors.values() for p in _parts(tensor, model.config)):
        header[part.name] = {
            "dtype": part.dtype,
            "shape": part.shape,
            "data_offsets": [offset, offset + part.nbytes],
        }
        offset += part.nbytes
    text = json.dumps(header).encode()
    file.write((len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8))
    for _, array in _converted(model):
        file.write(array.data)


def _converted(model: GgufModel, named: str = "") -> Iterator[tuple[_Part, NDArray]]:
    for tensor in model.tensors.values():
        if (parts := _parts(tensor, model.config)) and named in (name := parts[0].name):
            for part, array in zip(parts, _arrays(model, tensor, name), strict=True):
                array = np.ascontiguousarray(names.reordered(name, array, model.config))
                yield part, array.reshape(part.shape)


def _arrays(model: GgufModel, tensor: Tensor, name: str) -> Iterator[NDArray]:
    source = next(file for file, header in model.headers.items() if tensor in header.tensors)
    with source.open("rb") as file:
        file.seek(tensor.offset)
        if kind := blocks.FLOATS.get(tensor.type_name):
            array = np.fromfile(file, kind, math.prod(tensor.shape)).reshape(tensor.shape)
            yield np.log(-array) if name.endswith("A_log") else array
            return
        rows, parts = math.prod(tensor.shape[:-1]), _parts(tensor, model.config)
        row_bytes = (tensor.nbytes or 0) // rows
        arrays = [
            np.empty((rows, p.shape[-1]), np.uint32 if p.dtype == "U32" else np.float16)
            for p in parts
        ]
        for first in range(0, rows, step := _SLICE_BYTES // row_bytes + 1):
            raw = np.fromfile(file, (np.uint8, row_bytes), min(step, rows - first))
            for array, piece in zip(arrays, blocks.to_affine(raw, tensor.type_name), strict=True):
                array[first : first + step] = piece
        yield from arrays
