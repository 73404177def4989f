// Vectors of float32, loaded from and stored to bfloat16, float16 or float32, in GCC's and Clang's vector
// extensions. Only the conversions name instructions, since compilers do not find the best ones alone.
#pragma once

#include <stdint.h>

#if defined(__AVX2__) || defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

enum class bfloat16 : uint16_t {};
enum class float16 : uint16_t {};
using float32 = float;

template <typename Element, int N>
struct VectorOf {
  typedef Element type __attribute__((vector_size(N * sizeof(Element))));
};
template <typename Element, int N>
using Vector = typename VectorOf<Element, N>::type;
template <int N>
using Floats = Vector<float, N>;
template <int N>
using Words = Vector<uint32_t, N>;
template <int N>
using Shorts = Vector<uint16_t, N>;

// Reads at any alignment.
template <typename To>
INLINE To read(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename To, typename From>
INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// Calls `step<N>(at)` over [BEGIN, END): whole vectors first, then ever narrower ones, so any width fits.
template <int BEGIN, int END, int N = LANES, typename Step>
INLINE void for_vectors(Step step) {
  constexpr int REST = BEGIN + (END - BEGIN) / N * N;
#pragma GCC unroll 8
  for (int at = BEGIN; at < REST; at += N) step.template operator()<N>(at);
  if constexpr (REST < END) for_vectors<REST, END, N / 2>(step);
}

template <int N>
INLINE float sum(Floats<N> x) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    struct Halves {
      Floats<N / 2> low, high;
    };
    const auto halves = as<Halves>(x);
    return sum<N / 2>(halves.low + halves.high);
  }
}

template <int N>
INLINE Floats<N> widen(Shorts<N> bits, bfloat16) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return as<Floats<N>>(as<Words<N>>(_mm512_cvtepu16_epi32(as<__m256i>(bits))) << 16);
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return as<Floats<N>>(as<Words<N>>(_mm256_cvtepu16_epi32(as<__m128i>(bits))) << 16);
#elif defined(__aarch64__)
  if constexpr (N == 4) return as<Floats<N>>(vshll_n_u16(as<uint16x4_t>(bits), 16));
#endif
  return as<Floats<N>>(__builtin_convertvector(bits, Words<N>) << 16);
}

// The nearest bfloat16, ties to even, in the upper half of each word. The carry could turn a NaN into zero.
template <int N>
INLINE Words<N> nearest_bfloat16(Floats<N> x) {
  const auto bits = as<Words<N>>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) | as<Words<N>>(x != x);
}

template <int N>
INLINE Shorts<N> narrow(Floats<N> x, bfloat16) {
#if defined(__AVX512BF16__)
  // This flushes values under 1.2e-38 to zero.
  if constexpr (N == 16) return as<Shorts<N>>(_mm512_cvtneps_pbh(as<__m512>(x)));
#endif
  return __builtin_convertvector(nearest_bfloat16<N>(x) >> 16, Shorts<N>);
}

#if defined(__F16C__)
INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE float from_half(uint16_t bits) { return vcvt_f32_f16(as<float16x4_t>(vdup_n_u16(bits)))[0]; }
INLINE uint16_t to_half(float x) { return as<uint16x4_t>(vcvt_f16_f32(vdupq_n_f32(x)))[0]; }
#elif defined(__FLT16_MAX__)
INLINE float from_half(uint16_t bits) { return as<_Float16>(bits); }
INLINE uint16_t to_half(float x) { return as<uint16_t>(static_cast<_Float16>(x)); }
#else
// Only a float16 kernel fails to build here.
template <typename Missing>
float from_half(Missing) = delete;
template <typename Missing>
uint16_t to_half(Missing) = delete;
#endif

template <int N>
INLINE Floats<N> widen(Shorts<N> bits, float16) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return as<Floats<N>>(_mm512_cvtph_ps(as<__m256i>(bits)));
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return as<Floats<N>>(_mm256_cvtph_ps(as<__m128i>(bits)));
#elif defined(__aarch64__)
  if constexpr (N == 4) return as<Floats<N>>(vcvt_f32_f16(as<float16x4_t>(bits)));
#endif
  Floats<N> x = {};
  for (int lane = 0; lane < N; ++lane) x[lane] = from_half(bits[lane]);
  return x;
}

template <int N>
INLINE Shorts<N> narrow(Floats<N> x, float16) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return as<Shorts<N>>(_mm512_cvtps_ph(as<__m512>(x), _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return as<Shorts<N>>(_mm256_cvtps_ph(as<__m256>(x), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  if constexpr (N == 4) return as<Shorts<N>>(vcvt_f16_f32(as<float32x4_t>(x)));
#endif
  Shorts<N> bits = {};
  for (int lane = 0; lane < N; ++lane) bits[lane] = to_half(x[lane]);
  return bits;
}

template <int N, typename T>
INLINE Floats<N> load(const T* from) {
  if constexpr (sizeof(T) == sizeof(float)) return read<Floats<N>>(from);
  else return widen<N>(read<Shorts<N>>(from), T{});
}

template <int N, typename T>
INLINE void store(T* to, Floats<N> x) {
  if constexpr (sizeof(T) == sizeof(float)) {
    __builtin_memcpy(to, &x, sizeof x);
  } else {
    const Shorts<N> bits = narrow<N>(x, T{});
    __builtin_memcpy(to, &bits, sizeof bits);
  }
}

// What `x` would be after a store and a load.
template <int N, typename T>
INLINE Floats<N> rounded(Floats<N> x) {
  if constexpr (sizeof(T) == sizeof(float)) return x;
#if !defined(__AVX512BF16__)
  else if constexpr (__is_same(T, bfloat16)) return as<Floats<N>>(nearest_bfloat16<N>(x) & 0xffff0000);
#endif
  else return widen<N>(narrow<N>(x, T{}), T{});
}
