// Attention of one row over its own list, by one warp or by a team of four. It needs only Ampere's mma.sync.
//
// The heads of the row's group are the 16 rows of each product. In a step, each warp gathers and scores a
// strip of keys. The team exchanges its logits, and each warp then sums its own columns of all the values.

using Fragment = u32[4];
constexpr int SLICES = WIDTH / 16;

// The address of a 16-column slice, from that of the same lane's part of the first one.
INLINE u32 slice_at(u32 own, int slice) {
  return (own ^ slice % PANEL_SLICES * 32) + slice / PANEL_SLICES * PANEL_BYTES;
}

// Sixteen columns of sums += a * b, where b holds two operands of eight columns.
INLINE void multiply_add(float* sums, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float* four = sums + 4 * i;
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
  }
}

// Keeps the warps of neighbouring rows abreast, so that a block which two of them want is still in the L1
// cache for the second. An entry lies past `entry >> shift` marks, and a row passes a mark only once all have
// passed the one before.
struct Pace {
  u32 barrier = 0, shift = 31, passed = 0;

  INLINE void reach(u32 entry) {
#pragma unroll 1
    for (; passed < entry >> shift; ++passed) {
      barrier_wait(barrier, ~passed & 1);
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
    }
  }
};

// A team of four must be the whole block of threads. The team's stages are STRIDE bytes apart, and hold
// keys and values in turn. The last one starts with the queries, already in place.
template <int WARPS, int STAGES, int STRIDE>
struct Team {
  static constexpr int STEP_BLOCKS = WARPS * STRIP_BLOCKS, OWN_PANELS = PANELS / WARPS;

  u32 first_stage;
  // Eight logits for each thread of a team of four.
  float4* exchange;
  Copier copier;
  Matrix<u16> keys, values;
  u32 other_rows = 0;

  static INLINE u32 member() { return threadIdx.x / 32 % WARPS; }

  static INLINE void synchronize() { WARPS == 1 ? __syncwarp() : __syncthreads(); }

  INLINE u32 stage(u32 index) const { return first_stage + int(index % STAGES) * STRIDE; }

  // Even loads are of keys. A group is committed even when it is empty, so that every wait counts alike.
  INLINE void start_load(u32 load, const u32* list, u32 steps, int end_token) const {
    if (load < 2 * steps) {
      const u32* entries = list + load / 2 * STEP_BLOCKS + member() * STRIP_BLOCKS;
      const u32 strip = stage(load) + member() * STRIP * 128;
      load_blocks(strip, copier, load % 2 ? values : keys, entries, end_token, other_rows);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // A team has the registers for two sums, which halves the chain of dependent products.
  INLINE void multiply_keys(float (&logits)[8], const Fragment (&queries)[SLICES], u32 tile) const {
    const u32 lane = threadIdx.x % 32;
    const u32 own = tile + in_tile(member() * STRIP + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    constexpr int CHAINS = WARPS == 1 ? 1 : 2;
    float sums[CHAINS][8] = {};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      Fragment strip;
      load_matrices(strip, slice_at(own, slice));
      multiply_add(sums[slice % CHAINS], queries[slice], strip);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) logits[i] = CHAINS == 1 ? sums[0][i] : sums[0][i] + sums[CHAINS - 1][i];
  }

  INLINE void multiply_values(Running<OWN_PANELS>& running, const Fragment (&weights)[WARPS],
                              u32 tile) const {
    const u32 lane = threadIdx.x % 32, own = tile + member() * PANEL_BYTES + in_tile(lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < SLICES; ++i) {
      const int strip = i / (SLICES / WARPS), slice = i % (SLICES / WARPS);
      Fragment columns;
      load_transposed(columns, slice_at(own, slice) + strip * STRIP * 128);
      multiply_add(&running.out[slice / PANEL_SLICES][slice % PANEL_SLICES * 8], weights[strip], columns);
    }
  }

  // `list` has `steps` times STEP_BLOCKS entries.
  INLINE void attend(Running<OWN_PANELS>& running, Query query, const u32* list, u32 steps,
                     Pace& pace) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 load = 0; load < STAGES - 1; ++load) start_load(load, list, steps, query.position + 1);
    Fragment queries[SLICES];
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      load_matrices(queries[slice], slice_at(stage(STAGES - 1) + in_tile(lane % 16, lane / 16), slice));
    }

    float own[8] = {};
#pragma unroll 1
    for (u32 load = 0; load < 2 * steps; ++load) {
      if constexpr (WARPS == 1) {
        if (const u32 next = load + STAGES - 1; next % 2 == 0 && next < 2 * steps) {
          pace.reach(list[next / 2 * STEP_BLOCKS]);
        }
      }
      synchronize();
      start_load(load + STAGES - 1, list, steps, query.position + 1);
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
      synchronize();
      if (load % 2 == 0) {
        multiply_keys(own, queries, stage(load));
        query.scale_and_mask(own, list + load / 2 * STEP_BLOCKS + member() * STRIP_BLOCKS);
        if constexpr (WARPS > 1) {
          exchange[64 * member() + lane] = {own[0], own[1], own[2], own[3]};
          exchange[64 * member() + 32 + lane] = {own[4], own[5], own[6], own[7]};
        }
      } else {
        Fragment weights[WARPS];
        if constexpr (WARPS > 1) {
          float all[8 * WARPS];
#pragma unroll
          for (int i = 0; i < 2 * WARPS; ++i) {
            const float4 four = exchange[32 * i + lane];
            all[4 * i] = four.x, all[4 * i + 1] = four.y, all[4 * i + 2] = four.z, all[4 * i + 3] = four.w;
          }
          weigh(weights, all, running);
        } else {
          weigh(weights, own, running);
        }
        multiply_values(running, weights, stage(load));
      }
    }
  }
};
