// What both attention kernels share: lists of blocks, gathering them, the softmax, and the result.
// With SPLIT, gridDim.z blocks of threads share a list out, and leave partial results for combine.cu.
// Each is PART_FLOATS long: a head's sums, its reference logit, and the sum of its weights at that scale.

constexpr int WIDTH = 256, PANELS = WIDTH / 64, RATIO = 4;
constexpr int TILE_BLOCKS = TILE / RATIO, TILE_BYTES = TILE * WIDTH * 2;
// A strip is the 16 rows of a tile that one warp fills.
constexpr int STRIP = 16, STRIP_BLOCKS = STRIP / RATIO;

// A matrix whose rows are `pitch` elements apart, and whose columns are `step` apart.
template <typename Element>
struct Matrix {
  const Element* start;
  long long pitch, step = 1;

  INLINE const Element* at(u32 row, u32 column) const { return start + row * pitch + column * step; }

  INLINE bool has_aligned_chunks() const { return is_aligned(start) & (pitch % 8 == 0) & (step == 1); }

  INLINE bool is_packed() const { return is_aligned(start) & (pitch == WIDTH) & (step == 1); }
};

// The query heads of one row that share this block's key head. `first` counts those of all rows.
struct Heads {
  u64 first;
  int count;

  static INLINE Heads of(int row, int rows, int group) {
    return {(u64(row) * gridDim.y + blockIdx.y) * group, row < rows ? group : 0};
  }
};

// ---- lists ----
// An entry is a block's id above a bit for each row that wants it. Zero stands for no block.

constexpr int ROW_BITS = 8;

INLINE int first_token(u32 entry) { return (entry >> ROW_BITS) * RATIO; }

struct Selection {
  Matrix<int> ids;
  Matrix<u8> valid;
  int kept, rows, pos;

  // The blocks in every `step`-th of a row's slots, or -1. The slot after the last is the tail. No id is
  // trusted to be in range.
  template <int COUNT>
  INLINE void read(int (&blocks)[COUNT], int row, int first, int step) const {
    const int listed = row < rows ? kept : -1;
    u32 wanted[COUNT], position = pos;
    const int* id = ids.at(row, first);
    const u8* is_valid = valid.at(row, first);
#pragma unroll
    for (int i = 0; i < COUNT; ++i, id += step * ids.step, is_valid += step * valid.step) {
      blocks[i] = first + i * step < listed ? *id : 0;
      wanted[i] = first + i * step < listed ? *is_valid : 0;
    }
    // The position is on its way from memory too, and those loads must not wait for it.
    settle(position);
    const u32 tokens = position + row + 1, complete = tokens / RATIO;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const bool is_tail = (first + i * step == listed) & (tokens % RATIO != 0);
      blocks[i] = is_tail ? complete : (wanted[i] != 0) & (u32(blocks[i]) < complete) ? blocks[i] : -1;
    }
  }
};

// The part of `count` things that falls to this block of threads.
struct Share {
  u32 first, end;

  static INLINE Share of(u32 count) {
    if (!SPLIT) return {0, count};
    return {count * blockIdx.z / gridDim.z, count * (blockIdx.z + 1) / gridDim.z};
  }
};

// ---- gathering ----
// A warp fills a strip, one row with each instruction.

INLINE u32 strip_of_warp(u32 tile) { return tile + threadIdx.x / 32 % (TILE / STRIP) * STRIP * 128; }

INLINE void load_queries(u32 strip, Copier copier, Matrix<u16> heads, int count) {
  const u32 lane = threadIdx.x % 32;
  copier.copy<STRIP>([&](int i) {
    return Chunk{strip + in_tile(i, lane), heads.at(i, 8 * lane), i < count, heads.step};
  });
}

// Tokens from `end_token` on may not exist, or may hold anything, so they become zeros. `others` has the bits
// of rows that read their blocks for themselves, and may find them in the L1 cache.
INLINE void load_blocks(u32 strip, Copier copier, Matrix<u16> cache, const u32* entries, int end_token,
                        u32 others = 0) {
  const u32 lane = threadIdx.x % 32, own = strip + in_tile(0, lane);
  const u16* const columns = cache.at(0, 8 * lane);
  // Read first, because a read of shared memory cannot move ahead of a copy into it, and each would wait.
  const uint4 four = *reinterpret_cast<const uint4*>(entries);
  copier.copy<STRIP>([&](int i) {
    const u32 entry = i < 2 * RATIO ? i < RATIO ? four.x : four.y : i < 3 * RATIO ? four.z : four.w;
    const u16* block = columns + first_token(entry) * cache.pitch;
    const int present = entry ? end_token - first_token(entry) : 0;
    return Chunk{(own ^ i % 8 * 16) + i * 128, block + i % RATIO * cache.pitch, i % RATIO < present,
                 cache.step, (entry & others) != 0};
  });
}

// ---- the softmax ----
// A lane's sum i is in head lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
// That holds for wgmma and for mma.sync alike.

using Sums = float[TILE / 2];

// Finite, so that a row which has seen nothing yet does not subtract infinity from itself.
constexpr float NO_LOGIT = -1e30f;
// How far a logit may pass the peak before the sums are rescaled. Weights then stay under 2^HEADROOM.
constexpr float HEADROOM = 6;

// Logits are in base 2. A lane's totals cover only its own columns.
template <int OWN_PANELS>
struct Running {
  Sums out[OWN_PANELS] = {};
  float peak[2] = {NO_LOGIT, NO_LOGIT}, total[2] = {};
};

// The row that a warp attends for.
struct Query {
  u32 bit;
  int position;
  float scale;

  template <int COUNT>
  INLINE void scale_and_mask(float (&logits)[COUNT], const u32* entries) const {
    constexpr float LOG2_E = 1.4426950408889634f;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u32 entry = entries[i / 4 * 2 + lane / 2 % 2];
      const bool visible = entry & bit && first_token(entry) <= position - lane % 2 * 2 - i % 2;
      logits[i] = visible ? logits[i] * (scale * LOG2_E) : minus_infinity();
    }
  }
};

// Turns logits into weights, rounded in pairs as the first operand of a product takes them.
template <int COUNT, int OWN_PANELS>
INLINE void weigh(u32 (&weights)[COUNT / 8][4], const float (&logits)[COUNT], Running<OWN_PANELS>& running) {
  float peak[2] = {running.peak[0], running.peak[1]};
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], fmaxf(logits[i], logits[i + 1]));
  }
  if (__any_sync(ALL_LANES, fmaxf(peak[0] - running.peak[0], peak[1] - running.peak[1]) > HEADROOM)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = fmaxf(peak[half], __shfl_xor_sync(ALL_LANES, peak[half], 1));
      peak[half] = fmaxf(peak[half], __shfl_xor_sync(ALL_LANES, peak[half], 2));
      const float factor = power_of_two(running.peak[half] - peak[half]);
      running.peak[half] = peak[half];
      running.total[half] *= factor;
#pragma unroll
      for (Sums& panel : running.out) {
#pragma unroll
        for (int i = 2 * half; i < TILE / 2; i += 4) panel[i] *= factor, panel[i + 1] *= factor;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const float low = power_of_two(logits[2 * i] - running.peak[i % 2]);
    const float high = power_of_two(logits[2 * i + 1] - running.peak[i % 2]);
    running.total[i % 2] += low + high;
    weights[i / 4][i % 4] = round_pair(low, high);
  }
}

// ---- the result ----

// The warp's columns begin with panel `panel`.
template <int OWN_PANELS>
INLINE void store(const Running<OWN_PANELS>& running, void* out, Heads heads, int panel) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = running.total[half];
    total += __shfl_xor_sync(ALL_LANES, total, 1);
    total += __shfl_xor_sync(ALL_LANES, total, 2);
    const int head = lane / 4 + 8 * half;
    if (head >= heads.count) continue;
    const u64 vector = (heads.first + head) * gridDim.z + blockIdx.z;
    float2* const part = static_cast<float2*>(out) + vector * (PART_FLOATS / 2);
    u32* const whole = static_cast<u32*>(out) + vector * (WIDTH / 2);
    const u32 own = 32 * panel + lane % 4;
    if (SPLIT && own == 0) part[WIDTH / 2] = {running.peak[half], total};
    const float factor = 1.0f / total;
#pragma unroll
    for (int i = 0; i < 8 * OWN_PANELS; ++i) {
      const float* pair = &running.out[i / 8][i % 8 * 4 + 2 * half];
      if constexpr (SPLIT) {
        part[own + 4 * i] = {pair[0], pair[1]};
      } else {
        whole[own + 4 * i] = round_pair(pair[0] * factor, pair[1] * factor);
      }
    }
  }
}
