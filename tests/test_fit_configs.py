"""Plans from a config alone, in the forms that published models have."""

import json

import pytest
from transformers import CONFIG_MAPPING

from anvil_mlx import AnvilError, fit

from .support.tiny_models import ARCHITECTURES

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "rms_norm_eps": 1e-6}
SIZES |= {"max_position_embeddings": 4096, "rope_theta": 10000.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
LFM2 = {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "block_dim": 256}
LFM2 |= {"block_ff_dim": 512, "block_multiple_of": 64, "block_ffn_dim_multiplier": 1.0}
LFM2 |= {"block_auto_adjust_ff_dim": False, "full_attn_idxs": [1]}
WRAPPED = {
    "qwen2_5_vl": {"model_type": "qwen2"},
    "qwen3_vl": {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text"} | EXPERTS,
    "pixtral": {"model_type": "mistral"},
    "mistral3": {"model_type": "mistral"},
    "lfm2-vl": {"model_type": "lfm2"} | LFM2,
    "kimi_k25": {"model_type": "kimi_k2"} | ARCHITECTURES["deepseek_v3"],
    "kimi_vl": ARCHITECTURES["deepseek_v3"],
}


@pytest.fixture
def plan(tmp_path):
    def of(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return fit(tmp_path, memory="1TB", kernels="reference", **options)

    return of


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_multimodal_model_is_planned_as_its_language_model(plan, wrapper):
    config = {"model_type": wrapper, "text_config": SIZES | WRAPPED[wrapper]}
    report = plan(config | {"tie_word_embeddings": False})
    assert report.ctx == 4096 and 2e6 < report.weights_bytes < 4e6


@pytest.mark.parametrize("wrapper", ["gemma4", "llama4", "mistral3", "qwen2_vl", "qwen3_vl"])
def test_a_config_as_transformers_writes_it(plan, wrapper):
    config = CONFIG_MAPPING[wrapper]()
    assert (
        plan(json.loads(config.to_json_string())).ctx == config.text_config.max_position_embeddings
    )


def test_sizes_that_are_left_out_are_transformers_defaults(plan):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    text |= {"num_hidden_layers": 34, "sliding_window": 1024}
    gemma = plan({"model_type": "gemma3", "text_config": text})
    assert gemma.ctx == 131072
    assert gemma.weights_bytes == pytest.approx(2 * 3.88e9, 0.005)  # the output layer is tied
    assert any("head_dim" in note for note in gemma.notes)
    llava = plan(
        {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
    )
    assert llava.weights_bytes == pytest.approx(2 * 6.74e9, 0.005)


def test_gpt_oss_keeps_its_experts_in_four_bits(plan):
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    stored = {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    config |= {"hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    assert plan(config | {"quantization_config": stored}).weights_bytes == pytest.approx(
        13.76e9, 0.005
    )


PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


@pytest.mark.parametrize(
    ("stored", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.25, 4.25),
        ({"quant_method": "gptq", "group_size": 64, "modules_to_not_convert": ["mlp"]}, 4.5, 16),
        (PACKED | {"ignore": ["re:.*self_attn.*"]}, 16, 5),
        (
            PACKED | {"config_groups": {"a": {"weights": {"num_bits": 8, "group_size": 64}}}},
            8.5,
            8.5,
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*mlp*"]}, 4.5, 16),
        ({"quant_method": "mxfp8"}, 8.25, 8.25),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 16, 16),
    ],
)
def test_other_tools_quantizations(plan, stored, attention_bits, mlp_bits):
    config = SIZES | {"model_type": "llama", "quantization_config": stored}
    layer = 256 * 768 * attention_bits / 8 + 3 * 256 * 512 * mlp_bits / 8
    assert plan(config).weights_bytes == 2 * layer + 2 * (1024 * 256 + 5 * 256)


@pytest.mark.parametrize(
    "change",
    [
        {"quantization": 4},
        {"quantization": {"bits": 4}},
        {"quantization_config": {"quant_method": "mxfp4", "ignore": ["re:("]}},
        {"quantization_config": {"quant_method": "mxfp4", "ignore": [1]}},
        {"text_config": {"quantization_config": "awq"}},
        {"max_position_embeddings": [1]},
    ],
)
def test_a_config_that_makes_no_sense_is_refused(plan, change):
    with pytest.raises(AnvilError):
        plan(SIZES | {"model_type": "llama"} | change)
