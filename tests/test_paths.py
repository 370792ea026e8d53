"""Legal paths that a library could take for something else, and text that is not UTF-8."""

import json
import os
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import anvil_mlx
from anvil_mlx.chat.attachments import attach
from anvil_mlx.home import home
from anvil_mlx.native.changes import UNCHANGED, Changes
from anvil_mlx.native.mlx_lm_adapter import checkpoint
from anvil_mlx.options import ALL_GROUPS, ModelOptions, parse_options
from anvil_mlx.store import open_files

from .support.command import refusal

LATIN = os.fsdecode(b"caf\xe9")
NAMES = ["m[1]", "m*", "m?", "a b%20#c", "-m", "~nobody-at-all", "models--a--b/m", "acme/Tiny"]
NAMES += [LATIN] if sys.platform == "linux" else []  # macOS has no such names


def logits(folder, adapter=None):
    model = checkpoint.lazy_model(open_files(folder), ModelOptions(), Changes({}, {}, adapter))
    return model(mx.array([[1, 2, 3]])).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_a_model_an_adapter_and_an_attachment(name, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(seed=1), "m1")  # what the name would match, as a pattern
    folder = shutil.copytree(tiny(), Path(name))
    files = open_files(folder)
    files.check()
    assert logits(folder) == logits(tiny())
    assert checkpoint.tokenizer_of(files, ModelOptions(), UNCHANGED).encode("hi") == [104, 105]
    assert checkpoint.tensors(files).keys() == checkpoint.tensors(open_files(tiny())).keys()
    assert files.name == folder.name.replace(LATIN, "caf\\xe9")
    assert f'name="{files.name}/config.json"' in attach(folder).text

    lora = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 9.0, "dropout": 0.0}}
    model = checkpoint.lazy_model(files, ModelOptions())
    linear_to_lora_layers(model, *lora.values())
    own = {key: w + 0.1 for key, w in tree_flatten(model.parameters()) if "lora" in key}
    mx.save_safetensors("adapters.safetensors", own)
    Path("adapter_config.json").write_text(json.dumps(lora))
    for file in "adapters.safetensors", "adapter_config.json":
        shutil.copy(file, folder)
    assert logits(tiny(), name) == logits(tiny(), ".") != logits(tiny())


def test_a_model_as_windows_saves_it(own_model, tiny):
    (own_model / "model.safetensors").rename(own_model / "MODEL.SAFETENSORS")
    for file in own_model.glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    texts = [
        anvil_mlx.generate(*anvil_mlx.load(folder, preset="off", kernels="reference"), "hi", 4)
        for folder in (own_model, tiny())
    ]
    assert texts[0] == texts[1]


def test_a_tilde_is_a_home_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(anvil_mlx.AnvilError, match="No such file"):
        attach(Path("~nouser/x"))
    assert parse_options({"hostfile": "~nouser/x"}, ModelOptions) == {"hostfile": "~nouser/x"}
    for typed, meant in ("~nouser/x", "~nouser/x"), ("~/x", "home/x"), ("-x", "-x"):
        monkeypatch.setenv("ANVIL_HOME", typed)
        assert home() == tmp_path / meant
    Path("~").mkdir()
    Path("~/notes").write_text("here")
    assert "here" in attach(Path("./~/notes")).text


def test_a_saved_draft_does_not_depend_on_the_folder(own_model, monkeypatch):
    monkeypatch.chdir(own_model.parent)
    assert parse_options({"draft": "./Own Model"}, ModelOptions) == {"draft": str(own_model)}


def test_a_files_name_cannot_end_its_label(tmp_path):
    (file := tmp_path / 'a">\nb').write_text("x")
    assert attach(file).text == '<file name="a&quot;>&#10;b">\nx\n</file>'


@pytest.mark.parametrize("given", [{"system": LATIN}, {"stop": ["a", LATIN]}, {"system": "\ud83d"}])
def test_a_text_option_must_be_utf_8(given):
    with pytest.raises(anvil_mlx.OptionError, match="UTF-8"):
        parse_options(given, *ALL_GROUPS)


def test_so_must_a_servers_address_and_key():
    assert "--host" in refusal("dash", "--host", LATIN)
    assert "UTF-8" in refusal("dash", env={"ANVIL_API_KEY": LATIN})
