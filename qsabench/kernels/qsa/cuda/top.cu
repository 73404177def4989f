// The best `kept` blocks of a row, in ascending order, exactly as a stable sort would choose them.
//
// Order blocks by score and then by id, and groups of eight consecutive blocks by their best member. The
// best k blocks all lie in the best k groups. So a block of threads picks k groups by their maxima, reads
// only those groups' scores, and picks again. The cost does not depend on the values.

constexpr int OWN = 8, SLOTS = THREADS * OWN;
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 4 * THREADS);

// A thread's slots are consecutive. Keys compare as scores sort, and an empty slot is below them all.
using Keys = u32[OWN];
constexpr u32 EMPTY = 0;

struct Shared {
  uint4 bins[THREADS];
  u32 totals[THREADS / 32];
  u32 cut_bin, left_to_drop;
  u32 picked[THREADS], groups[THREADS];
};

// Adding zero makes -0.0 equal to 0.0, and every NaN the positive one, which sorts last as it does in MLX.
INLINE u32 key_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

using Scores = Row<const float, SCORES_PIECE>;
using Maxima = Row<const float, MAXIMA_PIECE>;

// `first` is a multiple of OWN, so the keys lie in one piece.
template <int PIECE>
INLINE void load_keys(Keys& keys, Row<const float, PIECE> row, int first, int end) {
  const float* from = row.at(first);
  if (first + OWN <= end && is_aligned(from)) {
#pragma unroll
    for (int i = 0; i < OWN; i += 4) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(from + i));
      keys[i] = key_of(four.x), keys[i + 1] = key_of(four.y);
      keys[i + 2] = key_of(four.z), keys[i + 3] = key_of(four.w);
    }
  } else {
#pragma unroll
    for (int i = 0; i < OWN; ++i) keys[i] = first + i < end ? key_of(from[i]) : EMPTY;
  }
}

// Keys under `lowest` are dropped, and so are the first `ties` of those equal to it.
struct Cut {
  u32 lowest, ties;
};

// A radix selection from the top digit down. It stops once the cut falls between two bins.
INLINE Cut find_cut(const Keys& keys, u32 count, Shared& shared) {
  u32 lowest = 0, span = ~0u, drop = SLOTS - count;
#pragma unroll
  for (int digit = 1; digit <= 3; ++digit) {
    const int shift = max(32 - digit * DIGIT_BITS, 0);
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const u32 offset = keys[i] - lowest;
      if (offset <= span) atomicAdd(&shared.bins[0].x + (offset >> shift), 1);
    }
    __syncthreads();
    const uint4 own = shared.bins[threadIdx.x];
    shared.bins[threadIdx.x] = {};
    const u32 total = own.x + own.y + own.z + own.w;
    u32 left = drop - sum_before(total, shared.totals);
    if (left < total) {
      u32 bin = 4 * threadIdx.x;
      const u32 counts[] = {own.x, own.y, own.z};
#pragma unroll
      for (const u32 in_bin : counts) {
        if (left < in_bin) break;
        left -= in_bin, ++bin;
      }
      shared.cut_bin = bin, shared.left_to_drop = left;
    }
    __syncthreads();
    lowest += shared.cut_bin << shift, span = (1u << shift) - 1, drop = shared.left_to_drop;
    if (drop == 0) break;
  }
  return {lowest, drop};
}

// Thread i under `count` gets the i-th slot of those with the best keys. Among equals the later slot wins.
INLINE u32 pick(const Keys& keys, u32 count, Shared& shared) {
  const Cut cut = find_cut(keys, count, shared);
  u32 chosen = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) chosen |= (keys[i] >= cut.lowest) << i;
  if (cut.ties) {
    u32 tied = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) tied |= (keys[i] == cut.lowest) << i;
    for (u32 rank = sum_before(__popc(tied), shared.totals); tied && rank < cut.ties; ++rank) {
      chosen ^= tied & -tied;
      tied &= tied - 1;
    }
    __syncthreads();
  }
  for (u32 rank = sum_before(__popc(chosen), shared.totals); chosen; chosen &= chosen - 1) {
    shared.picked[rank++] = OWN * threadIdx.x + __ffs(chosen) - 1;
  }
  __syncthreads();
  return threadIdx.x < count ? shared.picked[threadIdx.x] : 0;
}

// Leaves the best groups in `shared.groups`, ascending. When there are more than SLOTS, the winners so far
// take the first THREADS slots of each further round.
INLINE void pick_groups(Maxima maxima, int groups, int count, Shared& shared) {
  const int own = OWN * threadIdx.x;
  for (int next = 0, carried = 0; next < groups; next += SLOTS - carried, carried = THREADS) {
    Keys keys;
    if (own < carried) {
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        keys[i] = own + i < count ? key_of(*maxima.at(shared.groups[own + i])) : EMPTY;
      }
    } else {
      load_keys(keys, maxima, next + own - carried, groups);
    }
    const int slot = pick(keys, count, shared);
    const u32 group = slot < carried ? shared.groups[slot] : next + slot - carried;
    if (carried) __syncthreads();
    shared.groups[threadIdx.x] = group;
    __syncthreads();
  }
}

// The first row lies `skipped` rows past `first_position`. `after` is never read: it orders this launch
// after the one that filled the scores in.
//
// The last chunk writes the whole result, so that nothing has to be joined afterwards. It has `earlier` more
// blocks of threads, each of which copies a row of the other chunks.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    KERNEL_NAME(const int* first_position, const float* scores, const float* maxima,
                IF_CHUNKED(const void* after, const int* earlier_ids, const bool* earlier_valid) int* ids,
                bool* valid, IF_CHUNKED(int earlier) int blocks, int pitch, int maxima_pitch, int kept,
                int skipped, int ratio) {
  const int row = blockIdx.x;
#if CHUNKED
  if (const int copied = row - (gridDim.x - earlier); copied >= 0) {
    const u64 at = u64(copied) * kept + threadIdx.x;
    if (threadIdx.x < kept) ids[at] = earlier_ids[at], valid[at] = earlier_valid[at];
    return;
  }
#else
  constexpr int earlier = 0;
#endif
  __shared__ Shared shared;
  const int groups = (blocks + OWN - 1) / OWN;
  shared.bins[threadIdx.x] = {};
  shared.groups[threadIdx.x] = threadIdx.x;
  __syncthreads();
  // A row that fits the slots needs no first pick.
  if (blocks > SLOTS) pick_groups(Maxima(maxima, row, maxima_pitch), groups, kept, shared);

  const int pos = *first_position + skipped;
  Keys keys;
  const bool has_group = blocks <= SLOTS || threadIdx.x < kept;
  load_keys(keys, Scores(scores, row, pitch), OWN * shared.groups[threadIdx.x], has_group ? blocks : 0);
  const u32 slot = pick(keys, kept, shared);
  if (threadIdx.x < kept) {
    const int id = OWN * shared.groups[slot / OWN] + slot % OWN;
    const bool seen = id < (pos + row + 1) / ratio;
    const u64 at = u64(earlier + row) * kept + threadIdx.x;
    ids[at] = seen ? id : 0;
    valid[at] = seen;
  }
}
