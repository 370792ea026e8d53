"""The server on a real model: batching, the prefix cache, and what HTTP and a schema cost."""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np

from anvil_mlx import load, stream_generate
from anvil_mlx.tools.bench import gguf_export
from anvil_mlx.tools.evaluation import default_text
from tests.support.server import anvil_serve

TOKENS = 400


def timed_stream(server, path="/v1/completions", **fields):
    """(when it was sent, when its first text came, when it ended, its usage)"""
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    sent, first = time.perf_counter(), None
    with server.http.stream("POST", path, json=fields) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {") and '"role"' not in line and '"delta":{}' not in line:
                first, last = first or time.perf_counter(), line
    return sent, first, time.perf_counter(), json.loads(last.removeprefix("data: "))["usage"]


def total_speed(server, prompts, end_token):
    """Tokens a second over all the streams. A first request caches each prompt."""

    def ask(prompt, count=TOKENS):
        return timed_stream(server, prompt=prompt, max_tokens=count, logit_bias={end_token: -100})

    for prompt in prompts:
        ask(prompt, 1)
    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(ask, prompts))
    return len(prompts) * (TOKENS - 1) / (max(r[2] for r in runs) - min(r[1] for r in runs))


def llama_cpp_speed(gguf, prompts, threads, flash, unified, steps=64):
    """Its batched decoding alone, with no server or sampler in the way."""
    model = llama_cpp.Llama(str(gguf), n_ctx=32, verbose=False)
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max, params.kv_unified, params.flash_attn_type = len(prompts), unified, int(flash)
    params.n_ctx = len(prompts) * (len(prompts[0]) + 256)
    params.n_threads = params.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model.model, params)
    batch = llama_cpp.llama_batch_init(len(prompts[0]), 0, 1)

    def decode(rows, logits):
        batch.n_tokens = len(rows)
        for i, (sequence, position, token) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        assert llama_cpp.llama_decode(context, batch) == 0

    for sequence, prompt in enumerate(prompts):
        decode([(sequence, *item) for item in enumerate(prompt)], logits=False)
    started = time.perf_counter()
    for step in range(steps):
        decode([(i, len(p) + step, p[step]) for i, p in enumerate(prompts)], logits=True)
    seconds = time.perf_counter() - started
    llama_cpp.llama_free(context)
    return len(prompts) * steps / seconds


def api_speed(model, tokenizer, prompt):
    return list(stream_generate(model, tokenizer, prompt, TOKENS))[-1].generation_tps


def chat_speed(server, messages, **fields):
    _, first, end, usage = timed_stream(server, "/v1/chat/completions", messages=messages, **fields)
    return (usage["completion_tokens"] - 1) / (end - first)


def first_token_seconds(server, messages):
    sent, first, _, _ = timed_stream(
        server, "/v1/chat/completions", messages=messages, max_tokens=8
    )
    return first - sent


def report(what, ours, theirs, unit="tok/s", ratio=None):
    print(
        f"| {what} | {ours:.4g} against {theirs:.4g} {unit} | {ratio or ours / theirs:.2f}× |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    options = {"weights": "q8", "threads": args.threads, "draft": "off", "preset": "recommended"}
    flags = [
        args.model,
        *(word for name, value in options.items() for word in (f"--{name}", value)),
    ]

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANVIL_HOME"], log = folder, Path(folder, "log")
        model, tokenizer = load(args.model, **options)
        end, tokenizer.eos_token_ids = str(tokenizer.eos_token_id), ()
        text = tokenizer.encode(default_text())
        short, long = ([text[2500 * i :][:length] for i in range(4)] for length in (64, 2048))
        document = [{"role": "user", "content": tokenizer.decode(text[500:6500]) + "\nSummarise."}]
        follow_up = [
            *document,
            {"role": "assistant", "content": "It is."},
            {"role": "user", "content": "More?"},
        ]
        story = [{"role": "user", "content": "List many animals."}]
        animals = {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 999}
        wanted = {"type": "json_schema", "json_schema": {"schema": animals}}

        print("| what | measured | ratio |\n|---|---|---|")
        with anvil_serve(log, *flags) as (_, server):
            rounds = [
                (
                    total_speed(server, short, end),
                    total_speed(server, short[:1], end),
                    api_speed(model, tokenizer, short[0]),
                    chat_speed(server, story, max_tokens=TOKENS, response_format=wanted),
                    chat_speed(server, story, max_tokens=TOKENS, logit_bias={end: -100}),
                )
                for _ in range(9)
            ]
            four, one, api, constrained, free = np.median(rounds, axis=0)
            report("four streams against one, short context", four, one)
            report("one stream over HTTP against the Python API", one, api)
            report("a schema against a free answer", constrained, free)

            ours = median(total_speed(server, long, end) for _ in range(3))
            gguf = gguf_export.export(model.loaded.files, "q8", Path(folder, "model.gguf"))
            settings = [(flash, unified) for flash in (False, True) for unified in (False, True)]
            theirs = max(llama_cpp_speed(gguf, long, args.threads, *s) for s in settings)
            report("four streams at 2,048 tokens against llama.cpp's best", ours, theirs)

            first, second = (
                first_token_seconds(server, document),
                first_token_seconds(server, follow_up),
            )
            report("first token of turn two against turn one", second, first, "s", first / second)
        with anvil_serve(log, *flags) as (_, server):
            restarted = first_token_seconds(server, follow_up)
            report("the same after a restart", restarted, first, "s", first / restarted)


if __name__ == "__main__":
    main()
