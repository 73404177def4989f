// The preparation of q, k and v, ending in the 8-bit operands of codes.cuh. plain.py defines the codes, and
// cuda.py supplies the constants in capitals.

// Stores 16 codes where the tensor cores expect them, in a matrix whose rows have ROW_BYTES.
template <int ROW_BYTES>
__device__ __forceinline__ void store_codes(uint8_t* matrix, int row, int column, uint4 codes) {
  const unsigned offset = row * ROW_BYTES + column;
  *reinterpret_cast<uint4*>(matrix + (offset ^ (offset >> 3 & (ROW_BYTES - 16)))) = codes;
}

// A thread's 32 channels of a prepared query or key. Neighbouring lanes hold the rest of the head.
template <int WIDTH>
struct Channels {
  static constexpr int PIECES = WIDTH / 32;

  float at[32];

  template <typename T>
  __device__ __forceinline__ void read(const Pack<T, 8>* packs) {
#pragma unroll
    for (int i = 0; i < 32; i += 8) {
      const Pack<T, 8> pack = packs[i / 8];
#pragma unroll
      for (int j = 0; j < 8; ++j) at[i + j] = static_cast<float>(pack.at[j]);
    }
  }

  __device__ __forceinline__ void subtract(const float* centre) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(centre + i));
      at[i] -= four.x, at[i + 1] -= four.y, at[i + 2] -= four.z, at[i + 3] -= four.w;
    }
  }

  // Multiplies the head by a Hadamard matrix of ones and minus ones.
  __device__ __forceinline__ void rotate() {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (i & step) continue;
        const float a = at[i], b = at[i + step];
        at[i] = a + b, at[i + step] = a - b;
      }
    }
#pragma unroll
    for (int step = 1; step < PIECES; step *= 2) {
      const float sign = threadIdx.x & step ? -1.0f : 1.0f;
#pragma unroll
      for (float& x : at) x = fmaf(x, sign, __shfl_xor_sync(~0u, x, step));
    }
  }

  __device__ __forceinline__ float largest() const {
    float found = 0.0f;
#pragma unroll
    for (float x : at) found = larger(found, fabsf(x));
    return found;
  }

  __device__ __forceinline__ void store(uint8_t* matrix, int row, float factor) const {
    const auto word = [&](int i) {
      return pack_codes<true>(at[i] * factor, at[i + 1] * factor, at[i + 2] * factor, at[i + 3] * factor);
    };
#pragma unroll
    for (int i = 0; i < 32; i += 16) {
      const uint4 codes{word(i), word(i + 4), word(i + 8), word(i + 12)};
      store_codes<WIDTH>(matrix, row, threadIdx.x % PIECES * 32 + i, codes);
    }
  }
};

// One tile of one head's values. Eight neighbouring lanes write the rows of four channels, 16 codes each.
template <typename T, int WIDTH>
struct ValueTile {
  View<T, 4> v;
  int head, tokens, tile;
  const float2* ranges;
  float2* grid;
  uint8_t* matrix;

  static __device__ __forceinline__ int lane() { return threadIdx.x % RANGE_PARTS; }

  // Keys past the end get no weight, so any value will do for them.
  __device__ __forceinline__ int token(int i) const {
    return min(tile * KEY_TILE + key_at(16 * lane() + i), tokens - 1);
  }

  // The first tile also writes the channel's step and offset to `grid`.
  template <typename Value>
  __device__ __forceinline__ void store(int channel, Value value) const {
    const float2 range = __ldg(ranges + lane() * WIDTH + channel);
    const float low = -largest_of_lanes<RANGE_PARTS>(-range.x), high = largest_of_lanes<RANGE_PARTS>(range.y);
    const float step = larger((high - low) / 254, larger(fabsf(low) * 0x1p-20f, TINY));
    const float offset = floorf(low / step), factor = __frcp_rn(step);
    if (tile == 0 && lane() == 0) grid[channel] = {step, offset};
    const auto code = [&](int i) { return fmaf(static_cast<float>(value(i)), factor, -offset); };
    const auto word = [&](int i) {
      return pack_codes<false>(code(i), code(i + 1), code(i + 2), code(i + 3));
    };
    const uint4 codes{word(0), word(4), word(8), word(12)};
    store_codes<KEY_TILE>(matrix, row_of_channel(channel), 16 * lane(), codes);
  }

  __device__ __forceinline__ void quantise() const {
    const int first = threadIdx.x / RANGE_PARTS * 4;
    if (v.packed()) {
      Pack<T, 4> packs[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) packs[i] = v.template load<true>(token(i), head, first);
#pragma unroll
      for (int c = 0; c < 4; ++c) store(first + c, [&](int i) { return packs[i].at[c]; });
      return;
    }
    // The values shift in one by one. Unrolled, this rare path would raise the kernel's count of registers.
    const View<T, 1> single{v.first, v.token_stride, v.head_stride, v.channel_stride};
#pragma unroll 1
    for (int channel = first; channel < first + 4; ++channel) {
      T column[16] = {};
#pragma unroll 1
      for (int next = 0; next < 16; ++next) {
#pragma unroll
        for (int i = 1; i < 16; ++i) column[i - 1] = column[i];
        column[15] = single.template load<false>(token(next), head, channel).at[0];
      }
      store(channel, [&](int i) { return column[i]; });
    }
  }
};

// ---- kernel body ----
using Rows = Stager<T, WIDTH, ROTATED, INTERLEAVED, VECTOR>;
constexpr int Q_PAIRS = (Q_HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;
constexpr int K_PAIRS = (K_HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;
constexpr int GROUPS_PER_TILE = KEY_TILE / KEY_GROUP, KEY_BYTES = KEY_TILE * WIDTH;

// The codes are padded to whole blocks of queries and whole tiles of keys, and the padding is written too.
const int q_rows = (q_shape[1] + Q_BLOCK - 1) / Q_BLOCK * Q_BLOCK;
const int tile_count = (k_shape[1] + KEY_TILE - 1) / KEY_TILE;
const int v_jobs = tile_count * K_HEADS, k_jobs = tile_count * GROUPS_PER_TILE * K_PAIRS;
const int jobs = v_jobs + k_jobs + q_rows / KEY_GROUP * Q_PAIRS;
const int sequence = blockIdx.x / jobs;
int job = blockIdx.x % jobs;

// The values go first, and from their end, which the survey has left in the cache. Heads vary fastest, so
// that blocks which run together read whole rows.
if (job < v_jobs) {
  const int head = job % K_HEADS, tile = tile_count - 1 - job / K_HEADS;
  const size_t place = static_cast<size_t>(sequence) * K_HEADS + head;
  const ValueTile<T, WIDTH> values{sequence_of<4>(v, v_strides, sequence), head, k_shape[1], tile,
                                   reinterpret_cast<const float2*>(ranges) + place * RANGE_PARTS * WIDTH,
                                   reinterpret_cast<float2*>(v_grid) + place * WIDTH,
                                   tiles + (2 * (place * tile_count + tile) + 1) * KEY_BYTES};
  return values.quantise();
}
job -= v_jobs;

const bool keys = job < k_jobs;
if (!keys) job -= k_jobs;
const int pair = keys ? job % K_PAIRS : job % Q_PAIRS, group = keys ? job / K_PAIRS : job / Q_PAIRS;
const int tokens = keys ? k_shape[1] : q_shape[1], heads = keys ? K_HEADS : Q_HEADS;

__shared__ typename Rows::Staged staged;
const Rows rows{staged,
                {cos_table, cos_table_strides[0], 0, cos_table_strides[1]},
                {sin_table, sin_table_strides[0], 0, sin_table_strides[1]},
                __int_as_float(EPS_BITS)};
const auto token_of = [&](int row) { return group * KEY_GROUP + row; };
if (keys) {
  rows.template stage<K_HEADS, K_NORM>(sequence_of<VECTOR>(k, k_strides, sequence),
                                       {k_norm, 0, 0, k_norm_strides[0]}, pair, tokens, token_of);
} else {
  rows.template stage<Q_HEADS, Q_NORM>(sequence_of<VECTOR>(q, q_strides, sequence),
                                       {q_norm, 0, 0, q_norm_strides[0]}, pair, tokens, token_of);
}

const int h = threadIdx.x / WIDTH, row = threadIdx.x % WIDTH / Rows::PIECES;
const int head = pair * HEADS_PER_BLOCK + h, token = token_of(row), piece = threadIdx.x % Rows::PIECES;
const size_t place = static_cast<size_t>(sequence) * heads + head;
Channels<WIDTH> channels;
channels.read(staged[h][row][piece]);
if (keys && head < heads) channels.subtract(centres + place * WIDTH + 32 * piece);
channels.rotate();

if (keys) {
  __shared__ float of_warps[HEADS_PER_BLOCK][WIDTH / 32];
  const float own = largest_of_lanes<32>(channels.largest());
  if (threadIdx.x % 32 == 0) of_warps[h][threadIdx.x % WIDTH / 32] = own;
  __syncthreads();
  if (head >= heads) return;
  const float scale = larger(largest_of_lanes<Rows::PIECES>(of_warps[h][piece]) / 127, TINY);
  const size_t tile = place * tile_count + token / KEY_TILE;
  channels.store(tiles + 2 * tile * KEY_BYTES, row_of_key(token % KEY_TILE), 1.0f / scale);
  if (threadIdx.x % WIDTH == 0) k_scales[tile * GROUPS_PER_TILE + group % GROUPS_PER_TILE] = scale;
} else if (head < heads) {
  const float softmax = __int_as_float(SCALE_BITS) / WIDTH;
  const float scale = larger(largest_of_lanes<Rows::PIECES>(channels.largest()) * softmax / 127, TINY);
  const size_t first_row = place * q_rows + group * KEY_GROUP;
  channels.store(q_codes + first_row * WIDTH, row, softmax / scale);
  if (piece == 0) q_scales[first_row + place_of_scale(row)] = scale * 1.4426950408889634f;
}
