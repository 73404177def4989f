// Attention of one row's head group over a share of its visible tokens, with an online softmax.
//
// Each simdgroup takes 32 * CHUNKS channels of the queries, keys, values and output, so that its queries and
// sums fit in registers. Keys and values go from device memory to one lane each; only the logits and their
// weights pass through threadgroup memory. Every input is read through its strides.

namespace qsabench {

// The token in a slot, or -1. The slots are the tokens of `kept` blocks, then the tail.
template <int RATIO, typename Ids, typename Valid>
METAL_FUNC int token_at(int slot, Ids ids, int64_t id_stride, Valid valid, int64_t valid_stride, int kept,
                        int position, int tokens) {
  const int entry = slot / RATIO;
  // The tail is the block after the complete ones, so no id may name it too.
  const int complete = (position + 1) / RATIO;
  int block = entry == kept ? complete : -1;
  if (entry < kept) {
    const int id = ids[entry * id_stride];
    block = valid[entry * valid_stride] && id < complete ? id : -1;
  }
  if (block < 0) return -1;
  const int token = block * RATIO + slot % RATIO;
  return token <= position && token < tokens ? token : -1;
}

// This lane's channels of its two tokens. An empty slot reads token 0, which then gets no weight.
// The widest head for CHUNKS fills four simdgroups, and needs no test of the channel.
template <int CHUNKS, int WIDTH, typename T>
METAL_FUNC void fetch(thread Run<T, 8>* runs, const device T* head, const thread int* token,
                      int64_t token_stride, int64_t channel_stride, int first_channel) {
  if (channel_stride == 1) {
#pragma clang loop unroll(full)
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      const int channel = first_channel + 32 * (i % CHUNKS);
      const device T* row = head + metal::max(token[i / CHUNKS], 0) * token_stride;
      runs[i] = zero_run<8, T>();
      if (WIDTH == 128 * CHUNKS || channel < WIDTH) runs[i] = load_run<8, T>(row + channel);
    }
    return;
  }
#pragma clang loop unroll(full)
  for (int i = 0; i < 2 * CHUNKS; ++i) {
    const int channel = first_channel + 32 * (i % CHUNKS);
    const device T* row = head + metal::max(token[i / CHUNKS], 0) * token_stride;
    runs[i] = zero_run<8, T>();
#pragma clang loop unroll(full)
    for (int j = 0; j < 8; ++j) {
      if (channel < WIDTH) runs[i].at[j] = row[(channel + j) * channel_stride];
    }
  }
}

}  // namespace qsabench

// ---- kernel body ----
constexpr int TILE = 16;
// A threadgroup has 8 * BANDS heads. A wider group takes several teams of them.
constexpr int HEADS = 8 * BANDS;
constexpr int TEAMS = (GROUP + HEADS - 1) / HEADS;
// In the softmax, SHARERS neighbouring lanes divide a head's logits.
constexpr int SHARERS = 32 * SIMDGROUPS / HEADS;
constexpr int SHARE = TILE / SHARERS;
// The padding spreads a column over the memory banks.
constexpr int PITCH = TILE + 2;
// The running peak starts finite, so that a tile of empty slots gives weights of zero and no NaN.
constexpr float LOWEST = -3.0e38f;

threadgroup float logits[SIMDGROUPS][HEADS][PITCH];
threadgroup float weights[HEADS][PITCH];
threadgroup float decays[HEADS];
threadgroup float masses[HEADS];

const int lane = static_cast<int>(thread_index_in_simdgroup);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int down = qsabench::lane_row(lane);
const int across = qsabench::lane_column(lane);
const int own_head = (32 * group + lane) / SHARERS;
const int sharer = lane % SHARERS;

// Rows vary fastest, because neighbours select many of the same blocks.
const int row = static_cast<int>(threadgroup_position_in_grid.x);
const int kv_head = static_cast<int>(threadgroup_position_in_grid.y) / TEAMS;
const int team = static_cast<int>(threadgroup_position_in_grid.y) % TEAMS;
const int split = static_cast<int>(threadgroup_position_in_grid.z);
const int first_head = kv_head * GROUP + team * HEADS;
const int heads = metal::min(GROUP - team * HEADS, HEADS);
const int first_channel = 32 * CHUNKS * group;
const int lane_channel = first_channel + 4 * across;

const int kept = ids_shape[1];
const int tokens = keys_shape[1];
const int position = pos + row;
const int first_slot = split * slots_per_split;
const int end_slot = metal::min(first_slot + slots_per_split, kept * RATIO + (position + 1) % RATIO);
const device T* head_keys = keys + kv_head * keys_strides[0];
const device T* head_values = values + kv_head * values_strides[0];

simdgroup_float8x8 asked[BANDS][4 * CHUNKS];
simdgroup_float8x8 sums[BANDS][4 * CHUNKS];
#pragma clang loop unroll(full)
for (int b = 0; b < BANDS; ++b) {
#pragma clang loop unroll(full)
  for (int m = 0; m < 4 * CHUNKS; ++m) {
    const int channel = first_channel + m / 4 * 32 + 4 * down + m % 4;
    float pair[2] = {0.0f, 0.0f};
#pragma clang loop unroll(full)
    for (int side = 0; side < 2; ++side) {
      const int head = 8 * b + across + side;
      const int64_t at = row * q_strides[0] + (first_head + head) * q_strides[1] + channel * q_strides[2];
      if (head < heads && channel < WIDTH) pair[side] = static_cast<float>(q[at]);
    }
    asked[b][m] = qsabench::matrix_of(pair[0], pair[1]);
    sums[b][m] = qsabench::matrix_of(0.0f, 0.0f);
  }
}

// Logits are in units of ln 2.
const float to_logit = scale * 1.44269504f;
float peak = LOWEST;
float mass = 0.0f;

for (int slot = first_slot; slot < end_slot; slot += TILE) {
  int token[2];
#pragma clang loop unroll(full)
  for (int j = 0; j < 2; ++j) {
    token[j] = qsabench::token_at<RATIO>(slot + 8 * j + down, ids + row * ids_strides[0], ids_strides[1],
                                         valid + row * valid_strides[0], valid_strides[1], kept, position,
                                         tokens);
  }
  qsabench::Run<T, 8> runs[2 * CHUNKS];
  qsabench::fetch<CHUNKS, WIDTH, T>(runs, head_keys, token, keys_strides[1], keys_strides[2], lane_channel);
#pragma clang loop unroll(full)
  for (int j = 0; j < 2; ++j) {
    simdgroup_float8x8 dots[BANDS];
#pragma clang loop unroll(full)
    for (int b = 0; b < BANDS; ++b) dots[b] = qsabench::matrix_of(0.0f, 0.0f);
#pragma clang loop unroll(full)
    for (int m = 0; m < 4 * CHUNKS; ++m) {
      const int r = j * CHUNKS + m / 4;
      simdgroup_float8x8 left = qsabench::factor<false, T>(runs[r].at[m % 4], runs[r].at[4 + m % 4]);
#pragma clang loop unroll(full)
      for (int b = 0; b < BANDS; ++b) simdgroup_multiply_accumulate(dots[b], left, asked[b][m], dots[b]);
    }
#pragma clang loop unroll(full)
    for (int b = 0; b < BANDS; ++b) {
      const float first = dots[b].thread_elements()[0] * to_logit;
      const float second = dots[b].thread_elements()[1] * to_logit;
      logits[group][8 * b + across][8 * j + down] = token[j] < 0 ? -INFINITY : first;
      logits[group][8 * b + across + 1][8 * j + down] = token[j] < 0 ? -INFINITY : second;
    }
  }
  // The values are on their way during the softmax.
  qsabench::fetch<CHUNKS, WIDTH, T>(runs, head_values, token, values_strides[1], values_strides[2],
                                    lane_channel);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The logits are complete, and the last weights used.

  float logit[SHARE];
  float highest = peak;
#pragma clang loop unroll(full)
  for (int i = 0; i < SHARE; ++i) {
    logit[i] = 0.0f;
#pragma clang loop unroll(full)
    for (int g = 0; g < SIMDGROUPS; ++g) logit[i] += logits[g][own_head][sharer * SHARE + i];
    highest = metal::max(highest, logit[i]);
  }
#pragma clang loop unroll(full)
  for (int mask = SHARERS / 2; mask > 0; mask /= 2) {
    highest = metal::max(highest, metal::simd_shuffle_xor(highest, static_cast<ushort>(mask)));
  }
  const float decay = qsabench::weight_of(peak, highest);
  peak = highest;
  mass *= decay;
#pragma clang loop unroll(full)
  for (int i = 0; i < SHARE; ++i) {
    const float weight = qsabench::weight_of(logit[i], peak);
    weights[own_head][sharer * SHARE + i] = weight;
    mass += weight;
  }
  if (sharer == 0) decays[own_head] = decay;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The weights are complete, and the logits used.

#pragma clang loop unroll(full)
  for (int b = 0; b < BANDS; ++b) {
    const float by = decays[8 * b + down];
#pragma clang loop unroll(full)
    for (int m = 0; m < 4 * CHUNKS; ++m) {
      const float first = sums[b][m].thread_elements()[0];
      const float second = sums[b][m].thread_elements()[1];
      sums[b][m] = qsabench::matrix_of(first * by, second * by);
    }
  }
#pragma clang loop unroll(full)
  for (int j = 0; j < 2; ++j) {
    simdgroup_float8x8 left[BANDS];
#pragma clang loop unroll(full)
    for (int b = 0; b < BANDS; ++b) {
      const int head = 8 * b + down;
      left[b] = qsabench::matrix_of(weights[head][8 * j + across], weights[head][8 * j + across + 1]);
    }
#pragma clang loop unroll(full)
    for (int m = 0; m < 4 * CHUNKS; ++m) {
      const int r = j * CHUNKS + m / 4;
      simdgroup_float8x8 right = qsabench::factor<false, T>(runs[r].at[m % 4], runs[r].at[4 + m % 4]);
#pragma clang loop unroll(full)
      for (int b = 0; b < BANDS; ++b) simdgroup_multiply_accumulate(sums[b][m], left[b], right, sums[b][m]);
    }
  }
}

#pragma clang loop unroll(full)
for (int mask = SHARERS / 2; mask > 0; mask /= 2) {
  mass += metal::simd_shuffle_xor(mass, static_cast<ushort>(mask));
}
// The outputs are [rows, heads, splits, ...].
const size_t first_part = (static_cast<size_t>(row) * q_shape[1] + first_head) * splits + split;
if (sharer == 0) {
  masses[own_head] = mass;
  if (own_head < heads) {
    moments[2 * (first_part + own_head * splits)] = peak;
    moments[2 * (first_part + own_head * splits) + 1] = mass;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);  // The masses are complete.

#pragma clang loop unroll(full)
for (int b = 0; b < BANDS; ++b) {
  const int head = 8 * b + down;
  const float inverse = masses[head] == 0.0f ? 0.0f : 1.0f / masses[head];
#pragma clang loop unroll(full)
  for (int m = 0; m < 4 * CHUNKS; ++m) {
    const int channel = lane_channel + m / 4 * 32 + m % 4;
    const float first = sums[b][m].thread_elements()[0] * inverse;
    const float second = sums[b][m].thread_elements()[1] * inverse;
    if (head < heads && channel < WIDTH) {
      const size_t at = (first_part + head * splits) * WIDTH + channel;
      parts[at] = static_cast<U>(first);
      parts[at + 4] = static_cast<U>(second);
    }
  }
}
