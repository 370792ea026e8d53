"""Two real ranks on loopback, with the ring backend, against the same model on one."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import anvil_mlx
from anvil_mlx.errors import EngineError
from anvil_mlx.native.cluster import hostfile, ranks

from .support.command import ANVIL, refusal, report
from .support.oracles import feed, relative_error
from .support.server import anvil_serve, wait_until
from .support.tiny_models import random_tokens

LOOPBACK = {"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}
OPTIONS = {"preset": "recommended", "sparse_v": False}
EVEN_HYBRID = {"linear_num_key_heads": 2}


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "hosts.json").write_text(json.dumps([LOOPBACK] * 2))
    return tmp_path / "hosts.json"


def rank_processes(parent=None):
    """By rank."""
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess, KeyError):  # it has just ended, or is no rank
            found.append((process.environ()["MLX_RANK"], process))
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def ended(processes):
    return not any(p.is_running() and p.status() != "zombie" for p in processes)


def greedy(model, tokenizer, prompt):
    return [part.token for part in anvil_mlx.stream_generate(model, tokenizer, prompt, 12)]


@pytest.mark.parametrize(
    ("architecture", "changes", "options"),
    [
        ("llama", {}, {"split": "tensor"}),
        ("qwen2", {}, {"split": "pipeline"}),
        ("qwen2", {}, {"split": "tensor", "weights": "q8"}),
        ("qwen3_5_moe", EVEN_HYBRID, {"split": "tensor"}),
        ("qwen3_5", {}, {"split": "pipeline"}),
        ("gpt_oss", {}, {}),
    ],
)
def test_two_ranks_give_the_logits_and_tokens_of_one(tiny, hosts, architecture, changes, options):
    folder, tokens = tiny(architecture, **changes), random_tokens(420)
    one, tokenizer = anvil_mlx.load(
        folder, kernels="reference", **OPTIONS | options | {"split": None}
    )
    two, _ = anvil_mlx.load(folder, hostfile=hosts, **OPTIONS | options)
    caches = one.make_cache(), two.make_cache()
    expected, got = (
        feed(model, tokens, cache, [300, 111, 8, 1])
        for model, cache in zip((one, two), caches, strict=True)
    )
    assert relative_error(got[:300], expected[:300]) < 1e-3  # float16 rows may round otherwise
    assert relative_error(got[300:], expected[300:]) < 0.03  # and so may a few codes
    whole = sum(layer.nbytes for layer in caches[0])
    assert list(caches[1][0].bytes_by_rank) == [pytest.approx(whole / 2, rel=0.02)] * 2
    plan = anvil_mlx.fit(folder, nodes=2, ctx=420, **OPTIONS | options)
    assert plan.kv_bytes + plan.state_bytes == pytest.approx(whole / 2, rel=0.1)

    # Again, then longer, then from the middle: these restore, extend and branch a kept prefix.
    looping = tokens[:20] * 8
    for prompt in looping, looping, looping + tokens[:50], looping[:130] + tokens[50:60]:
        assert greedy(two, tokenizer, prompt) == greedy(one, tokenizer, prompt)
    started = rank_processes()
    two.engine.close()
    assert len(started) == 2
    wait_until(lambda: ended(started), 5)


def test_run_reports_the_ranks_and_reaches_another_host_by_ssh(tiny, hosts, tmp_path):
    ssh = tmp_path / "bin" / "ssh"
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/bash\necho "${@: -2:1}" >> "$0.log"\nexec bash -c "${@: -1}"\n')
    ssh.chmod(0o755)
    hosts.write_text(json.dumps([LOOPBACK, {"ssh": "studio", "ips": ["127.0.0.2"]}]))
    env = {"PATH": f"{ssh.parent}{os.pathsep}{os.environ['PATH']}"}
    arguments = "run", tiny(), "-p", "hello " * 40, "--max-tokens", 8, "--preset", "recommended"
    one = report(*arguments, "--kernels", "reference")
    two = report(*arguments, "--hostfile", hosts, env=env)
    assert (one["ranks"], one["cache_bytes_by_rank"]) == (1, [one["cache_bytes"]])
    assert (two["ranks"], two["cache_bytes_by_rank"]) == (2, [one["cache_bytes"] // 2] * 2)
    assert two["text"] == one["text"]
    assert (tmp_path / "bin" / "ssh.log").read_text() == "studio\n"

    ssh.write_text("#!/bin/sh\nexit 255\n")
    message = refusal(*arguments, "--hostfile", hosts, env=env)
    assert "Rank 1 (studio)" in message
    assert "ssh reaches it" in message


def test_the_server_batches_on_two_ranks_and_reports_a_death(tiny, hosts, tmp_path):
    arguments = tiny("qwen2"), "--hostfile", hosts, "--split", "pipeline", "--preset", "max"
    with anvil_serve(tmp_path / "log", *arguments) as (process, clients):

        def answer(text):
            return clients.chat(text, max_tokens=40).json()["choices"][0]["message"]["content"]

        questions = ["one", "two " * 40, "three " * 9]
        alone = list(map(answer, questions))
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(answer, questions)) == alone

        started = rank_processes(process.pid)
        started[1].kill()
        reply = clients.chat("four")
        assert reply.status_code == 500
        assert "Rank " in reply.json()["error"]["message"]
        assert clients.http.get("/health").status_code == 503
        wait_until(lambda: ended(started), 5)


@pytest.mark.parametrize(
    ("rank", "sent", "cause"),
    [(0, signal.SIGKILL, "Rank"), (1, signal.SIGKILL, "Rank"), (1, signal.SIGSTOP, "1 .* silent")],
)
def test_a_rank_that_dies_or_freezes_in_an_answer_is_an_error(
    tiny, hosts, monkeypatch, rank, sent, cause
):
    monkeypatch.setattr(ranks, "_PATIENCE", 4)
    model, tokenizer = anvil_mlx.load(tiny(), hostfile=hosts, preset="off")
    tokenizer.eos_token_ids, started = (), rank_processes()
    parts = anvil_mlx.stream_generate(model, tokenizer, "hello", 1000)
    next(parts)
    started[rank].send_signal(sent)
    began = time.monotonic()
    with pytest.raises(EngineError, match=cause):
        list(parts)
    assert time.monotonic() - began < 15
    wait_until(lambda: ended(started), 5)


def test_ranks_do_not_outlive_a_killed_command(tiny, hosts):
    process = subprocess.Popen([*ANVIL, "serve", tiny(), "--hostfile", hosts, "--port", "0"])
    wait_until(lambda: len(rank_processes(process.pid)) == 2, 60)
    started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: ended(started), 10)


@pytest.mark.parametrize(
    ("architecture", "changes", "options", "cause"),
    [
        ("gemma4_text", {}, {}, "mlx-lm has no way for gemma4_text"),
        ("llama", {}, {"split": "pipeline"}, "by pipeline, mlx-lm has no way"),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3}, {}, "3 heads do not"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, {}, "sizes do not divide"),
        ("llama", {}, {"kernels": "cpu"}, "they run on one machine"),
        ("llama", {}, {"disk_cache": "1GB"}, "stay in memory"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_launch(
    tiny, hosts, monkeypatch, architecture, changes, options, cause
):
    monkeypatch.delattr(ranks.Ranks, "_launch")
    with pytest.raises(anvil_mlx.OptionError, match=cause):
        anvil_mlx.load(tiny(architecture, **changes), hostfile=hosts, **options)


def test_fit_plans_for_the_fullest_of_several_machines(tiny):
    folder = tiny("qwen2", num_hidden_layers=3)
    whole = report("fit", folder, "--kernels", "reference")
    by_heads, by_layers = (
        report("fit", folder, "--nodes", 2, "--split", how) for how in ("auto", "pipeline")
    )
    assert (whole["nodes"], by_heads["nodes"]) == (1, 2)
    assert by_heads["kv_bytes"] == whole["kv_bytes"] // 2
    assert by_layers["kv_bytes"] == whole["kv_bytes"] * 2 // 3
    embeddings = 2 * 260 * 128 * 4  # which every machine has whole
    assert by_heads["weights_bytes"] == pytest.approx(
        (whole["weights_bytes"] + embeddings) / 2, 0.01
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hostfile_as_windows_saves_it(hosts, encoding):
    clean = hostfile.read(str(hosts))
    hosts.write_text(json.dumps({"hosts": [LOOPBACK] * 2}, indent=1), encoding, newline="\r\n")
    assert hostfile.read(str(hosts)) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("mac1\nmac2\n", "not valid JSON"),
        (json.dumps([LOOPBACK]), "at least 2"),
        (json.dumps([LOOPBACK, {"SSH": "b"}]), "hosts.1.SSH"),
        (json.dumps([LOOPBACK, {"ssh": "b"}]), "b needs its address"),
        (json.dumps([{"ssh": "far", "ips": ["192.0.2.1"]}, LOOPBACK]), "first host is far"),
    ],
)
def test_a_bad_hostfile_is_named(tiny, hosts, content, cause):
    hosts.write_text(content)
    with pytest.raises(anvil_mlx.AnvilError, match=cause):
        anvil_mlx.load(tiny(), hostfile=hosts)
