// The 8-bit operands as quantise.cu and values.cu write them and attend.cu reads them. plain.py defines them.
//
// Each is stored as the tensor cores want it in shared memory, swizzle included, so that one plain copy
// loads it. A head's queries are blocks of QUERY_BLOCK tokens. Its keys and values are tiles of KEY_TILE.
//
// wgmma deals the columns of a product to the four lanes of a quad, two at a time. The rows are shuffled so
// that a lane gets KEY_GROUP neighbouring keys, which share a scale, and runs of eight channels.

constexpr int QUERY_BLOCK = 192, KEY_TILE = 128, KEY_GROUP = 32;

// A product of codes is under 2^21 in size, and so is a bias in the same units. The last bit of this float
// is worth 1, and so is that of every float within 2^22 of it.
constexpr float BASE = 12582912.0f;

// A value's code is stored plus this, so that the sums of its products are unsigned.
constexpr float VALUE_ZERO = 128.0f;

// Eight bfloat16. A query's terms times a key's are BASE plus the key's bias, in units of their product of
// codes. The tensor cores take sixteen terms, so they read these twice.
struct alignas(16) Terms {
  unsigned pairs[4];

  static __device__ __forceinline__ Terms of_query(float scale) {
    const float half = 0.5f / scale;
    return {{pair(0.5f, half), pair(half, remainder(half))}};
  }

  static __device__ __forceinline__ Terms of_key(float bias, float scale) {
    const float ratio = bias / scale;
    return {{pair(BASE, ratio), pair(remainder(ratio), ratio)}};
  }

  static __device__ __forceinline__ unsigned pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }

  static __device__ __forceinline__ float remainder(float x) { return x - __uint_as_float(pair(0.0f, x)); }
};

template <int CHANNELS>
struct QueryBlock {
  unsigned char codes[QUERY_BLOCK * CHANNELS];
  Terms terms[QUERY_BLOCK];
  float scales[QUERY_BLOCK];
};

// What one lane needs of a tile, behind one address.
struct alignas(16) KeyGroup {
  unsigned char gains[KEY_GROUP];
  float scale;
};

// All that a tile has but its keys' codes. `codes` has a row for each channel of the values.
template <int CHANNELS>
struct alignas(128) ValueTile {
  unsigned char codes[CHANNELS * KEY_TILE];
  Terms terms[KEY_TILE];
  KeyGroup groups[KEY_TILE / KEY_GROUP];
};

// Where a query's scale is. A lane has two queries, eight apart, and reads both scales at once.
__device__ __forceinline__ int place_of_scale(int query) {
  return query / 16 * 16 + query % 8 * 2 + query / 8 % 2;
}

// The row of a tile that holds this key.
__device__ __forceinline__ int row_of_key(int key) { return key % 32 / 2 * 8 + key / 32 * 2 + key % 2; }

// The row of a tile's values that holds this channel.
__device__ __forceinline__ int row_of_channel(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

// The key at this place in a row of values. A lane's weights then meet their values without leaving it.
__device__ __forceinline__ int key_at(int place) { return place % 16 / 4 * 32 + place / 16 * 4 + place % 4; }

// Multiplies four channels of a value by a Hadamard matrix of ones and minus ones. Twice gives four times it.
__device__ __forceinline__ void rotate_value(float (&x)[4]) {
  const float a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
}

// Four numbers, rounded and clamped to bytes, with the first in the lowest. Two take one instruction.
template <bool SIGNED>
__device__ __forceinline__ unsigned pack_codes(float a, float b, float c, float d) {
  const auto shift_in = [](float low, float high, unsigned word) {
    const int x = __float2int_rn(low), y = __float2int_rn(high);
    if constexpr (SIGNED) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(y), "r"(x));
    } else {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(y), "r"(x));
    }
    return word;
  };
  return shift_in(a, b, shift_in(c, d, 0));
}

// Unlike fmaxf and fminf these keep a NaN, which reaches the output through a scale: no code stands for it.
__device__ __forceinline__ float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The largest value among COUNT neighbouring lanes.
template <int COUNT>
__device__ __forceinline__ float largest_of_lanes(float value) {
#pragma unroll
  for (int step = 1; step < COUNT; step *= 2) value = larger(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

template <int COUNT>
__device__ __forceinline__ float sum_of_lanes(float value) {
#pragma unroll
  for (int step = 1; step < COUNT; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}
