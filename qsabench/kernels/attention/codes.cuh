// The 8-bit operands as quantise.cu writes them and attend.cu reads them.
//
// Each is stored as the tensor cores want it in shared memory, swizzle included, so that one plain copy
// loads it. A head's queries are rows of WIDTH codes. Its keys and values are tiles of KEY_TILE tokens: first
// a row for each key, and then a row of KEY_TILE codes for each channel of the values.
//
// wgmma deals the columns of a product to the four lanes of a quad, two at a time. The rows are shuffled so
// that a lane gets KEY_GROUP neighbouring keys, which share a scale, and runs of eight channels.

constexpr int KEY_TILE = 128, KEY_GROUP = 32;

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

__device__ __forceinline__ float smaller(float a, float b) { return -larger(-a, -b); }

// The largest value among COUNT neighbouring lanes.
template <int COUNT>
__device__ __forceinline__ float largest_of_lanes(float value) {
#pragma unroll
  for (int step = 1; step < COUNT; step *= 2) value = larger(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
