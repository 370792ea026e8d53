"""The host runner itself: it catches planted faults, and reproduces one of mlx-lm's kernels."""

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

from anvil_mlx.kernels.synthetic import random_window
from anvil_mlx.metal_kernels.device import MetalKernels

from .metal_host import CompileError, KernelFaultError
from .support.oracles import random_spec, relative_error
from .test_metal_kernels import break_kernel, window_error  # noqa: F401

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


def run(host, body, header="", threads=64):
    """`big` is a device buffer of 64 floats, and `few` a constant one of 4."""
    source = f"const uint i = thread_position_in_grid.x;\n{body}"
    kernel = host.metal_kernel("planted", ["big", "few"], ["out"], source, header + "\n")
    return kernel(
        inputs=[mx.arange(64.0), mx.ones(4)],
        template=[("T", mx.bfloat16)],
        grid=(64, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(64,)],
        output_dtypes=[mx.float32],
    )[0]


@pytest.mark.parametrize(
    ("body", "header", "cause"),
    [
        ("const float* p = big; out[i] = *p;", "", "no address space"),
        ("const device float* p = few; out[i] = *p;", "", "__constant"),
        ("float a; set(a); out[i] = a;", "void set(float& a) { a = 1; }", "no address space"),
        ("out[i] = TABLE[i % 2];", "const float TABLE[2] = {1, 2};", "constant address space"),
        ("out[i] = first();", "float first() { threadgroup float t[4]; return t[0]; }", "outside"),
        ("double d = big[i]; out[i] = d;", "", "double"),
        ("auto f = [](float a) { return a; }; out[i] = f(1);", "", "Lambda"),
        ("T b = big[i]; out[i] = b;", "", "bfloat"),
        ("int vertex = 3; out[i] = vertex;", "", "keyword"),
        ("out[i] = 1;", "struct A {}; struct B : A {};", "derived"),
        ("int a = 1; out[i] = max(a, i);", "", "ambiguous"),
    ],
)
def test_what_metal_would_not_compile(host, body, header, cause):
    with pytest.raises(CompileError, match=cause):
        run(host, body, header)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("out[i] = big[i + 1];", "heap-buffer-overflow"),
        ("out[i + 1] = 1;", "heap-buffer-overflow"),
        ("threadgroup float t[63]; t[i] = 1; out[i] = t[i];", "out of bounds"),
        ("out[i] = float(int(i) * 262144 * int(few[0]) * 256);", "overflow"),
        ("short position = int(i) * 1024; out[i] = position;", "changed the value"),
        ("out[i] = ((const device float4*)(big + 1))[0].x;", "misaligned"),
        (f"if (i > 40) return; {BARRIER} out[i] = 1;", "barrier"),
        ("threadgroup float t[8200]; t[i] = 1; out[i] = t[i];", "too much threadgroup memory"),
    ],
)
def test_faults_that_stop_a_kernel(host, body, cause):
    with pytest.raises(KernelFaultError, match=cause):
        run(host, body)


@pytest.mark.parametrize(
    ("body", "threads"),
    [
        ("if (i > 0) out[i] = 1;", 64),
        ("threadgroup float t[64]; out[i] = t[i];", 64),
        ("out[i] = simd_shuffle_xor(big[i], 16);", 16),
    ],
)
def test_what_was_never_written_reads_as_nan(host, body, threads):
    assert mx.isnan(run(host, body, threads=threads)).any()


@pytest.mark.parametrize("producer", [0, 63])
def test_shuffled_orders_expose_a_missing_barrier(host, producer):
    def always_right(barrier):
        body = f"threadgroup float t[1]; if (i == {producer}) t[0] = 5; {barrier} out[i] = t[0];"
        results = []
        for host.order in range(4):
            results.append((run(host, body) == 5).all().item())
        return all(results)

    assert always_right(BARRIER)
    assert not always_right("")


def test_a_barrier_taken_out_of_turboflash_is_caught(host, break_kernel):  # noqa: F811
    break_kernel(f"{BARRIER}\n\n  // Sparse V.", "// Sparse V.")
    window = random_window(random_spec("turbo4", "turbo3", 64, xp=mx), 700, 1, mx.float16)
    assert not window_error(MetalKernels(False), window, 8, mx.float16) < 0.01


def test_it_reproduces_mlx_lms_gated_delta_kernel(host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: True)
        kernel = gated_delta._make_gated_delta_kernel()
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel", kernel)
    mx.random.seed(0)
    q, k, v = (0.2 * mx.random.normal((1, 5, heads, 32)) for heads in (1, 1, 2))
    g, beta = mx.random.uniform(shape=(2, 1, 5, 2)).split(2)
    state = mx.random.normal((1, 2, 32, 32))
    arguments = q, k, v, g[0], beta[0], state
    ours, theirs = (
        gated_delta.gated_delta_kernel(*arguments),
        gated_delta.gated_delta_ops(*arguments),
    )
    assert len(host.launches) == 1
    assert max(map(relative_error, ours, theirs)) < 1e-5
