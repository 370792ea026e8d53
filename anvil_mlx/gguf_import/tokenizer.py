"""A byte-level BPE tokenizer from a GGUF's vocabulary, split as llama.cpp splits."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..store.gguf_model import CONTROL, USER_DEFINED, GgufModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def _split_pattern(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# By `tokenizer.ggml.pre`. Each is tested against llama.cpp; add none that is not.
SPLITS = {
    "qwen2": _split_pattern(r"\p{L}", r"\p{N}"),
    "qwen35": _split_pattern(r"\p{L}\p{M}", r"\p{N}"),
    "llama-bpe": _split_pattern(r"\p{L}", r"\p{N}{1,3}"),
    "smollm": r"\p{N}",  # and then as GPT-2
}


def is_known(metadata: Mapping[str, object]) -> bool:
    return (
        metadata.get("tokenizer.ggml.model") == "gpt2"
        and metadata.get("tokenizer.ggml.pre") in SPLITS
    )


def build(model: GgufModel) -> "Tokenizer":
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    tokens, kind = model.metadata["tokenizer.ggml.tokens"], model.metadata["tokenizer.ggml.pre"]
    merges = [
        tuple(merge.split(" ", 1)) for merge in model.metadata.get("tokenizer.ggml.merges", ())
    ]
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [pair for pair in merges if ids.keys() >= {*pair, "".join(pair)}]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=kind == "llama-bpe"))
    to_bytes = ByteLevel(add_prefix_space=False, use_regex=kind == "smollm")
    tokenizer.pre_tokenizer = Sequence([Split(Regex(SPLITS[kind]), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    for token_type in CONTROL, USER_DEFINED:
        special = token_type == CONTROL
        tokenizer.add_tokens(
            [AddedToken(t, special=special, normalized=False) for t in model.tokens_of(token_type)]
        )
    for start in model.start_tokens:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[tokens[start], "$A"], special_tokens=[(tokens[start], start)]
        )
    return tokenizer


def write(model: GgufModel, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(build(model).to_str(), "utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": model.chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | model.special_tokens))
