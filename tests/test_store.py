"""pull, add, list, show and rm, against a mock hub."""

import errno
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from anvil_mlx import AnvilError
from anvil_mlx.options import ModelOptions
from anvil_mlx.store import catalog, registry

from .support.command import ANVIL, anvil, refusal, report, succeeds
from .support.server import wait_until

PULL = "pull", "hf:acme/Tiny-Chat"


def start_pull(hub):
    return subprocess.Popen(
        [*ANVIL, *PULL], env=os.environ | hub.env, stderr=subprocess.PIPE, text=True
    )


def test_pull_takes_only_what_is_needed_and_then_needs_no_network(hub):
    folder = Path(report(*PULL, env=hub.env)["path"])
    names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(file.name for file in folder.iterdir()) == names
    hub.requests.clear()
    for model in "TINY", "acme/Tiny-Chat":
        assert report(model, "-p", "hi", "--max-tokens", 2, env=hub.env)["generated_tokens"] == 2
    assert hub.requests == []
    assert [entry["name"] for entry in report("list")] == ["tiny-chat"]


def test_a_repository_is_pulled_on_first_use_and_rm_frees_it(hub):
    succeeds("acme/Tiny-Chat", "-p", "hi", "--max-tokens", 1, env=hub.env)
    succeeds(*PULL, "--as", "second", env=hub.env)
    folder = Path(report("show", "tiny")["path"])
    assert "kept" in succeeds("rm", "tiny", env=hub.env).stderr
    assert folder.exists()
    assert "freed" in succeeds("rm", "second", env=hub.env).stderr
    assert not folder.exists()


def test_rm_keeps_files_that_anvil_did_not_download(hub, own_model):
    folder = Path(report(*PULL, env=hub.env)["path"])
    succeeds("rm", "tiny-chat", "--keep-files")
    succeeds(*PULL, env=hub.env)  # finds them in the shared cache, as if another program's
    succeeds("add", own_model)
    for name in "tiny-chat", "own-model":
        succeeds("rm", name, env=hub.env)
    assert (folder / "model.safetensors").exists()
    assert (own_model / "model.safetensors").exists()


def test_hub_failures_name_their_cause(hub):
    assert "not found" in refusal("pull", "hf:acme/other", env=hub.env)
    assert "OWNER/REPO" in refusal("pull", "tiny", env=hub.env)
    hub.claimed_sizes["model.safetensors"] = 2**60
    assert "disk space" in refusal(*PULL, env=hub.env)
    hub.claimed_sizes.clear()
    hub.gated.add("acme/Tiny-Chat")
    assert "gated" in refusal(*PULL, env=hub.env)
    hub.close()
    assert "Cannot reach the hub" in refusal(*PULL, env=hub.env)
    assert report("list") == []


def test_a_damaged_file_alone_is_fetched_again(hub):
    hub.corrupt["model.safetensors"] = 2
    assert "damaged twice" in refusal(*PULL, env=hub.env)
    assert report("list") == []
    hub.corrupt["model.safetensors"] = 1
    weights = Path(report(*PULL, env=hub.env)["path"]) / "model.safetensors"
    assert weights.read_bytes() == hub.repos["acme/Tiny-Chat"]["model.safetensors"]
    assert (hub.downloads("model.safetensors"), hub.downloads("tokenizer.json")) == (4, 1)

    os.truncate(weights, 5000)
    assert "truncated" in refusal("tiny", "-p", "hi", env=hub.env)
    succeeds(*PULL, env=hub.env)
    assert weights.read_bytes() == hub.repos["acme/Tiny-Chat"]["model.safetensors"]


def test_two_pulls_at_once_share_one_copy(hub):
    hub.seconds_per_file = 1.5
    pulls = [start_pull(hub) for _ in range(2)]
    assert [pull.communicate(timeout=60) and pull.returncode for pull in pulls] == [0, 0]
    assert hub.downloads("model.safetensors") == 1


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_pull_is_not_listed_and_resumes(hub, interruption, monkeypatch):
    half = len(hub.repos["acme/Tiny-Chat"]["model.safetensors"]) // 2
    hub.seconds_per_file = 30
    pull = start_pull(hub)
    assert hub.downloading.wait(60)
    wait_until(lambda: [f.stat().st_size for f in hub.cache.rglob("*.incomplete")] == [half])
    pull.send_signal(interruption)
    assert "Traceback" not in pull.communicate(timeout=15)[1]
    assert registry.names() == []

    hub.seconds_per_file = 0
    hub.bytes_served.clear()
    hub.serve_this_process(monkeypatch)
    weights = Path(catalog.resolve("acme/Tiny-Chat").path, "model.safetensors")
    assert hub.bytes_served["model.safetensors"] == weights.stat().st_size - half
    assert not list(hub.cache.rglob("*.incomplete"))
    catalog.remove("tiny-chat")
    assert not list(hub.cache.glob("hub/models--*"))


def test_names(own_model, tiny):
    for name in "Qwen-7B", "qwen-7b-coder", "qwen-14b":
        catalog.add(own_model, name)
    assert catalog.resolve("QWEN-7b").name == "qwen-7b"
    assert catalog.resolve("qwen-1").name == "qwen-14b"
    for action, cause in [
        (lambda: catalog.resolve("qwen"), "could be qwen-14b, qwen-7b, qwen-7b-coder"),
        (lambda: catalog.resolve("llama"), "Registered: qwen-14b"),
        (lambda: catalog.resolve("./no/where"), "does not exist"),
        (lambda: catalog.add(tiny(), "qwen-7b"), "belongs to"),
        (lambda: catalog.add(tiny(), "../up"), "cannot name"),
        (lambda: catalog.add(tiny(), "list"), "is a command"),
        (lambda: catalog.add(own_model.parent), "no config.json"),
    ]:
        with pytest.raises(AnvilError, match=cause):
            action()
    shutil.rmtree(own_model)
    with pytest.raises(AnvilError, match="no longer at"):
        catalog.resolve("qwen-14b")


@pytest.mark.parametrize(
    "damage", [b'{"version": 1, "pa', b"[]", b'{"version": 9}', b'{"version": 1, "path": 3}']
)
def test_a_damaged_entry_is_never_overwritten_and_can_be_removed(own_model, anvil_home, damage):
    catalog.add(own_model, "good")
    file = anvil_home / "models" / "bad.json"
    file.write_bytes(damage)
    assert "bad.json is damaged" in refusal("add", own_model, "--as", "bad")
    listing = anvil("list")
    assert listing.returncode == 1
    assert "good" in listing.stdout
    assert file.read_bytes() == damage
    succeeds("rm", "bad")
    assert registry.names() == ["good"]


def test_resolving_puts_flags_over_saved_ones_and_saves_none(hub, monkeypatch):
    hub.serve_this_process(monkeypatch)
    assert catalog.metadata("acme/Tiny-Chat", {"ctx": 64}).options.ctx == 64  # not yet on disk
    assert catalog.resolve("acme/Tiny-Chat", {"qjl": True}).options.qjl  # pulled on first use
    registry.save_flags("tiny-chat", saved := {"ctx": 100, "type_k": "q8_0", "temp": 0.5})
    entry = catalog.resolve("tiny", {"preset": "max", "ctx": 200})
    assert entry.flags == {"ctx": 200, "temp": 0.5, "preset": "max"}
    assert entry.options == ModelOptions(ctx=200, preset="max")
    assert (entry.display_name, entry.files.config["model_type"]) == ("tiny-chat", "llama")
    assert registry.get("tiny-chat").flags == saved


def test_an_entry_saved_by_a_windows_editor_opens(own_model, anvil_home):
    catalog.add(own_model, "own")
    entry = {"version": 1, "path": str(own_model), "flags": {"ctx": "2K", "type_k": "TURBO3"}}
    text = json.dumps(entry, indent=2).replace("\n", "\r\n")
    (anvil_home / "models" / "own.json").write_bytes(text.encode("utf-8-sig"))
    assert registry.get("own").flags == {"ctx": 2048, "type_k": "turbo3"}


def test_text_saved_with_bytes_that_are_not_utf8_opens(own_model, anvil_home):
    catalog.add(own_model, "own")
    entry = {
        "version": 1,
        "path": str(own_model),
        "flags": {"system": "é\udcff", "stop": ["\udcfe"]},
    }
    (anvil_home / "models" / "own.json").write_text(json.dumps(entry))
    assert registry.get("own").flags == {"system": "é\\xff", "stop": ("\\xfe",)}


def test_a_full_disk_loses_no_saved_flags(own_model, anvil_home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    catalog.add(own_model, "own")
    registry.save_flags("own", {"ctx": 100})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        registry.save_flags("own", {"ctx": 200})
    assert registry.get("own").flags == {"ctx": 100}
    assert not list(anvil_home.glob("models/*.partial"))
