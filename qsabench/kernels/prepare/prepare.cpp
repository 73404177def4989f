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

// Each lane of `packed` holds one float32 channel, or two neighbouring ones of 16 bits.
template <typename Element>
INLINE Floats<LANES> plus_squares(Floats<LANES> total, Floats<LANES> packed) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return total + packed * packed;
  } else {
    const auto x = load<2 * LANES>(reinterpret_cast<const Element*>(&packed));
    return (total + x.even * x.even) + x.odd * x.odd;
  }
}

// Lane i is the sum of the squares of `row(i)`. They are added one channel after another, as MLX adds them, so
// the rows are first transposed: each vector then holds the same 32 bits of every row.
INLINE Floats<LANES> squares(auto row) {
  constexpr int PER_LANE = sizeof(float) / sizeof(T), STEP = LANES * PER_LANE;
  Floats<LANES> total = {};
  const auto add = [&]<int COUNT>(int at) ALWAYS {
    Floats<LANES> tile[LANES] = {};
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) __builtin_memcpy(&tile[i], row(i) + at, COUNT * sizeof(T));
    transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i * PER_LANE < COUNT; ++i) total = plus_squares<T>(total, tile[i]);
  };
  for (int at = 0; at + STEP <= WIDTH; at += STEP) add.template operator()<STEP>(at);
  if constexpr (WIDTH % STEP > 0) add.template operator()<WIDTH % STEP>(WIDTH / STEP * STEP);
  return total;
}

// One head of one token. It is normalised as it is read, and rounded where MLX does: after the scaling, and
// again after the weight.
template <bool NORMED>
struct Row {
  const T* values;
  const T* weight;
  float scale;
};

template <int COUNT, bool NORMED>
INLINE Channels<COUNT> channels(Row<NORMED> row, int at) {
  const Channels<COUNT> x = load<COUNT>(row.values + at);
  if constexpr (NORMED) return rounded<T>(rounded<T>(x * row.scale) * load<COUNT>(row.weight + at));
  else return x;
}

template <int COUNT>
INLINE Channels<COUNT> product(Channels<COUNT> x, Channels<COUNT> factor) {
  if constexpr (ROUND_PRODUCTS) return rounded<T>(x * factor);
  else return x * factor;
}

INLINE void rotate_halves(auto row, const float* cos, const float* sin, T* out) {
  for_steps<0, PAIRS>([&]<int COUNT>(int at) ALWAYS {
    const Channels<COUNT> a = channels<COUNT>(row, at), b = channels<COUNT>(row, PAIRS + at);
    const Channels<COUNT> c = arranged<COUNT>(cos + at), s = arranged<COUNT>(sin + at);
    store(out + at, product(a, c) - product(b, s));
    store(out + PAIRS + at, product(a, s) + product(b, c));
  });
}

INLINE void rotate_neighbours(auto row, const float* cos, const float* sin, T* out) {
  for_steps<0, PAIRS, LANES>([&]<int N>(int at) ALWAYS {
    const Channels<2 * N> x = channels<2 * N>(row, 2 * at), partners = {x.odd, x.even};
    const auto c = read<Floats<N>>(cos + at), s = read<Floats<N>>(sin + at);
    store(out + 2 * at, product(x, {c, c}) + product(partners, {-s, s}));
  });
}

template <int BEGIN, bool NORMED>
INLINE void copy_from(Row<NORMED> row, T* out) {
  if constexpr (NORMED) {
    for_steps<BEGIN, WIDTH>([&]<int COUNT>(int at) ALWAYS { store(out + at, channels<COUNT>(row, at)); });
  } else if (row.values != out) {
    for_steps<BEGIN, WIDTH, LANES * sizeof(float) / sizeof(T)>(
        [&]<int N>(int at) ALWAYS { __builtin_memcpy(out + at, row.values + at, N * sizeof(T)); });
  }
}

// Fetches the next block while this one is worked on, one row for each and in the order of memory. The
// processor's own prefetcher does not follow rows that lie a token apart.
struct Ahead {
  int64_t token, head = 0;

  INLINE void fetch(const Operand& x) {
    constexpr int CACHE_LINE = 64;
    if (token >= x.tokens) return;
    const T* row = static_cast<const T*>(x.in) + token * x.token_stride + head * x.head_stride;
    for (int at = 0; at < WIDTH; at += CACHE_LINE / sizeof(T)) __builtin_prefetch(row + at);
    if (++head == x.heads) head = 0, ++token;
  }
};

// One head of `count` tokens from `first` on.
INLINE void prepare_run(const Operand& x, const Angles& angles, Ahead& ahead, int64_t head, int64_t first,
                        int count) {
  const T* rows = static_cast<const T*>(x.in) + first * x.token_stride + head * x.head_stride;
  T* const out = static_cast<T*>(x.out) + (head * x.tokens + first) * WIDTH;
  int64_t stride = x.token_stride;
  // Scattered channels are gathered into `out`, and worked on there in place.
  if (x.channel_stride != 1) {
    for (int i = 0; i < count; ++i) {
      for (int at = 0; at < WIDTH; ++at) out[i * WIDTH + at] = rows[i * stride + at * x.channel_stride];
    }
    rows = out, stride = WIDTH;
  }
  const auto write_rows = [&](auto row) ALWAYS {
    if (!x.cos) {
      for (int i = 0; i < count; ++i) ahead.fetch(x), copy_from<0>(row(i), out + i * WIDTH);
      return;
    }
    for (int i = 0; i < count; ++i) {
      ahead.fetch(x);
      if constexpr (INTERLEAVED) rotate_neighbours(row(i), angles.cos[i], angles.sin[i], out + i * WIDTH);
      else rotate_halves(row(i), angles.cos[i], angles.sin[i], out + i * WIDTH);
      copy_from<ROTATED>(row(i), out + i * WIDTH);
    }
  };
  if (!x.weight) return write_rows([&](int i) ALWAYS { return Row<false>{rows + i * stride}; });
  // The scales come first and together: as one chain, every row would wait for its own square root.
  float scales[TOKEN_BLOCK];
  for (int at = 0; at < TOKEN_BLOCK; at += LANES) {
    write(scales + at, squares([&](int i) ALWAYS { return rows + (at + i < count ? at + i : 0) * stride; }));
  }
  for (float& scale : scales) scale = 1.0f / __builtin_sqrtf(scale * (1.0f / WIDTH) + x.eps);
  const T* const weight = static_cast<const T*>(x.weight);
  write_rows([&](int i) ALWAYS { return Row<true>{rows + i * stride, weight, scales[i]}; });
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
    Ahead ahead = {first + TOKEN_BLOCK};
    for (int64_t head = 0; head < x.heads; ++head) prepare_run(x, angles, ahead, head, first, count);
  }
}
