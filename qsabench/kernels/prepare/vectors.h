// Vectors of float32, loaded from and stored to bfloat16, float16 or float32, in GCC's and Clang's vector
// extensions. Only the conversions name instructions, since compilers do not find the best ones alone.
#pragma once

#include <stdint.h>

#include <utility>

#if defined(__AVX2__) || defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS

#if defined(__AVX512BW__)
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

// These two work at any alignment.
template <typename To>
INLINE To read(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename From>
INLINE void write(void* to, From value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// Calls `step<N>(at)` over [BEGIN, END): the widest steps first, then ever narrower ones, so any width fits.
template <int BEGIN, int END, int N = 2 * LANES, typename Step>
INLINE void for_steps(Step step) {
  constexpr int REST = BEGIN + (END - BEGIN) / N * N;
#pragma GCC unroll 8
  for (int at = BEGIN; at < REST; at += N) step.template operator()<N>(at);
  if constexpr (REST < END) for_steps<REST, END, N / 2>(step);
}

// Lane i of the result is lane `pick(i)` of `x` followed by `y`.
template <int N, typename Pick>
INLINE Floats<N> shuffle(Floats<N> x, Floats<N> y, Pick) {
  return [&]<uint32_t... I>(std::integer_sequence<uint32_t, I...>) ALWAYS -> Floats<N> {
#if defined(__clang__)
    return __builtin_shufflevector(x, y, Pick{}(I)...);
#else
    return __builtin_shuffle(x, y, Words<N>{Pick{}(I)...});
#endif
  }(std::make_integer_sequence<uint32_t, N>{});
}

// Lane j of vector i changes places with lane i of vector j.
template <int STEP = 1>
INLINE void transpose(Floats<LANES> (&rows)[LANES]) {
#pragma GCC unroll 16
  for (int at = 0; at < LANES; ++at) {
    if (at & STEP) continue;
    const Floats<LANES> x = rows[at], y = rows[at + STEP];
    rows[at] = shuffle<LANES>(x, y, [](uint32_t i) { return i & STEP ? LANES + i - STEP : i; });
    rows[at + STEP] = shuffle<LANES>(x, y, [](uint32_t i) { return i & STEP ? LANES + i : i + STEP; });
  }
  if constexpr (2 * STEP < LANES) transpose<2 * STEP>(rows);
}

#if defined(__F16C__)
INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE float from_half(uint16_t bits) { return vcvt_f32_f16(as<float16x4_t>(vdup_n_u16(bits)))[0]; }
INLINE uint16_t to_half(float x) { return as<uint16x4_t>(vcvt_f16_f32(vdupq_n_f32(x)))[0]; }
#else
INLINE float from_half(uint16_t bits) { return as<_Float16>(bits); }
INLINE uint16_t to_half(float x) { return as<uint16_t>(static_cast<_Float16>(x)); }
#endif

template <int N>
INLINE Floats<N> from_halves(Shorts<N> bits) {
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
INLINE Shorts<N> to_halves(Floats<N> x) {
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

// The nearest bfloat16, ties to even, in the upper half of each word. The lower half is left over.
// A NaN must have a lower half of zeros, or the carry could turn it into a number. Those of bfloat16 values
// have, as have those that arithmetic makes, and `with_short_nans` sees to any other float.
template <int N>
INLINE Words<N> nearest_bfloat16(Floats<N> x) {
  const auto bits = as<Words<N>>(x);
  return bits + 0x7fff + (bits >> 16 & 1);
}

template <int N>
INLINE Floats<N> with_short_nans(Floats<N> x) {
  return x == x ? x : __builtin_nanf("");
}

// The upper half of each word of `even`, and then of `odd`, in one word.
template <int N>
INLINE Words<N> upper_halves(Words<N> even, Words<N> odd) {
#if defined(__AVX2__)
  if constexpr (N == 8) {
    return as<Words<N>>(_mm256_blend_epi16(as<__m256i>(even >> 16), as<__m256i>(odd), 0xaa));
  }
#endif
  return even >> 16 | (odd & 0xffff0000);
}

// COUNT neighbouring channels, the even ones apart from the odd. Two bfloat16 values fill one word, so a
// shift and a mask give this form, where widening them in order would take a shuffle for every vector.
// A single channel leaves `odd` at zero.
template <int COUNT>
struct Channels {
  static constexpr int N = (COUNT + 1) / 2;
  Floats<N> even, odd;

  INLINE Channels operator+(Channels other) const { return {even + other.even, odd + other.odd}; }
  INLINE Channels operator-(Channels other) const { return {even - other.even, odd - other.odd}; }
  INLINE Channels operator*(Channels other) const { return {even * other.even, odd * other.odd}; }
  INLINE Channels operator*(float factor) const { return {even * factor, odd * factor}; }
};

#if defined(__AVX512BF16__)
constexpr Words<16> LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The even channels as bfloat16, and then the odd ones. This flushes values under 1.2e-38 to zero.
INLINE __m512i to_bfloat16(Channels<32> x) {
  return as<__m512i>(_mm512_cvtne2ps_pbh(as<__m512>(x.odd), as<__m512>(x.even)));
}
#endif

template <int COUNT, typename T>
INLINE Channels<COUNT> load(const T* from) {
  constexpr int N = Channels<COUNT>::N;
  if constexpr (COUNT == 1) {
    const T padded[2] = {*from, T{}};
    return as<Channels<1>>(load<2>(padded));
  } else if constexpr (__is_same(T, bfloat16)) {
    auto words = read<Words<N>>(from);
#if defined(__AVX2__)
    // GCC would read them twice, and MLX's buffers are not aligned to cache lines.
    if constexpr (N == LANES) asm("" : "+v"(words));
#endif
    return {as<Floats<N>>(words << 16), as<Floats<N>>(words & 0xffff0000)};
  } else {
    const auto half = [&](int at) ALWAYS {
      if constexpr (__is_same(T, float16)) return from_halves<N>(read<Shorts<N>>(from + at));
      else return read<Floats<N>>(from + at);
    };
    return {shuffle<N>(half(0), half(N), [](uint32_t i) { return 2 * i; }),
            shuffle<N>(half(0), half(N), [](uint32_t i) { return 2 * i + 1; })};
  }
}

template <int COUNT, typename T>
INLINE void store(T* to, Channels<COUNT> x) {
  constexpr int N = Channels<COUNT>::N;
  if constexpr (COUNT == 1) {
    T padded[2];
    store(padded, as<Channels<2>>(x));
    *to = padded[0];
#if defined(__AVX512BF16__)
  } else if constexpr (COUNT == 32 && __is_same(T, bfloat16)) {
    write(to, _mm512_permutexvar_epi16(as<__m512i>(LANE | (LANE + 16) << 16), to_bfloat16(x)));
#endif
  } else if constexpr (__is_same(T, bfloat16)) {
    write(to, upper_halves<N>(nearest_bfloat16<N>(x.even), nearest_bfloat16<N>(x.odd)));
  } else {
    const auto half = [&](int at, Floats<N> values) ALWAYS {
      if constexpr (__is_same(T, float16)) write(to + at, to_halves<N>(values));
      else write(to + at, values);
    };
    half(0, shuffle<N>(x.even, x.odd, [](uint32_t i) { return i / 2 + i % 2 * N; }));
    half(N, shuffle<N>(x.even, x.odd, [](uint32_t i) { return (N + i) / 2 + (N + i) % 2 * N; }));
  }
}

// What `x` would be after it was stored as T and loaded again.
template <typename T, int COUNT>
INLINE Channels<COUNT> rounded(Channels<COUNT> x) {
  constexpr int N = Channels<COUNT>::N;
  if constexpr (__is_same(T, float)) {
    return x;
  } else if constexpr (__is_same(T, float16)) {
    return {from_halves<N>(to_halves<N>(x.even)), from_halves<N>(to_halves<N>(x.odd))};
#if defined(__AVX512BF16__)
  } else if constexpr (COUNT == 32) {
    const auto widened = [bits = to_bfloat16(x)](Words<16> picked) ALWAYS {
      return as<Floats<16>>(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, as<__m512i>(picked << 16), bits));
    };
    return {widened(LANE), widened(LANE + 16)};
#endif
  } else {
    return {as<Floats<N>>(nearest_bfloat16<N>(x.even) & 0xffff0000),
            as<Floats<N>>(nearest_bfloat16<N>(x.odd) & 0xffff0000)};
  }
}
