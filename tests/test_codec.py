import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil_mlx.cache_types import TYPE_BITS
from anvil_mlx.kernels.interface import LayerSpec
from anvil_mlx.turboquant import codebook, dequantize, fwht, packing, pages, quantize
from anvil_mlx.turboquant.layout import PageFormat
from anvil_mlx.turboquant.shaping import Shaping

from .support.oracles import random_rows, random_spec, relative_error

HEAD_SIZES = [32, 64, 80, 96, 128, 192, 256, 512]
BITS = [2, 3, 4, 5, 6, 8]
PUBLISHED_DISTORTION = {2: 0.1175, 3: 0.03454, 4: 0.009497}  # Max, 1960


def gaussian_distortion(levels):
    """In closed form: the integral of (x - level)² over each cell."""
    edges = [-40, *(levels[1:] + levels[:-1]) / 2, 40]
    mass = np.diff([math.erf(edge / math.sqrt(2)) / 2 for edge in edges])
    moment = -np.diff(np.exp(-np.square(edges) / 2)) / math.sqrt(2 * math.pi)
    return 1 - 2 * levels @ moment + levels**2 @ mass, moment / mass


@pytest.mark.parametrize("bits", PUBLISHED_DISTORTION)
def test_distortion_is_the_published_one(bits):
    assert gaussian_distortion(codebook(bits))[0] == pytest.approx(PUBLISHED_DISTORTION[bits], 1e-3)
    x = np.random.default_rng(0).normal(size=(1000, 512))
    error = np.square(dequantize(quantize(x, bits)) - x).mean()
    assert error == pytest.approx(PUBLISHED_DISTORTION[bits], 0.015)


@pytest.mark.parametrize("bits", BITS)
def test_each_gaussian_level_is_the_centroid_of_its_cell(bits):
    np.testing.assert_allclose(codebook(bits), gaussian_distortion(codebook(bits))[1], atol=1e-5)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_beta_codebook_holds_the_centroids_of_real_unit_vectors(bits):
    x = np.random.default_rng(0).normal(size=(100_000, 16))
    x = (x / np.sqrt(np.square(x).mean(axis=1, keepdims=True))).ravel()
    levels = codebook(bits, 16)
    cell = np.abs(x[:, None] - levels).argmin(axis=1)
    np.testing.assert_allclose(np.bincount(cell, x) / np.bincount(cell), levels, atol=6e-3)
    assert levels[-1] < codebook(bits)[-1] - 0.03


@pytest.mark.parametrize("dim", [1, 2, 32, 512])
def test_fwht_is_sylvesters_matrix(dim):
    parity = np.bitwise_count(np.arange(dim)[:, None] & np.arange(dim)) % 2
    np.testing.assert_allclose(fwht(np.eye(dim)), (-1.0) ** parity / dim**0.5, atol=1e-12)


@pytest.mark.parametrize("dim", HEAD_SIZES)
def test_fwht_is_its_own_inverse_and_spreads_every_channel(dim):
    matrix = fwht(np.eye(dim))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(dim), atol=1e-12)
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
    assert 0.5 < np.abs(matrix).min() * dim**0.5 <= np.abs(matrix).max() * dim**0.5 < 1.4


@given(st.sampled_from([1, *BITS, 16]), st.integers(1, 200), st.integers(0, 2**32))
def test_packing_round_trips_and_wastes_nothing(bits, count, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (3, count))
    words = packing.pack(codes, bits)
    assert words.shape == (3, math.ceil(count / 32) * bits)
    np.testing.assert_array_equal(packing.unpack(words, bits, count), codes)
    np.testing.assert_array_equal(packing.pack(mx.array(codes), bits), words)


@given(
    st.sampled_from(BITS), st.sampled_from(HEAD_SIZES), st.integers(-25, 36), st.integers(0, 999)
)
def test_error_does_not_depend_on_magnitude(bits, dim, exponent, seed):
    x = (np.random.default_rng(seed).normal(size=(16, dim)) * 10.0**exponent).astype(np.float32)
    assert relative_error(dequantize(quantize(x, bits)), x) < 2.1 * 2.0**-bits


@pytest.mark.parametrize("dim", [64, 80])
def test_zero_constant_and_huge_vectors(dim):
    x = np.stack([np.zeros(dim), np.ones(dim), np.full(dim, 3e38), np.eye(dim)[0] * 6e4])
    decoded = dequantize(quantize(x.astype(np.float32), 4))
    assert not decoded[0].any()
    assert all(relative_error(decoded[row], x[row]) < 0.2 for row in (1, 2, 3))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="NaN"):
        quantize([[np.nan] * 32], 4)
    with pytest.raises(ValueError, match="1 to 8 bits"):
        quantize(np.ones((1, 32)), 12)


def test_the_unbiased_scale_keeps_inner_products():
    x = np.random.default_rng(0).normal(size=(2000, 64))

    def gain(**options):
        return (dequantize(quantize(x, 2, **options)) * x).sum() / (x * x).sum()

    assert gain(unbiased=True) == pytest.approx(1, abs=1e-3)
    assert gain() < 0.9


@pytest.mark.parametrize("kind", TYPE_BITS)
@pytest.mark.parametrize("dim", [64, 80])
def test_pages_are_the_same_on_numpy_and_mlx(kind, dim):
    rows, spec = random_rows(2, 128, dim), random_spec(kind, kind, dim)
    for layout in spec.format.keys, spec.format.values:
        words = pages.encode(layout, rows, 0, spec.shaping)
        on_mlx = pages.encode(layout, mx.array(rows), 0, Shaping(*map(mx.array, spec.shaping)))
        assert words.shape == (2, 2, layout.words)
        assert (np.array(on_mlx) != words).mean() < 0.01  # ties
        # Shaping raises the plain error to lower the weighted one, so this bound is for none.
        even = LayerSpec(spec.format, 2, mx.full((2, dim), 1.5)).shaping
        decoded = pages.dequantize(layout, pages.encode(layout, mx.array(rows), 0, even), even)
        assert relative_error(decoded, rows) < 2.1 * 2.0 ** -TYPE_BITS[kind]


@pytest.mark.parametrize(("kind", "qjl"), [("turbo2", False), ("turbo4", False), ("turbo3", True)])
def test_shaping_brings_a_keys_cost_from_the_mean_emphasis_toward_its_geometric_mean(kind, qjl):
    """The geometric mean is what the best allotment of bits to channels would give."""
    rows, emphasis = random_rows(1, 1024, 64), np.geomspace(0.02, 50, 64)[None]
    spec = LayerSpec(PageFormat(kind, kind, 64, qjl), 1, np.ones((1, 64), "f4"), emphasis=emphasis)
    layout = spec.format.keys
    plain, shaped = (
        (
            np.square(
                pages.dequantize(layout, pages.encode(layout, rows, 1, shaping), shaping) - rows
            )
            * emphasis
        )
        for shaping in (None, spec.shaping)
    )
    assert 1 / emphasis.mean() < shaped.mean() / plain.mean() < 3 / emphasis.mean()


@pytest.mark.parametrize("fill", [0.0, 1.0, 65504.0, -65504.0])
@pytest.mark.parametrize("kind", ["turbo2", "turbo4", "q8_0", "f16"])
def test_extreme_pages_stay_finite(kind, fill):
    rows = np.full((1, 64, 64), fill, np.float32)
    rows[:, ::2] *= -1
    layout = PageFormat(kind, kind, 64).keys
    decoded = pages.dequantize(layout, pages.encode(layout, rows, 1))
    assert np.abs(decoded - rows).mean() <= 0.45 * abs(fill)


def test_the_page_mean_leaves_out_the_head_and_removes_a_common_offset():
    rows = random_rows(1, 64, 64) + 40
    rows[:, :4] = -3000
    layout = PageFormat("turbo4", "turbo4", 64).keys
    error = (pages.dequantize(layout, pages.encode(layout, rows, 0)) - rows)[:, 4:]
    assert np.square(error).mean() < 0.011


@pytest.mark.parametrize(
    ("types", "dim", "bits"),
    [
        (("turbo4", "turbo3"), 64, 3.875),
        (("turbo3", "turbo2"), 256, 2.6875),
        (("f16", "f16"), 96, 16),
    ],
)
def test_bits_for_each_value(types, dim, bits):
    assert PageFormat(*types, dim).bits_per_value == bits
