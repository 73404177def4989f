// The indexer's scores, with the ReLU, the sum over heads, the mask and the tie term applied in registers.
//
// A block takes ROWS rows and a run of tiles of keys. Each warp keeps the queries of eight rows in registers,
// as wgmma's operand A, arranged so that one lane gets all four heads of a score. The teams of four warps
// are not in step, so one multiplies while the others finish their scores.
//
// Beside the scores it writes the maximum of each eight, from which top.cu starts.

constexpr int HEADS = 4, WIDTH = 128, SLICES = WIDTH / 16;
constexpr int TEAM_ROWS = 32, TEAMS = ROWS / TEAM_ROWS, WARPS = 4 * TEAMS;
constexpr int STAGES = 6, TILE_BYTES = TILE * WIDTH * 2;
// The padding puts the eight rows of an ldmatrix in different banks.
constexpr int QUERY_BYTES = HEADS * WIDTH * 2 + 16;
constexpr int QUERIES_AT = STAGES * TILE_BYTES, BARRIERS_AT = QUERIES_AT + ROWS * QUERY_BYTES;
static_assert(BARRIERS_AT + 16 * STAGES == SHARED_BYTES);

constexpr float SCALE = 0.08838834764831845f;  // 1 / sqrt(WIDTH)

using Keys = Ring<STAGES, TILE_BYTES>;
// Product i has head 2 i in its upper eight rows of each warp, and head 2 i + 1 in the lower.
using Queries = u32[HEADS / 2][SLICES][4];
using Dots = float[HEADS / 2][TILE / 2];

// A lane gets columns 2 c and 2 c + 1 of every eight. With keys in these rows of the tile, that is four
// consecutive keys of every sixteen, and so one 16-byte store.
INLINE u32 row_of_key(u32 key) { return (key & ~14) | (key & 2) << 2 | (key & 12) >> 1; }

INLINE void load_keys(Keys ring, const u16* pooled, int blocks, int first, int end) {
  const Copier copier{is_aligned(pooled)};
  const u32 chunk = threadIdx.x % 16, own = threadIdx.x % LOADERS / 16;
  for (int start = first; start < end; start += TILE) {
    const u16* from = pooled + u64(start + own) * WIDTH + 8 * chunk;
    ring.wait_until_empty();
    // The swizzle repeats every eight rows, and `row_of_key` every sixteen.
    copier.copy<TILE / 8>([&](int i) {
      const u32 to = in_tile(row_of_key(own + i % 2 * 8), chunk) + i / 2 * 16 * 128;
      return Chunk{ring.tile() + to, from + 8 * i * WIDTH, start + int(own) + 8 * i < blocks};
    });
    ring.filled(copier);
  }
  copier.finish();
}

INLINE void load_queries(Queries& held, u32 staging, const u16* queries, int first_row, int rows) {
  const Copier copier{is_aligned(queries)};
  const u32 lane = threadIdx.x % 32;
  copier.copy<16>([&](int i) {
    const int row = first_row + i / 2, column = 8 * (i % 2 * 32 + lane);
    return Chunk{staging + i / 2 * QUERY_BYTES + 2 * column, queries + u64(row) * HEADS * WIDTH + column,
                 row < rows};
  });
  copier.finish();
  __syncwarp();
  const u32 own = staging + lane % 8 * QUERY_BYTES + lane / 8 % 2 * WIDTH * 2 + lane / 16 * 16;
#pragma unroll
  for (int i = 0; i < HEADS / 2 * SLICES; ++i) {
    load_matrices(held[i / SLICES][i % SLICES], own + i / SLICES * 2 * WIDTH * 2 + i % SLICES * 32);
  }
}

INLINE void multiply(Dots& dots, const Queries& queries, Keys& ring) {
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
    for (int i = 0; i < HEADS / 2; ++i) {
      wgmma(dots[i], queries[i][slice], describe_slice(ring.tile(), slice), slice > 0);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  settle(dots[0]);
  settle(dots[1]);
  ring.release();
}

// The score of a lane's `index`-th key. The tie term must not fuse with the scaling: it has to round away
// on ordinary scores, as it does in plain.py.
INLINE float score(const Dots& dots, int index, float block) {
  const int at = index / 2 * 4 + index % 2;
  const float sum = larger(dots[0][at], 0) + larger(dots[0][at + 2], 0) + larger(dots[1][at], 0) +
                    larger(dots[1][at + 2], 0);
  return __fsub_rn(__fmul_rn(sum, SCALE), __fmul_rn(block, TIE_STEP));
}

// Lanes 0 and 1 of a row share the even groups of eight, and lanes 2 and 3 the odd. Lane c gets the maxima
// of groups 2 c and 2 c + 1.
INLINE float2 group_maxima(const float (&best)[4]) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  float whole[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float a = best[2 * i], b = best[2 * i + 1];
    whole[i] = larger(odd ? b : a, __shfl_xor_sync(ALL_LANES, odd ? a : b, 1));
  }
  const float other = __shfl_xor_sync(ALL_LANES, upper ? whole[0] : whole[1], 2);
  return upper ? make_float2(other, whole[1]) : make_float2(whole[0], other);
}

using Scores = Row<float, SCORES_PIECE>;
using Maxima = Row<float, MAXIMA_PIECE>;

// `scores` and `maxima` are this lane's row, which sees `visible` blocks.
template <bool MASKED>
INLINE void store_tile(const Dots& dots, int start, int visible, Scores scores, Maxima maxima, bool wanted) {
  const int own = start + threadIdx.x % 4 * 4;
  float* const to = scores.at(start) + threadIdx.x % 4 * 4;
  float best[4];
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    float four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      four[i] = score(dots, 4 * part + i, float(own) + (16 * part + i));
      if (MASKED && own + 16 * part + i >= visible) four[i] = minus_infinity();
    }
    best[part] = larger(larger(four[0], four[1]), larger(four[2], four[3]));
    float4* const piece = reinterpret_cast<float4*>(to + part * SCORES_PIECE * INTERLEAVED);
    // Most scores are never read, so they should be the first to leave the L2 cache.
    if (wanted) __stcs(piece, {four[0], four[1], four[2], four[3]});
  }
  const float2 pair = group_maxima(best);
  if (wanted) reinterpret_cast<float2*>(maxima.at(start / 8))[threadIdx.x % 4] = pair;
}

// A row of `scores` has `pitch` elements, and a row of `maxima` an eighth of that, in whole pieces.
// The first row lies `skipped` rows past `first_position`. `after` and `done` are never touched: they order
// launches that share those two arrays.
extern "C" __global__ void __launch_bounds__(32 * WARPS + LOADERS, 1)
    KERNEL_NAME(const int* first_position, const u16* queries, const u16* pooled,
                IF_CHUNKED(const void* after) float* scores, float* maxima, IF_CHUNKED(void* done) int rows,
                int blocks, int pitch, int skipped, int ratio) {
  const int pos = *first_position + skipped;
  extern __shared__ __align__(1024) u8 memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  Keys ring{shared, shared + BARRIERS_AT};
  const int teams = min(TEAMS, (rows - int(blockIdx.x) * ROWS + TEAM_ROWS - 1) / TEAM_ROWS);
  ring.init(4 * teams);
  __syncthreads();

  const u32 tiles = pitch / TILE;
  const int first = tiles * blockIdx.y / gridDim.y * TILE, end = tiles * (blockIdx.y + 1) / gridDim.y * TILE;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    load_keys(ring, pooled, blocks, first, end);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    if (warp >= 4 * teams) return;
    const int first_row = blockIdx.x * ROWS + 8 * warp, row = first_row + threadIdx.x % 32 / 4;
    Queries held;
    load_queries(held, shared + QUERIES_AT + 8 * warp * QUERY_BYTES, queries, first_row, rows);
    const int visible = min((pos + row + 1) / ratio, blocks);
    const int seen_by_all = __shfl_sync(ALL_LANES, visible, 0);
    const Scores own_scores(scores, row, pitch);
    const Maxima own_maxima(maxima, row, pitch / 8);
    ring.wait_until_full();
    for (int start = first; start < end; start += TILE) {
      Dots dots;
      multiply(dots, held, ring);
      // This wait has a fence, which would be held up by stores just before it.
      if (start + TILE < end) ring.wait_until_full();
      if (start + TILE <= seen_by_all) {
        store_tile<false>(dots, start, visible, own_scores, own_maxima, row < rows);
      } else {
        store_tile<true>(dots, start, visible, own_scores, own_maxima, row < rows);
      }
    }
  }
}
