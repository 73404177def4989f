// Metal's scalar and vector types.

#pragma once

#include <stdint.h>

#include <type_traits>

namespace emulation {

template <typename T>
concept Number = std::is_arithmetic_v<T>;

// A 16-bit float that rounds to nearest even. Metal converts implicitly to half, but not to bfloat.
template <bool BRAIN>
struct Narrow {
  uint16_t bits;

  Narrow() = default;
  template <Number U>
  explicit(BRAIN) Narrow(U value) : bits(round(static_cast<float>(value))) {}
  explicit Narrow(Narrow<!BRAIN> other) : bits(round(other)) {}

  // The volatile overloads serve the constant address space: see translate.py.
  Narrow(const Narrow&) = default;
  Narrow& operator=(const Narrow&) = default;
  template <typename = void>
  Narrow(const volatile Narrow& other) : bits(other.bits) {}
  template <typename = void>
  void operator=(const volatile Narrow& other) { bits = other.bits; }
  operator float() const volatile { return widen(bits); }

  __attribute__((always_inline)) static float widen(uint32_t bits) {
    if (BRAIN) return __builtin_bit_cast(float, bits << 16);
    const uint32_t size = bits & 0x7fff;
    const float value = size >= 0x7c00 ? __builtin_bit_cast(float, size << 13 | 0x7f800000)
                                       : __builtin_bit_cast(float, size << 13) * 0x1p112f;
    return bits & 0x8000 ? -value : value;
  }

  static uint16_t round(float value) {
    if (value != value) return 0x7fff;
    const uint32_t all = __builtin_bit_cast(uint32_t, value), sign = all >> 16 & 0x8000;
    if (BRAIN) return (all + 0x7fff + (all >> 16 & 1)) >> 16;
    const float size = __builtin_fabsf(value);
    if (size >= 65520.0f) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | static_cast<uint32_t>(__builtin_rintf(size * 0x1p24f));
    const uint32_t rebased = (all & 0x7fffffff) - (112u << 23);
    return sign | (rebased + 0xfff + (rebased >> 13 & 1)) >> 13;
  }
};

using Half = Narrow<false>;
using BFloat = Narrow<true>;

#define NARROW_OPERATOR(op)                                     \
  template <bool BRAIN>                                         \
  Narrow<BRAIN> operator op(Narrow<BRAIN> a, Narrow<BRAIN> b) { \
    return Narrow<BRAIN>(float(a) op float(b));                 \
  }
NARROW_OPERATOR(+) NARROW_OPERATOR(-) NARROW_OPERATOR(*) NARROW_OPERATOR(/)
#undef NARROW_OPERATOR

template <typename T, int N>
struct Components;
template <typename T>
struct Components<T, 2> { T x, y; };
template <typename T>
struct Components<T, 3> { T x, y, z; };
template <typename T>
struct Components<T, 4> { T x, y, z, w; };

}  // namespace emulation

namespace metal {

template <typename T, int N>
struct alignas(sizeof(T) * (N == 3 ? 4 : N)) vec : emulation::Components<T, N> {
  vec() = default;
  template <typename... U>
    requires(sizeof...(U) == N && (std::is_convertible_v<U, T> && ...))
  vec(U... values) : emulation::Components<T, N>{static_cast<T>(values)...} {}
  vec(T value) {
    for (int i = 0; i < N; ++i) (*this)[i] = value;
  }
  T& operator[](int i) { return reinterpret_cast<T*>(this)[i]; }
  T operator[](int i) const { return reinterpret_cast<const T*>(this)[i]; }
};

using uint3 = vec<uint32_t, 3>;
using ulong2 = vec<uint64_t, 2>;
using float4 = vec<float, 4>;

}  // namespace metal
