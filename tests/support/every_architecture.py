"""A tiny config for each text model in mlx-lm, with every kind of layer that the real one has."""

import copy
import importlib

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

VOCABULARY = 260
WINDOW = 16
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

LEFT_OUT = {
    "olmo": "needs the ai2-olmo package",
    "bitnet": "its ternary layers are a Metal kernel",
    "muse_spark": "its norm and RoPE are a Metal kernel",
    "phi3small": "corrupts the heap on MLX's CPU backend",
    "prism_hadamard_qwen35": "qwen3_5 with packed 2-bit weights, and no float ones",
}


def _named(*rows):
    return {name: value for names, value in rows for name in names.split()}


def _layers(count):
    return _named(("num_hidden_layers num_layers n_layer n_layers num_transformer_layers", count))


# Each value under all the names that it goes by. A model ignores those that it does not know.
_COMMON = _layers(2) | _named(
    ("hidden_size n_embd d_model model_dim hidden_dim block_dim", 128),
    ("intermediate_size n_inner ffn_hidden_size block_ff_dim", 128),
    ("intermediate_size_mlp dense_intermediate_size", 96),
    ("vocab_size num_vocab vocab_size_per_layer_input", VOCABULARY),
    ("max_position_embeddings n_positions n_ctx block_size model_max_length", 512),
    ("rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps", 1e-5),
    ("tie_word_embeddings attention_bias mlp_bias use_bias use_qkv_bias", False),
    ("hidden_act", "silu"),
    # Attention
    ("num_attention_heads n_head n_heads num_heads", 4),
    ("num_key_value_heads num_kv_heads n_kv_heads num_attention_groups", 2),
    ("head_dim kv_channels hidden_size_per_head query_pre_attn_scalar", 32),
    ("rope_theta rotary_emb_base", 10000.0),
    ("rope_local_base_freq swa_rope_theta", 1000.0),
    ("rope_scaling", None),
    ("partial_rotary_factor rotary_pct", 0.5),
    ("rotary_dim", 16),
    ("use_qk_norm qk_norm", True),
    ("sliding_window sliding_window_size attention_window_size window_size", WINDOW),
    ("attention_chunk_size loop_window_size", WINDOW),
    ("sliding_window_pattern full_attention_interval layer_group_size", 2),
    # MLA, and the indexer of sparse attention
    ("kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim index_head_dim", 32),
    ("qk_rope_head_dim index_topk", 16),
    ("index_n_heads", 2),
    # Experts
    ("num_experts num_local_experts n_routed_experts moe_num_experts", 8),
    ("num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk moe_top_k", 2),
    ("moe_intermediate_size expert_ffn_hidden_size", 32),
    ("n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts", 1),
    ("shared_expert_intermediate_size moe_shared_expert_intermediate_size", 64),
    ("shared_intermediate_size share_expert_dim", 64),
    ("first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq", 1),
    ("mlp_only_layers", []),
    ("n_group num_expert_group topk_group", 1),
    ("norm_topk_prob use_expert_bias moe_router_enable_expert_bias", True),
    ("routed_scaling_factor", 1.5),
    # Recurrent layers
    ("linear_num_key_heads mamba_expand group_norm_size n_groups mamba_n_groups", 2),
    ("linear_num_value_heads mamba_n_heads mamba_num_heads", 4),
    ("linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim", 32),
    ("state_size ssm_state_size mamba_d_state time_step_rank mamba_dt_rank", 32),
    ("conv_kernel mamba_d_conv linear_conv_kernel_dim conv1d_width", 4),
    ("conv_L_cache", 3),
    ("use_conv_bias mamba_conv_bias", True),
    ("conv_bias mamba_proj_bias", False),
)

_TIED = {"tie_word_embeddings": True}
_NO_GQA = {"num_key_value_heads": 4}
_SLIDES = {"layer_types": [SLIDING, FULL]}
_GROUPED = {"n_group": 4, "num_expert_group": 4, "topk_group": 2}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DEEPSEEK = _NO_GQA | _GROUPED | _ROUTER
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_TWO_ROPES = _SLIDES | {
    "rope_parameters": {SLIDING: _ROPE | {"rope_theta": 1000.0}, FULL: _ROPE},
}
# Queries are scaled by their position, from the 16th token on.
_MISTRAL_ROPE = {
    "rope_parameters": _YARN
    | {"rope_theta": 10000.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
}
_GRANITE = {
    "logits_scaling": 2.0,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
}
_MINICPM = {"dim_model_base": 64, "scale_depth": 1.4, "scale_emb": 12}
_LFM2 = {"layer_types": ["conv", FULL], "tie_word_embeddings": True}
_KIMI = _GROUPED | {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
}
_LONGCAT = _NO_GQA | {
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 2,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
}
# The last two layers read the caches of the first two.
_SHARED_CACHES = _layers(4) | {
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 30.0,
}
_GEMMA4 = _SHARED_CACHES | _TIED | {"global_head_dim": 64}

_PLAIN = """
    Klear deepseek ernie4_5 exaone gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode
    gptj helium hunyuan_v1_dense internlm2 internlm3 iquestloopcoder lille-130m llama mamba mimo
    minimax mixtral nanochat nemotron olmo2 olmoe phi phi3 qwen2 qwen2_moe
    qwen3_moe qwen3_next seed_oss solar_open starcoder2 talkie telechat3
"""
_CHANGES = {name: {} for name in _PLAIN.split()} | {
    "afm7": _layers(3) | {"num_kv_reuse_layers": 1, "hidden_dim_scale_factor": 1.0},
    "afmoe": _SLIDES | _GROUPED | {"mup_enabled": True},
    "apertus": {"post_norm": False},
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2},
    "bailing_hybrid": _GROUPED | _NO_GQA,
    "bailing_moe": _GROUPED | {"score_function": "sigmoid"},
    "bailing_moe_linear": _GROUPED | {"score_function": "sigmoid"},
    "bailing_moe_v3": _GROUPED | _NO_GQA,
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy", "rope_scaling": _YARN},
    "deepseek_v3": _DEEPSEEK | {"rope_scaling": _YARN | {"mscale_all_dim": 1.0}},
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v41": _layers(3)
    | {
        "o_groups": 2,
        "compress_ratios": [0, 2, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
    },
    "dots1": _GROUPED,
    "ernie4_5_moe": {"moe_layer_start_index": 1},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": _SLIDES | _GROUPED | {"is_moe_layer": [False, True]},
    "falcon_h1": {"mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "gear": _layers(3) | {"layer_types": ["conv_mixer", SLIDING, FULL]},
    "gemma4_text": _GEMMA4,
    "gemma4_text-experts": _GEMMA4
    | {
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": _GROUPED,
    "glm4_moe_lite": _NO_GQA,
    "glm_moe_dsa": _DEEPSEEK | {"rope_parameters": _ROPE},
    "gpt_neox": _NO_GQA,
    "gpt_oss": {"rope_scaling": _YARN},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE | {"layer_types": ["mamba", "attention"]},
    "hunyuan": {
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0},
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
    },
    "jamba": _named(
        ("attn_layer_offset expert_layer_offset", 1), ("attn_layer_period expert_layer_period", 2)
    ),
    "kimi_k3": _KIMI
    | {
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 2,
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 64,
        "latent_moe_use_norm": True,
    },
    "kimi_linear": _KIMI,
    "laguna": _TWO_ROPES,
    "lfm2": _LFM2
    | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True},
    "lfm2_moe": _LFM2,
    "llama4_text": {"no_rope_layers": [1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT
    | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3, "emb_split_num": 2},
    "mamba2": {"time_step_limit": [0.0, 100.0]},
    "mellum": _TWO_ROPES,
    "mimo_v2_flash": _ROUTER
    | {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "head_dim": 64,
        "swa_head_dim": 64,
        "swa_v_head_dim": 32,
    },
    "minicpm": _MINICPM,
    "minicpm3": _MINICPM | _NO_GQA | {"rope_scaling": {"original_max_position_embeddings": 512}},
    "ministral3": _SLIDES | _MISTRAL_ROPE,
    "mistral4": _NO_GQA | _MISTRAL_ROPE,
    "muse_glimmer": _SLIDES | {"layer_rope_theta": [10000.0, 0]},
    "nanbeige": {"num_loops": 2},
    "nemotron-nas": _layers(3)
    | {
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.5}},
            {"attention": {"no_op": True}, "ffn": {"replace_with_linear": True}},
            {"attention": {"replace_with_linear": True}, "ffn": {"no_op": True}},
        ]
    },
    "nemotron_h": _GROUPED | {"hybrid_override_pattern": "M*-E"},
    "olmo3": _SLIDES,
    "olmo_hybrid": {"layer_types": [LINEAR, FULL], "linear_allow_neg_eigval": True},
    "openelm": {
        "ffn_dim_divisor": 32,
        "num_query_heads": [2, 4],
        "num_kv_heads": [1, 2],
        "ffn_multipliers": [0.5, 1.0],
    },
    "phimoe": {
        "rope_scaling": {"type": "longrope", "short_mscale": 1.2, "long_mscale": 1.2}
        | _named(("short_factor long_factor", [1 + i / 8 for i in range(16)])),
    },
    "phixtral": {"model_dim": 64, "num_local_experts": 4},
    "plamo": {"n_shared_head": 2},
    "plamo2": _layers(4),
    "plamo3": {},  # in mlx-lm its window is a token wider for a prompt than for a step
    "qwen": _NO_GQA,
    "qwen3": _TIED,
    "qwen3_5": {"num_experts": 0},
    "qwen3_5_moe": {},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "logits_soft_cap": 30.0},
    "rwkv7": _named(("a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim", 32)),
    "smollm3": _TIED | {"no_rope_layer_interval": 2},
    "spark2_5": _TWO_ROPES | {"hidden_act": "gelu"},
    "stablelm": {"use_qkv_bias": True, "qk_layernorm": True},
    "step3p5": {"layer_types": [FULL, SLIDING], "swiglu_limits": [0.0, 1.0]},
    "youtu_llm": _NO_GQA,
}
# Models that keep their decoder's config under `text_config`.
_NESTED = {
    "gemma3": _CHANGES["gemma3_text"],
    "gemma3n": _SHARED_CACHES
    | {
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "altup_num_inputs": 4,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 32,
    },
    "gemma4": _GEMMA4,
    "kimi_k25": _DEEPSEEK,
    "kimi_vl": _DEEPSEEK,
    "lfm2-vl": _CHANGES["lfm2"],
    "llama4": _layers(4) | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "minimax_m3_vl": {
        "moe_layer_freq": [0, 1],
        "sparse_attention_freq": [0, 1],
        "index_block_size": 8,
        "index_topk_blocks": 2,
    },
    "mistral3": {"model_type": "ministral3"} | _CHANGES["ministral3"],
    "pixtral": {},
    "qwen2_vl": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
}


def _config(name, changes):
    return {"model_type": name.removesuffix("-experts")} | _COMMON | changes


CONFIGS = {name: _config(name, changes) for name, changes in _CHANGES.items()} | {
    name: {"model_type": name, "vocab_size": VOCABULARY, "text_config": _config(name, changes)}
    for name, changes in _NESTED.items()
}


def build(name, seed=0):
    """The model, with random float32 weights."""
    config = copy.deepcopy(CONFIGS[name])  # some models edit theirs
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.float32)
    weights = tree_flatten(model.parameters())
    model.update(tree_unflatten([(path, _livelier(path, weight)) for path, weight in weights]))
    mx.eval(model.parameters())
    model.eval()
    return model


def _livelier(path, weight):
    """Norms of one, and biases and routers of zero, would hide a kernel that ignored them."""
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    if weight.ndim <= 1 or weight.min() == weight.max():
        return weight + 0.2 * mx.random.normal(weight.shape)
    return weight * 3 if "q_proj" in path or "lm_head" in path else weight
