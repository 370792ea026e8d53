"""rm deletes only what Anvil downloaded and nothing else uses. The library plays the others."""

import os
import shutil
import sys
from pathlib import Path

import huggingface_hub as hf
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _shared_blobs

from anvil_mlx import AnvilError
from anvil_mlx.store import catalog, registry

from .support import ggufs

REPO, WEIGHTS = "acme/Tiny-Chat", "model.safetensors"
NEEDED = ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"]
FORMAT_1 = Path(__file__).parent / "golden" / "registry-format-1.json"  # as 0.1.0 wrote it


@pytest.fixture(params=["symlinks", "no symlinks"])
def hub(hub, monkeypatch, request):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", request.param == "no symlinks")
    return hub.serve_this_process(monkeypatch)


with_symlinks = pytest.mark.parametrize("hub", ["symlinks"], indirect=True)


def contents(hub):
    """Every file of the repositories and the shared store, with its link or its bytes."""
    return {
        path: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in (hub.cache / "hub").glob("[mb]*/**/*")
        if not path.is_dir() and path.suffix not in (".lock", ".refs")
    }


def stored_bytes(hub):
    files = {p: c for p, c in contents(hub).items() if not {"refs", "trees"} & set(p.parts)}
    return sum(len(content) for content in files.values() if isinstance(content, bytes))


def remove(hub, model):
    """Checks the bytes that it reports, and that the cache stays valid."""
    before = stored_bytes(hub)
    freed = catalog.remove(model).freed_bytes
    assert freed == before - stored_bytes(hub)
    assert hf.scan_cache_dir(hub.cache / "hub").warnings == []
    assert all(path.exists() for path in contents(hub))
    return freed


def new_commit(hub, commit):
    hub.commit = commit * 40
    hub.repos[REPO][WEIGHTS] = hub.repos[REPO][WEIGHTS][:-1] + commit.encode()


def as_0_1_0(anvil_home, repo=REPO, downloaded="true", name="tiny-chat"):
    (folder,) = {Path(hf.hf_hub_download(repo, file)).parent for file in NEEDED}
    text = FORMAT_1.read_text().replace(REPO, repo).replace("true", downloaded)
    (anvil_home / "models").mkdir(parents=True, exist_ok=True)
    (anvil_home / "models" / f"{name}.json").write_text(text.replace("SNAPSHOT", str(folder)))
    return folder


def share(hub, file):
    """Move a blob into the cache-wide store, as the library does after a Xet download."""
    blob = os.path.normpath(file.parent / file.readlink())
    assert _shared_blobs.publish_blob_to_shared_store(
        blob_path=blob,
        xet_hash="ab" * 32,
        cache_dir=hub.cache / "hub",
        expected_size=file.stat().st_size,
    )


@pytest.mark.parametrize("theirs", ["onnx/model.onnx", "tokenizer.json", WEIGHTS])
@pytest.mark.parametrize("later_commit", [False, True])
def test_the_cache_is_left_as_it_was_found(hub, theirs, later_commit):
    hub.repos["acme/twin"] = dict(hub.repos[REPO])  # at the same commit
    hf.hf_hub_download("acme/twin", WEIGHTS)
    hf.hf_hub_download(REPO, theirs)
    before = contents(hub)
    if later_commit:
        new_commit(hub, "b")
    catalog.metadata(REPO)
    if theirs == WEIGHTS:
        catalog.resolve(REPO)  # a pull on first use
    else:
        catalog.pull(REPO)
    assert remove(hub, f"hf:{REPO}") > 0
    assert contents(hub) == before


def test_every_commit_that_was_pulled_is_freed(hub):
    for commit in "abc":
        new_commit(hub, commit)
        catalog.pull(REPO)
    assert remove(hub, "tiny") > 3 * len(hub.repos[REPO][WEIGHTS])
    assert not list(hub.cache.glob("hub/models--*"))


def test_a_later_revision_of_another_program_keeps_its_weights(hub):
    catalog.pull(REPO)
    hub.commit = "b" * 40
    theirs = Path(hf.hf_hub_download(REPO, WEIGHTS))
    remove(hub, "tiny")
    assert theirs.read_bytes() == hub.repos[REPO][WEIGHTS]
    assert hf.try_to_load_from_cache(REPO, WEIGHTS) == str(theirs)


def test_a_copy_that_another_program_fetched_again_is_not_anvils(hub):
    shutil.rmtree(Path(catalog.pull(REPO).path).parents[1])
    hf.hf_hub_download(REPO, WEIGHTS)
    assert remove(hub, "tiny") == 0


def test_mending_another_programs_file_does_not_make_it_anvils(hub):
    theirs = Path(hf.hf_hub_download(REPO, WEIGHTS))
    theirs.write_bytes(b"damaged")
    catalog.pull(REPO)
    remove(hub, "tiny")
    assert theirs.read_bytes() == hub.repos[REPO][WEIGHTS]


@pytest.mark.parametrize("user", ["folder", "links", "draft", "damaged entry"])
def test_files_of_another_name_stay(hub, tmp_path, anvil_home, own_model, user):
    folder = Path(catalog.pull(REPO).path)
    if user == "links":
        (tmp_path / "links").mkdir()
        for file in folder.iterdir():
            (tmp_path / "links" / file.name).symlink_to(file.resolve())
    catalog.add({"folder": folder, "links": tmp_path / "links"}.get(user, own_model), "other")
    if user == "draft":
        registry.save_flags("other", {"draft": str(folder)})
    if user == "damaged entry":
        (anvil_home / "models" / "other.json").write_text("{")
    assert remove(hub, "tiny") == 0
    assert remove(hub, "other") == 0
    assert remove(hub, REPO) > 0
    assert contents(hub) == {}


def test_one_quantization_goes_and_the_other_stays(hub, tiny, tmp_path):
    content = ggufs.write(tiny(), tmp_path / "tiny.gguf").read_bytes()
    hub.repos[REPO] |= {"a-Q8_0.gguf": content, "sub/a-F16.gguf": content + bytes(32)}
    for quant in "", ":Q8_0", ":F16":
        catalog.pull(REPO + quant)
    assert registry.names() == ["acme-tiny-chat-f16", "acme-tiny-chat-q8_0", "tiny-chat"]
    assert remove(hub, f"{REPO}:sub/a-F16.gguf") == len(content) + 32
    assert remove(hub, REPO) == sum(len(hub.repos[REPO][name]) for name in NEEDED)
    assert remove(hub, REPO) == len(content)
    assert contents(hub) == {}


def test_an_unfinished_pull_can_be_removed(hub):
    hub.faults[WEIGHTS] = ["cut", 403]
    with pytest.raises(AnvilError, match="403"):
        catalog.pull(REPO)
    assert remove(hub, REPO) > len(hub.repos[REPO][WEIGHTS]) // 2
    assert contents(hub) == {}
    with pytest.raises(AnvilError, match="not registered"):
        catalog.remove(REPO)


def test_a_damaged_record_deletes_nothing(hub, anvil_home):
    catalog.pull(REPO)
    (record,) = anvil_home.glob("downloads/*.json")
    record.write_bytes(record.read_bytes()[:-9])
    assert remove(hub, "tiny") == 0


@with_symlinks
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_cache_behind_a_link_and_with_an_odd_name(hub, tmp_path):
    disk = tmp_path / os.fsdecode(b"[disk] \xff")
    disk.mkdir()
    hub.cache.symlink_to(disk)
    catalog.pull(REPO)
    assert remove(hub, "tiny") > 0
    assert contents(hub) == {}


@with_symlinks
def test_a_hard_linked_file_frees_nothing(hub, tmp_path):
    os.link(Path(catalog.pull(REPO).path, WEIGHTS).resolve(), tmp_path / "kept")
    small = sum(len(hub.repos[REPO][name]) for name in NEEDED if name != WEIGHTS)
    assert catalog.remove("tiny").freed_bytes == small


@pytest.mark.parametrize("downloaded", ["true", "false"])
def test_an_entry_of_0_1_0_opens_whole_and_loses_at_most_its_weights(hub, anvil_home, downloaded):
    folder, ours = as_0_1_0(anvil_home, downloaded=downloaded), downloaded == "true"
    flags = {"ctx": 2048, "temp": 0.5}
    assert catalog.resolve(REPO) == registry.Entry("tiny-chat", str(folder), REPO, ours, flags)
    assert remove(hub, "tiny") == (len(hub.repos[REPO][WEIGHTS]) if ours else 0)
    assert {file.name for file in folder.iterdir()} == set(NEEDED) - ({WEIGHTS} if ours else set())


def test_the_weights_of_0_1_0_are_remembered_across_an_update_and_a_second_name(hub, anvil_home):
    folder = as_0_1_0(anvil_home)
    catalog.pull(REPO, "second")
    new_commit(hub, "b")
    assert catalog.pull(REPO).flags == {"ctx": 2048, "temp": 0.5}
    remove(hub, "tiny")
    assert (folder / WEIGHTS).exists()
    remove(hub, "second")
    assert {file.name for file in folder.iterdir()} == set(NEEDED) - {WEIGHTS}
    assert hf.try_to_load_from_cache(REPO, "config.json") == str(folder / "config.json")


@with_symlinks
def test_a_blob_of_the_cache_wide_store_is_mended_and_goes_with_its_last_user(hub, anvil_home):
    hub.repos["acme/twin"] = hub.repos[REPO]
    files = [
        as_0_1_0(anvil_home) / WEIGHTS,
        as_0_1_0(anvil_home, "acme/twin", name="twin") / WEIGHTS,
    ]
    for file in files:
        share(hub, file)
    files[0].chmod(0o644)
    files[0].write_bytes(bytes(files[0].stat().st_size))
    catalog.pull(REPO)
    assert remove(hub, "tiny") == 0
    assert files[1].read_bytes() == hub.repos[REPO][WEIGHTS]
    assert remove(hub, "twin") == len(hub.repos[REPO][WEIGHTS])
