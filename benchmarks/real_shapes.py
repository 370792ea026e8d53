"""Writes a GGUF with a real model's layer shapes, but few layers and random weights, for timing.

python -m benchmarks.real_shapes NAME OUT.gguf [--type Q4_0]
"""

import argparse
import ctypes
import json
import math
import re
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from llama_cpp import llama_cpp

from anvil_mlx.store import catalog

TOKENIZER, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
FILE_TYPES = {"Q4_0": Type.Q4_0, "Q4_K_M": Type.Q4_K, "Q5_K_M": Type.Q5_K, "Q8_0": Type.Q8_0}
# For rows that are no whole number of a K-quant's blocks.
_NARROW_TYPES = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_RUN, _POOL_RUNS = 256, 8192  # a matrix is made of runs of weights, drawn from a pool
# What a layer adds is small beside the token's embedding, so routing differs from token to token.
_BRANCH = 0.3

rng = np.random.default_rng(0)


class Matrix(NamedTuple):
    shape: tuple[int, ...]  # [experts,] rows, columns
    gain: float = 1.0  # the size of its outputs, for inputs of size 1
    type: Type | None = None  # None for the one that the file's type gives it


class Model(NamedTuple):
    architecture: str
    settings: dict
    tensors: dict  # those outside the layers: a Matrix, or an array of floats
    layers: list[dict]
    usual_type: str = "Q4_0"


def qwen_fifth():
    """8 of Qwen3.6-35B-A3B's 40 layers."""
    hidden, experts, width = 2048, 256, 512
    heads, kv_heads, dim = 16, 2, 256
    key_heads, value_heads, state = 16, 32, 128
    inner, convolved = value_heads * state, (2 * key_heads + value_heads) * state
    recurrent = [True, True, True, False] * 2
    delta_net = {
        "attn_qkv": Matrix((convolved, hidden)),
        "attn_gate": Matrix((inner, hidden)),
        "ssm_alpha": Matrix((value_heads, hidden)),
        "ssm_beta": Matrix((value_heads, hidden)),
        "ssm_conv1d": Matrix((convolved, 4), type=Type.F32),
        "ssm_a": -np.geomspace(0.01, 4, value_heads),
        "ssm_dt.bias": noise(value_heads) - 1,
        "ssm_norm": norm(state),
        "ssm_out": Matrix((hidden, inner), _BRANCH),
    }
    full = attention(hidden, heads, kv_heads, dim) | {
        "attn_q": Matrix((2 * heads * dim, hidden)),  # with the output's gate
        "attn_q_norm": norm(dim),
        "attn_k_norm": norm(dim),
    }
    rest = norms(hidden, "attn_norm", "post_attention_norm") | {
        "ffn_gate_inp": Matrix((experts, hidden), type=Type.F32),
        "ffn_gate_inp_shexp": Matrix((1, hidden), type=Type.F32),
        **mlp(hidden, width, "_exps", experts),
        **mlp(hidden, width, "_shexp"),
    }
    settings = sizes(hidden, heads, kv_heads, dim, 262144, 1e7) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": width,
        "expert_shared_feed_forward_length": width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": state,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": inner,
        "full_attention_interval": 4,
    }
    layers = [(delta_net if own else full) | rest for own in recurrent]
    return Model("qwen35moe", settings, untied(hidden), layers)


def smollm3():
    """8 of SmolLM3-3B's 36 layers."""
    hidden, width, heads = 2048, 11008, (16, 4, 128)
    layer = norms(hidden, "attn_norm", "ffn_norm") | attention(hidden, *heads) | mlp(hidden, width)
    settings = sizes(hidden, *heads, 65536, 5e6) | {"feed_forward_length": width}
    return Model("smollm3", settings, tied(hidden), [layer] * 8)


def gemma4(hidden, width, heads, kv_heads, sliding, window, context):
    """What the Gemma 4 models have in common. `kv_heads` has an entry for each layer."""
    layers = []
    for slides, own_heads in zip(sliding, kv_heads, strict=True):
        dim = 256 if slides else 512
        layers.append(
            attention(hidden, heads, own_heads, dim)
            | {"attn_q_norm": norm(dim), "attn_k_norm": norm(dim) / dim**0.5}  # scores are unscaled
            | mlp(hidden, width)
            | norms(hidden, "attn_norm", "ffn_norm")
            | norms(hidden, "post_attention_norm", "post_ffw_norm", gain=_BRANCH)
            | {"layer_output_scale": np.ones(1)}
        )
    settings = sizes(hidden, heads, kv_heads[0], 512, context, 1e6) | {
        "feed_forward_length": width,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }
    rope = {"rope_freqs": np.where(np.arange(256) < 64, 1, 1e30)}  # a quarter of a head turns
    return Model("gemma4", settings, tied(hidden) | rope, layers)


def gemma4_e4b():
    """8 of its 42 layers. The last 3 read earlier layers' caches, as 18 of the 42 do."""
    hidden, per_layer, shared = 2560, 256, 3
    sliding = [True] * 4 + [False] + [True] * 2 + [False]
    model = gemma4(hidden, 10240, 8, [2] * 8, sliding, 512, 131072)
    model.settings["attention.shared_kv_layers"] = shared
    model.settings["embedding_length_per_layer_input"] = per_layer
    model.tensors.update(
        per_layer_token_embd=Matrix((VOCABULARY, 8 * per_layer)),
        per_layer_model_proj=Matrix((8 * per_layer, hidden), type=Type.BF16),
        per_layer_proj_norm=norm(per_layer),
    )
    for layer in model.layers:
        layer.update(
            inp_gate=Matrix((per_layer, hidden)),
            proj=Matrix((hidden, per_layer)),
            post_norm=norm(hidden) * _BRANCH,
        )
    for layer in model.layers[-shared:]:
        del layer["attn_k"], layer["attn_v"], layer["attn_k_norm"]
    return model


def gemma4_26b():
    """6 of Gemma 4 26B-A4B's 30 layers."""
    hidden, experts, width, kv_heads = 2816, 128, 704, [8] * 5 + [2]
    model = gemma4(hidden, 2112, 16, kv_heads, [True] * 5 + [False], 1024, 262144)
    model.settings["attention.head_count_kv"] = kv_heads
    model.settings.update(
        expert_count=experts, expert_used_count=8, expert_feed_forward_length=width
    )
    for layer in model.layers:
        layer |= norms(hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2") | {
            "ffn_gate_inp": Matrix((experts, hidden), type=Type.F32),
            "ffn_gate_inp.scale": norm(hidden) * hidden**0.5,
            "ffn_gate_up_exps": Matrix((experts, 2 * width, hidden)),
            "ffn_down_exps": Matrix((experts, hidden, width)),
            "ffn_down_exps.scale": norm(experts),
        }
    del model.layers[-1]["attn_v"]  # a full layer's values are its keys
    return model


def gpt_oss():
    """6 of gpt-oss-20b's 24 layers. Its experts are MXFP4 in a file of any type."""
    hidden, experts, heads = 2880, 32, (64, 8, 64)
    matrices = attention(hidden, *heads) | {
        name: matrix._replace(type=Type.MXFP4)
        for name, matrix in mlp(hidden, hidden, "_exps", experts).items()
    }
    matrices["ffn_gate_inp"] = Matrix((experts, hidden), type=Type.F32)
    layer = matrices | {f"{name}.bias": noise(m.shape[:-1]) / 5 for name, m in matrices.items()}
    layer |= norms(hidden, "attn_norm", "post_attention_norm") | {"attn_sinks": norm(heads[0])}
    settings = sizes(hidden, *heads, 131072, 150000.0) | {
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": hidden,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    return Model("gpt-oss", settings, untied(hidden), [layer] * 6, "Q8_0")


MODELS = {
    "qwen-fifth": qwen_fifth,
    "smollm3": smollm3,
    "gemma4-e4b": gemma4_e4b,
    "gemma4-26b": gemma4_26b,
    "gpt-oss": gpt_oss,
}


def sizes(hidden, heads, kv_heads, dim, context, rope_base):
    return {
        "context_length": context,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": dim,
        "rope.freq_base": rope_base,
    }


def noise(shape):
    return rng.normal(0, 0.1, shape)


def norm(size):
    return 1 + noise(size)


def norms(size, *names, gain=1.0):
    return {name: gain * norm(size) for name in names}


def attention(hidden, heads, kv_heads, dim):
    return {
        "attn_q": Matrix((heads * dim, hidden)),
        "attn_k": Matrix((kv_heads * dim, hidden)),
        "attn_v": Matrix((kv_heads * dim, hidden)),
        "attn_output": Matrix((hidden, heads * dim), _BRANCH),
    }


def mlp(hidden, width, suffix="", *experts):
    return {
        f"ffn_gate{suffix}": Matrix((*experts, width, hidden)),
        f"ffn_up{suffix}": Matrix((*experts, width, hidden)),
        f"ffn_down{suffix}": Matrix((*experts, hidden, width), _BRANCH),
    }


def untied(hidden):
    return {
        "token_embd": Matrix((VOCABULARY, hidden), hidden**0.5),
        "output_norm": norm(hidden),
        "output": Matrix((VOCABULARY, hidden), 3.0),
    }


def tied(hidden):
    """The norm has random signs, or each token would predict itself and use the same experts."""
    signs = rng.choice([-3.0, 3.0], hidden)
    return {"token_embd": Matrix((VOCABULARY, hidden)), "output_norm": signs * norm(hidden)}


def typed_tensors(model, file_type):
    """By their names in the file, each matrix in the type that llama-quantize would give it."""
    tensors = model.tensors | {
        f"blk.{index}.{name}": tensor
        for index, layer in enumerate(model.layers)
        for name, tensor in layer.items()
    }
    head = {"output"} if "output" in tensors else {"token_embd", "per_layer_token_embd"}
    finer = set() if file_type == "Q8_0" else head
    if file_type.endswith("_K_M"):
        values = [name for name in tensors if name.endswith(("attn_v", "attn_qkv"))]
        finer |= {name for index, name in enumerate(values) if more_bits(index, len(values))}
        downs = filter(None, map(partial(re.fullmatch, r"blk\.(\d+)\.ffn_down\w*"), tensors))
        finer |= {down[0] for down in downs if more_bits(int(down[1]), len(model.layers))}
    for name, tensor in tensors.items():
        if isinstance(tensor, Matrix) and tensor.type is None:
            kind = Type.Q6_K if name in finer else FILE_TYPES[file_type]
            whole = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
            tensor = tensor._replace(type=kind if whole else _NARROW_TYPES[kind])
        yield name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight", tensor


def more_bits(index, count):
    """The first and last eighths, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


@cache
def pool(kind, deviation):
    """(runs, bytes) of normal weights, from ggml's quantizer: gguf's own has no K-quants."""
    weights = deviation * rng.standard_normal((_POOL_RUNS, _RUN), np.float32)
    packed = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    shape = map(ctypes.c_int64, (0, *weights.shape))
    llama_cpp._lib.ggml_quantize_chunk(int(kind), weights.ctypes, packed.ctypes, *shape, None)
    return packed


def contents(tensor):
    if not isinstance(tensor, Matrix):
        return tensor.astype(np.float32)
    runs = rng.integers(_POOL_RUNS, size=math.prod(tensor.shape) // _RUN)
    return pool(tensor.type, tensor.gain / tensor.shape[-1] ** 0.5).take(runs, axis=0)


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    controls = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids := tokenizer["model"]["vocab"], key=ids.get)
    kinds = {False: gguf.TokenType.NORMAL, True: gguf.TokenType.CONTROL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in controls] for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def write(model, target, file_type):
    writer = gguf.GGUFWriter(target, model.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{file_type}"])
    adders = {int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in (model.settings | {"block_count": len(model.layers)}).items():
        adders[type(value)](f"{model.architecture}.{key}", value)
    add_tokenizer(writer, Path(catalog.resolve(f"hf:{TOKENIZER}", {}).path))
    tensors = dict(typed_tensors(model, file_type))
    for name, tensor in tensors.items():
        kind = tensor.type if isinstance(tensor, Matrix) else Type.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.float32, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(contents(tensor))
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=FILE_TYPES, help="Default: Q4_0, or Q8_0 for gpt-oss.")
    arguments = parser.parse_args()
    model = MODELS[arguments.name]()
    write(model, arguments.out, arguments.type or model.usual_type)


if __name__ == "__main__":
    main()
