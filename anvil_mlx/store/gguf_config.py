"""A GGUF's settings as the config of one of mlx-lm's models.

Defaults are llama.cpp's. Every setting must be carried over, or have the value that mlx-lm's model
assumes, or be known to change nothing. Any other makes the file `Unreadable`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .files import SIZE_FIELDS

Config = dict[str, Any]
ROPE_FACTORS = "rope_freqs.weight"  # a tensor, whose values go into the repacked config

_HARMLESS = {
    "vocab_size",
    "pooling_type",
    "use_parallel_residual",  # in early Qwen files, where llama.cpp does not read it
    "attention.layer_norm_epsilon",
    "rope.dimension_sections",  # for images: in text, every section has the same position
    "rope.scaling.finetuned",
    "rope.scaling.yarn_truncate",  # both engines truncate, whatever it says
}
_ASSUMED = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_gating_func": 1,  # softmax
    "final_logit_softcapping": 0,
    "nextn_predict_layers": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class Unreadable(Exception):
    """Says why the native engine cannot run a file, which llama.cpp may well run."""


class _Settings:
    """The metadata under the architecture's name. It notes which keys are read."""

    def __init__(self, architecture: str, metadata: Mapping[str, Any], tensors: Collection[str]):
        self.tensors, self._prefix = tensors, f"{architecture}."
        own = (key for key in metadata if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): metadata[key] for key in own}
        self._read = set(_HARMLESS)
        self.layers = self.count("block_count")
        self.require("block_count", self.layers <= SIZE_FIELDS["num_hidden_layers"])

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def require(self, key: str, holds: object) -> None:
        if holds:
            return
        if key not in self._values:
            raise Unreadable(f"the native engine needs the setting {self._prefix}{key}")
        setting = f"{self._prefix}{key} = {self._values[key]!r:.60}"
        raise Unreadable(f"the native engine cannot follow its setting {setting}")

    def expect(self, key: str, value: object) -> None:
        self.require(key, self.get(key, value) == value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(key, type(value) in (int, float) and value >= 0)
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # listed by layer, but the same in all
        self.require(key, type(value) is int and value >= least)
        return value

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * self.layers
        self.require(key, len(values) == self.layers)
        self.require(key, all(isinstance(value, int) and value >= 0 for value in values))
        return values

    def sliding(self, period: int | None = None) -> list[bool]:
        """For each layer, whether it has a sliding window. Some must, and some must not."""
        key = "attention.sliding_window_pattern"
        if period is None or isinstance(self.get(key), list):
            self.require(key, isinstance(self.get(key), list))
            sliding = list(map(bool, self.by_layer(key)))
        else:
            sliding = _all_but_every(self.count(key, period), self.layers)
        self.require(key, any(sliding) and not all(sliding))
        return sliding

    def finish(self) -> None:
        for key in sorted(self._values.keys() - self._read):
            self.require(key, key in _ASSUMED and self._values[key] == _ASSUMED[key])


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(layers)]


def _layer_types(sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]


def _plain(s: _Settings, config: Config) -> Config:
    s.expect("rope.dimension_count", config["head_dim"])
    return {"intermediate_size": s.count("feed_forward_length"), **_kv_heads(s, config)}


def _kv_heads(s: _Settings, config: Config) -> Config:
    heads = s.count("attention.head_count_kv", config["num_attention_heads"])
    return {"num_key_value_heads": heads}


def _llama(s: _Settings, config: Config) -> Config:
    return _plain(s, config) | {
        "attention_bias": "blk.0.attn_q.bias" in s.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in s.tensors,
    }


def _smollm3(s: _Settings, config: Config) -> Config:
    s.expect("attention.rope_pattern", _all_but_every(4, s.layers))
    return _plain(s, config) | {"no_rope_layer_interval": 4}


def _experts(s: _Settings) -> Config:
    experts, used = s.count("expert_count"), s.count("expert_used_count")
    s.require("expert_used_count", used <= experts)
    return {
        "num_experts": experts,
        "num_experts_per_tok": used,
        "moe_intermediate_size": s.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_moe(s: _Settings, config: Config) -> Config:
    return _plain(s, config) | _experts(s) | {"decoder_sparse_step": 1, "mlp_only_layers": []}


def _hybrid(s: _Settings, config: Config) -> Config:
    layers = s.layers - s.count("nextn_predict_layers", 0, least=0)
    interval, value_heads = s.count("full_attention_interval", 4), s.count("ssm.time_step_rank")
    s.require("nextn_predict_layers", layers > 0)
    recurrent = _all_but_every(interval, layers) + [False] * (s.layers - layers)
    s.expect("attention.recurrent_layers", recurrent)
    rotated = s.count("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    rope = {"rope_theta": config["rope_theta"], "partial_rotary_factor": rotated}
    return _kv_heads(s, config) | {
        "num_hidden_layers": layers,
        "full_attention_interval": interval,
        "linear_conv_kernel_dim": s.count("ssm.conv_kernel"),
        "linear_key_head_dim": s.count("ssm.state_size"),
        "linear_num_key_heads": s.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": s.count("ssm.inner_size") // value_heads,
        "rope_parameters": config.pop("rope_scaling", {"type": "default"}) | rope,
    }


def _hybrid_dense(s: _Settings, config: Config) -> Config:
    return _hybrid(s, config) | {"intermediate_size": s.count("feed_forward_length")}


def _hybrid_moe(s: _Settings, config: Config) -> Config:
    shared = s.count("expert_shared_feed_forward_length", s.get("feed_forward_length"))
    return _hybrid(s, config) | _experts(s) | {"shared_expert_intermediate_size": shared}


def _gpt_oss(s: _Settings, config: Config) -> Config:
    s.expect("rope.freq_base_swa", config["rope_theta"])
    experts = _experts(s)
    return _plain(s, config) | {
        "intermediate_size": experts["moe_intermediate_size"],
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "sliding_window": s.count("attention.sliding_window"),
        "layer_types": _layer_types(s.sliding(2)),
        "tie_word_embeddings": False,
    }


def _gemma3(s: _Settings, config: Config) -> Config:
    window = s.count("attention.sliding_window", 0, least=0)
    sliding = s.sliding(6) if window else [False] * s.layers
    period = sliding.index(False) + 1
    s.require("attention.sliding_window_pattern", sliding == _all_but_every(period, s.layers))
    # No setting holds this. llama.cpp knows the 27B model by its depth.
    width = config["hidden_size"] // config["num_attention_heads"]
    return _plain(s, config) | {
        "query_pre_attn_scalar": width if s.layers == 62 else config["head_dim"],
        "rope_local_base_freq": s.number("rope.freq_base_swa", 10000.0),
        "sliding_window": window,
        "sliding_window_pattern": period,
    }


def _gemma4(s: _Settings, config: Config) -> Config:
    sliding, local_dim = s.sliding(), s.count("attention.key_length_swa")
    s.expect("rope.dimension_count", config["head_dim"])
    s.expect("attention.value_length_swa", local_dim)
    rotated = s.get("rope.dimension_count_swa", config["head_dim"])
    s.require("rope.dimension_count_swa", rotated == local_dim)

    # Shared layers read the last two with keys of their own in llama.cpp, and the last of each
    # kind in mlx-lm.
    shared = s.count("attention.shared_kv_layers", 0, least=0)
    own = max(s.layers - shared, 0)
    s.require("attention.shared_kv_layers", not shared or sliding[:own][-2:] == [True, False])

    widths = s.by_layer("feed_forward_length")
    allowed = [[widths[0]] * own + [widths[0] * times] * shared for times in (1, 2)]
    s.require("feed_forward_length", widths in allowed)

    first_full = sliding.index(False)
    keys_as_values = f"blk.{first_full}.attn_v.weight" not in s.tensors
    heads = s.by_layer("attention.head_count_kv", config["num_attention_heads"])
    local_heads = heads[sliding.index(True)]
    full_heads = heads[first_full] if keys_as_values else local_heads
    by_kind = [local_heads if slides else full_heads for slides in sliding]
    s.require("attention.head_count_kv", heads == by_kind)

    full_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25}  # see ROPE_FACTORS
    experts = _experts(s) if s.count("expert_count", 0, least=0) else {}
    if not experts:
        s.get("expert_feed_forward_length")
    return experts | {
        "enable_moe_block": bool(experts),
        "top_k_experts": experts.get("num_experts_per_tok"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": local_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": local_heads,
        "num_global_key_value_heads": full_heads,
        "attention_k_eq_v": keys_as_values,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": s.count("embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "sliding_window": s.count("attention.sliding_window"),
        "layer_types": _layer_types(sliding),
        "final_logit_softcapping": s.number("final_logit_softcapping", 30.0) or None,
        "rope_parameters": {
            "full_attention": full_rope | {"rope_theta": config["rope_theta"]},
            "sliding_attention": {"rope_theta": s.number("rope.freq_base_swa", 10000.0)},
        },
    }


class _Family(NamedTuple):
    model_type: str  # mlx-lm's
    rest: Callable[[_Settings, Config], Config]  # given the fields that all have
    scalings: tuple[str, ...] = ("linear", "yarn")  # of RoPE, that both engines apply alike


# By llama.cpp's names. Qwen3-Next computes as Qwen3.5 does, and is loaded as that: mlx-lm's own
# class for it joins two matrices that a GGUF may quantize differently.
NATIVE_ARCHITECTURES = {
    "llama": _Family("llama", _llama),
    "smollm3": _Family("smollm3", _smollm3),
    "qwen2": _Family("qwen2", _plain),
    "qwen3": _Family("qwen3", _plain),
    "qwen3moe": _Family("qwen3_moe", _qwen3_moe, ()),
    "qwen3next": _Family("qwen3_5_moe", _hybrid_moe),
    "qwen35": _Family("qwen3_5", _hybrid_dense),
    "qwen35moe": _Family("qwen3_5_moe", _hybrid_moe),
    "gemma3": _Family("gemma3_text", _gemma3, ("linear",)),
    "gemma4": _Family("gemma4_text", _gemma4, ()),
    "gpt-oss": _Family("gpt_oss", _gpt_oss),
}


def native_config(
    architecture: str, metadata: Mapping[str, Any], tensors: Collection[str], vocab_size: int
) -> Config:
    if not (family := NATIVE_ARCHITECTURES.get(architecture)):
        raise Unreadable(
            f"its architecture, {architecture}, is not one that the native engine reads"
        )
    s = _Settings(architecture, metadata, tensors)
    width, heads = s.count("embedding_length"), s.count("attention.head_count")
    context, head_dim = s.count("context_length"), s.count("attention.key_length", width // heads)
    s.expect("attention.value_length", head_dim)
    config = {
        "model_type": family.model_type,
        "num_hidden_layers": s.layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": s.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": s.number("rope.freq_base", 10000.0),
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    kind, factor = s.get("rope.scaling.type", "linear"), s.number("rope.scaling.factor", 0) or 1
    original = s.count("rope.scaling.original_context_length", 0, least=0) or context
    s.require("rope.scaling.type", kind in ("none", "linear", "yarn"))
    if kind != "none" and factor != 1:
        followed = kind in family.scalings and factor > 1 and ROPE_FACTORS not in tensors
        s.require("rope.scaling.factor", followed)
        scaling = {"type": kind, "factor": factor, "original_max_position_embeddings": original}
        config["rope_scaling"] = scaling
    config |= family.rest(s, config)
    s.finish()
    return config
