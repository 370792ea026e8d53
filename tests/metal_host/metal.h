// The part of the Metal Shading Language that the host runner knows.
// It is read twice: as C++, to run, and as C++ for OpenCL, to check address spaces.
#pragma once

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private
#define local local_  // keywords in OpenCL, and plain names in Metal
#define global global_
#else
#include "threads.h"
#define device
#define threadgroup
#define thread
#define constant const
using half = _Float16;
constexpr half operator""h(long double x) { return half(x); }
#endif

using bfloat = __bf16;
using bfloat16_t = bfloat;
using float16_t = half;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;

#define METAL_FUNC inline
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__

namespace metal {

// Vectors

template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
#define HOST_VECTORS(T)  \
  using T##2 = vec<T, 2>; \
  using T##3 = vec<T, 3>; \
  using T##4 = vec<T, 4>;
HOST_VECTORS(float) HOST_VECTORS(half) HOST_VECTORS(int) HOST_VECTORS(uint)
HOST_VECTORS(short) HOST_VECTORS(ushort) HOST_VECTORS(uchar)

template <class T, int N, class... Parts> vec<T, N> make_vector(Parts... parts) {
  static_assert(sizeof...(Parts) == 1 || sizeof...(Parts) == N, "give one argument or N scalars");
  if constexpr (sizeof...(Parts) == N) return vec<T, N>{T(parts)...};
  else if constexpr ((__is_arithmetic(Parts) && ...)) return vec<T, N>(T(parts...));
  else return __builtin_convertvector((parts, ...), vec<T, N>);
}

template <class To, class From> To as_type(From x) { return __builtin_bit_cast(To, x); }

// Maths. There is one overload a type, so mixed arguments are ambiguous, as they are in Metal.

#define HOST_UNARY(name)                                        \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline half name(half x) { return half(name(float(x))); }
#define HOST_MATHS                                                                   \
  HOST_UNARY(exp) HOST_UNARY(exp2) HOST_UNARY(log) HOST_UNARY(log2) HOST_UNARY(sqrt) \
  HOST_UNARY(floor) HOST_UNARY(rint) HOST_UNARY(fabs)                                \
  inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }                     \
  inline float divide(float a, float b) { return a / b; }
HOST_MATHS
namespace fast { HOST_MATHS }
namespace precise { HOST_MATHS }
inline float fma(float a, float b, float c) { return a * b + c; }

#define HOST_ORDERED(T)                                      \
  inline T max(T a, T b) { return a < b || a != a ? b : a; } \
  inline T min(T a, T b) { return b < a || a != a ? b : a; } \
  inline T clamp(T x, T low, T high) { return x != x ? x : min(max(x, low), high); }
HOST_ORDERED(float) HOST_ORDERED(half) HOST_ORDERED(int) HOST_ORDERED(uint)
HOST_ORDERED(long) HOST_ORDERED(ulong) HOST_ORDERED(short) HOST_ORDERED(ushort)

// SIMD groups and barriers

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

#ifdef __OPENCL_CPP_VERSION__

template <class T> T in_simd_group(T x) {
  static_assert(sizeof x != 8 || !__is_arithmetic(T), "Metal has no 64-bit SIMD operations");
  return x;
}
#define HOST_REDUCTION(name, combined) template <class T> T name(T x) { return in_simd_group(x); }
#define HOST_SHUFFLE(name, source) template <class T> T name(T x, ushort) { return in_simd_group(x); }
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

#else

#define HOST_SITE int site = __builtin_LINE() * 1000 + __builtin_COLUMN()

// Casts to vector pointers go through this, since UBSan checks a reference but not `pointer[i].x`.
template <class T> struct aligned {
  T& vector;
  aligned(const void* address) : vector(*(T*)address) {}
  operator T*() const { return &vector; }
};

template <class T> T& lane_value(const char* slots, uint lane) {
  return *(T*)(slots + lane * threads::SLOT_BYTES);
}

// A butterfly over the active lanes, in the order that MLX's kernels assume of Apple's.
template <class T, T combine(T, T)> void fold_lanes(char* slots, uint active) {
  for (uint stride = 1; stride < threads::SIMD_WIDTH; stride *= 2) {
    for (uint low = 0; low < threads::SIMD_WIDTH; low += 2 * stride) {
      if (!(active >> (low + stride) & 1)) continue;
      const T a = lane_value<T>(slots, low), b = lane_value<T>(slots, low + stride);
      lane_value<T>(slots, low) = active >> low & 1 ? combine(a, b) : b;
      active |= 1u << low;
    }
  }
}

#define HOST_REDUCTION(name, combined)                                                     \
  template <class T> T name##_of_two(T a, T b) { return T(combined); }                     \
  template <class T> T name(T x, HOST_SITE) {                                              \
    return lane_value<T>(threads::exchange(&x, sizeof x, site, fold_lanes<T, name##_of_two<T>>), 0); \
  }
#define HOST_SHUFFLE(name, source)                                              \
  template <class T> T name(T x, ushort n, HOST_SITE) {                         \
    const char* slots = threads::exchange(&x, sizeof x, site, nullptr);         \
    [[maybe_unused]] const uint lane = threads::position().index % threads::SIMD_WIDTH; \
    return lane_value<T>(slots, min(uint(source), threads::SIMD_WIDTH));        \
  }
inline void threadgroup_barrier(mem_flags, HOST_SITE) { threads::barrier(site); }
inline void simdgroup_barrier(mem_flags, HOST_SITE) { threads::exchange(&site, 4, site, nullptr); }

#endif

HOST_REDUCTION(simd_sum, a + b)
HOST_REDUCTION(simd_max, max(a, b))
HOST_REDUCTION(simd_min, min(a, b))
HOST_SHUFFLE(simd_shuffle, n)
HOST_SHUFFLE(simd_broadcast, n)
HOST_SHUFFLE(simd_shuffle_xor, lane ^ n)
HOST_SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)

}  // namespace metal

using namespace metal;

// A kernel's attribute parameters

#ifndef __OPENCL_CPP_VERSION__
namespace built_in {
#define HOST_AXES(name, value)                        \
  inline uint3 name() {                               \
    const threads::Position p = threads::position();  \
    uint3 axes;                                       \
    for (int i = 0; i < 3; i++) axes[i] = value;      \
    return axes;                                      \
  }
HOST_AXES(thread_position_in_grid, p.group[i] * p.nominal_size[i] + p.in_group[i])
HOST_AXES(thread_position_in_threadgroup, p.in_group[i])
HOST_AXES(threadgroup_position_in_grid, p.group[i])
HOST_AXES(threadgroups_per_grid, p.groups[i])
HOST_AXES(threads_per_grid, p.grid[i])
HOST_AXES(threads_per_threadgroup, p.size[i])
inline uint thread_index_in_threadgroup() { return threads::position().index; }
inline uint thread_index_in_simdgroup() { return thread_index_in_threadgroup() % 32; }
inline uint simdgroup_index_in_threadgroup() { return thread_index_in_threadgroup() / 32; }
}  // namespace built_in
#endif
