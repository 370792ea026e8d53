"""The CPU kernels' attention against float64, with guard bytes round every buffer."""

import numba
import numpy as np
import pytest

from anvil_mlx.cpu_compiler.lone_attention import LoneAttention
from anvil_mlx.cpu_kernels import planes
from anvil_mlx.cpu_kernels.compiler import address, emitter
from anvil_mlx.cpu_kernels.maths import load_row, store_row
from anvil_mlx.cpu_kernels.pool import Pool
from anvil_mlx.cpu_kernels.target import UNSIGNED_MAX
from anvil_mlx.cpu_kernels.vector import I32, Pointer
from anvil_mlx.kernels.interface import Buffers
from anvil_mlx.kv_cache.paged import PagedCache
from anvil_mlx.turboquant import packing, pages
from anvil_mlx.turboquant.layout import Plane

from .support import guards, oracles
from .support.oracles import dequantized_pages, random_rows, random_spec, relative_error

guarded = guards.guarded


@pytest.fixture(scope="module")
def pool():
    return Pool(3)


def attend_in_steps(spec, query_rows, rows, steps, pool, allocate):
    cache, outputs = PagedCache(spec, np.float16), []
    attend = LoneAttention(spec, len(query_rows), pool)
    for count in steps:
        window = cache.open(count)
        cache.buffers = Buffers(*(allocate(a.shape, a.dtype) for a in window.buffers.arrays))
        for new, old in zip(cache.buffers.arrays, window.buffers.arrays, strict=True):
            new[:] = old
        at = slice(window.start, window.start + count)
        window = window._replace(buffers=cache.buffers)
        outputs.append(attend(window, query_rows[:, at], rows[0][:, at], rows[1][:, at]))
        cache.close(window)
    return cache, np.concatenate(outputs, axis=1)


@pytest.mark.parametrize(
    ("type_k", "type_v", "dim", "group", "qjl", "tolerance"),
    [
        ("turbo4", "turbo3", 64, 3, False, 0.02),
        ("turbo3", "turbo2", 128, 4, False, 0.02),
        ("turbo2", "turbo4", 80, 1, False, 0.02),
        ("turbo5", "turbo5", 96, 2, False, 0.02),
        ("turbo3", "turbo6", 32, 7, True, 0.02),
        ("q8_0", "turbo3", 256, 2, False, 0.02),
        ("turbo6", "turbo8", 192, 1, False, 2e-3),
        ("turbo8", "f16", 48, 1, False, 2e-3),
        ("f16", "q8_0", 512, 1, False, 1e-4),
    ],
)
def test_attention_and_encoding(type_k, type_v, dim, group, qjl, tolerance, pool, guarded):
    if tolerance > 0.01 and UNSIGNED_MAX == 127:  # in simulation, a bit less is 1.6 times the noise
        tolerance *= 1.6
    steps = [1, 2, 3, 87, 1, 1, 1, 192, 60, 8, 192, 57, 8, 1]
    spec, length = random_spec(type_k, type_v, dim, qjl=qjl), sum(steps)
    rows = random_rows(2, length, dim, 1, centre=0.5), random_rows(2, length, dim, 2)
    queries = random_rows(2 * group, length, dim, 3)
    cache, got = attend_in_steps(spec, queries, rows, steps, pool, guarded)

    expected = oracles.attention(queries, rows, dequantized_pages(cache), 0, dim**-0.5)
    assert relative_error(got[:, :95], expected[:, :95]) < 1e-4
    assert max(relative_error(got[:, t], expected[:, t]) for t in range(length)) < tolerance
    layouts = spec.format.keys, spec.format.values
    for layout, side, words in zip(layouts, rows, cache.buffers.arrays, strict=False):
        assert (pages.encode(layout, side[:, :576], 0, spec.shaping) != words[:, :9]).mean() < 0.01


@pytest.mark.parametrize(("sink_share", "skips"), [(0.9, False), (0.9999, True)])
def test_sparse_v_drops_at_most_its_budget(sink_share, skips, pool, guarded):
    """A strong sink over many tokens of tiny weight, whose values all point one way."""
    length, dim = 40 * 192 + 1, 64
    keys, values = np.zeros((2, 1, length, dim), np.float32)
    keys[0, 0, 0] = np.log(length * sink_share / (1 - sink_share))
    values[0, 4:, 1] = 1
    queries = np.zeros((1, length, dim), np.float32)
    queries[..., 0] = dim**0.5
    outputs = [
        attend_in_steps(spec, queries, (keys, values), [192] * 40 + [1], pool, guarded)[1][0, -1, 1]
        for spec in (random_spec("turbo4", "turbo3", dim, 1, skip_budget=b) for b in (0, 0.01))
    ]
    assert outputs[0] == pytest.approx(1 - sink_share, 0.02)
    assert (outputs[1] < 0.1 * outputs[0]) if skips else (outputs[1] == outputs[0])


def test_extreme_rows_give_no_nan(pool, guarded):
    rows = np.zeros((2, 1, 192, 64), np.float32)
    rows[:, :, 10:20], rows[:, :, 70:80], rows[:, :, 80:90] = 1e9, 1.0, -6e4
    spec = random_spec("turbo4", "turbo3", 64, 1, skip_budget=0.01)
    _, out = attend_in_steps(spec, random_rows(1, 192, 64), rows, [192], pool, guarded)
    assert np.isfinite(out).all()


@pytest.mark.parametrize(("kind", "dim"), [("turbo6", 16), ("turbo8", 512), ("q8_0", 80)])
def test_int16_products_are_close_and_never_overflow(kind, dim, guarded):
    plane = Plane(kind, dim, lanes_are_tokens=True)
    matrix, operand = guarded(planes.matrix_words(plane)), guarded(planes.operand_words(plane))

    @emitter
    def emit(page: Pointer, row: Pointer, matrix: Pointer, operand: Pointer, out: Pointer) -> None:
        planes.unpack(plane, page.of(I32), matrix, page)
        planes.write_operand(plane, load_row(row, dim), operand)
        store_row(out, planes.multiply(plane, matrix, [operand], 0)[0])

    kernel = numba.njit(lambda a, b, c, d, e: emit(a, b, c, d, e))

    def products(codes, row):
        page, out = packing.pack(codes, plane.bits).T.copy(), guarded(len(codes))
        row = row.astype(np.float32)
        kernel(*map(address, (page, row, matrix, operand, out)))
        return out

    # Every code, all down a lane: the end ones make the largest sums that there can be.
    for codes in np.arange(len(plane.levels)).reshape(-1, 64):
        means = products(codes[:, None].repeat(dim, 1), np.ones(dim)) / dim
        assert (abs(means - plane.levels[codes]) < np.gradient(plane.levels)[codes] / 5).all()
    random = np.random.default_rng(0)
    codes = abs(random.standard_normal((64, dim, 1)) - plane.levels).argmin(-1)
    for row in random.standard_normal(dim), -np.eye(dim)[3]:
        assert relative_error(products(codes, row), plane.levels[codes] @ row) < 1.5e-3
