"""The store of derived files: whatever happens to them, the answer is the same."""

import json
import os
import random
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anvil_mlx
from anvil_mlx.derived import entries, folders, upkeep
from anvil_mlx.derived.entries import Kind, Label
from anvil_mlx.gguf_import import repack
from anvil_mlx.options import ModelOptions
from anvil_mlx.routing import open_engine
from anvil_mlx.store import chats
from anvil_mlx.store.registry import Entry
from anvil_tui.session import Session

from .support import ggufs
from .support.command import report, succeeds
from .support.tiny_models import random_tokens

PROMPT = random_tokens(400)


@pytest.fixture
def tiny_gguf(tiny, tmp_path):
    return ggufs.write(tiny(), tmp_path / "Tiny-Q8_0.gguf", "Q8_0")


def answer(path, **options):
    """(log probabilities of three tokens and the cache types, the tokens that were cached)"""
    model, tokenizer = anvil_mlx.load(path, **{"disk_cache": True, "draft": "off"} | options)
    done = []
    parts = anvil_mlx.stream_generate(
        model, tokenizer, PROMPT, 3, prompt_progress_callback=lambda n, _: done.append(n)
    )
    logprobs = np.array([part.logprobs for part in parts])
    return (logprobs.tobytes(), model.info.type_k, model.info.type_v), done[0]


def damage(file, draw, others):
    content, before = bytearray(file.read_bytes()), file.stat()
    at = draw.choice([draw.randrange(len(content)), max(len(content) - draw.randrange(1, 400), 0)])
    match draw.choice(["flip", "flip", "zeros", "cut", "empty", "grow", "swap", "delete"]):
        case "flip":
            content[at] ^= 1 << draw.randrange(8)
        case "zeros":
            content[at : at + 4096] = bytes(len(content[at : at + 4096]))
        case "cut":
            del content[at:]
        case "empty":
            content.clear()
        case "grow":
            content += b"\n"
        case "swap":
            content = draw.choice(others)
        case "delete":
            return file.unlink()
    file.write_bytes(content)
    return os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_damage_to_any_file_never_changes_the_answer(tiny_gguf, anvil_home):
    expected, _ = answer(tiny_gguf)
    assert answer(tiny_gguf) == (expected, 399)
    draw = random.Random(0)
    for _ in range(16):
        files = sorted(file for file in anvil_home.rglob("[!.]*") if file.is_file())
        assert {file.relative_to(anvil_home).parts[0] for file in files} == {
            "calibration", "prompts", "repacked",
        }  # fmt: skip
        contents = [file.read_bytes() for file in files]
        for file in draw.sample(files, 3):
            damage(file, draw, contents)
        assert answer(tiny_gguf)[0] == expected
    assert answer(tiny_gguf) == (expected, 399)  # all was rebuilt


@given(st.lists(st.binary(max_size=40), max_size=3), st.integers(0), st.integers(0, 7))
def test_no_flipped_bit_goes_unnoticed(tmp_path_factory, parts, place, bit):
    path = tmp_path_factory.getbasetemp() / f"entry-{os.getpid()}"
    assert entries.write(path, Label("m", "h"), {"n": 1}, parts)
    assert [entries.find(path).read(i) for i in range(len(parts))] == parts
    content = bytearray(path.read_bytes())
    content[place % len(content)] ^= 1 << bit
    path.write_bytes(content)
    if entry := entries.find(path):
        with pytest.raises(entries.DamagedError):
            [entry.read(i) for i in range(len(parts))]


def test_a_large_file_is_read_again_only_if_its_times_have_changed(tmp_path, monkeypatch):
    builds, read, checksum = [], [], folders._checksum
    monkeypatch.setattr(folders, "_ALWAYS_READ", 0)
    monkeypatch.setattr(folders, "_checksum", lambda file: read.append(1) or checksum(file))

    def weights():
        def build(folder):
            builds.append((folder / "weights").write_bytes(b"right"))

        return (
            folders.remembered(Kind.REPACKS, "a" * 32, Label("", ""), tmp_path, build) / "weights"
        )

    file = weights()
    assert weights() == file and (len(builds), len(read)) == (1, 1)
    os.utime(file, (1, 1))
    assert weights() == weights() and (len(builds), len(read)) == (1, 2)
    file.write_bytes(b"wrong")
    assert weights().read_bytes() == b"right"


@pytest.mark.parametrize("path", ["llama", ggufs.TINY_QWEN])
def test_a_home_that_cannot_be_written_changes_nothing(tiny_gguf, tmp_path, monkeypatch, path):
    path, options = (tiny_gguf, {}) if path == "llama" else (path, {"draft": "mtp"})
    expected, _ = answer(path, **options)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANVIL_HOME", str(tmp_path / "file" / "home"))
    assert answer(path, **options) == (expected, 0)


def test_a_repack_that_would_fill_the_disk_is_made_in_memory(tiny_gguf, monkeypatch, caplog):
    monkeypatch.setattr(repack.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert answer(tiny_gguf)[1] == 0
    assert "of disk" in caplog.text
    assert upkeep.stored(Kind.REPACKS) == upkeep.stored(Kind.PROMPTS) == []


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    lora = {"rank": 4, "scale": 4.0, "dropout": 0.0, "keys": ["self_attn.k_proj"]}
    config = {"num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    a, b = (mx.random.normal(shape, key=mx.random.key(seed)) / 8 for shape in ((64, 4), (4, 64)))
    name = "model.layers.1.self_attn.k_proj"
    mx.save_safetensors(
        str(folder / "adapters.safetensors"), {f"{name}.lora_a": a, f"{name}.lora_b": b}
    )
    return {"adapter_path": str(folder)}


def test_nothing_derived_from_one_model_serves_another(tiny, tiny_gguf, own_model, tmp_path):
    def replace_weights():
        file = own_model / "model.safetensors"
        before = file.stat()
        file.write_bytes((tiny(seed=1) / "model.safetensors").read_bytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return {}

    for path, change in [
        (tiny_gguf, lambda: {}),
        (tiny_gguf, lambda: {"model_config": {"rope_theta": 500.0}}),
        (own_model, lambda: {}),
        (own_model, lambda: write_adapter(tmp_path / "adapter", 1)),
        (own_model, lambda: write_adapter(tmp_path / "adapter", 2)),
        (own_model, replace_weights),
        (own_model, lambda: {"weights": "q8"}),
    ]:
        options, before = change(), len(upkeep.stored(Kind.CALIBRATIONS))
        assert answer(path, **options)[1] == 0
        assert (
            len(upkeep.stored(Kind.CALIBRATIONS)) == before + 3
        )  # with auto's record and the check
        assert answer(path, **options)[1] == 399


def test_a_changed_gguf_replaces_its_repack(tiny, tiny_gguf):
    first = answer(tiny_gguf)
    ggufs.write(tiny(seed=1), tiny_gguf, "Q8_0")
    assert answer(tiny_gguf) != first
    assert len(upkeep.stored(Kind.REPACKS)) == 1


def test_a_damaged_kernel_is_compiled_again_and_cache_clears_every_kind(tiny_gguf, tmp_path):
    script = (
        "from anvil_mlx.cpu_kernels import pool; pool._wait(1)\n"
        "print(sum(pool._wait.stats.cache_hits.values()))"
    )
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "numba")}

    def hits():
        command = [sys.executable, "-c", script]
        return int(subprocess.check_output(command, env=os.environ | env))

    assert hits() == 0
    (file,) = (tmp_path / "numba" / "anvil").iterdir()
    file.write_bytes(bytes(64) + file.read_bytes()[64:])
    assert (hits(), hits()) == (0, 1)

    answer(tiny_gguf)
    (old := Kind.PROMPTS.folder / f"{'a' * 24}-{'b' * 24}.npz").write_text("from 0.1.0")
    strays = [Kind.PROMPTS.folder / "notes.partial", Kind.REPACKS.folder / "my.v2" / "notes"]
    for stray in strays:
        stray.parent.mkdir(exist_ok=True)
        stray.write_text("the user's")
    assert {entry["holds"] for entry in report("cache", env=env)["entries"]} == {
        *("a prompt of 402 tokens", "repacked weights", "a calibration", "compiled CPU kernels"),
        *(
            "what cache settings lose",
            "a check of the compiled model",
            "a damaged or outdated entry",
        ),
    }
    assert answer(tiny_gguf)[1] == 399
    succeeds("cache", "clear", env=env)
    assert report("cache", env=env)["entries"] == []
    assert all(stray.exists() for stray in strays) and not (old.exists() or file.exists())


def test_deleting_a_chat_deletes_its_cached_prompts(tiny, anvil_home):
    def on_disk(text):
        tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int32).tobytes()
        return any(tokens in f.read_bytes() for f in anvil_home.rglob("*") if f.is_file())

    def say(session, text):
        list(session.ask(text))
        session.end_answer()

    with closing(open_engine(tiny(), ModelOptions())) as engine:
        session = Session(Entry("tiny", str(tiny()), flags={"max_tokens": 2}), [])
        session.use(engine)
        for text in "kept " * 60, "still open " * 30, "secret " * 50:
            session.switch_to(None)
            say(session, text)
            if "open" in text:  # the engine holds it in memory, and would write it as it closes
                chats.remove(session.chat.id)
        say(session, "again " * 50)
    assert on_disk("secret " * 5) and not on_disk("still open")
    chats.remove(session.chat.id)
    assert on_disk("kept " * 5) and not on_disk("secret")
