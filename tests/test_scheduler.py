"""A request fails only itself, none starves, and none waits for the disk."""

import threading
from contextlib import closing

import pytest

import anvil_mlx
from anvil_mlx.derived import entries, upkeep
from anvil_mlx.engine import Request, Text
from anvil_mlx.native.engine import NativeEngine
from anvil_mlx.options import Sampling

from .support.scripted import scripted_engine
from .support.tiny_models import random_tokens


def engine_for(folder, slots):
    loaded = anvil_mlx.load(folder, draft="off", preset="off")[0].loaded
    loaded.tokenizer.eos_token_ids = ()
    return NativeEngine(loaded, slots)


def request(length, seed=0, count=12):
    return Request(random_tokens(length, seed), Sampling(temp=1, seed=seed), count)


def tokens(generation):
    return [event.token for event in generation if isinstance(event, Text)]


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("stage", ["start", "draw", "fetch_token", "forward"])
@pytest.mark.usefixtures("either_runner")
def test_a_failure_at_any_stage_leaves_the_others_their_answers(tiny, architecture, stage):
    engine = engine_for(tiny(architecture), slots=4)
    requests = [request(20 + seed, seed) for seed in range(3)]
    expected = [tokens(NativeEngine(engine.model).generate(own)) for own in requests]
    streams = [iter(engine.generate(own)) for own in requests]
    begun = [next(e.token for e in stream if isinstance(e, Text)) for stream in streams]

    def fail(*_):
        raise Panic("planted")

    def forward(feeds, real=engine.model.runner.forward):
        logits = real(feeds)  # so the others' caches have moved on
        if any(feed.cache is culprit.prefix.cache for feed in feeds):
            raise RuntimeError("planted")
        return logits

    culprit = engine.sequence(request(5))
    if stage == "forward":
        engine.model.runner.forward = forward
    else:
        setattr(culprit, stage, fail)
    with pytest.raises((Panic, RuntimeError), match="planted"):
        list(engine.run(culprit))
    assert [[t, *tokens(stream)] for t, stream in zip(begun, streams, strict=True)] == expected


def test_ctrl_c_in_a_pass_reaches_its_reader_and_spares_other_streams(tiny):
    engine = engine_for(tiny(), slots=2)
    expected = tokens(NativeEngine(engine.model).generate(request(20)))
    runner, bystander = engine.model.runner, engine.generate(request(20))

    def interrupted(feeds):
        del runner.forward
        runner.forward(feeds)
        raise KeyboardInterrupt

    runner.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        list(engine.generate(request(30, 1, count=3000)))
    assert tokens(bystander) == expected
    assert not (engine.stats().active or engine.stats().queued)


def test_a_long_prompt_advances_among_endless_short_ones(tiny):
    engine = engine_for(tiny(), slots=4)
    long = engine.sequence(request(666, count=1))
    engine.run(long)
    short = [engine.generate(request(30, seed, count=1)) for seed in range(1, 60)]
    answered = next(i for i, own in enumerate(short) if tokens(own) and long.ended.is_set())
    assert 0 < answered <= 2 * 666 // 96  # nor do the short ones wait for all of it


def test_a_stuck_disk_stalls_no_answer(tiny, monkeypatch):
    stuck, freed, write = threading.Event(), threading.Event(), entries.write

    def slow_write(*arguments):
        stuck.set()
        assert freed.wait(60)
        return write(*arguments)

    with closing(scripted_engine(tiny(), lambda _: 65, slots=2)) as engine:
        monkeypatch.setattr(entries, "write", slow_write)
        for seed in range(40):  # more than are kept in memory
            assert len(tokens(engine.generate(request(300, seed, count=2)))) == 2
        assert stuck.is_set() and not upkeep.stored(entries.Kind.PROMPTS)
        freed.set()
    assert len(upkeep.stored(entries.Kind.PROMPTS)) == 40


def test_a_write_is_given_up_before_its_cache_is_changed(tiny, monkeypatch):
    freed, write, prompt = threading.Event(), entries.write, random_tokens(400)
    with closing(scripted_engine(tiny(), lambda _: 65)) as engine:
        written = []

        def slow_write(path, label, *more):
            assert freed.wait(60)
            written.append(write(path, label, *more) and label.holds)

        monkeypatch.setattr(entries, "write", slow_write)
        for length in 300, 400:
            list(engine.generate(Request(prompt[:length], max_tokens=1)))
        freed.set()
    assert written == ["a prompt of 400 tokens"]
