"""GGUF files of random weights, of any size, laid out as llama.cpp's converter lays them out.

Settings have llama.cpp's names. For real shapes, pass a real file's over the tiny ones:

    write(path, "qwen3moe", "Q4_0", {"embedding_length": 2048, ...}, vocab_size=151936)

`kind` is any type that the gguf package can make. For a K-quant, run llama-quantize on an F16 file.
"""

import math

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from anvil_mlx.store.gguf_model import BYTE, CONTROL, NORMAL, UNUSED, USER_DEFINED

_DENSE = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 500.0,
}
_MOE = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
_HYBRID = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
_HYBRID_MOE = _HYBRID | _MOE | {"expert_shared_feed_forward_length": 64}
_SECTIONS = {"rope.dimension_sections": [2, 1, 1, 0]}
_WINDOW = {"attention.sliding_window": 8}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
}
GEMMA4_MOE = _MOE | {"attention.head_count_kv": [2, 1, 2, 1]}  # whose full layers have no attn_v
GEMMA4_SMALL = {
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
    "feed_forward_length": [96, 96, 192, 192],
}
TINY = {
    "llama": {},
    "smollm3": {"block_count": 4},
    "qwen2": {"attention.key_length": 16, "attention.value_length": 16},
    "qwen3": {},
    "qwen3moe": _MOE,
    "qwen3next": _HYBRID_MOE,
    "qwen35": _HYBRID | _SECTIONS,
    "qwen35moe": _HYBRID_MOE | _SECTIONS,
    "gemma3": _WINDOW
    | {"block_count": 6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    "gemma4": {
        **_WINDOW,
        "block_count": 4,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "rope.freq_base_swa": 100.0,
        **dict.fromkeys(["attention.key_length", "attention.value_length"], 64),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], 32),
        "rope.dimension_count": 64,
        "rope.dimension_count_swa": 32,
    },
    "gpt-oss": _WINDOW | _MOE | YARN,
}
_PRE = {"smollm3": "smaug-bpe", "gpt-oss": "gpt-4o", "llama": "llama-bpe"}
_CONTROLS = {  # the end token is the first, and Gemma's start token the second
    "gemma3": "<eos> <bos> <start_of_turn> <end_of_turn>",
    "gemma4": "<eos> <bos> <|turn> <turn|> <|tool_response>",
    "gpt-oss": "<|return|> <|startoftext|> <|endoftext|> <|call|> <|start|> <|end|> <|message|>",
}
_DISTINCT_ROWS = 4093  # of a matrix. The rest repeat them, so that a large file is quick to make


def settings_of(architecture, changes=None):
    """A change to None removes a setting."""
    settings = _DENSE | TINY[architecture] | (changes or {})
    return {key: value for key, value in settings.items() if value is not None}


def vocabulary_of(architecture, size=0):
    """The `tokenizer.ggml` settings: bytes, a few words, control tokens, and padding to `size`."""
    controls = _CONTROLS.get(architecture, "<|im_end|> <|im_start|> <|endoftext|>").split()
    kinds = dict.fromkeys(controls, CONTROL)
    found = {"eos_token_id": 0, "bos_token_id": 1, "merges": ["t h", "th e"]}
    if architecture.startswith("gemma"):
        kinds |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
        kinds |= dict.fromkeys(["th", "the", *"▁\nabcdefghijklmnopqrstuvwxyz"], NORMAL)
        kinds |= {"  ": USER_DEFINED} if architecture == "gemma3" else {}
        found |= {"model": "llama" if architecture == "gemma3" else "gemma4"}
        found |= {"add_space_prefix": False}
    else:
        kinds |= dict.fromkeys([*sorted(ByteLevel.alphabet()), "th", "the"], NORMAL)
        found |= {"model": "gpt2", "pre": _PRE.get(architecture, "qwen2")}
    kinds |= {f"[PAD{index}]": UNUSED for index in range(len(kinds), size)}
    scores = [-float(index) for index in range(len(kinds))]
    return found | {"tokens": list(kinds), "token_type": list(kinds.values()), "scores": scores}


def shapes_of(architecture, settings, vocab_size):
    """Each tensor's shape, outermost first."""
    width, layers = settings["embedding_length"], settings["block_count"]
    shapes = {"token_embd.weight": (vocab_size, width), "output_norm.weight": (width,)}
    if not architecture.startswith(("gemma", "smollm3")):
        shapes["output.weight"] = vocab_size, width
    if architecture == "gemma4":
        shapes["rope_freqs.weight"] = (settings["attention.key_length"] // 2,)
    if each := settings.get("embedding_length_per_layer_input"):
        shapes["per_layer_token_embd.weight"] = vocab_size, layers * each
        shapes["per_layer_model_proj.weight"] = layers * each, width
        shapes["per_layer_proj_norm.weight"] = (each,)
    for index in range(layers):
        own = {
            key: value[index] if isinstance(value, list) and key not in _SECTIONS else value
            for key, value in settings.items()
        }
        linear = (index + 1) % own.get("full_attention_interval", 1)
        layer = (_delta_net if linear else _attention)(architecture, own)
        for name, shape in (layer | _rest_of_layer(architecture, own)).items():
            whole = name if "." in name or name == "ssm_a" else f"{name}.weight"
            shapes[f"blk.{index}.{whole}"] = shape
    return shapes


def _attention(architecture, s):
    slides = architecture == "gemma4" and s["attention.sliding_window_pattern"]
    width, dim = s["embedding_length"], s[f"attention.key_length{'_swa' if slides else ''}"]
    queries, keys = s["attention.head_count"] * dim, s["attention.head_count_kv"] * dim
    gated = 2 if "ssm.inner_size" in s else 1
    layer = {"attn_q": (gated * queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    if architecture == "gemma4" and "expert_count" in s and not slides:
        del layer["attn_v"]
    if architecture in ("qwen2", "gpt-oss"):
        layer |= {f"{name}.bias": shape[:1] for name, shape in layer.items()}
    if architecture == "gpt-oss":
        layer |= {"attn_output.bias": (width,), "attn_sinks": (s["attention.head_count"],)}
    if architecture.startswith(("qwen3", "gemma")):
        layer |= {"attn_q_norm": (dim,), "attn_k_norm": (dim,)}
    return layer | {"attn_output": (width, queries)}


def _delta_net(architecture, s):
    width, values, heads = s["embedding_length"], s["ssm.inner_size"], s["ssm.time_step_rank"]
    channels = 2 * s["ssm.group_count"] * s["ssm.state_size"] + values
    gates = {"ssm_alpha": (heads, width), "ssm_beta": (heads, width)}
    return ({"ssm_ba": (2 * heads, width)} if architecture == "qwen3next" else gates) | {
        "attn_qkv": (channels, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (channels, s["ssm.conv_kernel"]),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (s["ssm.state_size"],),
        "ssm_out": (width, values),
    }


def _rest_of_layer(architecture, s):
    width, experts, layer = s["embedding_length"], s.get("expert_count"), {}

    def mlp(suffix, inner, *lead):
        up = {f"ffn_{x}{suffix}": (*lead, inner, width) for x in ("gate", "up")}
        return up | {f"ffn_down{suffix}": (*lead, width, inner)}

    post = architecture == "gpt-oss" or "ssm.inner_size" in s
    vectors = ["attn_norm", "post_attention_norm" if post else "ffn_norm"]
    if architecture.startswith("gemma"):
        vectors += ["post_attention_norm", "post_ffw_norm"]
    if experts:
        layer |= mlp("_exps", s["expert_feed_forward_length"], experts)
        layer["ffn_gate_inp"] = experts, width
    if architecture == "gpt-oss":
        layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items()}
    if architecture == "gemma4" and experts:
        vectors += ["ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
        del layer["ffn_gate_exps"], layer["ffn_up_exps"]
        layer["ffn_gate_up_exps"] = experts, 2 * s["expert_feed_forward_length"], width
        layer["ffn_down_exps.scale"] = (experts,)
    if architecture == "gemma4":
        layer["layer_output_scale"] = (1,)
    if architecture == "gemma4" or not experts:
        layer |= mlp("", s["feed_forward_length"])
    if shared := s.get("expert_shared_feed_forward_length"):
        layer |= mlp("_shexp", shared) | {"ffn_gate_inp_shexp": (width,)}
    if each := s.get("embedding_length_per_layer_input"):
        layer |= {"inp_gate": (each, width), "proj": (width, each), "post_norm": (width,)}
    return layer | dict.fromkeys(vectors, (width,))


def _values(architecture, name, shape, random):
    if name == "rope_freqs.weight" and architecture == "gemma4":
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30)
    if name.endswith("ssm_a"):
        return -random.uniform(0.05, 2, shape)
    if architecture == "gemma4" and "attn_k_norm" in name:  # its scores have no other scale
        return random.uniform(0.5, 1.5, shape) / math.sqrt(shape[0])
    if any(word in name for word in ("norm", "scale", "sinks", "rope_freqs")):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, 1 / math.sqrt(shape[-1]), shape)


def write(
    path,
    architecture,
    kind="F32",
    settings=None,
    *,
    vocab_size=0,
    vocabulary=None,
    tensors=None,
    kinds=None,
    values=None,
    template=None,
):
    """Writes a tensor at a time.

    `settings`, `vocabulary` and `tensors` (shapes by name) change the usual ones, and None removes
    one. `kinds` gives the type of the tensors whose names hold a word: `{"exps.weight": "MXFP4"}`.
    `values` holds the tensors that are not to be random.
    """
    words = vocabulary_of(architecture, vocab_size) | (vocabulary or {})
    settings = settings_of(architecture, settings)
    shapes = shapes_of(architecture, settings, len(words["tokens"])) | (tensors or {})
    shapes = {name: shape for name, shape in shapes.items() if shape}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata | {"tokenizer.chat_template": template}).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    types = {}
    for name, shape in shapes.items():
        kept = len(shape) == 1 or any(word in name for word in (".bias", "gate_inp", "conv1d"))
        chosen = (own for word, own in (kinds or {}).items() if word in name)
        types[name] = own = gguf.GGMLQuantizationType[next(chosen, "F32" if kept else kind)]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, own)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        rows = math.prod(shape[:-1])
        drawn = (min(rows, _DISTINCT_ROWS), shape[-1]) if len(shape) > 1 else shape
        floats = (values or {}).get(name, _values(architecture, name, drawn, random))
        packed = gguf.quantize(np.float32(floats), types[name])
        writer.write_tensor_data(np.resize(packed, (rows, packed.shape[-1])))
    writer.close()
    return path
