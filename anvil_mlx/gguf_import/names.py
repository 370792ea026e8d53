"""Where each GGUF tensor goes in mlx-lm's model, and how its rows and columns must be reordered."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_HYBRID_LAYER = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_exps": f"mlp.switch_mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_WHOLE_NAMES = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_NEXTN = {
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.eh_proj": "fc",
    "nextn.shared_head_norm": "norm",
}
ROPE_FACTORS = "rope_freqs.weight"  # goes into the config


def mlx_name(name: str, config: Mapping[str, Any]) -> str | None:
    """None for a tensor that mlx-lm's model has no place for."""
    hybrid = "linear_num_value_heads" in config
    prefix = "language_model." if hybrid else ""
    stem, _, suffix = name.rpartition(".")
    if stem in _TOP and suffix == "weight":
        return f"{prefix}{_TOP[stem]}.weight"
    if not (match := re.fullmatch(r"blk\.(\d+)\.(.+)", name)):
        return None
    layer, own = int(match[1]), match[2]
    stem, beyond = own.rpartition(".")[0], layer - config["num_hidden_layers"]
    if beyond > 0 or (beyond == 0 and not hybrid):
        return None
    if beyond == 0 and stem in _NEXTN:
        return f"mtp.{_NEXTN[stem]}.{suffix}"
    place = "mtp.layers.0" if beyond == 0 else f"{prefix}model.layers.{layer}"
    if hybrid and own in _WHOLE_NAMES:
        return f"{place}.{_WHOLE_NAMES[own]}"
    module = (_LAYER | _HYBRID_LAYER if hybrid else _LAYER).get(stem)
    return f"{place}.{module}.{suffix}" if module and suffix in ("weight", "bias") else None


def reordered(name: str, array: NDArray, config: Mapping[str, Any]) -> NDArray:
    """Whole rows and whole heads move, so this serves packed words, scales and biases alike."""
    module = name.split(".")[-1 if name.endswith(("A_log", "dt_bias")) else -2]
    if config["model_type"] == "llama" and module in ("q_proj", "k_proj"):
        heads = config["num_attention_heads" if module == "q_proj" else "num_key_value_heads"]
        # llama.cpp's RoPE pairs neighbours, and mlx-lm's the two halves of a head.
        return array.reshape(heads, -1, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if module in ("in_proj_qkv", "conv1d"):
        first_value = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return np.concatenate([array[:first_value], _grouped(array[first_value:], config)])
    if module in ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return _grouped(array, config)
    return _grouped(array.T, config).T if module == "out_proj" else array


def _grouped(values: NDArray, config: Mapping[str, int]) -> NDArray:
    """llama.cpp deals value heads out to the key heads in turn. mlx-lm keeps them together."""
    keys = config["linear_num_key_heads"]
    tiled = values.reshape(config["linear_num_value_heads"] // keys, keys, -1, *values.shape[1:])
    return tiled.swapaxes(0, 1).reshape(values.shape)
