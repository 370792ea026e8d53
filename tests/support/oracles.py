"""Answers that share no attention code with the kernels."""

import mlx.core as mx
import numpy as np

from anvil_mlx.kernels.interface import LayerSpec
from anvil_mlx.turboquant import pages
from anvil_mlx.turboquant.layout import PageFormat
from anvil_mlx.turboquant.shaping import Shaping


def relative_error(got, expected):
    got, expected = (_float64(x) for x in (got, expected))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def _float64(x):
    return np.array(x.astype(mx.float32) if isinstance(x, mx.array) else x, np.float64)


def random_spec(type_k, type_v, dim, heads=2, qjl=False, skip_budget=0.0, xp=np):
    balance = np.random.default_rng(dim).uniform(0.6, 1.6, (heads, dim)).astype(np.float32)
    page_format = PageFormat(type_k, type_v, dim, qjl)
    return LayerSpec(page_format, heads, xp.array(balance), skip_budget, balance[:, ::-1] ** 3)


def random_rows(heads, tokens, dim, seed=0, centre=0.0):
    """Values that float16 and bfloat16 both hold exactly."""
    rows = np.random.default_rng(seed).normal(centre, 1, (heads, tokens, dim))
    return (rows.astype(np.float16).view(np.uint16) & 0xFFF8).view(np.float16).astype(np.float32)


def dequantized_pages(cache):
    """All that a cache's page buffers hold, as keys and values (heads, tokens, dim)."""
    spec, buffers = cache.spec, cache.buffers
    keys = pages.dequantize(
        spec.format.keys, np.array(buffers.key_pages), Shaping(*map(np.array, spec.shaping))
    )
    return keys, pages.dequantize(spec.format.values, np.array(buffers.value_pages))


def attention(queries, exact, packed, start, scale, sinks=None, packed_end=None):
    """float64 attention for queries (heads, rows, dim), the first of which is at `start`.

    `exact` and `packed` are (keys, values). The query at p reads tokens 4 to (p - 31) // 64 * 64,
    or to `packed_end`, from `packed`.
    """
    queries = _float64(queries)
    heads, rows, dim = queries.shape
    out = np.empty(queries.shape)
    for row in range(rows):
        position = start + row
        end = max(position - 31, 0) // 64 * 64 if packed_end is None else packed_end
        keys, values = (_float64(side[:, : position + 1]) for side in exact)
        keys[:, 4:end], values[:, 4:end] = (side[:, 4:end] for side in packed)
        scores = queries[:, row].reshape(len(keys), -1, dim) @ keys.swapaxes(1, 2) * scale
        top = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - top)
        total = weights.sum(axis=-1, keepdims=True)
        if sinks is not None:
            total += np.exp(_float64(sinks).reshape(top.shape) - top)
        out[:, row] = (weights / total @ values).reshape(heads, dim)
    return out


def log_softmax(logits):
    logits = _float64(logits)
    logits = logits - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def kl_divergence(exact_logits, logits):
    p, q = log_softmax(exact_logits), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


def feed(model, tokens, cache, steps):
    """Logits (tokens, vocabulary), feeding `steps[0]` tokens, `steps[1]`..., then the last on."""
    logits, at, steps = [], 0, list(steps)
    while at < len(tokens):
        size = steps.pop(0) if len(steps) > 1 else steps[0]
        logits.append(_float64(model(mx.array([tokens[at : at + size]]), cache=cache)[0]))
        at += size
    return np.concatenate(logits)
