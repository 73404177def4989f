// What the QSA kernels add to the matmul's numbers.cuh and hopper.cuh: gathering copies and a prefix sum.

constexpr u32 ALL_LANES = ~0u;

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// Unlike fmaxf this keeps a NaN, as mx.maximum does.
INLINE float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

INLINE bool is_aligned(const void* address) { return reinterpret_cast<u64>(address) % 16 == 0; }

// The sum of `value` over the block's earlier threads. `totals` has a word of shared memory for each warp,
// and a barrier must separate two calls.
INLINE u32 sum_before(u32 value, u32* totals) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(ALL_LANES, lane < warp ? totals[lane] : 0);
}

// ---- tiles ----
// A tile is 64 rows of 16-bit elements, cut into panels of 64 columns, the most that a swizzle spans.

constexpr int TILE = 64, PANEL_BYTES = TILE * 128, PANEL_SLICES = 4;

// The offset of a row's `chunk`-th group of eight elements.
INLINE u32 in_tile(u32 row, u32 chunk) {
  return chunk / 8 * PANEL_BYTES + swizzled<128>(row * 128 + chunk % 8 * 16);
}

// A tile's `slice`-th group of 16 columns, as an operand that is summed along its rows' length.
INLINE u64 describe_slice(u32 tile, int slice) {
  const int panel = slice / PANEL_SLICES;
  return describe_operand<1>(tile) + panel * (PANEL_BYTES / 16) + slice % PANEL_SLICES * NEXT_SLICE;
}

// Reads a warp's four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&pairs)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

INLINE void load_transposed(u32 (&pairs)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

// Keeps the compiler from reading sums before the wait for their product.
template <int COUNT>
INLINE void settle(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Eight elements on their way to shared memory. Unless they are present, zeros go and `from` is not read.
struct Chunk {
  u32 to;
  const u16* from;
  bool present;
  long long step = 1;
  // Whether the L1 cache should keep them for another warp.
  bool is_read_again = false;
};

// Copies in the background. That needs adjacent elements and 16-byte alignment, which a view can lack.
// The launcher never sees an address, so such operands are copied by a slow loop.
struct Copier {
  bool aligned;

  template <int COUNT, typename ChunkAt>
  INLINE void copy(ChunkAt chunk_at) const {
    if (aligned) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const Chunk chunk = chunk_at(i);
        const u32 bytes = chunk.present ? 16 : 0;
        if (chunk.is_read_again) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                       :
                       : "r"(chunk.to), "l"(chunk.from), "r"(bytes));
        } else {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                       :
                       : "r"(chunk.to), "l"(chunk.from), "r"(bytes));
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 4 * COUNT; ++i) {
        const Chunk chunk = chunk_at(i / 4);
        const u16* pair = chunk.from + i % 4 * 2 * chunk.step;
        store_word(chunk.to + i % 4 * 4, chunk.present ? pair[0] | pair[chunk.step] << 16 : 0);
      }
      __threadfence_block();
    }
  }

  // Arrives at the barrier once all of this thread's copies so far have landed.
  INLINE void arrive(u32 barrier) const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  }

  INLINE void finish() const { asm volatile("cp.async.wait_all;" ::: "memory"); }
};

// A position in a ring of tiles, which LOADERS threads fill and whole warps read.
constexpr int LOADERS = 128;

template <int STAGES, int BYTES>
struct Ring {
  u32 tiles, barriers;
  u32 stage = 0, parity = 0;

  INLINE u32 tile() const { return tiles + stage * BYTES; }
  INLINE u32 full() const { return barriers + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  INLINE void init(u32 readers) const {
    if (threadIdx.x < STAGES) {
      barrier_init(barriers + 16 * threadIdx.x, LOADERS);
      barrier_init(barriers + 16 * threadIdx.x + 8, readers);
    }
  }

  INLINE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }

  INLINE void filled(Copier copier) {
    copier.arrive(full());
    advance();
  }

  INLINE void wait_until_full() const {
    barrier_wait(full(), parity);
    fence_for_copies();
  }

  INLINE void release() {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty());
    advance();
  }
};
