"""Models with random weights and a byte tokenizer, written as mlx-lm would write them."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|end|>", "<|stop|>"]
IM_START, IM_END, END, STOP = range(256, 260)
VOCABULARY = 260
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
ARCHITECTURES = {
    "llama": {},
    "mistral": {},
    "qwen2": {"hidden_size": 128},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 32,
        "sliding_window_pattern": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32},
    "nanbeige": {"num_loops": 2},  # runs its layers twice, with a cache for each time
    "gemma2": {},  # soft-caps its scores by hand, so its cache cannot be paged
    "deepseek_v3": {  # MLA
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}
PAGED = ["llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "gemma4_text", "gpt_oss", "nanbeige"]
CACHE_FAMILIES = ["llama", "qwen3_5", "gemma4_text"]  # dense, recurrent, sliding


def write(folder, architecture, dtype="float32", quantization=None, seed=0, **changes):
    config = {"model_type": architecture} | _COMMON | ARCHITECTURES[architecture] | changes
    module = importlib.import_module(f"mlx_lm.models.{architecture.replace('mistral', 'llama')}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    model.load_weights([(name, _livelier(name, w)) for name, w in tree_flatten(model.parameters())])
    model.set_dtype(getattr(mx, dtype))
    if quantization:
        nn.quantize(model, **quantization)
        config["quantization"] = quantization
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    write_tokenizer(folder)
    return folder


def _livelier(name, weight):
    """Norms of one and biases of zero would hide a kernel that ignored them."""
    if weight.ndim == 1:
        return weight + 0.2 * mx.random.normal(weight.shape)
    return weight * 3 if "q_proj" in name or "lm_head" in name else weight


def write_tokenizer(folder):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({c: byte for byte, c in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": CHATML}))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(32, 127, count).tolist()


def edit_json(path, **changes):
    """A change to None removes the key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
