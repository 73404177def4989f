// RMSNorm, RoPE and the head-major layout of one operand in one pass. cpu.py supplies ELEMENT, WIDTH,
// ROTATED and INTERLEAVED as macros. It needs nothing from MLX, so it can be built for any processor.

#include "operand.h"
#include "vectors.h"

namespace {

using T = ELEMENT;
constexpr int PAIRS = ROTATED / 2;
// Tokens that are taken together. Their rows and angles stay in the cache while each head's run is written.
constexpr int64_t TOKEN_BLOCK = 16;

// One token's head, as RoPE should see it.
template <bool NORM>
struct Head {
  const T* row;
  const T* weight;
  float scale = 1.0f;

  INLINE Head(const T* row, const T* weight, float eps) : row(row), weight(weight) {
    if constexpr (NORM) {
      Floats<LANES> whole = {};
      float rest = 0.0f;
      for_vectors<0, WIDTH>([&]<int N>(int at) ALWAYS {
        const Floats<N> x = load<N>(row + at);
        if constexpr (N == LANES) whole += x * x;
        else rest += sum<N>(x * x);
      });
      scale = 1.0f / __builtin_sqrtf((sum<LANES>(whole) + rest) / WIDTH + eps);
    }
  }

  // Rounds where MLX does: after the scaling, and again after the weight.
  template <int N>
  INLINE Floats<N> channels(int at) const {
    const Floats<N> x = load<N>(row + at);
    if constexpr (NORM) return rounded<N, T>(rounded<N, T>(x * scale) * load<N>(weight + at));
    else return x;
  }
};

template <bool NORM>
INLINE void rotate_halves(const Head<NORM>& head, const float* cos, const float* sin, T* out) {
  for_vectors<0, PAIRS>([&]<int N>(int at) ALWAYS {
    const Floats<N> a = head.template channels<N>(at), b = head.template channels<N>(PAIRS + at);
    const Floats<N> c = load<N>(cos + at), s = load<N>(sin + at);
    store<N>(out + at, a * c - b * s);
    store<N>(out + PAIRS + at, a * s + b * c);
  });
}

// A pair is one 64-bit lane, so shifts swap its channels and repeat its angle on any processor.
template <bool NORM>
INLINE void rotate_neighbours(const Head<NORM>& head, const float* cos, const float* sin, T* out) {
  for_vectors<0, PAIRS, LANES / 2>([&]<int N>(int at) ALWAYS {
    using Pairs = Vector<uint64_t, N>;
    constexpr uint64_t FIRST_SIGN = 0x80000000;
    const Pairs c = __builtin_convertvector(read<Words<N>>(cos + at), Pairs);
    const Pairs s = __builtin_convertvector(read<Words<N>>(sin + at), Pairs);
    const Floats<2 * N> x = head.template channels<2 * N>(2 * at);
    const auto partners = as<Floats<2 * N>>(as<Pairs>(x) << 32 | as<Pairs>(x) >> 32);
    const auto signed_sin = as<Floats<2 * N>>((s << 32 | s) ^ FIRST_SIGN);
    store<2 * N>(out + 2 * at, x * as<Floats<2 * N>>(c << 32 | c) + partners * signed_sin);
  });
}

template <bool NORM, bool ROPE>
INLINE void prepare_head(const Operand& x, const T* row, int64_t token, T* out) {
  const Head<NORM> head(row, static_cast<const T*>(x.weight), x.eps);
  if constexpr (ROPE) {
    const float *cos = x.cos + token * PAIRS, *sin = x.sin + token * PAIRS;
    if constexpr (INTERLEAVED) rotate_neighbours(head, cos, sin, out);
    else rotate_halves(head, cos, sin, out);
  }
  for_vectors<(ROPE ? ROTATED : 0), WIDTH>([&]<int N>(int at) ALWAYS {
    if constexpr (NORM) store<N>(out + at, head.template channels<N>(at));
    else __builtin_memcpy(out + at, row + at, N * sizeof(T));
  });
}

// `x` is a copy, so that the compiler knows that no store changes it.
template <bool NORM, bool ROPE>
void prepare_all(const Operand x) {
  for (int64_t first = 0; first < x.tokens; first += TOKEN_BLOCK) {
    const int64_t end = first + TOKEN_BLOCK < x.tokens ? first + TOKEN_BLOCK : x.tokens;
    for (int64_t head = 0; head < x.heads; ++head) {
      for (int64_t token = first; token < end; ++token) {
        const T* row = static_cast<const T*>(x.in) + token * x.token_stride + head * x.head_stride;
        T gathered[WIDTH];
        if (__builtin_expect(x.channel_stride != 1, 0)) {
          for (int at = 0; at < WIDTH; ++at) gathered[at] = row[at * x.channel_stride];
          row = gathered;
        }
        prepare_head<NORM, ROPE>(x, row, token, static_cast<T*>(x.out) + (head * x.tokens + token) * WIDTH);
      }
    }
  }
}

}  // namespace

extern "C" void prepare_operand(const Operand* x) {
  if (x->weight) x->cos ? prepare_all<true, true>(*x) : prepare_all<true, false>(*x);
  else x->cos ? prepare_all<false, true>(*x) : prepare_all<false, false>(*x);
}
