// Scores of one row against 32 blocks for each simdgroup. The columns of a matrix are the row's heads, at
// most eight, so a lone row does a quarter of the products that a tile of eight rows and four heads does.

// ---- kernel body ----
const int blocks = pooled_shape[0];
const int lane = static_cast<int>(thread_index_in_simdgroup);
const int row = static_cast<int>(threadgroup_position_in_grid.x);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int first_block = 128 * static_cast<int>(threadgroup_position_in_grid.y) + 32 * group;
if (first_block >= blocks) return;

const int down = qsabench::lane_row(lane);
const int across = qsabench::lane_column(lane);
const device T* query = queries + static_cast<size_t>(row) * HEADS * WIDTH;
const device T* tile_keys = pooled + static_cast<size_t>(first_block) * WIDTH;

simdgroup_float8x8 sums[4];
#pragma clang loop unroll(full)
for (int j = 0; j < 4; ++j) sums[j] = qsabench::matrix_of(0.0f, 0.0f);

for (int channel = 0; channel < WIDTH; channel += 32) {
  // Lanes past an edge repeat the last block or head, and their results are dropped.
  qsabench::Run<T, 8> key_runs[4];
  qsabench::Run<T, 4> query_runs[2];
#pragma clang loop unroll(full)
  for (int j = 0; j < 4; ++j) {
    const int key = metal::min(8 * j + down, blocks - 1 - first_block);
    key_runs[j] = qsabench::load_padded<8, WIDTH, T>(tile_keys + key * WIDTH, channel + 4 * across);
  }
#pragma clang loop unroll(full)
  for (int side = 0; side < 2; ++side) {
    const int head = metal::min(across + side, HEADS - 1);
    query_runs[side] = qsabench::load_padded<4, WIDTH, T>(query + head * WIDTH, channel + 4 * down);
  }
#pragma clang loop unroll(full)
  for (int m = 0; m < 4; ++m) {
    simdgroup_float8x8 right = qsabench::factor<TF32, T>(query_runs[0].at[m], query_runs[1].at[m]);
#pragma clang loop unroll(full)
    for (int j = 0; j < 4; ++j) {
      simdgroup_float8x8 left = qsabench::factor<TF32, T>(key_runs[j].at[m], key_runs[j].at[4 + m]);
      simdgroup_multiply_accumulate(sums[j], left, right, sums[j]);
    }
  }
}

device float* target = scores + static_cast<size_t>(row) * blocks;
const int visible = (pos + row + 1) / RATIO;
#pragma clang loop unroll(full)
for (int j = 0; j < 4; ++j) {
  const float first = qsabench::relu(sums[j].thread_elements()[0]);
  const float second = qsabench::relu(sums[j].thread_elements()[1]);
  float total = (across < HEADS ? first : 0.0f) + (across + 1 < HEADS ? second : 0.0f);
  total += metal::simd_shuffle_xor(total, static_cast<ushort>(1));
  total += metal::simd_shuffle_xor(total, static_cast<ushort>(8));
  const int block = first_block + 8 * j + down;
  if (across == 0 && block < blocks) target[block] = qsabench::block_score(total, divisor, block, visible);
}
