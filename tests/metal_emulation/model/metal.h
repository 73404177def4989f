// The part of <metal_stdlib>, and of MLX's preamble, that the model knows.

#pragma once

#include "runtime.h"

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using float16_t = emulation::Half;
using bfloat16_t = emulation::BFloat;

// As macros these cannot name a variable, just as in Metal.
#define half ::emulation::Half
#define bfloat ::emulation::BFloat
#define METAL_FUNC inline
#define INFINITY __builtin_inff()

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To result;
  __builtin_memcpy(static_cast<void*>(&result), &value, sizeof(To));
  return result;
}

namespace metal {

template <typename T>
using remove_addrspace_t = T;

// Mixed argument types are ambiguous in Metal too.
template <emulation::Number T>
T min(T a, T b) { return b < a || a != a ? b : a; }
template <emulation::Number T>
T max(T a, T b) { return b > a || a != a ? b : a; }
template <emulation::Number T>
T clamp(T value, T low, T high) { return min(max(value, low), high); }

#define FLOAT_FUNCTIONS                                                           \
  inline float abs(float x) { return __builtin_fabsf(x); }                        \
  inline float cos(float x) { return __builtin_cosf(x); }                         \
  inline float sin(float x) { return __builtin_sinf(x); }                         \
  inline float exp(float x) { return __builtin_expf(x); }                         \
  inline float exp2(float x) { return __builtin_exp2f(x); }                       \
  inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); } \
  inline float rint(float x) { return __builtin_rintf(x); }                       \
  inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
FLOAT_FUNCTIONS
namespace precise { FLOAT_FUNCTIONS }
namespace fast { FLOAT_FUNCTIONS }
#undef FLOAT_FUNCTIONS

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  emulation::meet(emulation::Scope::group, line);
}
inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  emulation::meet(emulation::Scope::simdgroup, line);
}

// One thread runs at a time, so plain accesses are atomic. Relaxed is the one order that every Metal has.
enum memory_order { memory_order_relaxed };

template <typename T>
class atomic {
  T value;
  friend T atomic_load_explicit(const atomic* at, memory_order) { return at->value; }
  friend void atomic_store_explicit(atomic* at, T value, memory_order) { at->value = value; }
  friend T atomic_fetch_add_explicit(atomic* at, T value, memory_order) {
    const T old = at->value;
    at->value += value;
    return old;
  }
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

}  // namespace metal

#include "simd.h"

using namespace metal;
