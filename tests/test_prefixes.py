"""Batching, kept prefixes and the disk tier."""

import os
import signal
import stat
import subprocess
import sys
from array import array
from contextlib import closing
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import anvil_mlx
from anvil_mlx.chat.conversation import Conversation
from anvil_mlx.derived import entries, upkeep
from anvil_mlx.engine import Prefill, Request, Text
from anvil_mlx.native.engine import NativeEngine

from .support.command import report, succeeds
from .support.oracles import relative_error
from .support.scripted import scripted_engine
from .support.tiny_models import CACHE_FAMILIES, random_tokens


def engine_for(folder, slots=1, **options):
    loaded = anvil_mlx.load(folder, **{"draft": "off", "preset": "recommended"} | options)[0].loaded
    loaded.tokenizer.eos_token_ids = ()
    return NativeEngine(loaded, slots)


def prompts_on_disk():
    return upkeep.stored(entries.Kind.PROMPTS)


def start(engine, prompt, count=4, chunk=None, **more):
    request = Request(prompt, max_tokens=count, **more)
    return engine.run(engine.sequence(request, keep_logits=True, chunk=chunk))


def finish(generation):
    """(logits of each token, the closing event)"""
    events = list(generation)
    return np.array([np.array(e.logits) for e in events if isinstance(e, Text)]), events[-1]


@pytest.mark.parametrize("architecture", [*CACHE_FAMILIES, "gpt_oss"])
@pytest.mark.parametrize(("preset", "chunk"), [("off", None), ("recommended", 32)])
@pytest.mark.usefixtures("either_runner")
def test_alone_batched_and_from_a_prefix_agree(tiny, architecture, preset, chunk):
    """What a compressed prefill sees depends on its chunks, so each way gets the same ones."""
    shared = random_tokens(160)
    prompts = [shared + random_tokens(90, 1), shared + random_tokens(70, 2), random_tokens(9, 3)]
    engine = engine_for(tiny(architecture), slots=3, preset=preset)
    # The bias makes every answer the same, where rounding might tip a near tie.
    ask = partial(start, count=20, chunk=chunk, boundaries=[160], logit_bias={65: 100})
    alone = [finish(ask(NativeEngine(engine.model), prompt))[0] for prompt in prompts]

    sizes, forward = [], engine.model.runner.forward
    engine.model.runner.forward = lambda feeds: (
        sizes.append(sum(f.outputs for f in feeds)) or forward(feeds)
    )
    batched = [finish(g)[0] for g in [ask(engine, prompt) for prompt in prompts]]
    assert max(sizes) == 3

    engine = NativeEngine(engine.model)
    finish(ask(engine, prompts[0]))
    kept, done = finish(ask(engine, prompts[1]))
    assert done.cached_tokens >= 128
    # With no snapshot it resumes at a page's edge, and its next tokens see that page packed.
    from_a_page = preset != "off" and done.cached_tokens < len(shared)
    assert relative_error(kept, alone[1]) < (0.025 if from_a_page else 1e-3)
    again, done = finish(ask(engine, prompts[0]))
    assert done.cached_tokens == 249  # the branch left it whole
    for got, expected in zip([*batched, again], [*alone, alone[0]], strict=True):
        assert relative_error(got, expected) < 1e-3


def test_mlx_runs_a_batch_in_one_pass(tiny, monkeypatch):
    engine, shapes = engine_for(tiny("qwen3_5"), slots=2, kernels="reference"), []
    kind = type(engine.model.runner.model)
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda m, x, **k: shapes.append(x.shape) or call(m, x, **k)
    )
    for generation in [start(engine, random_tokens(n), 6) for n in (5, 9)]:
        finish(generation)
    assert shapes.count((2, 1)) >= 4


def test_a_long_prompt_does_not_freeze_a_stream(tiny):
    engine = engine_for(tiny(), slots=2)
    stream = iter(start(engine, [65, 66], 100))
    next(stream)
    for event in start(engine, random_tokens(1500)):
        if isinstance(event, Text):
            break
    assert engine.stats().active[0].generated_tokens >= 1500 // 96


def test_a_cancelled_prompt_is_not_read_again(tiny):
    engine, prompt = engine_for(tiny()), random_tokens(1500)
    generation = start(engine, prompt)
    for event in generation:
        if isinstance(event, Prefill) and event.done > 500:
            generation.cancel()
    assert finish(start(engine, prompt))[1].cached_tokens > 500


@pytest.mark.parametrize("think", [True, False])
def test_a_hybrid_hits_although_its_template_drops_earlier_reasoning(tmp_path, think):
    from .support import templates, tiny_models

    folder = tiny_models.write(tmp_path / "hybrid", "qwen3_5")
    tiny_models.edit_json(folder / "tokenizer_config.json", chat_template=templates.XML)
    chat = Conversation(engine_for(folder), {"max_tokens": 5, "think": think})
    question = bytes(random_tokens(200)).decode()
    list(answer := chat.ask(question))
    reply = {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning}
    assert (
        list(chat.ask("Shorter.", [{"role": "user", "content": question}, reply]))[-1].cached_tokens
        > 200
    )


def test_sequences_take_turns_when_memory_is_short(tiny):
    memory = anvil_mlx.fit(tiny(), ctx=1400, preset="off").total_bytes
    engine, prompts = (
        engine_for(tiny(), slots=3, preset="off", memory=memory),
        [random_tokens(90, s) for s in range(3)],
    )
    room = memory - engine.model.plan.sizes(engine.info.ctx).scratch - engine.stats().weights_bytes
    generations, most_active, suspended = (
        [start(engine, prompt, 900) for prompt in prompts],
        0,
        False,
    )
    for _ in generations[0]:
        stats = engine.stats()
        assert stats.cache_bytes + stats.prefix_bytes <= room
        suspended |= len(stats.active) < most_active and stats.queued > 0
        most_active = max(most_active, len(stats.active))
    assert suspended
    for generation, prompt in zip(generations[1:], prompts[1:], strict=True):
        alone = finish(start(NativeEngine(engine.model), prompt, 900))[0]
        assert relative_error(finish(generation)[0], alone) < 1e-3


def test_nothing_but_the_cache_grows_with_the_steps(tiny):
    engine, sizes = engine_for(tiny("qwen3_5"), preset="off", kernels="reference"), []
    for index, _ in enumerate(engine.generate(Request([65, 66], max_tokens=250))):
        if index in (50, 240):
            mx.synchronize()
            sizes.append(mx.get_active_memory())
    assert sizes[1] <= sizes[0] + 4096


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("llama", "float32"), ("qwen3_5", "bfloat16"), ("gemma4_text", "float32")],
)
def test_a_prefix_survives_a_restart(tiny, architecture, dtype, either_runner):
    dtype = dtype if either_runner == "mlx" else "float32"  # or a prefill rounds the weights
    folder, prompt = tiny(architecture, dtype=dtype), random_tokens(400)
    first, _ = finish(start(engine_for(folder, disk_cache="1GB"), prompt))
    (file,) = entries.Kind.PROMPTS.folder.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    again, done = finish(start(engine_for(folder, disk_cache="1GB"), prompt))
    np.testing.assert_array_equal(again, first)
    assert done.cached_tokens == 399
    other_question = [*prompt[:-30], *random_tokens(20, 9)]
    assert (
        finish(start(engine_for(folder, disk_cache="1GB"), other_question))[1].cached_tokens >= 256
    )
    for options in {}, {"disk_cache": "1GB", "preset": "max"}:
        assert finish(start(engine_for(folder, **options), prompt))[1].cached_tokens == 0


@pytest.mark.parametrize("where", [0.0, 0.3, 0.7, 0.999, None])
def test_a_damaged_entry_is_a_miss(tiny, where):
    prompt = random_tokens(400)
    first, _ = finish(start(engine_for(tiny(), disk_cache="1GB"), prompt))
    (file,) = entries.Kind.PROMPTS.folder.iterdir()
    content = bytearray(file.read_bytes())
    if where is None:
        del content[len(content) // 2 :]
    else:
        at = int(where * len(content))
        content[at : at + 40] = bytes(byte ^ 0x55 for byte in content[at : at + 40])
    file.write_bytes(content)
    again, done = finish(start(engine_for(tiny(), disk_cache="1GB"), prompt))
    np.testing.assert_array_equal(again, first)
    assert done.cached_tokens == 0


def test_one_cap_covers_every_model_and_type(tiny):
    for folder, preset in (tiny(), "off"), (tiny("qwen2"), "max"):
        engine = engine_for(folder, disk_cache="1MB", preset=preset)
        for seed in range(6):
            finish(start(engine, random_tokens(300, seed)))
            assert 0 < sum(item.bytes for item in prompts_on_disk()) <= 2**20
    assert {item.entry.label.model for item in prompts_on_disk()} == {"tiny-qwen2"}


def test_a_growing_conversation_is_one_entry_and_is_seldom_written(tiny, monkeypatch):
    engine, tokens = engine_for(tiny(), disk_cache="1GB"), random_tokens(3000)
    written, write = [], entries.write
    monkeypatch.setattr(entries, "write", lambda *given: written.append(1) or write(*given))
    for length in range(1000, 3000, 50):
        finish(start(engine, tokens[:length]))
    assert 1 < len(written) <= 6
    assert len(prompts_on_disk()) == 1


def test_a_kill_during_a_write_loses_only_that_entry(tiny):
    prompt = random_tokens(400)
    finish(start(engine_for(tiny(), disk_cache="1GB"), prompt))
    script = (
        "import os, sys, anvil_mlx, pathlib\n"
        "model, tokenizer = anvil_mlx.load(sys.argv[1], preset='recommended', disk_cache='1GB')\n"
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
        "anvil_mlx.generate(model, tokenizer, [70] * 400, max_tokens=1)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tiny()], env=os.environ).returncode
        == -signal.SIGKILL
    )
    assert len(list(entries.Kind.PROMPTS.folder.iterdir())) == 2
    assert finish(start(engine_for(tiny(), disk_cache="1GB"), prompt))[1].cached_tokens == 399
    assert len(list(entries.Kind.PROMPTS.folder.iterdir())) == 1


def test_a_second_question_about_a_file_in_a_new_process(tiny, tmp_path):
    (file := tmp_path / "long.txt").write_bytes(bytes(random_tokens(1500)))

    def cached(question, *flags):
        return report(tiny(), "-f", file, "-p", question, "--max-tokens", 2, *flags)[
            "cached_tokens"
        ]

    assert (cached("One?"), cached("Two?") > 1400, cached("Two?", "--disk-cache", "off")) == (
        0,
        True,
        0,
    )
    assert "a prompt of 1,5" in succeeds("cache").stdout


def test_a_cache_that_cannot_be_written_does_not_stop_the_engine(tiny, caplog):
    with closing(scripted_engine(tiny(), lambda _: 65)) as engine:
        engine.model.runner.no_tokens = lambda: array("i")
        for seed in 1, 2:
            *_, done = engine.generate(Request(random_tokens(300, seed), max_tokens=2))
            assert done.finish_reason == "length"
    assert "could not be cached on disk" in caplog.text
