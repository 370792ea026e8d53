"""A model stored as a GGUF file, or as several."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ..errors import AnvilError
from .files import ModelFiles, damaged_model
from .gguf_header import Header, Tensor, read_header

# llama.cpp's names for the architectures that the native engine can read, and mlx-lm's.
NATIVE_ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_REQUIRED = object()
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of token
# The pre-tokenizers with which llama.cpp adds a start token, where the metadata does not say.
_STARTED = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "midm-2.0",
    "lfm2",
    "tekken",
    "pixtral",
    "chameleon",
)
# llama.cpp ends an answer at these too, whatever the metadata names.
_END_TEXTS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<end_of_turn>",
)

# config key: (metadata key after the architecture's name, default)
_DENSE = {
    "num_hidden_layers": ("block_count", _REQUIRED),
    "hidden_size": ("embedding_length", _REQUIRED),
    "intermediate_size": ("feed_forward_length", None),
    "num_attention_heads": ("attention.head_count", None),
    "num_key_value_heads": ("attention.head_count_kv", None),
    "head_dim": ("attention.key_length", None),
    "max_position_embeddings": ("context_length", _REQUIRED),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", None),
    "rope_theta": ("rope.freq_base", 10000.0),
}
_HYBRID = {
    "full_attention_interval": ("full_attention_interval", 4),
    "linear_conv_kernel_dim": ("ssm.conv_kernel", _REQUIRED),
    "linear_key_head_dim": ("ssm.state_size", _REQUIRED),
    "linear_num_key_heads": ("ssm.group_count", _REQUIRED),
    "linear_num_value_heads": ("ssm.time_step_rank", _REQUIRED),
    "num_experts": ("expert_count", None),
    "num_experts_per_tok": ("expert_used_count", None),
    "moe_intermediate_size": ("expert_feed_forward_length", None),
    "shared_expert_intermediate_size": ("expert_shared_feed_forward_length", None),
}


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` is a part of."""
    if not (match := _SHARD.search(name)):
        return [name]
    count = int(match[2])
    return [_SHARD.sub(f"-{i:05}-of-{count:05}", name) for i in range(1, count + 1)]


def _open_local(file: Path) -> IO[bytes]:
    if not file.exists():
        raise damaged_model(file, "missing")
    return file.open("rb")


class GgufModel(ModelFiles):
    def __init__(self, path: Path, opener: Callable[[Path], IO[bytes]] = _open_local) -> None:
        """`opener` reads files that are not on this machine."""
        super().__init__(path.with_name(shard_names(path.name)[0]))
        self._open = opener

    @property
    def weight_files(self) -> list[Path]:
        return [self.path.with_name(name) for name in shard_names(self.path.name)]

    @cached_property
    def headers(self) -> dict[Path, Header]:
        headers = {}
        for file in self.weight_files:
            with self._open(file) as stream:
                headers[file] = read_header(stream, str(file))
        return headers

    @property
    def metadata(self) -> dict[str, Any]:
        return self.headers[self.path].metadata

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {t.name: t for header in self.headers.values() for t in header.tensors}

    @property
    def architecture(self) -> str:
        if "general.architecture" not in self.metadata:
            raise AnvilError(f"{self.path} has no general.architecture.")
        return str(self.metadata["general.architecture"])

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a state, as Mamba's, RWKV's and LFM2's do."""
        return any(re.search(r"\.(ssm|wkv|shortconv)\.", key) for key in self.metadata)

    def setting(self, key: str, default: object = _REQUIRED) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise AnvilError(f"{self.path} has no {self.architecture}.{key}.")
        return value

    @cached_property
    def generation_config(self) -> dict[str, object]:
        keys = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
        keys["penalty_repeat"] = "repetition_penalty"
        found = {name: self.metadata.get(f"general.sampling.{key}") for key, name in keys.items()}
        ends = [self.metadata.get(f"tokenizer.ggml.{k}_token_id") for k in ("eos", "eot", "eom")]
        ends += [i for i, text in enumerate(self._tokens) if text in _END_TEXTS]
        return {name: v for name, v in found.items() if v is not None} | {"eos_token_id": ends}

    @property
    def main_type(self) -> str | None:
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.type_name] += tensor.nbytes or 0
        return max(sizes, key=sizes.__getitem__, default=None)

    @property
    def weights_type(self) -> str | None:
        return f"GGUF, mostly {self.main_type}"

    @property
    def chat_template(self) -> str | None:
        return self.metadata.get("tokenizer.chat_template")

    @property
    def special_tokens(self) -> dict[str, str]:
        ids = {
            name: self.metadata.get(f"tokenizer.ggml.{name}_id", -1)
            for name in ("bos_token", "eos_token")
        }
        return {name: self._tokens[i] for name, i in ids.items() if i in range(len(self._tokens))}

    @property
    def start_tokens(self) -> list[int]:
        metadata = self.metadata
        scheme = metadata.get("tokenizer.ggml.model")
        usual = scheme == "llama" or metadata.get("tokenizer.ggml.pre") in _STARTED
        wanted = metadata.get("tokenizer.ggml.add_bos_token", usual) or scheme == "gemma4"
        added = wanted and "bos_token" in self.special_tokens
        return [metadata["tokenizer.ggml.bos_token_id"]] if added else []

    def tokens_of(self, kind: int) -> list[str]:
        kinds = self.metadata.get("tokenizer.ggml.token_type", ())
        return [token for token, own in zip(self._tokens, kinds, strict=False) if own == kind]

    @property
    def _tokens(self) -> list[str]:
        return self.metadata.get("tokenizer.ggml.tokens", [])

    def check(self) -> None:
        _ = self.config
        for file, header in self.headers.items():
            needed = max((t.offset + (t.nbytes or 0) for t in header.tensors), default=0)
            if file.stat().st_size < needed:
                raise AnvilError(
                    f"{file} is truncated: it has {file.stat().st_size:,} of {needed:,} bytes. "
                    "Pull or copy it again."
                )

    def _read_config(self) -> dict[str, object]:
        hybrid = self.architecture.startswith("qwen35")
        keys = _DENSE | (_HYBRID if hybrid else {})
        config = {name: self.setting(*source) for name, source in keys.items()}
        config = {name: value for name, value in config.items() if value is not None}
        config["model_type"] = NATIVE_ARCHITECTURES.get(self.architecture, self.architecture)
        if self.architecture not in NATIVE_ARCHITECTURES:
            return {
                k: config[k] for k in ("model_type", "num_hidden_layers", "max_position_embeddings")
            }

        heads = self.setting("attention.head_count")
        embedding = self.tensors.get("token_embd.weight")
        config["num_hidden_layers"] -= self.setting("nextn_predict_layers", 0)
        config["vocab_size"] = embedding.shape[0] if embedding else self._listed_vocabulary()
        config["tie_word_embeddings"] = "output.weight" not in self.tensors
        config["rms_norm_eps"] = self.setting("attention.layer_norm_rms_epsilon")
        config.setdefault("num_key_value_heads", heads)
        config.setdefault("head_dim", config["hidden_size"] // max(heads, 1))
        if self.architecture == "llama":
            config["attention_bias"] = "blk.0.attn_q.bias" in self.tensors
        if (kind := self.setting("rope.scaling.type", "none")) != "none":
            original = self.setting(
                "rope.scaling.original_context_length", self.setting("context_length")
            )
            config["rope_scaling"] = {
                "type": kind,
                "factor": self.setting("rope.scaling.factor", 1.0),
                "original_max_position_embeddings": original,
            }
        if hybrid:
            config["linear_value_head_dim"] = self.setting("ssm.inner_size") // max(
                self.setting("ssm.time_step_rank"), 1
            )
            config["rope_parameters"] = config.pop("rope_scaling", {"type": "default"}) | {
                "rope_theta": config["rope_theta"],
                "partial_rotary_factor": self.setting("rope.dimension_count") / config["head_dim"],
            }
        return config

    def _listed_vocabulary(self) -> int:
        return len(self._tokens) or self.setting("vocab_size")
