// The preparation of q and k, ending in the codes of codes.cuh. cuda.py supplies the constants in capitals.

// A number for each channel of a head, in shared memory. The pieces take turns, so that they share no bank.
template <int WIDTH>
struct PerChannel {
  Pack<float, 4> fours[8][WIDTH / 32];

  // Each thread starts to copy one channel. That holds no register while the tokens are prepared.
  __device__ __forceinline__ void fetch(const float (&from)[WIDTH]) {
    const int c = threadIdx.x % WIDTH;
    const unsigned to = __cvta_generic_to_shared(&fours[c % 32 / 4][c / 32].at[c % 4]);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from + c) : "memory");
  }

  // Those from channel i of the thread's piece.
  __device__ __forceinline__ Pack<float, 4> from(int i) const {
    return fours[i / 4][threadIdx.x % (WIDTH / 32)];
  }
};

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

  __device__ __forceinline__ void centre(const PerChannel<WIDTH>& factors, const PerChannel<WIDTH>& offsets) {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const Pack<float, 4> factor = factors.from(i), offset = offsets.from(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) at[i + j] = fmaf(at[i + j], factor.at[j], offset.at[j]);
    }
  }

  __device__ __forceinline__ float product_with(const PerChannel<WIDTH>& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const Pack<float, 4> four = other.from(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum = fmaf(at[i + j], four.at[j], sum);
    }
    return sum_of_lanes<PIECES>(sum);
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

// MLX writes the signature. Left to itself the compiler takes too many registers for enough blocks at once.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(QUANTISE_BOUNDS)

// ---- kernel body ----
using Rows = Stager<T, WIDTH, ROTATED, INTERLEAVED, VECTOR>;
constexpr int Q_PAIRS = (Q_HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;
constexpr int K_PAIRS = (K_HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;

// The codes are padded to whole blocks of queries and whole tiles of keys, and the padding is written too.
const int blocks = (q_shape[1] + QUERY_BLOCK - 1) / QUERY_BLOCK;
const int tiles = (k_shape[1] + KEY_TILE - 1) / KEY_TILE;
const int k_jobs = tiles * (KEY_TILE / KEY_GROUP) * K_PAIRS;
const int jobs = k_jobs + blocks * (QUERY_BLOCK / KEY_GROUP) * Q_PAIRS;
const int sequence = blockIdx.x / jobs;
const bool keys = blockIdx.x % jobs < k_jobs;
const int job = blockIdx.x % jobs - (keys ? 0 : k_jobs);
// Heads vary fastest, so that blocks which run together read whole rows.
const int pair = keys ? job % K_PAIRS : job % Q_PAIRS, group = keys ? job / K_PAIRS : job / Q_PAIRS;

// With an odd number of heads, both halves of a block do the last one, and write the same.
const unsigned heads = keys ? K_HEADS : Q_HEADS, own = threadIdx.x / WIDTH;
const unsigned head = min(pair * HEADS_PER_BLOCK + own, heads - 1), place = sequence * heads + head;
const Centring<WIDTH>& centring =
    reinterpret_cast<const Centring<WIDTH>*>(centrings)[keys ? place : place / (Q_HEADS / K_HEADS)];
const auto& of_operand = keys ? centring.keys : centring.queries;
__shared__ PerChannel<WIDTH> factors[HEADS_PER_BLOCK], offsets[HEADS_PER_BLOCK], shifts[HEADS_PER_BLOCK];
factors[own].fetch(of_operand.factors);
offsets[own].fetch(of_operand.offsets);
shifts[own].fetch(centring.shift);

__shared__ typename Rows::Head staged[HEADS_PER_BLOCK];
const Rows rows{{cos_table, cos_table_strides[0], 0, cos_table_strides[1]},
                {sin_table, sin_table_strides[0], 0, sin_table_strides[1]},
                __int_as_float(EPS_BITS)};
const auto source_of = [&](int row) { return int2{group * KEY_GROUP + row, pair}; };
if (keys) {
  rows.template stage<K_HEADS, K_NORM, HEADS_PER_BLOCK>(
      staged, sequence_of<VECTOR>(k, k_strides, sequence), {k_norm, 0, 0, k_norm_strides[0]}, k_shape[1],
      source_of);
} else {
  rows.template stage<Q_HEADS, Q_NORM, HEADS_PER_BLOCK>(
      staged, sequence_of<VECTOR>(q, q_strides, sequence), {q_norm, 0, 0, q_norm_strides[0]}, q_shape[1],
      source_of);
}

const int row = threadIdx.x % WIDTH / Rows::PIECES, piece = threadIdx.x % Rows::PIECES;
const unsigned token = group * KEY_GROUP + row;
asm volatile("cp.async.wait_all;" ::: "memory");
__syncthreads();
Channels<WIDTH> channels;
channels.read(staged[head % HEADS_PER_BLOCK][row][piece]);
channels.centre(factors[own], offsets[own]);
const float bias = keys ? channels.product_with(shifts[own]) : 0.0f;
channels.rotate();

if (keys) {
  __shared__ float of_warps[HEADS_PER_BLOCK][WIDTH / 32];
  const float largest = largest_of_lanes<32>(channels.largest());
  if (threadIdx.x % 32 == 0) of_warps[own][threadIdx.x % WIDTH / 32] = largest;
  __syncthreads();
  const float scale = larger(largest_of_lanes<Rows::PIECES>(of_warps[own][piece]) / 127, TINY);
  const size_t key = size_t{place} * tiles * KEY_TILE + token;
  channels.store(k_codes + key / KEY_TILE * KEY_TILE * WIDTH, row_of_key(token % KEY_TILE), 1.0f / scale);
  if (piece == 0) reinterpret_cast<float2*>(k_extras)[key] = {scale, bias};
} else {
  // The centring is found again, to hold no register.
  const unsigned key_head = sequence * K_HEADS + head / (Q_HEADS / K_HEADS);
  const float least = fmaxf(reinterpret_cast<const Centring<WIDTH>*>(centrings)[key_head].least_scale, TINY);
  const float softmax = __int_as_float(SCALE_BITS) / WIDTH;
  const float scale = larger(largest_of_lanes<Rows::PIECES>(channels.largest()) * (softmax / 127), least);
  auto& block = reinterpret_cast<QueryBlock<WIDTH>*>(q_blocks)[place * blocks + token / QUERY_BLOCK];
  channels.store(block.codes, token % QUERY_BLOCK, softmax / scale);
  if (piece == 0) {
    block.terms[token % QUERY_BLOCK] = Terms::of_query(scale);
    block.scales[place_of_scale(token % QUERY_BLOCK)] = scale;
  }
}
