// Y = X W^T with 8 x 8 simdgroup matrices, for every Apple GPU. Their loads and stores know no edges, so
// both go through threadgroup memory, padded with zeros. It holds floats: bfloat is slow before the M5.

#include <metal_simdgroup_matrix>

namespace qsabench {

// Aligned only as T is, since a row may start anywhere.
template <typename T>
struct Four {
  T at[4];
};

// Reads this thread's share of a ROWS x TILE_K block, of which `rows` x `span` lies inside the matrix.
template <int ROWS, int TILE_K, int THREADS, typename T>
METAL_FUNC void fetch(
    thread Four<T>* share, const device T* block, int depth, int rows, int span, int member) {
#pragma clang loop unroll(full)
  for (int i = 0; i < ROWS * TILE_K / (4 * THREADS); ++i) {
    const int row = (i * THREADS + member) / (TILE_K / 4);
    const int k = (i * THREADS + member) % (TILE_K / 4) * 4;
    const size_t offset = static_cast<size_t>(row) * depth + k;
    if (row < rows && k + 4 <= span) {
      share[i] = *reinterpret_cast<const device Four<T>*>(block + offset);
    } else {
#pragma clang loop unroll(full)
      for (int j = 0; j < 4; ++j) {
        share[i].at[j] = static_cast<T>(0.0f);
        if (row < rows && k + j < span) share[i].at[j] = block[offset + j];
      }
    }
  }
}

template <int ROWS, int TILE_K, int THREADS, int PITCH, typename T>
METAL_FUNC void stage(const thread Four<T>* share, threadgroup float* block, int member) {
#pragma clang loop unroll(full)
  for (int i = 0; i < ROWS * TILE_K / (4 * THREADS); ++i) {
    const int row = (i * THREADS + member) / (TILE_K / 4);
    const int k = (i * THREADS + member) % (TILE_K / 4) * 4;
    *reinterpret_cast<threadgroup float4*>(block + row * PITCH + k) =
        float4(static_cast<float>(share[i].at[0]), static_cast<float>(share[i].at[1]),
               static_cast<float>(share[i].at[2]), static_cast<float>(share[i].at[3]));
  }
}

}  // namespace qsabench

// ---- kernel body ----
// The simdgroups stand two abreast, each over PART_M x PART_N of the tile.
constexpr int THREADS = 32 * SIMDGROUPS;
constexpr int PART_M = TILE_M / (SIMDGROUPS / 2);
constexpr int PART_N = TILE_N / 2;
// The padding spreads a column over the memory banks.
constexpr int PITCH = TILE_K + 4;
constexpr int STAGED = (TILE_M + TILE_N) * PITCH;
constexpr int STRIPS = SIMDGROUPS * 8 * PART_N;

// Holds the operands' blocks during the loop, and strips of the result after it.
threadgroup float4 storage[(STAGED > STRIPS ? STAGED : STRIPS) / 4];
threadgroup float* x_block = reinterpret_cast<threadgroup float*>(storage);
threadgroup float* w_block = x_block + TILE_M * PITCH;

const int m = x_shape[0];
const int n = w_shape[0];
const int depth = x_shape[1];
const qsabench::Tile tile =
    qsabench::tile_at<TILE_M, TILE_N, WALK>(static_cast<int>(threadgroup_position_in_grid.x), m, n);
const device T* x_tile = x + static_cast<size_t>(tile.row) * depth;
const device T* w_tile = w + static_cast<size_t>(tile.column) * depth;

const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int lane = static_cast<int>(thread_index_in_simdgroup);
const int member = 32 * group + lane;
const int part_row = group / 2 * PART_M;
const int part_column = group % 2 * PART_N;

simdgroup_float8x8 sums[PART_M / 8][PART_N / 8];
#pragma clang loop unroll(full)
for (int i = 0; i < PART_M / 8; ++i) {
#pragma clang loop unroll(full)
  for (int j = 0; j < PART_N / 8; ++j) sums[i][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
}

for (int k = 0; k < depth; k += TILE_K) {
  // The reads start before the barrier, and so overlap the other simdgroups' last products.
  qsabench::Four<T> x_share[TILE_M * TILE_K / (4 * THREADS)];
  qsabench::Four<T> w_share[TILE_N * TILE_K / (4 * THREADS)];
  qsabench::fetch<TILE_M, TILE_K, THREADS, T>(x_share, x_tile + k, depth, tile.rows, depth - k, member);
  qsabench::fetch<TILE_N, TILE_K, THREADS, T>(w_share, w_tile + k, depth, tile.columns, depth - k, member);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The last blocks have been used.
  qsabench::stage<TILE_M, TILE_K, THREADS, PITCH, T>(x_share, x_block, member);
  qsabench::stage<TILE_N, TILE_K, THREADS, PITCH, T>(w_share, w_block, member);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The new blocks are complete.

#pragma clang loop unroll(full)
  for (int inner = 0; inner < TILE_K; inner += 8) {
    simdgroup_float8x8 right[PART_N / 8];
#pragma clang loop unroll(full)
    for (int j = 0; j < PART_N / 8; ++j) {
      simdgroup_load(right[j], w_block + (part_column + 8 * j) * PITCH + inner, PITCH, ulong2(0, 0), true);
    }
#pragma clang loop unroll(full)
    for (int i = 0; i < PART_M / 8; ++i) {
      simdgroup_float8x8 left;
      simdgroup_load(left, x_block + (part_row + 8 * i) * PITCH + inner, PITCH, ulong2(0, 0), false);
#pragma clang loop unroll(full)
      for (int j = 0; j < PART_N / 8; ++j) {
        simdgroup_multiply_accumulate(sums[i][j], left, right[j], sums[i][j]);
      }
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);  // The storage is free for the result.

threadgroup float* strip = x_block + group * 8 * PART_N;
device T* y_tile = y + static_cast<size_t>(tile.row) * n + tile.column;
#pragma clang loop unroll(full)
for (int i = 0; i < PART_M / 8; ++i) {
#pragma clang loop unroll(full)
  for (int j = 0; j < PART_N / 8; ++j) {
    simdgroup_store(sums[i][j], strip + 8 * j, PART_N, ulong2(0, 0), false);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);  // The strip is complete.
  for (int entry = lane; entry < 8 * PART_N; entry += 32) {
    const int row = part_row + 8 * i + entry / PART_N;
    const int column = part_column + entry % PART_N;
    if (row < tile.rows && column < tile.columns) {
      y_tile[static_cast<size_t>(row) * n + column] = static_cast<T>(strip[entry]);
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);  // The strip has been copied out.
}
