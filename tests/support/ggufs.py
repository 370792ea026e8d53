"""GGUF files for tests, and the builds of llama.cpp that read them."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import gguf

from anvil_mlx.store.folder import ModelFolder
from anvil_mlx.tools.bench.gguf_export import write_model

from .tools import needs

TINY_QWEN = Path(__file__).parents[1] / "golden" / "qwen35moe-Q8_0.gguf"


def program(name):
    needs(not shutil.which(name) and f"{name}, of llama.cpp, is not on PATH")
    return shutil.which(name)


def needs_library():
    needs(not find_spec("llama_cpp") and "llama-cpp-python is not installed")


def source_folder():
    """llama.cpp's source tree, which has its tokenizers' test vectors."""
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    needs(not folder and "LLAMA_CPP_SOURCE does not name llama.cpp's source tree")
    return Path(folder)


def write(folder, target, kind="F16", architecture="llama", pre="smollm", **writer_options):
    """A Llama-architecture folder as GGUF, with its tokenizer."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    controls = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | controls
    tokens = sorted(ids, key=ids.get)
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer = gguf.GGUFWriter(target, architecture, **writer_options)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in controls else 1 for token in tokens])
    writer.add_token_merges(merges or ["ÿ ÿ"])  # llama.cpp wants one, and UTF-8 has no such byte
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])
    write_model(writer, ModelFolder(folder), gguf.GGMLQuantizationType[kind])
    return target


def quantizations(folder, into):
    @cache
    def quantized(kind):
        target = into / f"smollm-{kind}.gguf"
        if kind == "F16":
            return write(folder, target)
        command = [program("llama-quantize"), quantized("F16"), target, kind]
        subprocess.run(command, check=True, capture_output=True)
        return target

    return quantized


def fake_program(folder, name, body):
    """An executable Python script."""
    folder.mkdir(exist_ok=True)
    path = folder / name
    path.write_text(f"#!{sys.executable}\nimport os, sys\n{body}\n")
    path.chmod(0o755)
    return path
