// Attention over the 8-bit operands of codes.cuh. cuda.py supplies the constants in capitals.
//
// A block takes 64 queries of one head for each of its GROUPS groups of four warps. One more thread feeds a
// ring of shared-memory stages with tiles of keys and values. For each tile a group multiplies the keys,
// turns the scores into weights, multiplies the values, and adds the result to its float32 sums. It does
// these in turn, in the same registers. The groups fall out of step by themselves, so that one's softmax
// overlaps the others' products.
//
// A score costs as many cycles of the exponential unit as of the tensor cores, and about six instructions in
// all, which are the limit. These are no quicker: two groups with a deeper pipeline, barriers that make the
// groups take turns, products in halves, and polynomials for some exponentials.
//
// compute-sanitizer's racecheck reports the copy that refills a stage's key scales against the reads before
// it. A barrier orders those, at which one lane arrives for each warp.
//
// Blocks must not form clusters: matmul/wgmma.cu says why.

constexpr int ROWS = 64 * GROUPS;
constexpr int KEY_BYTES = KEY_TILE * WIDTH, TILE_BYTES = 2 * KEY_BYTES;
constexpr int SCALE_BYTES = KEY_TILE / KEY_GROUP * sizeof(float);

// Beside its tile, a stage has a slot with the keys' scales and two barriers.
constexpr int SLOT_BYTES = SCALE_BYTES + 16;
constexpr int QUERIES_AT = STAGES * TILE_BYTES, QUERY_SCALES_AT = QUERIES_AT + ROWS * WIDTH;
constexpr int SLOTS_AT = QUERY_SCALES_AT + ROWS * sizeof(float);
static_assert(SLOTS_AT + STAGES * SLOT_BYTES == SHARED_BYTES);
// With CAUSAL a group may stop before the others. The loader must not need the stages that it then skips.
static_assert(ROWS <= STAGES * KEY_TILE);

// A tile's place in the ring. A stage is full once its copies have landed, and empty once every multiplying
// warp has read it.
struct Stage {
  u32 shared, tile = 0;

  INLINE u32 parity() const { return tile / STAGES % 2; }
  INLINE u32 offset() const { return tile % STAGES * TILE_BYTES; }
  INLINE u32 scales() const { return shared + SLOTS_AT + tile % STAGES * SLOT_BYTES; }
  INLINE u32 full() const { return scales() + SCALE_BYTES; }
  INLINE u32 empty() const { return full() + 8; }
};

// Which keys the queries see. With CAUSAL, the last query is level with the last key.
struct Lengths {
  int queries, keys;

  INLINE u32 seen_by(int query) const { return CAUSAL ? min(keys, query + 1 + keys - queries) : keys; }
  INLINE u32 tiles_of(int query) const { return (seen_by(query) + KEY_TILE - 1) / KEY_TILE; }
};

// ---- loading ----

// A block's queries, and its head's tiles.
struct Operands {
  const u8* queries;
  const float* query_scales;
  const u8 *tiles, *key_scales;
};

INLINE void load_tiles(u32 shared, Operands from, u32 count) {
  for (Stage stage{shared}; stage.tile < count; ++stage.tile) {
    const bool first = stage.tile == 0;
    barrier_wait(stage.empty(), stage.parity() ^ 1);
    barrier_arrive_expecting(stage.full(), TILE_BYTES + SCALE_BYTES + (first ? SLOTS_AT - QUERIES_AT : 0));
    if (first) {
      load_bytes(shared + QUERIES_AT, from.queries, ROWS * WIDTH, stage.full());
      load_bytes(shared + QUERY_SCALES_AT, from.query_scales, ROWS * sizeof(float), stage.full());
    }
    load_bytes(shared + stage.offset(), from.tiles + u64{stage.tile} * TILE_BYTES, TILE_BYTES, stage.full());
    load_bytes(stage.scales(), from.key_scales + stage.tile * SCALE_BYTES, SCALE_BYTES, stage.full());
  }
}

// ---- the softmax ----
// A lane has two rows, eight apart. Scores are exponents of two, because the queries' scales include log2(e).

// A whole number under 2^24, read as a float, is exactly that number times 2^-149. So a tile's sums, which
// are unsigned and under 2^23, need no conversion. A factor of 2^LIFT brings them back to the normal range.
constexpr float LIFT = 100.0f;
// A score may pass its row's reference by this much. The sums are therefore seldom rescaled.
constexpr float HEADROOM = 24.0f;
// The last bit of this float is worth 1, and so is that of every float within 2^21 of it.
constexpr float BASE = 13107200.0f;
constexpr float LOG2_255 = 7.994353436858858f;
#define MINUS_INFINITY __int_as_float(0xff800000)

// A lane's part of a row's sums so far, of the weights and of their products with the values' codes.
struct Row {
  float reference = MINUS_INFINITY, total = 0.0f;
  float sums[WIDTH / 4] = {};
};

using Scores = u32[KEY_TILE / 2];
using Sums = u32[WIDTH / 2];
// Operand A of the four products with the values. The rows take turns, with four weights in a word.
using Weights = u32[KEY_TILE / 32][4];

// The register of a product that has the lane's column i of its row r.
INLINE constexpr int at(int r, int i) { return i / 2 * 4 + r * 2 + i % 2; }

INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// A product of codes, which is under 2^21 in size, plus BASE. Adding it to BASE's bits is quicker than
// converting it.
INLINE float above_base(u32 product) { return __uint_as_float(product + __float_as_uint(BASE)); }

// A row's highest score in the tile. With MASKED, the row sees only the first `seen` of the lane's keys.
template <bool MASKED>
INLINE float top_of(const Scores& scores, int r, float scale, int seen) {
  const auto score = [&](int i) { return !MASKED || i < seen ? int(scores[at(r, i)]) : -0x7fffffff; };
  int best = max(score(0), score(1));
#pragma unroll
  for (int i = 2; i < KEY_GROUP; i += 2) best = __vimax3_s32(best, score(i), score(i + 1));
  return largest_of_lanes<4>(MASKED && seen <= 0 ? MINUS_INFINITY : __fmul_rd(best, scale));
}

// How much the tile's weights count in each row's sums.
INLINE void find_factors(float (&factors)[2], Row (&rows)[2], const float (&tops)[2]) {
  float gaps[2] = {tops[0] - rows[0].reference, tops[1] - rows[1].reference};
  if (__any_sync(~0u, fmaxf(gaps[0], gaps[1]) > HEADROOM)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float reference = fmaxf(tops[r], rows[r].reference);
      const float shrink = power_of_two(rows[r].reference - reference);
      rows[r].reference = reference;
      gaps[r] = tops[r] - reference;
      rows[r].total *= shrink;
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) rows[r].sums[i] *= shrink;
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) factors[r] = power_of_two(gaps[r] + LIFT);
}

// The weights of four of a row's keys, from the lane's key `first`.
template <bool MASKED>
INLINE u32 weigh(const Scores& scores, int r, int first, float scale, float top, int seen) {
  // The top was rounded down and this rounds up, so the top's weight is 255 however large the scores are.
  const float shift = __fmaf_ru(-BASE, scale, __fsub_ru(LOG2_255, top));
  const auto weight = [&](int i) {
    const float power = power_of_two(fmaf(above_base(scores[at(r, i)]), scale, shift));
    return !MASKED || i < seen ? power : 0.0f;
  };
  return pack_codes<false>(weight(first), weight(first + 1), weight(first + 2), weight(first + 3));
}

// `settle` for a float.
INLINE void settle(float& value) { asm volatile("" : "+f"(value)); }

INLINE void add_weights(Row (&rows)[2], const Weights& weights, float (&factors)[2]) {
  u32 totals[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) totals[i % 2] = __dp4a(weights[i / 4][i % 4], 0x01010101u, totals[i % 2]);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r].total = fmaf(__uint_as_float(totals[r]), factors[r], rows[r].total);
    settle(rows[r].total), settle(factors[r]);
  }
}

INLINE void add_sums(Row (&rows)[2], const Sums& sums, const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < WIDTH / 2; ++i) {
    const int r = i / 2 % 2;
    float& sum = rows[r].sums[i / 4 * 2 + i % 2];
    sum = fmaf(__uint_as_float(sums[i]), factors[r], sum);
    settle(sum);
  }
}

// ---- a group's work ----

// The lane's first row in its block. The thread's number is read again each time, to hold no register.
INLINE int own_row() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread / 32 * 16 + thread % 32 / 4;
}

// Shows the compiler that every lane has the same value, and keeps it from computing that anew in a loop.
template <typename T>
INLINE T uniform(T value) {
  return __shfl_sync(~0u, value, 0);
}

INLINE bool one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The descriptors are of the group's queries, and of the first stage's keys and values.
struct Group {
  Stage stage;
  u64 queries, keys, values;
  Lengths lengths;
  int block_query;

  Row rows[2];
  Scores scores;
  // A row's scores are its products with the keys, times this.
  float scales[2];

  INLINE void receive(Stage next) {
    barrier_wait(next.full(), next.parity());
    const float of_keys = __uint_as_float(load_bits<32>(next.scales() + threadIdx.x % 4 * sizeof(float)));
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(scales[0]), "=f"(scales[1])
                 : "r"(next.shared + QUERY_SCALES_AT + threadIdx.x / 4 * 8)
                 : "memory");
    scales[0] *= of_keys, scales[1] *= of_keys;
  }

  INLINE void score() {
    const u64 tile = keys + stage.offset() / 16;
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < WIDTH / 32; ++i) {
      multiply_keys(scores, queries + i * NEXT_SLICE, tile + i * NEXT_SLICE, i);
    }
    wgmma_commit();
    wait_for(scores);
  }

  // Adds the tile whose scores are ready, and with MORE scores the next. The next tile's wait and its scales
  // are then hidden behind this one's product with the values.
  template <bool MASKED, bool MORE>
  INLINE void add_tile() {
    const int query = MASKED && CAUSAL ? block_query + own_row() : 0;
    const int first_key = stage.tile * KEY_TILE + threadIdx.x % 4 * KEY_GROUP;
    int seen[2];
    float tops[2], factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      seen[r] = lengths.seen_by(query + 8 * r) - first_key;
      tops[r] = top_of<MASKED>(scores, r, scales[r], seen[r]);
    }
    find_factors(factors, rows, tops);
    Weights weights;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i % 2;
      weights[i / 4][i % 4] = weigh<MASKED>(scores, r, i / 2 * 4, scales[r], tops[r], seen[r]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) settle(weights[i / 4][i % 4]);

    // Only a narrow head leaves room for sums beside the scores. The compiler does not find that by itself.
    Sums spare;
    Sums& sums = WIDTH < KEY_TILE ? spare : reinterpret_cast<Sums&>(scores);
    const u64 tile = values + stage.offset() / 16;
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < KEY_TILE / 32; ++i) multiply_values(sums, weights[i], tile + i * NEXT_SLICE, i);
    wgmma_commit();
    add_weights(rows, weights, factors);
    if (MORE) receive({stage.shared, stage.tile + 1});
    wait_for(sums);
    // One lane frees the stage for all of its warp.
    __syncwarp();
    if (one_lane()) barrier_arrive(stage.empty());
    add_sums(rows, sums, factors);
    ++stage.tile;
    if (MORE) score();
  }

  INLINE void add_tiles(int first_query) {
    const u32 last = uniform(lengths.tiles_of(first_query + 63) - 1);
    const u32 unmasked = uniform(min(last, lengths.seen_by(first_query) / KEY_TILE));
    receive(stage);
    score();
#pragma unroll 1
    while (stage.tile < unmasked) add_tile<false, true>();
#pragma unroll 1
    while (CAUSAL && stage.tile < last) add_tile<true, true>();
    add_tile<true, false>();
  }
};

// `grid` has each channel's step and offset, which turn a mean of codes into a value.
INLINE void store_row(const Row& row, const float2* grid, u16* out, bool inside) {
  float total = row.total;
  total += __shfl_xor_sync(~0u, total, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  const float share = 1.0f / total;
  if (!inside) return;
#pragma unroll
  for (int run = 0; run < WIDTH / 32; ++run) {
    const int first = 32 * run + threadIdx.x % 4 * 8;
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 two = __ldg(reinterpret_cast<const float4*>(grid + first) + i);
      const float* sums = row.sums + 8 * run + 2 * i;
      pairs.at[i] = round_pair(fmaf(sums[0], share, two.y) * two.x, fmaf(sums[1], share, two.w) * two.z);
    }
    *reinterpret_cast<Words<4>*>(out + first) = pairs;
  }
}

// ---- the kernel ----

// The output is [batch, queries, heads, WIDTH]. Below, `head` counts through the whole batch.
extern "C" __global__ void __launch_bounds__(128 * GROUPS + 128, 1)
    KERNEL_NAME(const u8* q_codes, const float* q_scales, const u8* tiles, const u8* k_scales,
                const float2* v_grid, u16* out, int queries, int keys, u32 heads, u32 heads_per_key) {
  const Lengths lengths{queries, keys};
  const u32 blocks = (queries + ROWS - 1u) / ROWS;
  // Neighbouring blocks share a head's tiles in the cache. Its last queries see most keys, so they go first.
  const u32 head = blockIdx.x / blocks, block_query = (blocks - 1 - blockIdx.x % blocks) * ROWS;
  const u64 key_head = head / heads_per_key;

  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) u8 memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  if (threadIdx.x == 0) {
    for (Stage stage{shared}; stage.tile < STAGES; ++stage.tile) {
      barrier_init(stage.full(), 1);
      barrier_init(stage.empty(), 4 * GROUPS);
    }
    fence_for_copies();
  }
  __syncthreads();

  const int group = uniform(threadIdx.x / 128);
  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (threadIdx.x != 128 * GROUPS) return;
    const u64 row = u64{head} * blocks * ROWS + block_query;
    const u64 tile = key_head * ((keys + KEY_TILE - 1u) / KEY_TILE);
    const Operands from{q_codes + row * WIDTH, q_scales + row, tiles + tile * TILE_BYTES,
                        k_scales + tile * SCALE_BYTES};
    load_tiles(shared, from, lengths.tiles_of(block_query + ROWS - 1));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    Group own{{shared},
              uniform(describe_rows<WIDTH>(shared + QUERIES_AT + group * 64 * WIDTH)),
              uniform(describe_rows<WIDTH>(shared)),
              uniform(describe_rows<KEY_TILE>(shared + KEY_BYTES)),
              lengths,
              int(block_query)};
    own.add_tiles(block_query + group * 64);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = block_query + own_row() + 8 * r;
      const u64 place = (u64{head / heads} * queries + query) * heads + head % heads;
      store_row(own.rows[r], v_grid + key_head * WIDTH, out + place * WIDTH, query < queries);
    }
  }
}
