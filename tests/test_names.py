"""A MODEL means the same wherever it is given."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil_mlx import AnvilError
from anvil_mlx.options import ModelOptions
from anvil_mlx.server.failures import HttpError
from anvil_mlx.server.models import Models
from anvil_mlx.store import catalog, lookup, registry
from anvil_mlx.store.hub.repo_names import Source
from anvil_tui.commands import connect

from .support import ggufs
from .support.server import serving

REPO = "acme/Tiny-Chat"


@pytest.fixture
def hub(hub, monkeypatch, tiny, tmp_path):
    content = ggufs.write(tiny(), tmp_path / "tiny.gguf").read_bytes()
    hub.repos["acme/g"] = {"q/g-Q8_0.gguf": content, "g-F16.gguf": content + bytes(32)}
    return hub.serve_this_process(monkeypatch)


@pytest.mark.parametrize(
    ("pulled", "model"),
    [
        *((REPO, model) for model in ("MINE", "mi", "PATH", "~/link", "ACME/tiny-chat")),
        *((REPO, f"{start}{REPO}") for start in ("hf:", "hf://", "hf.co/")),
        (REPO, f"https://huggingface.co/{REPO}/tree/main"),
        *(("acme/g", f"acme/g:{quant}") for quant in ("q8_0", "g-Q8_0.gguf")),
        ("acme/g:F16", "acme/g"),
        ("acme/g:F16", "PATH"),
        ("acme/g", "https://huggingface.co/acme/g/resolve/main/q/g-Q8_0.gguf?download=true"),
    ],
)
def test_every_interface_finds_the_same_model(hub, monkeypatch, tmp_path, capsys, pulled, model):
    entry = catalog.pull(pulled, "mine")
    registry.save_flags("mine", {"ctx": 300})
    (tmp_path / "link").symlink_to(entry.path)
    monkeypatch.setenv("HOME", str(tmp_path))
    is_path, model = model in ("PATH", "~/link"), model.replace("PATH", entry.path)
    hub.requests.clear()

    assert catalog.resolve(model).name == "mine"
    assert catalog.metadata(model).options == ModelOptions(ctx=300)
    state = {"models": [{"name": "mine", "ctx": 300}]}
    monkeypatch.setattr(connect, "fetch_state", lambda *_: state)
    connect.connect("codex", model, as_json=True)
    assert json.loads(capsys.readouterr().out)["model"] == "mine"
    if is_path:
        with pytest.raises(HttpError):
            Models({}, 1).name_for(model)
    else:
        assert Models({}, 1).name_for(model) == "mine"
    assert catalog.remove(model).name == "mine"
    assert (registry.names(), hub.requests) == ([], [])


def test_the_server_knows_a_repository_only_once_it_is_registered(hub):
    with serving(None) as server:
        assert server.chat(model=f"hf:{REPO}").status_code == 404
        assert hub.requests == []
        catalog.pull(REPO)
        assert server.openai.models.retrieve(REPO).id == "tiny-chat"
        assert len(server.chat(model="x" * 1_000_000).content) < 1000


def test_rm_does_not_guess_between_two_names(hub):
    for name in "one", "two":
        catalog.pull(REPO, name)
    with pytest.raises(AnvilError, match="registered as one, two"):
        catalog.remove(REPO)


@pytest.mark.parametrize(
    ("repo", "name"), [("acme/run", "acme-run"), ("acme/_x", "x"), ("acme/___", "acme-___")]
)
def test_any_repository_gets_a_name_that_can_be_typed(hub, repo, name):
    hub.repos[repo] = hub.repos[REPO]
    assert catalog.pull(f"hf:{repo}").name == name
    catalog.remove(name)
    assert catalog.resolve(repo).name == name


def test_folders_that_differ_only_in_case_are_two_models(own_model):
    other = own_model.with_name(own_model.name.upper())
    if other.exists():
        pytest.skip("this file system ignores case")
    catalog.add(own_model)
    with pytest.raises(AnvilError, match="belongs to"):
        catalog.add(shutil.copytree(own_model, other))
    assert catalog.add(own_model.rename(own_model.with_name("_My model (1)"))).name == "my-model-1"


@pytest.mark.parametrize(
    "model",
    ["~nouser/x", "~nouser", "x" * 5000, "a/" * 5000, "a\0/b.gguf", "\udcff/x", "", "hf:", "hf:a"],
    ids=lambda model: ascii(model[:12]),
)
def test_what_names_no_model_is_refused(own_model, monkeypatch, model):
    catalog.add(own_model)
    monkeypatch.chdir(own_model)
    for action in catalog.resolve, catalog.metadata, catalog.remove, catalog.pull:
        with pytest.raises(AnvilError):
            action(model)
    with pytest.raises(AnvilError, match="does not exist"):
        catalog.add(Path("~nouser/x"))


def test_a_url_of_another_revision_is_not_taken_for_main(hub):
    with pytest.raises(AnvilError, match="'v2'"):
        catalog.pull(f"https://huggingface.co/{REPO}/tree/v2")


WORDS = st.text("aZ9_.-+ İé", max_size=120) | st.sampled_from(sorted(registry.RESERVED_NAMES))


@given(WORDS, WORDS, st.none() | WORDS)
def test_default_names_are_valid(owner, repo, quant):
    names = lookup.default_names(Source(f"{owner}/{repo}", quant))
    assert list(map(registry.clean_name, names)) == names
