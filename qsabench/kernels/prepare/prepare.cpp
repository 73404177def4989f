// RMSNorm, RoPE and the head-major layout of one operand in one pass. cpu.py supplies ELEMENT, WIDTH,
// ROTATED, INTERLEAVED and ROUND_PRODUCTS as macros. It needs nothing from MLX, so it builds anywhere.

#include "operand.h"
#include "vectors.h"

namespace {

using T = ELEMENT;
constexpr int PAIRS = ROTATED / 2;
// Tokens that are taken together. Their rows and angles stay in the cache while each head's run is written.
constexpr int64_t TOKEN_BLOCK = 16;

// A block's cosines and sines, aligned and in the order of `Channels`, so that all heads share that work.
struct Angles {
  alignas(64) float cos[TOKEN_BLOCK][PAIRS + !PAIRS];
  alignas(64) float sin[TOKEN_BLOCK][PAIRS + !PAIRS];
};

// Interleaved channels come apart into pairs by themselves, so their angles stay in order.
INLINE void arrange(const float* table, float* to) {
  for_steps<0, PAIRS>([&]<int COUNT>(int at) ALWAYS {
    constexpr int N = Channels<COUNT>::N;
    const Channels<COUNT> x = load<COUNT>(table + at);
    const Channels<COUNT> safe = {with_short_nans<N>(x.even), with_short_nans<N>(x.odd)};
    if constexpr (INTERLEAVED || COUNT == 1) store(to + at, safe);
    else write(to + at, safe.even), write(to + at + N, safe.odd);
  });
}

template <int COUNT>
INLINE Channels<COUNT> arranged(const float* from) {
  using Half = Floats<Channels<COUNT>::N>;
  return {read<Half>(from), read<Half>(from + COUNT / 2)};
}

INLINE float mean_square(const T* row) {
  Floats<LANES> whole = {};
  float rest = 0.0f;
  for_steps<0, WIDTH>([&]<int COUNT>(int at) ALWAYS {
    const Channels<COUNT> x = load<COUNT>(row + at), squares = x * x;
    if constexpr (COUNT == 2 * LANES) whole += squares.even + squares.odd;
    else rest += sum<Channels<COUNT>::N>(squares.even + squares.odd);
  });
  return (sum<LANES>(whole) + rest) / WIDTH;
}

// Rounds where MLX does: after the scaling, and again after the weight.
INLINE void normalise(const T* row, float scale, const T* weight, T* out) {
  for_steps<0, WIDTH>([&]<int COUNT>(int at) ALWAYS {
    store(out + at, rounded<T>(load<COUNT>(row + at) * scale) * load<COUNT>(weight + at));
  });
}

template <int COUNT>
INLINE Channels<COUNT> product(Channels<COUNT> x, Channels<COUNT> factor) {
  if constexpr (ROUND_PRODUCTS) return rounded<T>(x * factor);
  else return x * factor;
}

INLINE void rotate_halves(const T* row, const float* cos, const float* sin, T* out) {
  for_steps<0, PAIRS>([&]<int COUNT>(int at) ALWAYS {
    const Channels<COUNT> a = load<COUNT>(row + at), b = load<COUNT>(row + PAIRS + at);
    const Channels<COUNT> c = arranged<COUNT>(cos + at), s = arranged<COUNT>(sin + at);
    store(out + at, product(a, c) - product(b, s));
    store(out + PAIRS + at, product(a, s) + product(b, c));
  });
}

INLINE void rotate_neighbours(const T* row, const float* cos, const float* sin, T* out) {
  for_steps<0, PAIRS, LANES>([&]<int N>(int at) ALWAYS {
    const Channels<2 * N> x = load<2 * N>(row + 2 * at), partners = {x.odd, x.even};
    const auto c = read<Floats<N>>(cos + at), s = read<Floats<N>>(sin + at);
    store(out + 2 * at, product(x, {c, c}) + product(partners, {-s, s}));
  });
}

template <int BEGIN>
INLINE void copy_from(const T* row, T* out) {
  for_steps<BEGIN, WIDTH, LANES * sizeof(float) / sizeof(T)>(
      [&]<int N>(int at) ALWAYS { __builtin_memcpy(out + at, row + at, N * sizeof(T)); });
}

// The processor's own prefetcher does not follow rows that lie a token apart.
INLINE void prefetch(const T* row) {
  constexpr int CACHE_LINE = 64;
  for (int at = 0; at < WIDTH; at += CACHE_LINE / sizeof(T)) __builtin_prefetch(row + at);
}

// One head of `count` tokens from `first` on. Each step is a loop of its own over these rows, which are in
// the cache by then: as one chain, every head would wait for its own square root.
INLINE void prepare_run(const Operand& x, const Angles& angles, int64_t head, int64_t first, int count) {
  const T* const given = static_cast<const T*>(x.in) + first * x.token_stride + head * x.head_stride;
  T* const out = static_cast<T*>(x.out) + (head * x.tokens + first) * WIDTH;
  const T* rows = given;
  int64_t stride = x.token_stride;
  // Once a step has written the rows to `out`, the later ones work there in place.
  if (x.channel_stride != 1) {
    for (int i = 0; i < count; ++i) {
      for (int at = 0; at < WIDTH; ++at) out[i * WIDTH + at] = rows[i * stride + at * x.channel_stride];
    }
    rows = out, stride = WIDTH;
  }
  if (x.weight) {
    float scales[TOKEN_BLOCK] = {};
    for (int i = 0; i < count; ++i) scales[i] = mean_square(rows + i * stride);
    for (float& scale : scales) scale = 1.0f / __builtin_sqrtf(scale + x.eps);
    for (int i = 0; i < count; ++i) {
      normalise(rows + i * stride, scales[i], static_cast<const T*>(x.weight), out + i * WIDTH);
    }
    rows = out, stride = WIDTH;
  }
  if (x.cos) {
    for (int i = 0; i < count; ++i) {
      if (head + 1 < x.heads) prefetch(given + i * x.token_stride + x.head_stride);
      const float *cos = angles.cos[i], *sin = angles.sin[i];
      if constexpr (INTERLEAVED) rotate_neighbours(rows + i * stride, cos, sin, out + i * WIDTH);
      else rotate_halves(rows + i * stride, cos, sin, out + i * WIDTH);
      if (rows != out) copy_from<ROTATED>(rows + i * stride, out + i * WIDTH);
    }
  } else if (rows != out) {
    for (int i = 0; i < count; ++i) copy_from<0>(rows + i * stride, out + i * WIDTH);
  }
}

}  // namespace

extern "C" void prepare_operand(const Operand* given) {
  // A copy, so that the compiler knows that no store changes it.
  const Operand x = *given;
  for (int64_t first = 0; first < x.tokens; first += TOKEN_BLOCK) {
    const int count = first + TOKEN_BLOCK < x.tokens ? TOKEN_BLOCK : x.tokens - first;
    Angles angles;
    for (int i = 0; x.cos && i < count; ++i) {
      arrange(x.cos + (first + i) * PAIRS, angles.cos[i]);
      arrange(x.sin + (first + i) * PAIRS, angles.sin[i]);
    }
    for (int64_t head = 0; head < x.heads; ++head) prepare_run(x, angles, head, first, count);
  }
}
