// Shuffles and reductions across a simdgroup. Every lane that has not returned must make the call.

#pragma once

#include "runtime.h"

namespace emulation {

// Metal's simd functions take neither bfloat, bool nor 64-bit values.
template <typename T>
concept Shared = (Number<T> && sizeof(T) <= 4 && !std::is_same_v<T, bool>) || std::is_same_v<T, Half>;

template <Shared T>
struct Lanes {
  Gathered all;

  Lanes(T mine, int line) {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &mine, sizeof(T));
    all = gather(bits, line);
  }

  // An absent lane's value is undefined, here all ones: NaN for a float.
  T at(unsigned lane) const {
    const uint64_t bits = lane < LANES && all.present[lane] ? all.bits[lane] : ~0ull;
    T value;
    __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof(T));
    return value;
  }

  template <typename Combine>
  T fold(T total, unsigned count, Combine combine) const {
    for (unsigned lane = 0; lane < count; ++lane) {
      if (all.present[lane]) total = combine(total, at(lane));
    }
    return total;
  }

  T sum(unsigned count) const {
    return fold(T(0), count, [](T a, T b) { return T(a + b); });
  }
};

inline unsigned lane() { return position().thread_index_in_simdgroup; }

}  // namespace emulation

namespace metal {

template <emulation::Shared T>
T simd_shuffle(T value, uint16_t from, int line = __builtin_LINE()) {
  return emulation::Lanes<T>(value, line).at(from);
}
template <emulation::Shared T>
T simd_shuffle_xor(T value, uint16_t mask, int line = __builtin_LINE()) {
  return emulation::Lanes<T>(value, line).at(emulation::lane() ^ mask);
}
template <emulation::Shared T>
T simd_sum(T value, int line = __builtin_LINE()) {
  return emulation::Lanes<T>(value, line).sum(emulation::LANES);
}
template <emulation::Shared T>
T simd_prefix_exclusive_sum(T value, int line = __builtin_LINE()) {
  return emulation::Lanes<T>(value, line).sum(emulation::lane());
}
template <emulation::Shared T>
T simd_max(T value, int line = __builtin_LINE()) {
  const auto larger = [](T a, T b) { return b > a ? b : a; };
  return emulation::Lanes<T>(value, line).fold(value, emulation::LANES, larger);
}

}  // namespace metal
