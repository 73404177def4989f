// silu(gate) * up / scale as float8 e4m3, one tile a block. plain.py has the roundings, and tiling.py the
// order of the tiles. cuda.py supplies the constants in capitals.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

constexpr u32 AREA = TILE_TOKENS * TILE_COLUMNS;
// The vectors of each operand that a thread loads before it uses one.
constexpr u32 MOST_IN_FLIGHT = 4;

// ---- loads and stores ----

enum Policy { NORMAL, EVICT_FIRST, EVICT_LAST };

template <int POLICY>
INLINE u64 l2_policy() {
  u64 policy = 0;
  if constexpr (POLICY == EVICT_FIRST) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (POLICY == EVICT_LAST) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}

// N 16-bit floats, two to a register.
template <int N>
struct Pairs {
  u32 at[(N + 1) / 2];
};

// The cache hints are part of the instruction's name, so only the preprocessor can choose them.
#define LOAD(FORM, HINT, ...)                                                                        \
  if constexpr (POLICY == NORMAL)                                                                    \
    asm volatile("ld.global.nc" FORM ";" : __VA_ARGS__ : "l"(from));                                 \
  else if constexpr (POLICY == EVICT_FIRST)                                                          \
    asm volatile("ld.global.nc.L1::evict_first.L2::cache_hint" FORM ", " HINT ";"                    \
                 : __VA_ARGS__ : "l"(from), "l"(l2_policy<POLICY>()));                               \
  else                                                                                               \
    asm volatile("ld.global.nc.L1::evict_last.L2::cache_hint" FORM ", " HINT ";"                     \
                 : __VA_ARGS__ : "l"(from), "l"(l2_policy<POLICY>()))

template <int N, int POLICY>
INLINE Pairs<N> load(const void* from) {
  Pairs<N> to;
  if constexpr (N == 8) {
    LOAD(".v4.u32 {%0, %1, %2, %3}, [%4]", "%5", "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]),
         "=r"(to.at[3]));
  } else if constexpr (N == 4) {
    LOAD(".v2.u32 {%0, %1}, [%2]", "%3", "=r"(to.at[0]), "=r"(to.at[1]));
  } else if constexpr (N == 2) {
    LOAD(".u32 %0, [%1]", "%2", "=r"(to.at[0]));
  } else {
    LOAD(".u16 %0, [%1]", "%2", "=r"(to.at[0]));
  }
  return to;
}

INLINE u32 join(u16 low, u16 high) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

template <int N>
INLINE void store(u8* to, const u16 (&codes)[(N + 1) / 2]) {
  if constexpr (N == 8) {
    *reinterpret_cast<uint2*>(to) = make_uint2(join(codes[0], codes[1]), join(codes[2], codes[3]));
  } else if constexpr (N == 4) {
    *reinterpret_cast<u32*>(to) = join(codes[0], codes[1]);
  } else if constexpr (N == 2) {
    *reinterpret_cast<u16*>(to) = codes[0];
  } else {
    *to = static_cast<u8>(codes[0]);
  }
}

// ---- arithmetic ----

INLINE float2 widen(u32 pair) {
  if constexpr (BFLOAT) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
  } else {
    float2 wide;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
    return wide;
  }
}

// The forms that flush subnormals are one instruction each.
INLINE float silu(float gate) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float exponential, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(gate * -LOG2_E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + exponential));
  return gate * sigmoid;
}

// Two codes from two gates and two up values.
INLINE u16 quantise(u32 gates, u32 ups, float factor) {
  constexpr u32 NEGATIVE_ZEROS = 0x80008000u;
  const float2 gate = widen(gates);
  u32 activations, products;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(activations) : "f"(silu(gate.y)), "f"(silu(gate.x)));
  // A plain product of bfloat16 pairs needs Hopper. Adding -0 changes nothing, not even a zero's sign.
  asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(products) : "r"(activations), "r"(ups), "r"(NEGATIVE_ZEROS));
  const float2 product = widen(products);
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
      : "=h"(codes) : "f"(product.y * factor), "f"(product.x * factor));
  return codes;
}

// ---- tiles ----

// `firsts` and `seconds` count the tiles along the axes, in the loop order.
struct Sizes {
  u32 tokens, width, firsts, seconds, multiplier, shift;

  // By the one size that this tiling divides by: see `division` in cuda.py.
  INLINE u32 divide(u32 n) const { return __umulhi(2 * n, multiplier) >> shift; }
};

// An element's offset in the output, and that of its gate in the input.
struct Place {
  u32 code, gate;
  bool inside;
};

// This block's first token and column.
INLINE uint2 corner(const Sizes& sizes) {
  u32 first, second;
  if constexpr (BAND == 1) {
    second = sizes.divide(blockIdx.x);
    first = blockIdx.x - second * sizes.firsts;
  } else {
    const u32 start = sizes.divide(blockIdx.x / BAND) * BAND;
    const u32 within = blockIdx.x - start * sizes.seconds;
    const u32 height = min(sizes.firsts - start, static_cast<u32>(BAND));
    second = height == BAND ? within / BAND : within / height;
    first = start + within - second * height;
  }
  return make_uint2((SWAPPED ? second : first) * TILE_TOKENS, (SWAPPED ? first : second) * TILE_COLUMNS);
}

// Of the tile's `index`th element.
INLINE Place locate(const Sizes& sizes, uint2 origin, u32 index) {
  const u32 flat = blockIdx.x * AREA + index;
  u32 token, column;
  if constexpr (FLATTENED && !SWAPPED) {
    token = sizes.divide(flat);
    return {flat, flat + token * sizes.width, token < sizes.tokens};
  } else if constexpr (FLATTENED) {
    column = sizes.divide(flat);
    token = flat - column * sizes.tokens;
  } else {
    token = origin.x + index / TILE_COLUMNS;
    column = origin.y + index % TILE_COLUMNS;
  }
  const u32 code = token * sizes.width + column;
  return {code, code + token * sizes.width, token < sizes.tokens && column < sizes.width};
}

// The tile in vectors of N, none of which may cross the end of a row.
template <int N>
INLINE void run(const u16* x, const float* reciprocal, u8* output, const Sizes& sizes) {
  constexpr u32 STRIDE = THREADS * N;
  constexpr u32 STEPS = (AREA + STRIDE - 1) / STRIDE;
  constexpr u32 IN_FLIGHT = STEPS < MOST_IN_FLIGHT ? STEPS : MOST_IN_FLIGHT;
  if (AREA < STRIDE && threadIdx.x * N >= AREA) return;
  const uint2 origin = FLATTENED ? make_uint2(0, 0) : corner(sizes);
  const float factor = __uint_as_float(load<2, SCALE_POLICY>(reciprocal).at[0]);

#pragma unroll 1
  for (u32 step = 0; step < STEPS; step += IN_FLIGHT) {
    Place places[IN_FLIGHT];
    Pairs<N> gates[IN_FLIGHT], ups[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      places[i] = locate(sizes, origin, (step + i) * STRIDE + threadIdx.x * N);
      // Past an edge a thread reads the first vector, so that no branch stands between the loads.
      const u32 gate = places[i].inside ? places[i].gate : 0;
      gates[i] = load<N, GATE_POLICY>(x + gate);
      ups[i] = load<N, UP_POLICY>(x + (gate + sizes.width));
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      u16 codes[(N + 1) / 2];
#pragma unroll
      for (int p = 0; p < (N + 1) / 2; ++p) codes[p] = quantise(gates[i].at[p], ups[i].at[p], factor);
      if (places[i].inside) store<N>(output + places[i].code, codes);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const u16* __restrict__ x, const float* __restrict__ reciprocal, u8* __restrict__ output,
                u32 tokens, u32 width, u32 firsts, u32 seconds, u32 multiplier, u32 shift) {
  const Sizes sizes{tokens, width, firsts, seconds, multiplier, shift};
  // A slice of a larger array can start anywhere.
  u32 misaligned = VECTOR == 1 ? 0 : (static_cast<u32>(reinterpret_cast<u64>(x)) | 2 * width) % (2 * VECTOR);
  if (!misaligned) run<VECTOR>(x, reciprocal, output, sizes);
  // Given an `else`, the compiler puts the rare path first, and the usual one begins with a far jump.
  if constexpr (VECTOR > 1) asm volatile("" : "+r"(misaligned));
  if (misaligned) run<1>(x, reciprocal, output, sizes);
}
