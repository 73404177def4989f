// The best TOPK of each segment of a row, in the order they came; among equals the later one wins. Since
// that order is kept, the survivors of several segments can go through this kernel again.
//
// A threadgroup reads its segment once, into registers, and finds the lowest kept score bit by bit. A
// histogram would take fewer rounds, but scores crowd into a few bins, where its atomic additions collide.

namespace qsabench {

// Ordered as MLX sorts: both zeros are equal, and any NaN is greatest. No score has the key 0.
METAL_FUNC uint sort_key(float score) {
  const uint bits = as_type<uint>(score);
  const uint magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return 0xffffffffu;
  return bits == magnitude ? 0x80000000u + magnitude : 0x80000000u - magnitude;
}

}  // namespace qsabench

// ---- kernel body ----
constexpr int THREADS = 32 * SIMDGROUPS;
constexpr int SEGMENT = THREADS * PER_THREAD;

// Rounds alternate between the first two rows, so that one barrier a round is enough.
threadgroup int tallies[3][SIMDGROUPS];
threadgroup ushort chosen[TOPK];

const int lane = static_cast<int>(thread_index_in_simdgroup);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int member = 32 * group + lane;
const int segment = static_cast<int>(threadgroup_position_in_grid.x);
const int row = static_cast<int>(threadgroup_position_in_grid.y);
const int columns = scores_shape[1];
const int span = metal::min(columns - segment * SEGMENT, SEGMENT);
const int wanted = metal::min(span, TOPK);
const size_t start = static_cast<size_t>(row) * columns + segment * SEGMENT;
const int mine = member * PER_THREAD;

uint held[PER_THREAD];
if (mine + PER_THREAD <= span) {
#pragma clang loop unroll(full)
  for (int i = 0; i < PER_THREAD; i += 4) {
    const qsabench::Run<float, 4> run = qsabench::load_run<4, float>(scores + start + mine + i);
#pragma clang loop unroll(full)
    for (int j = 0; j < 4; ++j) held[i + j] = qsabench::sort_key(run.at[j]);
  }
} else {
#pragma clang loop unroll(full)
  for (int i = 0; i < PER_THREAD; ++i) {
    held[i] = 0u;
    if (mine + i < span) held[i] = qsabench::sort_key(scores[start + mine + i]);
  }
}

// `reaching` keys are at least `cut`. The search ends early once that is exactly as many as are wanted.
uint cut = 0u;
int reaching = SEGMENT;
for (int bit = 31; bit >= 0 && reaching != wanted; --bit) {
  const uint trial = cut | (1u << bit);
  int count = 0;
#pragma clang loop unroll(full)
  for (int i = 0; i < PER_THREAD; ++i) count += held[i] >= trial ? 1 : 0;
  count = metal::simd_sum(count);
  if (SIMDGROUPS > 1) {
    if (lane == 0) tallies[bit % 2][group] = count;
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The round's tallies are complete.
    count = 0;
#pragma clang loop unroll(full)
    for (int g = 0; g < SIMDGROUPS; ++g) count += tallies[bit % 2][g];
  }
  if (count >= wanted) {
    cut = trial;
    reaching = count;
  }
}

// One scan counts both the earlier keys above the cut, in the low 16 bits, and those on it.
int own = 0;
#pragma clang loop unroll(full)
for (int i = 0; i < PER_THREAD; ++i) own += held[i] > cut ? 1 : (held[i] == cut ? 0x10000 : 0);
int before = metal::simd_prefix_exclusive_sum(own);
if (lane == 31) tallies[2][group] = before + own;
threadgroup_barrier(mem_flags::mem_threadgroup);  // The scan's tallies are complete.
for (int g = 0; g < group; ++g) before += tallies[2][g];

// The surplus is all on the cut, and the earliest of those lose.
int losers = reaching - wanted - (before >> 16);
int place = (before & 0xffff) + metal::max(-losers, 0);
#pragma clang loop unroll(full)
for (int i = 0; i < PER_THREAD; ++i) {
  if (held[i] == cut) --losers;
  if (held[i] > cut || (held[i] == cut && losers < 0)) chosen[place++] = static_cast<ushort>(mine + i);
}
threadgroup_barrier(mem_flags::mem_threadgroup);  // The choice is complete.

const int visible = (pos + row + 1) / RATIO;
const size_t target = static_cast<size_t>(row) * survivors + segment * TOPK;
for (int i = member; i < wanted; i += THREADS) {
  const int from = static_cast<int>(chosen[i]);
  int block = segment * SEGMENT + from;
  if (named != 0) block = ids[start + from];
  // The last pass is the one with a single segment, and only it may forget which block a filler was.
  kept_ids[target + i] = block < visible || columns > SEGMENT ? block : 0;
  kept_valid[target + i] = block < visible;
  kept_scores[target + i] = scores[start + from];
}
