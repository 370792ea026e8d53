"""Moves the weights of an mlx-lm decoder into the CPU kernels' order."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.rope_utils import DynamicNTKScalingRoPE

from ...cpu_kernels.decoder import DecoderWeights, LayerWeights
from ...cpu_kernels.pool import Pool
from ...cpu_kernels.weights import BLOCK, Encoding, Matrix, Stored, repack
from ...kernels.affine import pack_codes, unpack_codes
from ...turboquant.layout import supports_head_size
from ..mlx_lm_adapter.quantization import quantization

_ARCHITECTURES = {f"mlx_lm.models.{name}" for name in ("llama", "qwen2", "qwen3")}
_FLOAT_KINDS = {mx.float32: "f32", mx.float16: "f16", mx.bfloat16: "bf16"}


def why_unsupported(model: nn.Module) -> str | None:
    """What keeps the CPU kernels from running this model, if anything does."""
    if type(model).__module__ not in _ARCHITECTURES:
        return "they run Llama, Mistral, Qwen2 and Qwen3 decoders only"
    if any(getattr(layer, "use_sliding", False) for layer in model.layers):
        return "it has sliding-window layers"
    if getattr(model.args, "rope_traditional", False):
        return "its RoPE is interleaved"
    if isinstance(model.layers[0].self_attn.rope, DynamicNTKScalingRoPE):
        return "its RoPE changes with the length"
    heads, kv_heads, dim = _heads(model)
    sizes = model.args.hidden_size, model.args.intermediate_size, heads * dim
    if any(size % BLOCK for size in sizes) or not supports_head_size(dim) or heads % kv_heads:
        return f"its layer sizes are not multiples of {BLOCK}, or its head size of 16"
    for layer in model.layers:
        for fused in _fused_modules(layer):
            if any(_encoding(module) is None for module in fused):
                return "its weights are neither floats nor affine codes"
            if _shared_encoding(fused) is None:
                return "one layer mixes kinds of weights in projections that the kernels join"
    if None in map(_encoding, (model.model.embed_tokens, _lm_head(model))):
        return "its embeddings are neither floats nor affine codes"
    return None


def take_weights(model: nn.Module, pool: Pool, bits: int | None) -> DecoderWeights:
    """Empties `model` a matrix at a time, so that the weights are never in memory twice.

    Float weights are quantized to `bits`, if given.
    """
    heads, kv_heads, dim = _heads(model)

    def take(modules: list[nn.Module], interleave: bool = False) -> Matrix:
        encoding = _shared_encoding(modules)
        assert encoding is not None
        parts = [_stored(module, encoding) for module in modules]
        if bits and (scheme := quantization(modules[0], bits)):
            encoding = Encoding(f"q{bits}", scheme["group_size"])
        for module in modules:
            module.clear()
        with pool.lock:
            return repack(pool, parts, encoding, interleave)

    def take_layer(layer: nn.Module) -> LayerWeights:
        qkv, output, gate_up, down = _fused_modules(layer)
        attention = layer.self_attn
        return LayerWeights(
            attention_norm=_norm(layer.input_layernorm),
            qkv=take(qkv),
            head_norms=_norm(attention.q_norm, attention.k_norm) if "q_norm" in attention else None,
            output=take(output),
            mlp_norm=_norm(layer.post_attention_layernorm),
            gate_up=take(gate_up, interleave=True),
            down=take(down),
        )

    tied = _lm_head(model) is model.model.embed_tokens
    embedding = take([model.model.embed_tokens])
    head = embedding if tied else take([model.lm_head])
    mx.clear_cache()
    layers = [take_layer(layer) for layer in model.layers]
    mx.clear_cache()
    norm, vocabulary = _norm(model.model.norm), model.args.vocab_size
    return DecoderWeights(embedding, layers, norm, head, vocabulary, heads, kv_heads, dim)


def _heads(model: nn.Module) -> tuple[int, int, int]:
    attention = model.layers[0].self_attn
    dim = len(attention.q_proj.weight) // attention.n_heads
    return attention.n_heads, attention.n_kv_heads, dim


def _lm_head(model: nn.Module) -> nn.Module:
    return model.get("lm_head", model.model.embed_tokens)


def _fused_modules(layer: nn.Module) -> list[list[nn.Module]]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


def _encoding(module: nn.Module) -> Encoding | None:
    if type(module) in (nn.Linear, nn.Embedding):
        return Encoding(_FLOAT_KINDS[module.weight.dtype])
    quantized = type(module) in (nn.QuantizedLinear, nn.QuantizedEmbedding)
    if quantized and module.mode == "affine":
        return Encoding("q4" if module.bits <= 4 else "q8", min(module.group_size, 64))
    return None


def _shared_encoding(modules: list[nn.Module]) -> Encoding | None:
    """Codes lose nothing when they are widened, or when a group is split."""
    encodings = [encoding for module in modules if (encoding := _encoding(module))]
    if all(encoding.group for encoding in encodings):
        return Encoding(max(e.kind for e in encodings), min(e.group for e in encodings))
    return encodings[0] if len(set(encodings)) == 1 else None


def widening_bytes(model: nn.Module) -> int:
    """What the weights grow by, where their codes are of a width that the kernels lack."""
    groups = [fused for layer in model.layers for fused in _fused_modules(layer)]
    groups += [
        [module]
        for module in {id(m): m for m in (model.model.embed_tokens, _lm_head(model))}.values()
    ]
    return sum(
        module.weight.nbytes * (encoding.bits - module.bits) // module.bits
        for modules in groups
        if (encoding := _shared_encoding(modules)) and encoding.group
        for module in modules
    )


def _stored(module: nn.Module, encoding: Encoding) -> Stored:
    words = np.asarray(memoryview(module.weight).cast("B")).view(np.uint32)
    words = words.reshape(len(module.weight), -1)
    bias = _floats(module.bias) if "bias" in module else None
    if not encoding.group:
        return Stored(words, encoding, bias=bias)
    if module.bits != encoding.bits:
        words = pack_codes(unpack_codes(words, module.bits), encoding.bits)
    scales, biases = (
        np.array(array.astype(mx.float16)).repeat(module.group_size // encoding.group, axis=1)
        for array in (module.scales, module.biases)
    )
    return Stored(words, encoding, scales, biases, bias)


def _norm(*modules: nn.Module) -> np.ndarray:
    parts = [*(_floats(module.weight) for module in modules), np.array([modules[0].eps])]
    return np.concatenate(parts).astype(np.float32)


def _floats(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))
