"""Repacks a GGUF once, a tensor at a time, and keeps the copy."""

import errno
import json
import logging
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..derived import folders
from ..derived.entries import Kind, Label
from ..derived.keys import key, source_key
from ..store.folder import ModelFolder
from ..store.gguf_config import ROPE_FACTORS, Config, Unreadable
from ..store.gguf_header import Tensor
from ..store.gguf_model import GgufModel
from ..units import format_bytes
from . import blocks, names, tokenizer

log = logging.getLogger(__name__)

_SOURCES = (
    "gguf_import",
    "kernels/affine.py",
    *(f"store/gguf_{x}.py" for x in ("config", "header", "model")),
)
_SLICE_BYTES = 2**21  # of a tensor, that are unpacked at a time
_SPARE_DISK = 2**28


class _Part(NamedTuple):
    """One tensor of the safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(blocks.DTYPES[self.dtype]).itemsize


def why_not_native(model: GgufModel) -> str | None:
    """Anything not on the tested list goes to llama.cpp."""
    if any("hadamard" in key for key in model.metadata):
        return "its weights are rotated"
    try:
        _ = model.native_config
        tokenizer.check(model.metadata)
        for tensor, places in names.places(model).items():
            _check_type(model, tensor, places[0])
    except Unreadable as reason:
        return str(reason)
    return None


def _check_type(model: GgufModel, tensor: Tensor, place: names.Place) -> None:
    if _correction(model, place):
        readable = tensor.type_name == "F32"
    elif tensor.type_name in blocks.QUANTIZED:
        is_matrix = place.name.endswith(".weight") and not re.search("norm|conv1d", place.name)
        moved = names.moves_columns(place, model)
        readable = is_matrix and not (
            moved and model.config["linear_value_head_dim"] % blocks.GROUP
        )
    else:
        readable = tensor.type_name in blocks.FLOATS
    if not readable:
        kind = tensor.type_name
        raise Unreadable(f"the native engine does not read {kind} tensors ({tensor.name})")


def repacked_bytes(model: GgufModel) -> int:
    return sum(part.nbytes for part in _all_parts(model))


def scale_bytes(model: GgufModel, *type_names: str) -> int:
    """Of one float16 for each group of these tensors, where their groups come in pairs."""
    tensors = (t for t in model.tensors.values() if t.type_name in type_names)
    return sum(2 * math.prod(t.shape) // blocks.GROUP for t in tensors if t.shape[-1] % 64 == 0)


def implied_bytes(model: GgufModel) -> int:
    """Of the biases that are only a multiple of their scales."""
    return scale_bytes(model, "Q4_0", "Q8_0", "Q6_K")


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


def _config(model: GgufModel) -> Config:
    config = model.config | {"repacked_from": model.name, "repacked_type": model.main_type}
    config["repacked_implied_bytes"] = implied_bytes(model)
    if model.architecture.startswith("gemma") and model.main_type == "F16":
        config["repacked_type"] = "BF16"  # what it computes in: Gemma's activations overflow F16
    if any(tensor.type_name in blocks.QUANTIZED for tensor in model.tensors.values()):
        config["quantization"] = {"group_size": blocks.GROUP, "bits": 8}  # mlx-lm infers each one's
    if tensor := model.tensors.get(ROPE_FACTORS):
        config |= _rope(config, _arrays(model, tensor)[0])
    return config


def _rope(config: Config, factors: NDArray) -> Config:
    """The fields that divide RoPE's frequencies by `factors`. LongRoPE can express any."""
    rope = {
        "type": "longrope",
        "long_factor": factors.tolist(),
        "short_factor": factors.tolist(),
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    if not (by_kind := config.get("rope_parameters")):
        return {"rope_scaling": rope}
    rotated = int((factors == 1).sum())
    if (factors[rotated:] > 1e29).all():  # how Gemma 4 leaves the rest of a head alone
        rope = {"partial_rotary_factor": rotated / len(factors)}
    return {"rope_parameters": by_kind | {"full_attention": by_kind["full_attention"] | rope}}


def _correction(model: GgufModel, place: names.Place) -> Callable[[NDArray], NDArray] | None:
    """Undoes what llama.cpp's converter has worked into a tensor."""
    if place.name.endswith("A_log"):
        return lambda decay: np.log(-decay)
    if model.architecture == "gemma3" and place.name.endswith("norm.weight"):
        return lambda weight: weight - 1
    return None


def _parts(tensor: Tensor, place: names.Place) -> list[_Part]:
    shape = list(tensor.shape)
    if place.rows is not None:
        shape[max(len(shape) - 2, 0)] = len(place.rows)
    if place.name.endswith("conv1d.weight"):
        shape = [*shape, 1]
    if place.name.endswith("shared_expert_gate.weight"):
        shape = [1, math.prod(shape)]
    if not (kind := blocks.QUANTIZED.get(tensor.type_name)):
        return [_Part(place.name, tensor.type_name, tuple(shape))]
    (*lead, columns), stem = shape, place.name.removesuffix(".weight")
    sides = (*lead, columns // blocks.GROUP)
    return [
        _Part(place.name, "U32", (*lead, columns * kind.bits // 32)),
        *(_Part(f"{stem}.{side}", kind.side_type, sides) for side in kind.sides),
    ]


def _all_parts(model: GgufModel) -> Iterator[_Part]:
    for tensor, places in names.places(model).items():
        for place in places:
            yield from _parts(tensor, place)


def _write_weights(model: GgufModel, file: IO[bytes]) -> None:
    """Safetensors, written here since its library wants every tensor in memory at once."""
    header, offset = {}, 0
    for part in _all_parts(model):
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
    for tensor, places in names.places(model).items():
        wanted = [place for place in places if named in place.name]
        arrays = _arrays(model, tensor) if wanted else []
        for place in wanted:
            correct = _correction(model, place)
            for part, array in zip(_parts(tensor, place), arrays, strict=True):
                array = names.reordered(correct(array) if correct else array, place, model)
                yield part, np.ascontiguousarray(array).reshape(part.shape)


def _arrays(model: GgufModel, tensor: Tensor) -> list[NDArray]:
    """A tensor's floats, or its packed words and their sides."""
    source = next(file for file, header in model.headers.items() if tensor in header.tensors)
    with source.open("rb") as file:
        file.seek(tensor.offset)
        if kind := blocks.FLOATS.get(tensor.type_name):
            return [np.fromfile(file, kind, math.prod(tensor.shape)).reshape(tensor.shape)]
        rows, parts = math.prod(tensor.shape[:-1]), _parts(tensor, names.Place(tensor.name))
        row_bytes = (tensor.nbytes or 0) // rows
        arrays = [np.empty(part.shape, blocks.DTYPES[part.dtype]) for part in parts]
        for first in range(0, rows, step := _SLICE_BYTES // row_bytes + 1):
            raw = np.fromfile(file, (np.uint8, row_bytes), min(step, rows - first))
            for array, piece in zip(arrays, blocks.to_mlx(raw, tensor.type_name), strict=True):
                array.reshape(rows, -1)[first : first + step] = piece
        return arrays
