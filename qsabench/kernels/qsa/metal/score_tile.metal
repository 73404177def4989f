// Scores of 8 rows by 32 blocks for each simdgroup; those of a threadgroup stand two by two. Each head has
// its own sums, so the ReLU, the sum over the heads and the mask never leave a lane's registers.

// ---- kernel body ----
constexpr int AT_ONCE = HEADS % 4 == 0 ? 4 : (HEADS % 3 == 0 ? 3 : (HEADS % 2 == 0 ? 2 : 1));

const int rows = queries_shape[0];
const int blocks = pooled_shape[0];
const int lane = static_cast<int>(thread_index_in_simdgroup);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
// Rows vary fastest, so that threadgroups which run together read the same keys.
const int first_row = 16 * static_cast<int>(threadgroup_position_in_grid.x) + 8 * (group % 2);
const int first_block = 64 * static_cast<int>(threadgroup_position_in_grid.y) + 32 * (group / 2);
if (first_row >= rows || first_block >= blocks) return;

const int down = qsabench::lane_row(lane);
const int across = qsabench::lane_column(lane);
// Lanes past an edge repeat the last row or block, and store nothing.
const device T* query = queries + static_cast<size_t>(metal::min(first_row + down, rows - 1)) * HEADS * WIDTH;
const device T* tile_keys = pooled + static_cast<size_t>(first_block) * WIDTH;
const int last_key = blocks - 1 - first_block;
const bool masked = first_block >= (pos + first_row + 8) / RATIO;

float totals[8] = {};
for (int head = 0; head < HEADS && !masked; head += AT_ONCE) {
  simdgroup_float8x8 sums[AT_ONCE][4];
#pragma clang loop unroll(full)
  for (int i = 0; i < 4 * AT_ONCE; ++i) sums[i / 4][i % 4] = qsabench::matrix_of(0.0f, 0.0f);

  for (int channel = 0; channel < WIDTH; channel += 32) {
    qsabench::Run<T, 8> query_runs[AT_ONCE];
    qsabench::Run<T, 4> key_runs[8];
#pragma clang loop unroll(full)
    for (int h = 0; h < AT_ONCE; ++h) {
      query_runs[h] = qsabench::load_padded<8, WIDTH, T>(query + (head + h) * WIDTH, channel + 4 * across);
    }
#pragma clang loop unroll(full)
    for (int i = 0; i < 8; ++i) {
      const int key = metal::min(i / 2 * 8 + across + i % 2, last_key);
      key_runs[i] = qsabench::load_padded<4, WIDTH, T>(tile_keys + key * WIDTH, channel + 4 * down);
    }
#pragma clang loop unroll(full)
    for (int m = 0; m < 4; ++m) {
      simdgroup_float8x8 right[4];
#pragma clang loop unroll(full)
      for (int j = 0; j < 4; ++j) {
        right[j] = qsabench::factor<TF32, T>(key_runs[2 * j].at[m], key_runs[2 * j + 1].at[m]);
      }
#pragma clang loop unroll(full)
      for (int h = 0; h < AT_ONCE; ++h) {
        simdgroup_float8x8 left = qsabench::factor<TF32, T>(query_runs[h].at[m], query_runs[h].at[4 + m]);
#pragma clang loop unroll(full)
        for (int j = 0; j < 4; ++j) simdgroup_multiply_accumulate(sums[h][j], left, right[j], sums[h][j]);
      }
    }
  }

#pragma clang loop unroll(full)
  for (int h = 0; h < AT_ONCE; ++h) {
#pragma clang loop unroll(full)
    for (int j = 0; j < 4; ++j) {
      totals[2 * j] += qsabench::relu(sums[h][j].thread_elements()[0]);
      totals[2 * j + 1] += qsabench::relu(sums[h][j].thread_elements()[1]);
    }
  }
}

const int row = first_row + down;
if (row >= rows) return;
device float* target = scores + static_cast<size_t>(row) * blocks;
const int visible = (pos + row + 1) / RATIO;
#pragma clang loop unroll(full)
for (int i = 0; i < 8; ++i) {
  const int block = first_block + i / 2 * 8 + across + i % 2;
  if (block < blocks) target[block] = qsabench::block_score(totals[i], divisor, block, visible);
}
