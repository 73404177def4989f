// Arithmetic on pairs of 16-bit floats held in one register, and the decoding of quantised weights.
// BFLOAT chooses bfloat16 over float16, and TYPE is the same choice as PTX spells it.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

INLINE constexpr u32 both(u32 half) { return half * 0x10001u; }

// Volatile, so that the rounding stays where it is written and the floats' registers become free there.
INLINE u32 round_pair(float low, float high) {
  u32 pair;
  asm volatile("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float widen(u16 half) {
  float value;
  asm("cvt.f32." TYPE " %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

INLINE u32 multiply_pairs(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn." TYPE "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

INLINE u32 subtract_pairs(u32 a, u32 b) {
  u32 pair;
  asm("sub.rn." TYPE "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// (word & mask) | others in one instruction. With two constants, the compiler takes two.
INLINE u32 masked_or(u32 word, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}

// The forms that flush subnormals are one instruction each.
INLINE float silu(float gate) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float exponential, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(gate * -LOG2_E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + exponential));
  return gate * sigmoid;
}

// One group's scale and bias. A weight is code * scale + bias, rounded once, as in mx.dequantize.
struct Affine {
  // Conversion instructions are slow, so a code becomes a float by being placed in a mantissa. Eight bits
  // overflow bfloat16's, but they read as code * 2^-133 under a zero exponent, which a product brings to
  // code / 64. The scale then carries the 64.
  static constexpr bool SUBNORMAL = BFLOAT && BITS == 8;
  static constexpr u32 TWO_TO_127 = 0x7f00, SIXTY_FOUR = 0x4280;
  // The power of two at which the last bit of the mantissa is worth 1.
  static constexpr u32 UNIT_STEP = BFLOAT ? 0x4300 : 0x6400;

  // Each is in both halves of its word.
  u32 scale, bias;

  static INLINE Affine of(u32 scale, u32 bias) {
    const u32 scales = __byte_perm(scale, 0, 0x1010);
    return {SUBNORMAL ? multiply_pairs(scales, both(SIXTY_FOUR)) : scales, __byte_perm(bias, 0, 0x1010)};
  }

  // `codes` holds two neighbouring codes in its lowest bits, and nothing else.
  INLINE u32 decode(u32 codes) const {
    constexpr u32 EXPONENT = SUBNORMAL ? 0 : both(UNIT_STEP);
    const u32 placed =
        BITS == 8 ? __byte_perm(codes, EXPONENT, 0x5150) : masked_or(codes * 0x1001u, both(0xf), EXPONENT);
    const u32 values =
        SUBNORMAL ? multiply_pairs(placed, both(TWO_TO_127)) : subtract_pairs(placed, EXPONENT);
    return multiply_add_pairs(values, scale, bias);
  }
};
