"""Where each GGUF tensor goes in mlx-lm's model, and how its rows and columns must be reordered.

The tables go from llama.cpp's name to mlx-lm's. A name with no suffix stands for its `.weight`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..store.gguf_config import ROPE_FACTORS, Config, Unreadable
from ..store.gguf_header import Tensor
from ..store.gguf_model import GgufModel

Table = dict[str, str]


def _mlp(suffix: str, module: str) -> Table:
    return {f"ffn_{x}{suffix}": f"{module}.{x}_proj" for x in ("gate", "up", "down")}


def _biases(table: Table) -> Table:
    return {f"{name}.bias": f"{place}.bias" for name, place in table.items()}


_QKV = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_ATTENTION = _QKV | {"attn_output": "self_attn.o_proj"}
_NORMED_ATTENTION = _ATTENTION | {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_MLP = _mlp("", "mlp")
_EXPERTS = _mlp("_exps", "mlp.switch_mlp") | {"ffn_gate_inp": "mlp.gate"}
_SHARED_EXPERT = _mlp("_shexp", "mlp.shared_expert") | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
}
_GPT_OSS = _ATTENTION | _mlp("_exps", "mlp.experts") | {"ffn_gate_inp": "mlp.router"}
_FFN_NORM = {"ffn_norm": "post_attention_layernorm"}
_POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
_GEMMA_NORMS = _POST_NORM | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA = _NORMED_ATTENTION | _MLP | _GEMMA_NORMS
_HYBRID_MOE = _NORMED_ATTENTION | _POST_NORM | _EXPERTS | _SHARED_EXPERT
_LAYER = {
    "llama": _ATTENTION | _FFN_NORM | _MLP,
    "smollm3": _ATTENTION | _FFN_NORM | _MLP,
    "qwen2": _ATTENTION | _biases(_QKV) | _FFN_NORM | _MLP,
    "qwen3": _NORMED_ATTENTION | _FFN_NORM | _MLP,
    "qwen3moe": _NORMED_ATTENTION | _FFN_NORM | _EXPERTS,
    "qwen3next": _HYBRID_MOE,
    "qwen35": _NORMED_ATTENTION | _POST_NORM | _MLP,
    "qwen35moe": _HYBRID_MOE,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA | {"layer_output_scale.weight": "layer_scalar"},
    "gpt-oss": _GPT_OSS | _biases(_GPT_OSS) | _POST_NORM | {"attn_sinks.weight": "self_attn.sinks"},
}
# What a layer has besides, by the field of the config that brings it.
_LAYER_IF = {
    "attention_bias": _biases(_ATTENTION),
    "mlp_bias": _biases(_MLP),
    "enable_moe_block": {
        **_mlp("_exps", "experts.switch_glu"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    "hidden_size_per_layer_input": {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
}
_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
_PER_LAYER_INPUTS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_NEXTN = {
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.eh_proj": "fc",
    "nextn.shared_head_norm": "norm",
}
_KEYS_AND_VALUES = "attn_k", "attn_v", "attn_k_norm"
# Tensors that hold the rows of two others.
_FUSED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ssm_in": ("attn_qkv", "attn_gate"),
}
_TILED = "qwen35", "qwen35moe"  # see `_grouped`
_MOST_ROWS = 2**24


class Place(NamedTuple):
    name: str  # mlx-lm's
    rows: NDArray | None = None  # which of the tensor's go there, if not all in their order


def places(model: GgufModel) -> dict[Tensor, list[Place]]:
    """Raises `Unreadable` unless the tensors are just those that mlx-lm's model takes."""
    config = model.native_config
    table, unused = _table(model.architecture, config)
    found = {t: _places(t, table, model) for t in model.tensors.values() if t.name not in unused}
    filled = {place.name for own in found.values() for place in own}
    for name, place in table.items():
        if place not in filled and not place.startswith("mtp."):
            raise Unreadable(f"the native engine needs a tensor {name}")
    if (factors := model.tensors.get(ROPE_FACTORS)) or model.architecture == "gemma4":
        pairs = (config.get("global_head_dim") or config["head_dim"]) // 2
        if not factors or (factors.type_name, factors.shape) != ("F32", (pairs,)):
            raise Unreadable(f"the native engine needs a tensor {ROPE_FACTORS} of {pairs} floats")
    return found


def _table(architecture: str, config: Config) -> tuple[Table, set[str]]:
    """The model's tensors by their whole names, and others that a file may have."""
    hybrid, layers = "full_attention_interval" in config, config["num_hidden_layers"]
    prefix = "language_model." if hybrid else ""
    top = _TOP | ({} if config["tie_word_embeddings"] else {"output": "lm_head"})
    top |= _PER_LAYER_INPUTS if config.get("hidden_size_per_layer_input") else {}
    table = _whole(top, "", prefix)
    unused = {ROPE_FACTORS} if architecture in ("llama", "gemma4") else set()
    usual = {"attn_norm": "input_layernorm"} | _LAYER[architecture]
    for field, more in _LAYER_IF.items():
        usual |= more if config.get(field) else {}
    for index in range(layers):
        layer = usual
        if hybrid and (index + 1) % config["full_attention_interval"]:
            layer = _without(usual, *_NORMED_ATTENTION) | _DELTA_NET
        elif index >= layers - config.get("num_kv_shared_layers", 0):
            layer = _without(usual, *_KEYS_AND_VALUES)
            unused |= {f"blk.{index}.{stem}.weight" for stem in _KEYS_AND_VALUES}
        elif config.get("attention_k_eq_v") and config["layer_types"][index] == "full_attention":
            layer = _without(usual, "attn_v")
        table |= _whole(layer, f"blk.{index}.", f"{prefix}model.layers.{index}.")
    if hybrid:
        table |= _whole(usual, f"blk.{layers}.", "mtp.layers.0.")
        table |= _whole(_NEXTN, f"blk.{layers}.", "mtp.")
    return table, unused


def _without(table: Table, *names: str) -> Table:
    return {name: place for name, place in table.items() if name not in names}


def _whole(table: Table, gguf_prefix: str, mlx_prefix: str) -> Table:
    whole = {}
    for name, place in table.items():
        suffix = "" if name.endswith((".weight", ".bias", ".scale", "ssm_a")) else ".weight"
        whole[gguf_prefix + name + suffix] = mlx_prefix + place + suffix
    return whole


def _places(tensor: Tensor, table: Table, model: GgufModel) -> list[Place]:
    stem = next(iter(tensor.name.split(".")[2:]), "")  # after blk.N.
    names = [tensor.name.replace(stem, part) for part in _FUSED.get(stem, [stem])]
    doubled = stem in _FUSED and any(name in model.tensors for name in names)
    if doubled or not all(name in table for name in names):
        raise Unreadable(f"the native engine has no place for its tensor {tensor.name}")
    try:
        if not 0 < min(tensor.shape) <= max(tensor.shape) <= _MOST_ROWS:
            raise ValueError
        rows = _rows(stem, tensor.shape[-2:][0], model.architecture, model.native_config)
    except ValueError:
        raise Unreadable(f"its tensor {tensor.name} has an unexpected shape") from None
    return [Place(table[name], own) for name, own in zip(names, rows, strict=True)]


def _rows(stem: str, count: int, architecture: str, config: Config) -> list[NDArray | None]:
    """For each of a tensor's places. Whole rows move, so packed data stays packed."""
    if architecture in ("llama", "smollm3") and stem in ("attn_q", "attn_k"):
        # llama.cpp's RoPE pairs neighbours, and mlx-lm's the two halves of a head.
        return [np.arange(count).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).ravel()]
    if stem == "ffn_gate_up_exps":
        return [*np.arange(count).reshape(2, -1)]
    if stem in _FUSED:  # Qwen3-Next's are ordered by key head: b and a, or q, k, v and z
        if architecture != "qwen3next":
            raise ValueError
        heads = np.arange(count).reshape(config["linear_num_key_heads"], -1)
        first = 2 * config["linear_key_head_dim"] if stem == "ssm_in" else 0
        queries, keys = np.hsplit(heads[:, :first], 2)
        left, right = np.hsplit(heads[:, first:], 2)
        return [np.concatenate([queries, keys, left], axis=None), right.ravel()]
    if architecture in _TILED and stem in ("attn_qkv", "ssm_conv1d"):
        first = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return [np.concatenate([np.arange(first), _grouped(np.arange(first, count), config)])]
    if architecture in _TILED and stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return [_grouped(np.arange(count), config)]
    return [None]


def moves_columns(place: Place, model: GgufModel) -> bool:
    return model.architecture in _TILED and place.name.endswith("out_proj.weight")


def reordered(array: NDArray, place: Place, model: GgufModel) -> NDArray:
    """Whole rows and whole heads move, so this serves packed words, scales and biases alike."""
    if moves_columns(place, model):
        return _grouped(array.T, model.native_config).T
    return array if place.rows is None else array.take(place.rows, max(array.ndim - 2, 0))


def _grouped(values: NDArray, config: Config) -> NDArray:
    """llama.cpp deals value heads out to the key heads in turn. mlx-lm keeps them together."""
    keys = config["linear_num_key_heads"]
    tiled = values.reshape(config["linear_num_value_heads"] // keys, keys, -1, *values.shape[1:])
    return tiled.swapaxes(0, 1).reshape(values.shape)
