"""The plan knows all the memory that MLX holds, in use or pooled."""

import mlx.core as mx
import pytest

from anvil_mlx.engine import Request
from benchmarks import memory

from .support.tiny_models import random_tokens


@pytest.fixture(params=memory.MODELS)
def folder(request, tiny):
    architecture, changes = memory.MODELS[request.param]
    return tiny(architecture, **changes)


def test_a_long_answer_stays_within_what_fit_said(folder):
    held, allowed = memory.long_answer(folder, 600, 200, "off")
    assert held < allowed


def test_chats_on_four_slots_stay_within_the_budget(folder):
    held, allowed = memory.chats(folder, 2, 130, "off")
    assert held < allowed


def test_a_kept_prefix_holds_only_what_is_counted(folder):
    watch = memory.Watch(folder, 4, preset="recommended")
    before = mx.get_active_memory()
    watch.answers([Request(random_tokens(20, n), max_tokens=5 + 3 * n) for n in range(4)])
    mx.synchronize()
    counted = watch.engine.stats().prefix_bytes
    assert mx.get_active_memory() - before == pytest.approx(counted, rel=0.05)


def test_the_buffers_that_a_growing_cache_leaves_behind_do_not_pile_up(tiny):
    architecture, changes = memory.MODELS["dense"]
    watch = memory.Watch(tiny(architecture, **changes), preset="off")
    watch.answers([Request(random_tokens(20), max_tokens=600)])
    assert 0 < watch.most_pooled < 1.25 * watch.engine.model.runner._pool_bytes


def test_a_chat_of_many_turns_holds_no_more_snapshots_than_the_plan_allows(tiny):
    architecture, changes = memory.MODELS["hybrid"]
    watch = memory.Watch(tiny(architecture, **changes), preset="off")
    before, text, turns = mx.get_active_memory(), [], []
    for turn in range(20):
        text += random_tokens(6, turn)
        turns.append(len(text) - 3)
        text += watch.answers([Request(text[:], max_tokens=1, boundaries=turns[:])])[0]
    text += random_tokens(60)
    watch.answers([Request(text, max_tokens=1, boundaries=range(len(text) - 60, len(text), 3))])
    mx.synchronize()
    assert mx.get_active_memory() - before < watch.engine.model.plan.sizes(256).sequence
