"""A BPE tokenizer from a GGUF's vocabulary, which splits text as llama.cpp does."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..store.gguf_config import Unreadable
from ..store.gguf_model import CONTROL, END_TEXTS, UNKNOWN, USER_DEFINED, GgufModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # only ASCII has a case here


def _split_pattern(letters: str, digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


# For byte-level vocabularies, by `tokenizer.ggml.pre`. Each is tested against llama.cpp; add none
# that is not.
SPLITS = {
    "qwen2": _split_pattern(r"\p{L}", r"\p{N}"),
    "qwen35": _split_pattern(r"\p{L}\p{M}", r"\p{N}"),
    "llama-bpe": _split_pattern(r"\p{L}", r"\p{N}{1,3}"),
    "smaug-bpe": _split_pattern(r"\p{L}", r"\p{N}{1,3}"),  # SmolLM3's
    "smollm": r"\p{N}",  # and then as GPT-2
    "gpt-4o": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ),
}
_SPACE = "\u2581"  # in SentencePiece's vocabularies and Gemma 4's
# Settings that are not followed, and the value at which each does nothing.
_IDLE = {
    "metaspace.prepend_scheme": "never",
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
    "suppress_tokens": [],
}


def check(metadata: Mapping[str, object]) -> None:
    scheme, pre = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    scored = scheme == "llama" and "tokenizer.ggml.scores" in metadata
    if not (scored or scheme == "gemma4" or (scheme == "gpt2" and str(pre) in SPLITS)):
        raise Unreadable(f"its tokenizer, {scheme}/{pre}, is not one that the native engine reads")
    if scored and metadata.get("tokenizer.ggml.add_space_prefix", True):
        raise Unreadable("its tokenizer starts text with a space (add_space_prefix)")
    for key, idle in _IDLE.items():
        if metadata.get(f"tokenizer.ggml.{key}", idle) != idle:
            raise Unreadable(f"the native engine cannot follow its setting tokenizer.ggml.{key}")


def _scored_merges(scores: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the best score first.

    Among equals it joins the leftmost, so the longer left part goes first.
    """
    cuts = (
        (-score, -cut, token)
        for token, score in scores.items()
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    )
    return ((token[:-cut], token[-cut:]) for _, cut, token in sorted(cuts))


def build(model: GgufModel) -> "Tokenizer":
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    tokens, scheme = model.metadata["tokenizer.ggml.tokens"], model.metadata["tokenizer.ggml.model"]
    ids = {token: index for index, token in enumerate(tokens)}
    controls = model.tokens_of(CONTROL) + model.tokens_of(UNKNOWN)
    tags = model.tokens_of(USER_DEFINED)
    controls += [text for text in END_TEXTS if text in ids and text not in controls + tags]
    if scheme == "llama":
        scores = dict(zip(tokens, model.metadata["tokenizer.ggml.scores"], strict=False))
        pairs = _scored_merges(scores)
    else:
        pairs = (
            merge.partition(" ")[::2] for merge in model.metadata.get("tokenizer.ggml.merges", ())
        )
    plain = ids.keys() - controls  # no text is merged into a control token
    merges = [(a, b) for a, b in pairs if a in plain and b in plain and a + b in plain]

    if scheme == "gpt2":
        pre = model.metadata["tokenizer.ggml.pre"]
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre == "llama-bpe"))
        to_bytes = ByteLevel(add_prefix_space=False, use_regex=pre == "smollm")
        tokenizer.pre_tokenizer = Sequence([Split(Regex(SPLITS[pre]), "isolated"), to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
        if scheme == "gemma4":
            tokenizer.pre_tokenizer = Split(Regex(r"\n+"), "isolated")
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    for added, special in (controls, True), (tags, False):
        tokenizer.add_tokens([AddedToken(t, special=special, normalized=False) for t in added])
    for start in model.start_tokens:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[tokens[start], "$A"], special_tokens=[(tokens[start], start)]
        )
    return tokenizer


def write(model: GgufModel, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(build(model).to_str(), "utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": model.chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | model.special_tokens))
