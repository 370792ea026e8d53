"""All that is not the model: each job at its usual size and at ten times that.

Requests go through the real server, chat layer and scheduler, to a model that costs nothing.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np

from anvil_mlx.decoding.sampling import Sampler
from anvil_mlx.kv_cache.paged import PagedCache
from anvil_mlx.kv_cache.sequence import SequenceCache
from anvil_mlx.native.prefix_cache.disk import DiskPrefixes
from anvil_mlx.native.prefix_cache.memory import Prefix
from anvil_mlx.options import Sampling
from anvil_mlx.store import catalog
from anvil_mlx.store.chats import Chat
from anvil_mlx.tools.evaluation import default_text
from tests.support.command import ANVIL
from tests.support.oracles import random_spec
from tests.support.scripted import scripted_engine
from tests.support.server import serving

TEXT = default_text()
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": TEXT[:300]}},
}


def seconds(work, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def text_of(characters):
    return (TEXT * (characters // len(TEXT) + 1))[:characters]


def turns(count):
    roles = "user", "assistant"
    return [
        {"role": roles[i % 2], "content": f"{i} {TEXT[i:][:200]}"} for i in range(2 * count + 1)
    ]


def tools(count):
    functions = ({"name": f"tool{i}", "parameters": PARAMETERS} for i in range(count))
    return [{"type": "function", "function": function} for function in functions]


class Requests:
    def __init__(self, folder):
        self.engine = scripted_engine(
            folder, self._next_token, ctx=2**22, memory=2**50, disk_cache=0
        )
        self.engine.model.runner.chunk = 512
        self.engine.model.runner.no_tokens = lambda: array("i")  # a snapshot copies it at once
        self._reply = iter(())

    def _next_token(self, tokens):
        return next(self._reply, self.engine.model.tokenizer.eos_token_id)

    def _timed(self, reply="", **fields):
        self._reply = iter(self.engine.tokenize(reply))
        fields = {"model": "any", "messages": turns(0), "temperature": 0} | fields
        started = time.perf_counter()
        frames = self.clients.frames("/v1/chat/completions", **fields)
        assert frames[-1]["choices"][0]["finish_reason"] in ("stop", "tool_calls"), frames[-1]
        return time.perf_counter() - started

    def prompt(self, size, *later):
        first = {"role": "user", "content": f"{size} {text_of(size)}"}
        return self._timed(messages=[first, *later])

    def follow_up(self, size):
        return self.prompt(size, *turns(1)[1:])

    def chat(self, count):
        return self._timed(messages=[{"role": "system", "content": str(count)}, *turns(count)])

    def declared_tools(self, count):
        return self._timed(tools=tools(count))

    def reply_with_stops(self, characters):
        return self._timed(text_of(characters), stop=[f"the object {i}#" for i in range(16)])

    def tool_call(self, characters):
        call = json.dumps({"name": "tool0", "arguments": {"path": text_of(characters)}})
        return self._timed(f"<tool_call>{call}</tool_call>", tools=tools(1))


def sampling(vocabulary):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 0.5}
    sampler = Sampler(Sampling(temp=0.8, top_p=0.95, **penalties), range(64))
    logits = np.random.default_rng(0).normal(0, 3, vocabulary).astype(np.float32)
    return seconds(lambda: sampler(logits), 50)


def prefix_look_up(entries):
    """Among prompts on disk that share their first 2,000 tokens, once the folder has been read."""
    spec = random_spec("turbo2", "turbo2", 16, heads=1)

    def new_cache():
        return SequenceCache([PagedCache(spec, np.float16)])

    disk = DiskPrefixes(str(entries), "any", 2**40, new_cache)
    prompts = np.random.default_rng(0).integers(0, 999, (entries, 2400), np.int32)
    prompts[:, :2000], prompts[:, 2000] = prompts[0, :2000], np.arange(entries)
    for tokens in prompts:
        disk.save(prefix := Prefix(new_cache(), tokens), last_chance=True)
        disk.end_write(prefix, wait=True)
    longer = np.append(prompts[-1], 1).astype(np.int32)
    assert (disk.find(longer, 0).load().tokens == prompts[-1]).all()
    return seconds(lambda: disk.find(longer, 0).load(), 5)


def command(*arguments, expected=0):
    def run():
        result = subprocess.run([*ANVIL, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
        assert result.returncode == expected, result.stderr

    return min(seconds(run) for _ in range(3))


def refused_file(model, size):
    (file := Path(os.environ["ANVIL_HOME"], "long.txt")).write_text(text_of(size))
    return command("run", model, "-f", file, "-p", "Summarise.", expected=1)


def listed_chats(count):
    for _ in range(count - len(list(Path(os.environ["ANVIL_HOME"]).glob("chats/*")))):
        Chat("any", messages=turns(20)).save()
    return command("chats")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANVIL_HOME"] = folder
        once = command("run", model, "-p", "Hello", "--max-tokens", "1")
        print(f"--help: {command('--help'):.2f} s. A one-token answer: {once:.2f} s.\n")
        requests = Requests(Path(catalog.resolve(model).path))
        jobs = [
            ("A chat, in turns", 500, requests.chat),
            ("Tools declared", 100, requests.declared_tools),
            ("A reply with 16 stop strings, in characters", 20_000, requests.reply_with_stops),
            ("A tool call, in characters", 20_000, requests.tool_call),
            ("A prompt, in characters", 10**6, requests.prompt),
            ("The next turn after it", 10**6, requests.follow_up),
            ("A token with top-p and penalties, by vocabulary", 250_000, sampling),
            ("A prefix look-up on disk, in entries", 1000, prefix_look_up),
            (
                "`anvil run -f` refusing a file, in characters",
                10**6,
                lambda n: refused_file(model, n),
            ),
            ("`anvil chats`, in saved chats", 100, listed_chats),
        ]
        print("| job | size | ms | ms at 10× | growth |")
        with serving(requests.engine) as requests.clients:
            requests.chat(1)
            for name, size, job in jobs:
                usual, large = job(size), job(10 * size)
                cells = f"{usual * 1e3:,.1f} | {large * 1e3:,.1f} | {large / usual:.1f}×"
                print(f"| {name} | {size:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
