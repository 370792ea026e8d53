"""Tokenizers made from GGUF vocabularies, against llama.cpp's."""

import random

import pytest

from anvil_mlx.gguf_import import tokenizer
from anvil_mlx.store.gguf_model import USER_DEFINED, GgufModel

from .support import ggufs, random_ggufs

WORDS = """the The THE camelCase HTTPServer don't I'LL 'S x 7 2024 1234567 ½ / // ... ?! { <s> <
CAFÉS éÉ приветМир ǅ 語語 नमस्ते ภาษาไทย e\u0301 \u0301 😀 🦙\u200d \U000e0041"""
PIECES = [
    *WORDS.split(),
    *[" ", " ", "  ", " " * 37, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\u2028"],
]


def vocabulary_file(name):
    return ggufs.source_folder() / "models" / f"ggml-vocab-{name}.gguf"


def vectors(name):
    path = vocabulary_file(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    ids = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").open()]
    assert len(ids) > 40
    return list(zip(texts, ids, strict=False))


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gemma-4"])
def test_text_is_split_as_in_llama_cpps_test_vectors(name):
    ours = tokenizer.build(GgufModel(vocabulary_file(name)))
    for text, ids in vectors(name):
        text = f" {text}" if text and name == "llama-spm" else text  # Gemma 3 has no such prefix
        assert ours.encode(text, add_special_tokens=False).ids == ids
        assert ours.decode(ids) == text


@pytest.mark.parametrize("architecture", ["gemma3", "gpt-oss", "smollm3"])
def test_text_is_split_as_llama_cpp_splits_it_on_another_vocabulary(architecture, tmp_path):
    """llama.cpp ships none of these families' own."""
    ggufs.needs_library()
    from llama_cpp import Llama

    lent = GgufModel(vocabulary_file("llama-spm" if architecture == "gemma3" else "llama-bpe"))
    keys = "tokens", "token_type", "scores", "merges"
    words = {key: lent.metadata.get(f"tokenizer.ggml.{key}") for key in keys}
    if architecture == "gemma3":  # whose runs of spaces the converter makes tokens of their own
        for index, token in enumerate(words["tokens"]):
            if len(token) > 1 and not token.strip("▁"):
                words["tokens"][index], words["token_type"][index] = " " * len(token), USER_DEFINED
    else:  # the commonest are enough
        words |= {key: words[key][:20000] for key in ("tokens", "token_type")}
        known = set(words["tokens"])
        words["merges"] = [merge for merge in words["merges"] if merge.replace(" ", "") in known]
    path = random_ggufs.write(tmp_path / "words.gguf", architecture, vocabulary=words)
    ours, theirs = (
        tokenizer.build(GgufModel(path)),
        Llama(str(path), vocab_only=True, verbose=False),
    )
    choices = random.Random(0).choices
    texts = [text for text, _ in vectors("llama-bpe")]
    for text in texts + ["".join(choices(PIECES, k=8)) for _ in range(300)]:
        assert ours.encode(text).ids == theirs.tokenize(text.encode(), special=True), text


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4", "gpt-oss", "smollm3"])
def test_answers_end_where_llama_cpp_ends_them(architecture, tmp_path):
    ggufs.needs_library()
    import llama_cpp

    tokens = random_ggufs.vocabulary_of(architecture)["tokens"]
    named = {"eot_token_id": tokens.index("<|end|>")} if architecture == "gpt-oss" else {}
    path = random_ggufs.write(tmp_path / "words.gguf", architecture, vocabulary=named)
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    words = llama_cpp.llama_model_get_vocab(theirs.model)
    ends = {i for i in range(len(tokens)) if llama_cpp.llama_vocab_is_eog(words, i)}
    assert GgufModel(path).end_tokens == ends


def test_no_text_is_merged_into_a_control_token(tmp_path):
    words = random_ggufs.vocabulary_of("gemma3")
    words["tokens"] += ["<", "eo", "eos", "<eos", ">"]
    more = {"token_type": words["token_type"] + [1] * 5, "scores": words["scores"] + [0.0] * 5}
    path = random_ggufs.write(tmp_path / "words.gguf", "gemma3", vocabulary=words | more)
    ours = tokenizer.build(GgufModel(path))
    ours.encode_special_tokens = True
    assert ours.encode("<eos>", add_special_tokens=False).tokens == ["<eos", ">"]
