// Attention over selected blocks, reading keys and values where they lie.
//
// A block of threads takes four neighbouring rows and one key head. It lists the union of the rows' blocks,
// reads each once, and masks what a row did not select. Warp w has row w, with the heads of the group as its
// 16 rows of wgmma. Four more warps gather tiles of keys and of values, in turn, into a ring.
//
// With SPLIT, gridDim.z blocks share the list out, and leave partial results for combine.cu.

constexpr int WIDTH = 256, PANELS = WIDTH / 64, ROWS = 4, RATIO = 4, THREADS = 128 + LOADERS;
constexpr int TILE_BLOCKS = TILE / RATIO, TILE_BYTES = TILE * WIDTH * 2, STAGES = 5;
// Each row has up to MOST_KEPT blocks and a tail. The list is padded with zeros to a whole tile.
constexpr int LIST_LENGTH = ROWS * MOST_KEPT + TILE_BLOCKS;
constexpr int RING_AT = TILE_BYTES, LIST_AT = RING_AT + STAGES * TILE_BYTES;
constexpr int TOTALS_AT = LIST_AT + 4 * LIST_LENGTH, BARRIERS_AT = TOTALS_AT + 64;
static_assert(BARRIERS_AT + 16 * STAGES == SHARED_BYTES);
static_assert(2 * 4 * THREADS * ((MOST_TOKENS / RATIO / 32 / THREADS + 1) | 1) <= STAGES * TILE_BYTES);

// Finite, so that a row which has seen nothing yet does not subtract infinity from itself.
constexpr float NO_LOGIT = -1e30f;

using Tiles = Ring<STAGES, TILE_BYTES>;

// ---- the list ----
// An entry is a block's id above a bit for each row that wants it.

INLINE int first_token(u32 entry) { return (entry >> ROWS) * RATIO; }

struct Selection {
  const int* ids;
  const u8* valid;
  int kept, rows, pos;

  // The block in a row's slot, or -1. The slot after the last is the tail. No id is trusted to be in range.
  INLINE int block(int row, int slot) const {
    const int tokens = pos + row + 1, complete = tokens / RATIO;
    const bool listed = row < rows && slot < kept;
    const u64 at = u64(row) * kept + slot;
    const u32 id = listed ? ids[at] : 0, wanted = listed ? valid[at] : 0;
    if (row < rows && slot == kept && tokens % RATIO) return complete;
    return wanted && id < complete ? int(id) : -1;
  }
};

// Returns the list's length. A block's place is its rank in a bitmap, which borrows the ring. So the list
// ascends whatever the order of the ids, and all multiprocessors sweep the cache in the same direction.
INLINE int list_blocks(Selection selection, int end_token, u8* memory) {
  constexpr int ROW_THREADS = THREADS / ROWS, OWN = MOST_KEPT / ROW_THREADS + 1;
  // An odd count of words for each thread keeps them in different banks.
  const int words = (end_token / RATIO / 32 / THREADS + 1) | 1, own_word = words * threadIdx.x;
  u32* const bitmap = reinterpret_cast<u32*>(memory + RING_AT);
  u32* const ranks = bitmap + words * THREADS;
  u32* const list = reinterpret_cast<u32*>(memory + LIST_AT);
  u32* const totals = reinterpret_cast<u32*>(memory + TOTALS_AT);

  const int row = threadIdx.x / ROW_THREADS;
  int blocks[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    blocks[i] = selection.block(blockIdx.x * ROWS + row, i * ROW_THREADS + threadIdx.x % ROW_THREADS);
  }
#pragma unroll 1
  for (int i = 0; i < words; ++i) bitmap[own_word + i] = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < LIST_LENGTH / 4; i += THREADS) reinterpret_cast<uint4*>(list)[i] = {};
  __syncthreads();
#pragma unroll
  for (const int block : blocks) {
    if (block >= 0) atomicOr(bitmap + (block >> 5), 1u << (block & 31));
  }
  __syncthreads();
  u32 count = 0;
#pragma unroll 1
  for (int i = 0; i < words; ++i) count += __popc(bitmap[own_word + i]);
  u32 rank = sum_before(count, totals);
#pragma unroll 1
  for (int i = 0; i < words; ++i) ranks[own_word + i] = rank, rank += __popc(bitmap[own_word + i]);
  if (threadIdx.x == THREADS - 1) totals[THREADS / 32] = rank;
  __syncthreads();
#pragma unroll
  for (const int block : blocks) {
    if (block < 0) continue;
    const u32 earlier = bitmap[block >> 5] & ((1u << (block & 31)) - 1);
    atomicOr(list + ranks[block >> 5] + __popc(earlier), block << ROWS | 1 << row);
  }
  __syncthreads();
  return totals[THREADS / 32];
}

// ---- loading ----
// A loading warp fills 16 rows of a tile, one with each instruction.

INLINE void load_queries(u32 tile, Copier copier, const u16* heads, int count) {
  const u32 lane = threadIdx.x % 32, first = threadIdx.x % LOADERS / 32 * 16;
  copier.copy<16>([&](int i) {
    return Chunk{tile + in_tile(first + i, lane), heads + i * WIDTH + 8 * lane, i < count};
  });
}

// Tokens from `end_token` on may not exist, or may hold anything, so they become zeros.
INLINE void load_tile(Tiles& ring, Copier copier, const u16* cache, const u32* entries, int end_token) {
  const u32 lane = threadIdx.x % 32, first = threadIdx.x % LOADERS / 32 * 16;
  ring.wait_until_empty();
  copier.copy<16>([&](int i) {
    const u32 entry = entries[first / RATIO + i / RATIO];
    const u16* block = cache + u64(first_token(entry)) * WIDTH + 8 * lane;
    const bool present = entry && first_token(entry) + i % RATIO < end_token;
    return Chunk{ring.tile() + in_tile(first + i, lane), block + i % RATIO * WIDTH, present};
  });
  ring.filled(copier);
}

// ---- attending ----
// A lane's sum i is in head lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.

using Sums = float[TILE / 2];

// Logits are in base 2. A lane's totals cover only its own columns.
struct Running {
  Sums out[PANELS] = {};
  float peak[2] = {NO_LOGIT, NO_LOGIT}, total[2] = {};
};

INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

INLINE void multiply_keys(Sums& logits, u32 queries, Tiles& ring) {
  ring.wait_until_full();
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < WIDTH / 16; ++slice) {
    wgmma(logits, describe_slice(queries, slice), describe_slice(ring.tile(), slice), slice > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  settle(logits);
  ring.release();
}

INLINE void scale_and_mask(Sums& logits, const u32* entries, float scale, int position) {
  const u32 lane = threadIdx.x % 32, row_bit = 1 << threadIdx.x / 32;
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) {
    const u32 entry = entries[i / 4 * 2 + lane / 2 % 2];
    const bool visible = entry & row_bit && first_token(entry) + int(lane % 2 * 2) + i % 2 <= position;
    logits[i] = visible ? logits[i] * scale : minus_infinity();
  }
}

// Turns logits into weights, and brings the running sums to their scale.
INLINE void weigh(Sums& logits, Running& running) {
  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float peak = running.peak[half];
#pragma unroll
    for (int i = 2 * half; i < TILE / 2; i += 4) peak = fmaxf(peak, fmaxf(logits[i], logits[i + 1]));
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
    factor[half] = power_of_two(running.peak[half] - peak);
    running.peak[half] = peak;
    running.total[half] *= factor[half];
  }
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) {
    logits[i] = power_of_two(logits[i] - running.peak[i / 2 % 2]);
    running.total[i / 2 % 2] += logits[i];
#pragma unroll
    for (Sums& panel : running.out) panel[i] *= factor[i / 2 % 2];
  }
}

// Values are summed down their columns, so wgmma reads them transposed, 16 tokens of one panel at a time.
INLINE void multiply_values(Running& running, const Sums& weights, Tiles& ring) {
  u32 pairs[TILE / 16][4];
#pragma unroll
  for (int i = 0; i < TILE / 4; ++i) pairs[i / 4][i % 4] = round_pair(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
  for (Sums& panel : running.out) settle(panel);
  ring.wait_until_full();
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < TILE / 16 * PANELS; ++i) {
    const u32(&a)[4] = pairs[i / PANELS];
    const u64 b = describe_slice(ring.tile(), i % PANELS * PANEL_SLICES) + i / PANELS * 2 * NEXT_ROWS;
    asm volatile(WGMMA_ADDING("{" INPUT_2 ", " INPUT_3 ", " INPUT_4 ", " INPUT_5 "}, " INPUT_1 ", p, 1, 1, 1")
                 : SUMS(running.out[i % PANELS])
                 : "r"(1), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
  wgmma_commit();
  wgmma_wait<0>();
#pragma unroll
  for (Sums& panel : running.out) settle(panel);
  ring.release();
}

// `first` numbers the warp's first head among those of all rows, and it has `count`.
INLINE void store(const Running& running, void* out, float2* statistics, u64 first, int count) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = running.total[half];
    total += __shfl_xor_sync(ALL_LANES, total, 1);
    total += __shfl_xor_sync(ALL_LANES, total, 2);
    const int head = lane / 4 + 8 * half;
    if (head >= count) continue;
    const u64 vector = (first + head) * gridDim.z + blockIdx.z, own = vector * (WIDTH / 2) + lane % 4;
    if (SPLIT && lane % 4 == 0) statistics[vector] = {running.peak[half], total};
    const float factor = 1.0f / total;
#pragma unroll
    for (int i = 0; i < WIDTH / 8; ++i) {
      const float* pair = &running.out[i / 8][i % 8 * 4 + 2 * half];
      if constexpr (SPLIT) {
        static_cast<float2*>(out)[own + 4 * i] = {pair[0], pair[1]};
      } else {
        static_cast<u32*>(out)[own + 4 * i] = round_pair(pair[0] * factor, pair[1] * factor);
      }
    }
  }
}

// ---- the kernel ----

// Each key head is an argument of its own, because the heads of a cache with spare room are not adjacent.
#define CACHE_PARAMETERS(head) const u16 *keys_##head, const u16 *values_##head,
#define CHOOSE_CACHE(head) if (blockIdx.y == head) keys = keys_##head, values = values_##head;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const u16* q, const int* ids, const u8* valid, EACH_KEY_HEAD(CACHE_PARAMETERS) void* out,
#if SPLIT
                float2* statistics,
#endif
                int rows, int group, int kept, int pos, float scale) {
#if !SPLIT
  float2* statistics = nullptr;
#endif
  const u16 *keys = nullptr, *values = nullptr;
  EACH_KEY_HEAD(CHOOSE_CACHE)
  extern __shared__ __align__(1024) u8 memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  Tiles ring{shared + RING_AT, shared + BARRIERS_AT};
  ring.init(ROWS);

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), row = blockIdx.x * ROWS + warp % ROWS;
  const u64 first_head = (u64(row) * gridDim.y + blockIdx.y) * group;
  const int heads = row < rows ? group : 0, end_token = pos + min(int(blockIdx.x + 1) * ROWS, rows);
  const Copier copier{is_aligned(q) && is_aligned(keys) && is_aligned(values)};
  // The first tile's barrier covers the queries too.
  if (warp >= ROWS) load_queries(shared, copier, q + first_head * WIDTH, heads);

  const int length = list_blocks({ids, valid, kept, rows, pos}, end_token, memory);
  const u32 tiles = __shfl_sync(ALL_LANES, (length + TILE_BLOCKS - 1) / TILE_BLOCKS, 0);
  const u32* const list = reinterpret_cast<const u32*>(memory + LIST_AT);
  const u32 first = tiles * blockIdx.z / gridDim.z, end = tiles * (blockIdx.z + 1) / gridDim.z;

  if (warp >= ROWS) {
#pragma unroll 1
    for (u32 step = 2 * first; step < 2 * end; ++step) {
      load_tile(ring, copier, step % 2 ? values : keys, list + step / 2 * TILE_BLOCKS, end_token);
    }
    copier.finish();
  } else {
    constexpr float LOG2_E = 1.4426950408889634f;
    Running running;
    for (u32 tile = first; tile < end; ++tile) {
      Sums logits;
      multiply_keys(logits, shared, ring);
      scale_and_mask(logits, list + tile * TILE_BLOCKS, scale * LOG2_E, pos + row);
      weigh(logits, running);
      multiply_values(running, logits, ring);
    }
    store(running, out, statistics, first_head, heads);
  }
}
