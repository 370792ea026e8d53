"""The few operations that need to know the CPU. Each also has a form that names none."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import codegen, config

from .vector import F16, F32, I8, I16, I32, Value, call, constant, gather, join, select

# As numba sees them, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose the target here too.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has(*features: str) -> bool:
    return all(f"+{feature}" in _FEATURES.split(",") for feature in features)


if _has("avx512bw", "avx512vnni"):
    TARGET = "avx512"
elif _has("avx2", "f16c"):
    TARGET = "avx2"
elif _has("dotprod"):
    TARGET = "neon"
else:
    TARGET = "generic"

WIDE = TARGET == "avx512"  # 32 registers of a whole vector each; the others have room for 8
# The largest unsigned operand of `dot_bytes`: AVX2 saturates beyond it, and NEON reads a sign.
UNSIGNED_MAX = 255 if WIDE else 127
NARROW_SUMS = TARGET == "avx2"  # it multiplies bytes into int16s, and widening them costs as much


def _in_parts(parts: int, operation: Callable[..., Value], *operands: Value) -> Value:
    return join(list(map(operation, *(operand.split(parts) for operand in operands))))


def dot_words(total: Value, a: Value, b: Value) -> Value:
    """`total` plus, in each lane, the products of its two int16 pairs."""
    if TARGET == "avx512":
        return call("llvm.x86.avx512.vpdpwssd.512", total.type, total, a, b)
    a, b = a.view(I16), b.view(I16)
    if TARGET == "avx2":
        half = ir.VectorType(I32, 8)
        return total + _in_parts(2, lambda x, y: call("llvm.x86.avx2.pmadd.wd", half, x, y), a, b)
    return total + _add_neighbours(a.convert("sext", I32) * b.convert("sext", I32))


def dot_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    """`total` plus, in each lane, the products of its four unsigned and four signed bytes."""
    if TARGET == "avx512":
        return call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
    if TARGET == "avx2":
        return total + widened(dot_small_bytes(total.like(0), unsigned, signed))
    if TARGET == "neon":
        return _in_parts(4, _neon_dot, total, unsigned.view(I8), signed.view(I8))
    return total + _add_neighbours(dot_byte_pairs(unsigned, signed).convert("sext", I32))


def dot_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """In each int16, the products of its two unsigned and two signed bytes, which must fit."""
    a, b = unsigned.view(I8), signed.view(I8)
    if TARGET == "avx512":
        return call("llvm.x86.avx512.pmaddubs.w.512", ir.VectorType(I16, 32), a, b)
    if TARGET == "avx2":
        half = ir.VectorType(I16, 16)
        return _in_parts(2, lambda x, y: call("llvm.x86.avx2.pmadd.ub.sw", half, x, y), a, b)
    return _add_neighbours(a.convert("zext", I16) * b.convert("sext", I16))


def dot_small_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    """`dot_bytes`, to a total that must be `widened` before half a lane's share passes 16 bits."""
    if not NARROW_SUMS:
        return dot_bytes(total, unsigned, signed)
    return (total.view(I16) + dot_byte_pairs(unsigned, signed)).view(I32)


def widened(total: Value) -> Value:
    return dot_words(total.like(0), total, total.like(0x10001)) if NARROW_SUMS else total


def _neon_dot(total: Value, a: Value, b: Value) -> Value:
    return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)


def _add_neighbours(x: Value) -> Value:
    return x.pick(range(0, x.count, 2)) + x.pick(range(1, x.count, 2))


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """`table[i]` for each byte i of `indices`. The table has 16 or 32 entries."""
    index = indices.view(I8)
    if len(table) > 16:
        low, high = (look_up_bytes(part, index & 15).view(I8) for part in (table[:16], table[16:]))
        return select(index > 15, high, low).view(I32)
    if TARGET == "avx512":
        found = call("llvm.x86.avx512.pshuf.b.512", index.type, constant([*table] * 4, I8), index)
    elif TARGET == "avx2":
        entries = constant([*table] * 2, I8)
        found = _in_parts(2, lambda i: call("llvm.x86.avx2.pshuf.b", i.type, entries, i), index)
    elif TARGET == "neon":
        entries = constant(table, I8)
        found = _in_parts(
            4, lambda i: call("llvm.aarch64.neon.tbl1.v16i8", i.type, entries, i), index
        )
    else:
        found = index.like(int(table[0]))
        for code in range(1, 16):
            found = select(index > code - 1, index.like(int(table[code])), found)
    return found.view(I32)


def look_up_floats(table: Sequence[float], indices: Value) -> Value:
    """`table[i]` for each lane i of `indices`. The table's size is a power of two."""
    if TARGET != "avx512":
        return gather(table, indices)
    if len(table) > 32:
        half = len(table) // 2
        low, high = (look_up_floats(part, indices) for part in (table[:half], table[half:]))
        return select((indices & half) > 0, high, low)
    low, high = constant([*table] * (32 // len(table)), F32).split(2)
    return call("llvm.x86.avx512.vpermi2var.ps.512", low.type, low, indices, high)


def from_half(bits: Value) -> Value:
    """float32 from the bits (i16) of finite float16s."""
    if TARGET != "generic":
        return bits.view(F16).convert("fpext", F32)
    # With no F16C, LLVM would call a helper that the JIT cannot find.
    wide = bits.convert("zext", I32)
    return (((wide & 0x7FFF) << 13) | ((wide & 0x8000) << 16)).view(F32) * 2.0**112


def to_half(x: Value) -> Value:
    """The bits (i16) of the nearest float16s. Saturates."""
    x = x.max(-65504.0).min(65504.0)
    if TARGET != "generic":
        return x.convert("fptrunc", F16).view(I16)
    bits = (x.abs() * 2.0**-112).view(I32)
    magnitude = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13
    return (magnitude | ((x.view(I32) >> 16) & 0x8000)).convert("trunc", I16)


def spin_hint() -> None:
    """Tell the core that this is a wait loop."""
    if TARGET in ("avx512", "avx2"):
        call("llvm.x86.sse2.pause", ir.VoidType())
