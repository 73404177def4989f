// Y = X * transposed W for quantised weights and few rows of X. cuda_mma.py supplies the constants in capitals.
//
// Such a product is bound by reading W, or by its launch. So this is one launch, with nothing to prepare, of
// many small blocks. A block takes TILE_M rows of X and TILE_N of W. Its warps share K, and add up at the end.
//
// W is operand A of the tensor cores, decoded in registers. A product may take K in any order that both
// operands agree on, so each lane reads a run of neighbouring weights, and the same run of X, from memory.

// A run lies within one group. Four lanes read neighbouring runs, and eight such quads read different rows.
constexpr int RUN = 32, RUN_WORDS = RUN * BITS / 32, QUAD = 4, QUADS = 8;
constexpr int W_ROWS = TILE_N / QUADS, X_ROWS = TILE_M / QUADS, TILE_COLUMNS = TILE_N / HALVES;
// The spare words keep a warp's sums in different banks.
constexpr int SUMS_WIDTH = TILE_N + 4;
static_assert(GROUP % RUN == 0 && W_ROWS % 2 == 0 && TILE_M % QUADS == 0);
static_assert(4 * WARPS * TILE_M * SUMS_WIDTH == SHARED_BYTES);

// Sum i of a slab is from the slab's row i / 2 of this lane, and from row 2 * (lane % 4) + i % 2 of eight of X.
using Sums = float[X_ROWS][W_ROWS / 2][4];

struct Operands {
  const u16* x;
  const u32* packed;
  const u16 *scales, *biases;
  int k;
};

// sums += A * transposed B over 16 elements of K. The lane gives two pairs from each of its three rows.
INLINE void mma(float (&sums)[4], const u32* upper, const u32* lower, const u32* x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x[0]), "r"(x[1]));
}

// Reads 16 bytes. A view into the middle of an array may allow only its own elements to be read.
template <bool ALIGNED>
INLINE void load_piece(u32* words, const void* from) {
  if constexpr (ALIGNED) {
    const uint4 piece = __ldg(static_cast<const uint4*>(from));
    words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
  } else {
    const u16* halves = static_cast<const u16*>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = halves[2 * i] | u32{halves[2 * i + 1]} << 16;
  }
}

// The two codes that start at this bit. Choosing bytes takes one instruction, and a shift and a mask two.
INLINE u32 codes_at(u32 word, int bit) {
  return __byte_perm(word, 0, BITS == 4 ? 0x4440 + bit / 8 : 0x4410 + bit / 8 * 0x11);
}

// Rows past an edge repeat the last one. Their sums are never stored.
template <bool ALIGNED>
INLINE void multiply(Sums& sums, const Operands& in, const Output& out, int first_row, int first_column) {
  const int quad = threadIdx.x % 32 / QUAD, runs = in.k / RUN;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * QUAD; first < runs; first += WARPS * QUAD) {
    const bool is_inside = first + threadIdx.x % QUAD < runs;
    const u32 run = is_inside ? first + threadIdx.x % QUAD : first;

    // Every load of W is issued before the first use, to keep enough bytes in flight.
    u32 codes[W_ROWS][RUN_WORDS];
    u16 scale[W_ROWS], offset[W_ROWS];
#pragma unroll
    for (int i = 0; i < W_ROWS; ++i) {
      const int place = i * QUADS + quad, column = min(first_column + place % TILE_COLUMNS, out.n - 1);
      const u64 at = static_cast<u64>(start_of(place / TILE_COLUMNS, out.n) + column) * runs + run;
#pragma unroll
      for (int word = 0; word < RUN_WORDS; word += 4) {
        load_piece<ALIGNED>(codes[i] + word, in.packed + at * RUN_WORDS + word);
      }
      scale[i] = __ldg(in.scales + at / (GROUP / RUN));
      offset[i] = __ldg(in.biases + at / (GROUP / RUN));
    }

#pragma unroll
    for (int piece = 0; piece < RUN / 8; ++piece) {
      u32 w[W_ROWS][4];
#pragma unroll
      for (int i = 0; i < 4 * W_ROWS; ++i) {
        const int row = i / 4, bit = (4 * piece + i % 4) * 2 * BITS;
        const u32 pair = codes_at(codes[row][bit / 32], bit % 32);
        w[row][i % 4] = Affine::of(scale[row], offset[row]).decode(pair);
      }
#pragma unroll
      for (int i = 0; i < X_ROWS; ++i) {
        const u64 row = min(first_row + i * QUADS + quad, out.m - 1);
        u32 x[4] = {};
        if (is_inside) load_piece<ALIGNED>(x, in.x + row * in.k + run * RUN + 8 * piece);
#pragma unroll
        for (int slab = 0; slab < W_ROWS / 2; ++slab) {
          mma(sums[i][slab], w[2 * slab], w[2 * slab + 1], x);
          mma(sums[i][slab], w[2 * slab] + 2, w[2 * slab + 1] + 2, x + 2);
        }
      }
    }
  }
}

// Y is m by n.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    KERNEL_NAME(const u16* x, const u32* packed, const u16* scales, const u16* biases,
#if RESIDUAL
                const u16* gate, const u16* residual,
#endif
#if BIAS
                const u16* bias,
#endif
#if INDEXED
                const int* picks,
#endif
                u16* y, int m, int n, int k, int gates) {
  const Operands in{x, packed, scales, biases, k};
  const Output out{y, gate, residual, m, n, n};
  const Factors factors{x_scales, w_scales, bias, picks, gates};
  // Blocks that read the same weights are neighbours, so that all but one find them cached.
  const u32 rows = (m - 1u) / TILE_M + 1;
  const int first_row = blockIdx.x % rows * TILE_M, first_column = blockIdx.x / rows * TILE_COLUMNS;

  Sums sums = {};
  if (unaligned(x) || unaligned(packed)) {
    multiply<false>(sums, in, out, first_row, first_column);
  } else {
    multiply<true>(sums, in, out, first_row, first_column);
  }

  extern __shared__ float shares[][TILE_M][SUMS_WIDTH];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < X_ROWS; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * W_ROWS; ++j) {
      const int row = i * QUADS + 2 * (lane % QUAD) + j % 2, place = j / 2 * QUADS + lane / QUAD;
      shares[threadIdx.x / 32][row][place] = sums[i][j / 4][j % 4];
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < TILE_M * TILE_COLUMNS; i += 32 * WARPS) {
    const int row = i / TILE_COLUMNS, column = i % TILE_COLUMNS;
    if (first_row + row >= m || first_column + column >= n) continue;
    store_finished(out, factors, first_row + row, first_column + column, [&](int half) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += shares[warp][row][half * TILE_COLUMNS + column];
      return sum;
    });
  }
}
