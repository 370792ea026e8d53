"""What each cache loses: KL divergence from the same engine's f16 cache, beside llama.cpp's.

python -m benchmarks.quality PROSE_FILE [--model ...]
"""

import argparse
import difflib
import inspect
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from anvil_mlx import load
from anvil_mlx.cache_types import PRESETS
from anvil_mlx.kv_cache.settings import CacheSettings
from anvil_mlx.native.runners.base import all_logits
from anvil_mlx.tools.bench import gguf_export

TOKENS = 2048  # the second half is scored
SETTINGS = {
    "f16": CacheSettings(*PRESETS["off"]),
    "recommended": CacheSettings(*PRESETS["recommended"]),
    "max": CacheSettings(*PRESETS["max"]),
    "turbo3/turbo3": CacheSettings("turbo3", "turbo3"),
    "with QJL": CacheSettings("turbo3", "turbo3", qjl=True),
}


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def losses(logits, tokens):
    """For each but the first: its KL divergence from that one, and its rise in perplexity."""
    scored, following = slice(TOKENS // 2, -1), tokens[TOKENS // 2 + 1 :]
    exact, *others = (log_softmax(rows[scored]) for rows in logits)
    gaps = [exact - other for other in others]
    divergences = [float((np.exp(exact) * gap).sum(axis=1).mean()) for gap in gaps]
    return divergences, [np.expm1(gap[np.arange(len(gap)), following].mean()) for gap in gaps]


def llama_logits(gguf, cache_type, tokens):
    kind = getattr(llama_cpp, f"GGML_TYPE_{cache_type}")
    options = {"flash_attn": True, "logits_all": True, "verbose": False, "n_threads_batch": 2}
    llama = llama_cpp.Llama(str(gguf), n_ctx=TOKENS, type_k=kind, type_v=kind, **options)
    llama.eval(tokens)
    return llama.scores[:TOKENS]


def passages(tokenizer, prose_file, count):
    """For each kind of text, `count` passages that share nothing."""
    prose = tokenizer.encode(prose_file.read_text("utf-8")[:200000])
    code = tokenizer.encode(inspect.getsource(difflib))[6000:]

    def recall(seed):
        starts = np.random.default_rng(seed).integers(0, len(prose) - 16, TOKENS // 32)
        return [token for start in starts for token in prose[start : start + 16]] * 2

    return {
        "prose": np.reshape(prose[: count * TOKENS], (count, TOKENS)).tolist(),
        "code": np.reshape(code[: count * TOKENS], (count, TOKENS)).tolist(),
        "recall": list(map(recall, range(count))),
    }


def measure(runner, gguf, tokens):
    """The divergence of each of our settings, then of q4_0; then the first one's perplexity."""
    caches = map(runner.new_cache, SETTINGS.values())
    logits = (np.concatenate(list(all_logits(runner, tokens, c, runner.chunk))) for c in caches)
    ours, rises = losses(logits, tokens)
    theirs, _ = losses((llama_logits(gguf, kind, tokens) for kind in ("F16", "Q4_0")), tokens)
    return [*ours, *theirs, rises[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=3, choices=range(1, 7))
    args = parser.parse_args()

    model, tokenizer = load(args.model, preset="recommended")
    print("| text |", " | ".join([*list(SETTINGS)[1:], "q4_0", "ratio", "perplexity"]), "|")
    with tempfile.TemporaryDirectory() as folder:
        gguf = gguf_export.export(model.loaded.files, None, Path(folder) / "model.gguf")
        for name, texts in passages(tokenizer, args.prose, args.passages).items():
            *means, rise = np.mean([measure(model.loaded.runner, gguf, t) for t in texts], axis=0)
            cells = " | ".join(f"{value:.4f}" for value in means)
            print(f"| {name} | {cells} | {means[-1] / means[0]:.1f}× | {rise:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
