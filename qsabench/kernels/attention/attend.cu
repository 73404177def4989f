// Attention over the 8-bit operands of codes.cuh. cuda.py supplies the constants in capitals.
//
// A job is a block of one head's queries, 64 for each of GROUPS groups of four warps. One more thread feeds a
// ring of shared-memory stages with tiles of keys and values. For each tile a group multiplies the keys,
// turns the scores into weights, multiplies the values, and adds the result to its float32 sums. It does
// these in turn, in the same registers. The groups fall out of step by themselves, so that one's softmax
// overlaps the others' products, and the end of one job overlaps the start of the next.
//
// A score costs as many cycles of the exponential unit as of the tensor cores, and about five instructions in
// all, which are the limit. These are no quicker: two groups with a deeper pipeline, barriers that make the
// groups take turns, products in halves, and polynomials for some exponentials. The order of instructions
// matters: forcing the branch of find_factors ahead of the exponentials costs 7%.
//
// compute-sanitizer's racecheck reports the copy that refills a stage's KeyGroups against the reads before
// it. That is no race: __syncwarp orders every lane's reads before one lane's arrival, for which the loader
// waits. racecheck does not follow that chain. With every lane arriving it reports nothing, the output has
// the same bits, and the kernel is up to 2% slower.
//
// Blocks must not form clusters: matmul/wgmma.cu says why.

constexpr int GROUPS = QUERY_BLOCK / 64, KEY_BYTES = KEY_TILE * WIDTH;

// The swizzle repeats every 1024 bytes. A stage is full once its copies have landed, and empty once every
// multiplying warp has read it.
struct alignas(1024) Stage {
  u8 keys[KEY_BYTES];
  ValueTile<WIDTH> values;
  u64 full, empty;
};

struct alignas(1024) Queries : QueryBlock<WIDTH> {};

// Jobs take turns with the queries' two places. A job's queries come with its first tile, by when the job
// before the last is over: cuda.py gives a block several jobs only if each has at least STAGES tiles.
struct Shared {
  Stage stages[STAGES];
  Queries queries[2];
};

static_assert(sizeof(Shared) == SHARED_BYTES);
// With CAUSAL a block has one job, in which a group may stop before the others. The loader must not need the
// stages that it then skips.
static_assert(QUERY_BLOCK <= STAGES * KEY_TILE);

extern __shared__ Shared shared[];

INLINE u32 address_of(const void* place) { return __cvta_generic_to_shared(place); }

// `step` counts the tiles of all of a block's jobs.
INLINE Stage& stage_of(u32 step) { return shared->stages[step % STAGES]; }
INLINE u32 parity_of(u32 step) { return step / STAGES % 2; }

// Which keys the queries see. With CAUSAL, the last query is level with the last key.
struct Lengths {
  int queries, keys;

  INLINE bool sees(int query, int key) const {
    return key < keys && (!CAUSAL || key - keys <= query - queries);
  }
  INLINE u32 seen_by(int query) const { return CAUSAL ? min(keys, query + 1 + keys - queries) : keys; }
  INLINE u32 tiles_of(int query) const { return (seen_by(query) + KEY_TILE - 1) / KEY_TILE; }
};

// `head` counts through the whole batch. Neighbouring jobs share a head's tiles in the cache. Its last
// queries see most keys, so they go first.
struct Job {
  u32 head, block;

  // A block's job in this turn. It is found again each time, to hold no register.
  static INLINE Job of(u32 turn, u32 blocks) {
    u32 index;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    index += turn * gridDim.x;
    return {index / blocks, blocks - 1 - index % blocks};
  }
};

// ---- loading ----

// A job's queries, and its head's tiles.
struct Operands {
  const QueryBlock<WIDTH>* queries;
  const u8* keys;
  const ValueTile<WIDTH>* values;
};

INLINE void load_job(Operands from, Queries& queries, u32 count, u32& step) {
  constexpr u32 QUERY_BYTES = sizeof(QueryBlock<WIDTH>), VALUE_BYTES = sizeof(ValueTile<WIDTH>);
#pragma unroll 1
  for (u32 tile = 0; tile < count; ++tile, ++step) {
    Stage& stage = stage_of(step);
    const u32 full = address_of(&stage.full);
    barrier_wait(address_of(&stage.empty), parity_of(step) ^ 1);
    barrier_arrive_expecting(full, KEY_BYTES + VALUE_BYTES + (tile == 0 ? QUERY_BYTES : 0));
    if (tile == 0) load_bytes(address_of(&queries), from.queries, QUERY_BYTES, full);
    load_bytes(address_of(stage.keys), from.keys + u64{tile} * KEY_BYTES, KEY_BYTES, full);
    load_bytes(address_of(&stage.values), from.values + tile, VALUE_BYTES, full);
  }
}

// ---- the softmax ----
// A lane has two rows, eight apart. Scores are exponents of two, because the queries' scales include log2(e).
// A score's register is a float: BASE, plus the bias, plus the product of codes that was added to its bits.

// A whole number under 2^24, read as a float, is exactly that number times 2^-149. So a tile's sums, which
// are unsigned and under 2^23, need no conversion. A factor of 2^LIFT brings them back to the normal range.
constexpr float LIFT = 100.0f;
// A score may pass its row's reference by this much. The sums are therefore seldom rescaled.
constexpr float HEADROOM = 24.0f;
constexpr float LOG2_255 = 7.994353436858858f;
#define MINUS_INFINITY __int_as_float(0xff800000)

// A lane's part of a row's sums so far: of the weights, and of their products with the gains and the codes.
struct Row {
  float reference = MINUS_INFINITY, weights = 0.0f, gains = 0.0f;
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

// Leaves a row only the first `seen` of the lane's keys. The others get no weight, even under a scale that
// makes them NaN, since that rounds to the code 0.
INLINE void mask(Scores& scores, int r, int seen) {
#pragma unroll
  for (int i = 0; i < KEY_GROUP; ++i) {
    if (i >= seen) scores[at(r, i)] = __float_as_uint(MINUS_INFINITY);
  }
}

// The highest of the lane's scores in a row. Their bits are in the same order as they are.
INLINE float top_of(const Scores& scores, int r, float scale) {
  const auto bits = [&](int i) { return int(scores[at(r, i)]); };
  int best = max(bits(0), bits(1));
#pragma unroll
  for (int i = 2; i < KEY_GROUP; i += 2) best = __vimax3_s32(best, bits(i), bits(i + 1));
  return __fmul_rd(__int_as_float(best) - BASE, scale);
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
      rows[r].weights *= shrink, rows[r].gains *= shrink;
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) rows[r].sums[i] *= shrink;
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) factors[r] = power_of_two(gaps[r] + LIFT);
}

// The weights of four of a row's keys, from the lane's key `first`.
INLINE u32 weigh(const Scores& scores, int r, int first, float scale, float top) {
  // The top was rounded down and this rounds up, so the top's weight is 255 however large the scores are.
  const float shift = __fmaf_ru(-BASE, scale, __fsub_ru(LOG2_255, top));
  const auto weight = [&](int i) {
    return power_of_two(fmaf(__uint_as_float(scores[at(r, i)]), scale, shift));
  };
  return pack_codes<false>(weight(first), weight(first + 1), weight(first + 2), weight(first + 3));
}

// `settle` for a float.
INLINE void settle(float& value) { asm volatile("" : "+f"(value)); }

INLINE void add_weights(Row (&rows)[2], const Weights& weights, u32 key_group, float (&factors)[2]) {
  const Words<4> gains[2] = {load_words<4>(key_group), load_words<4>(key_group + 16)};
  u32 alone[2] = {}, with_gains[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 four = weights[i / 4][i % 4];
    alone[i % 2] = __dp4a(four, 0x01010101u, alone[i % 2]);
    with_gains[i % 2] = __dp4a(four, gains[i / 8].at[i / 2 % 4], with_gains[i % 2]);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r].weights = fmaf(__uint_as_float(alone[r]), factors[r], rows[r].weights);
    rows[r].gains = fmaf(__uint_as_float(with_gains[r]), factors[r], rows[r].gains);
    settle(rows[r].weights), settle(rows[r].gains), settle(factors[r]);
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

// It is read again each time, to hold no register.
INLINE u32 own_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The lane's first row in its block.
INLINE int own_row() {
  const u32 thread = own_thread();
  return thread / 32 * 16 + thread % 32 / 4;
}

// Shows the compiler that every lane has the same value, and keeps it from computing that anew in a loop.
INLINE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

INLINE Start start_of(const void* place) { return {uniform((address_of(place) & 0x3ffff) / 16)}; }

INLINE bool one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// One job, whose first tile is the step `first`. `codes` and `terms` are those of the group's queries. The
// addresses are those of the lane's first KeyGroup, and of its queries' scales.
struct Group {
  u32 step, first;
  Start ring, codes, terms;
  u32 key_group, query_scales;
  Lengths lengths;
  int block_query;

  Row rows[2];
  Scores scores;
  // A row's scores are its registers less BASE, times this.
  float scales[2];

  INLINE Start stage_start() const { return {ring.units + step % STAGES * u32{sizeof(Stage) / 16}}; }

  INLINE void receive(u32 next) const { barrier_wait(address_of(&stage_of(next).full), parity_of(next)); }

  INLINE u32 own_keys() const { return key_group + step % STAGES * u32{sizeof(Stage)}; }

  INLINE void read_scales() {
    const float of_keys = __uint_as_float(load_bits<32>(own_keys() + KEY_GROUP));
    // With load_words here, nvcc 13.0 hangs.
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(scales[0]), "=f"(scales[1])
                 : "r"(query_scales)
                 : "memory");
    scales[0] *= of_keys, scales[1] *= of_keys;
  }

  INLINE void score() {
    const Start keys = stage_start();
    wgmma_begin();
    multiply_terms(scores, terms.terms(), keys.after(2 * KEY_BYTES).terms());
    // The integer products add to the bits that this one leaves. Their shape differs, so they need a fence.
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < WIDTH; i += 32) {
      multiply_keys(scores, codes.after(i).rows<WIDTH>(), keys.after(i).rows<WIDTH>());
    }
    wgmma_commit();
    read_scales();
    wait_for(scores);
  }

  // Adds the tile whose scores are ready. With `more` it also waits for the next tile, behind this one's
  // product with the values.
  template <bool MASKED>
  INLINE void add_tile(bool more) {
    const int query = MASKED && CAUSAL ? block_query + own_row() : 0;
    const int first_key = (step - first) * KEY_TILE + (MASKED ? own_thread() % 4 * KEY_GROUP : 0);
    float tops[2], factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int seen = lengths.seen_by(query + 8 * r) - first_key;
      if (MASKED) mask(scores, r, seen);
      // The scale of keys that the row does not see may be a NaN.
      tops[r] = largest_of_lanes<4>(top_of(scores, r, MASKED && seen <= 0 ? 1.0f : scales[r]));
    }
    find_factors(factors, rows, tops);
    Weights weights;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i % 2;
      weights[i / 4][i % 4] = weigh(scores, r, i / 2 * 4, scales[r], tops[r]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) settle(weights[i / 4][i % 4]);
    add_weights(rows, weights, own_keys(), factors);

    // Only a narrow head leaves room for sums beside the scores. The compiler does not find that by itself.
    Sums spare;
    Sums& sums = WIDTH < KEY_TILE ? spare : reinterpret_cast<Sums&>(scores);
    const Start values = stage_start().after(KEY_BYTES);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < KEY_TILE / 32; ++i) {
      multiply_values(sums, weights[i], values.after(32 * i).rows<KEY_TILE>(), i);
    }
    wgmma_commit();
    if (more) receive(step + 1);
    wait_for(sums);
    // One lane frees the stage for all of its warp.
    __syncwarp();
    if (one_lane()) barrier_arrive(address_of(&stage_of(step).empty));
    add_sums(rows, sums, factors);
    ++step;
  }

  // Whether the query sees anything after the present tile.
  INLINE bool sees_more(int query) const { return lengths.sees(query, (step - first + 1) * KEY_TILE); }

  INLINE void add_tiles(int first_query) {
    receive(step);
    score();
#pragma unroll 1
    while (sees_more(first_query)) add_tile<false>(true), score();
#pragma unroll 1
    while (true) {
      const bool more = sees_more(first_query + 63);
      add_tile<true>(more);
      if (!more) break;
      score();
    }
  }
};

// `grid` has each rotated channel's step and centre, which turn a mean of codes into a value.
INLINE void store_row(const Row& row, const float2* grid, u16* out, bool inside) {
  const float share = 1.0f / sum_of_lanes<4>(row.gains);
  const float zero = -VALUE_ZERO * share * sum_of_lanes<4>(row.weights);
  if (!inside) return;
#pragma unroll
  for (int run = 0; run < WIDTH / 32; ++run) {
    const int first = 32 * run + threadIdx.x % 4 * 8;
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      float values[4];
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const float4 two = __ldg(reinterpret_cast<const float4*>(grid + first + i + j));
        const float* sums = row.sums + 8 * run + i + j;
        values[j] = fmaf(fmaf(sums[0], share, zero), two.x, two.y);
        values[j + 1] = fmaf(fmaf(sums[1], share, zero), two.z, two.w);
      }
      rotate_value(values);
      pairs.at[i / 2] = round_pair(values[0], values[1]);
      pairs.at[i / 2 + 1] = round_pair(values[2], values[3]);
    }
    *reinterpret_cast<Words<4>*>(out + first) = pairs;
  }
}

// ---- the kernel ----

// The output is [batch, queries, heads, WIDTH].
extern "C" __global__ void __launch_bounds__(128 * GROUPS + 128, 1)
    KERNEL_NAME(const QueryBlock<WIDTH>* q_blocks, const u8* k_codes, const ValueTile<WIDTH>* v_tiles,
                const float2* v_grid, u16* out, int queries, int keys, u32 heads, u32 heads_per_key,
                u32 jobs) {
  const Lengths lengths{queries, keys};
  const u32 blocks = (queries + QUERY_BLOCK - 1u) / QUERY_BLOCK, tiles = (keys + KEY_TILE - 1u) / KEY_TILE;

  if (threadIdx.x == 0) {
    for (Stage& stage : shared->stages) {
      barrier_init(address_of(&stage.full), 1);
      barrier_init(address_of(&stage.empty), 4 * GROUPS);
    }
    fence_for_copies();
  }
  __syncthreads();

  const int group = uniform(threadIdx.x / 128);
  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (threadIdx.x != 128 * GROUPS) return;
    for (u32 turn = 0, step = 0; blockIdx.x + turn * gridDim.x < jobs; ++turn) {
      const Job job = Job::of(turn, blocks);
      const u64 tile = u64{job.head / heads_per_key} * tiles;
      const Operands from{q_blocks + job.head * blocks + job.block, k_codes + tile * KEY_BYTES,
                          v_tiles + tile};
      load_job(from, shared->queries[turn % 2], lengths.tiles_of((job.block + 1) * QUERY_BLOCK - 1), step);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    u32 turn = 0;
    do {
      const int block_query = Job::of(turn, blocks).block * QUERY_BLOCK;
      const Queries& own_queries = shared->queries[turn % 2];
      Group own{turn * tiles,
                turn * tiles,
                start_of(shared),
                start_of(own_queries.codes + group * 64 * WIDTH),
                start_of(own_queries.terms + group * 64),
                address_of(shared->stages[0].values.groups + threadIdx.x % 4),
                address_of(own_queries.scales + threadIdx.x / 4 * 2),
                lengths,
                block_query};
      own.add_tiles(block_query + group * 64);

      const Job job = Job::of(turn, blocks);
      const float2* grid = v_grid + job.head / heads_per_key * u64{WIDTH};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int query = job.block * QUERY_BLOCK + own_row() + 8 * r;
        const u64 place = (u64{job.head / heads} * queries + query) * heads + job.head % heads;
        store_row(own.rows[r], grid, out + place * WIDTH, query < queries);
      }
    } while (!CAUSAL && blockIdx.x + ++turn * gridDim.x < jobs);
  }
}
