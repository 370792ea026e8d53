"""Writes a Llama-architecture model as GGUF, so that llama.cpp is timed on the same weights."""

from pathlib import Path

import gguf
import numpy as np

from ...store.files import ModelFiles

# The nearest to each of Anvil's weight formats; Q4_0 is llama.cpp's fastest at 4 bits.
WEIGHT_TYPES = {
    None: gguf.GGMLQuantizationType.BF16,
    "q8": gguf.GGMLQuantizationType.Q8_0,
    "q4": gguf.GGMLQuantizationType.Q4_0,
}


def can_export(folder: ModelFiles) -> bool:
    config = folder.config
    plain = not any(config.get(key) for key in ("quantization", "rope_scaling", "rope_parameters"))
    return config["model_type"] == "llama" and plain


def export(folder: ModelFiles, weights: str | None, target: Path) -> Path:
    """The file has no tokenizer: it is fed ids."""
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    write_model(writer, folder, WEIGHT_TYPES[weights])
    return target


def write_model(
    writer: gguf.GGUFWriter, folder: ModelFiles, matrix_type: gguf.GGMLQuantizationType
) -> None:
    import mlx.core as mx  # NumPy cannot read bfloat16

    config = folder.config
    heads = {"q_proj": config["num_attention_heads"]}
    heads["k_proj"] = config.get("num_key_value_heads") or heads["q_proj"]
    dim = config.get("head_dim") or config["hidden_size"] // heads["q_proj"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_key_length(dim)
    writer.add_value_length(dim)
    writer.add_rope_dimension_count(dim)
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in folder.weight_files:
        with file.open("rb") as stream:  # MLX takes no path that is not UTF-8
            tensors = mx.load(stream, format="safetensors")
            mx.eval(tensors)
        assert isinstance(tensors, dict)
        for name in list(tensors):
            tensor = np.array(tensors.pop(name).astype(mx.float32))
            if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE pairs neighbours
                tensor = tensor.reshape(count, 2, dim // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
            kind = matrix_type if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(gguf_name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
