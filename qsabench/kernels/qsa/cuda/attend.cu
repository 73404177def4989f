// Attention for many rows on Hopper. A block of threads takes eight neighbouring rows and one key head, and
// warp w has row w. It lists the union of the rows' blocks, whose length then decides how it goes on.
//
// If the rows overlap, it reads each block once, and a row masks what it did not select. Four rows, with the
// heads of their group, fill a wgmma. Four more warps gather tiles of keys and of values, in turn, into a
// ring. Otherwise most of those products would be masked, so each warp takes its row alone: see one_row.cuh.
// It also does so if the rows together met a value that is not finite, which a weight of zero cannot mask.

constexpr int ROWS = 8, QUERY_TILES = ROWS / 4, THREADS = 32 * ROWS + LOADERS, STAGES = 4;
// Each row has up to MOST_KEPT blocks and a tail. A list is padded with zeros to a whole step.
constexpr int ROW_LENGTH = MOST_KEPT + 2 * STRIP_BLOCKS, LIST_LENGTH = ROWS * MOST_KEPT + TILE_BLOCKS;
constexpr int RING_AT = QUERY_TILES * TILE_BYTES, ROW_LISTS_AT = RING_AT + STAGES * TILE_BYTES;
constexpr int LIST_AT = ROW_LISTS_AT + 4 * ROWS * ROW_LENGTH;
constexpr int TOTALS_AT = LIST_AT + 4 * LIST_LENGTH, PACE_AT = TOTALS_AT + 56, BARRIERS_AT = PACE_AT + 8;
static_assert(BARRIERS_AT + 16 * STAGES == SHARED_BYTES && ROWS <= ROW_BITS);
static_assert(2 * 4 * THREADS * ((MOST_TOKENS / RATIO / 32 / THREADS + 1) | 1) <= LIST_AT - RING_AT);

// About so many entries of a union lie between two marks of its rows' pace.
constexpr int BETWEEN_MARKS = 64;

using Tiles = Ring<STAGES, TILE_BYTES>;

// ---- the lists ----

// Returns the list's length. A block's place is its rank in a bitmap, which borrows the ring. So the list
// ascends whatever the order of the ids, and all multiprocessors sweep the cache in the same direction.
INLINE int list_union(Selection selection, int end_token, u8* memory) {
  constexpr int ROW_THREADS = THREADS / ROWS, OWN = MOST_KEPT / ROW_THREADS + 1;
  // An odd count of words for each thread keeps them in different banks.
  const int words = (end_token / RATIO / 32 / THREADS + 1) | 1, own_word = words * threadIdx.x;
  u32* const bitmap = reinterpret_cast<u32*>(memory + RING_AT);
  u32* const ranks = bitmap + words * THREADS;
  u32* const list = reinterpret_cast<u32*>(memory + LIST_AT);
  u32* const totals = reinterpret_cast<u32*>(memory + TOTALS_AT);

  const int row = threadIdx.x / ROW_THREADS;
  int blocks[OWN];
  selection.read(blocks, blockIdx.x * ROWS + row, threadIdx.x % ROW_THREADS, ROW_THREADS);
#pragma unroll 1
  for (int i = 0; i < words; ++i) bitmap[own_word + i] = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < LIST_LENGTH / 4; i += THREADS) reinterpret_cast<uint4*>(list)[i] = {};
  __syncthreads();
#pragma unroll
  for (const int block : blocks) {
    if (block >= 0) atomicOr(bitmap + (block >> 5), 1u << (block & 31));
  }
  __syncthreads();
  u32 count = 0;
#pragma unroll 1
  for (int i = 0; i < words; ++i) count += __popc(bitmap[own_word + i]);
  u32 rank = sum_before(count, totals);
#pragma unroll 1
  for (int i = 0; i < words; ++i) ranks[own_word + i] = rank, rank += __popc(bitmap[own_word + i]);
  if (threadIdx.x == THREADS - 1) totals[THREADS / 32] = rank;
  __syncthreads();
#pragma unroll
  for (const int block : blocks) {
    if (block < 0) continue;
    const u32 earlier = bitmap[block >> 5] & ((1u << (block & 31)) - 1);
    atomicOr(list + ranks[block >> 5] + __popc(earlier), block << ROW_BITS | 1 << row);
  }
  __syncthreads();
  return totals[THREADS / 32];
}

// A warp copies the entries that have its row's bit, and returns how many there are.
INLINE u32 list_row(u32* own, const u32* list, u32 length, u32 bit) {
  const u32 lane = threadIdx.x % 32;
  u32 count = 0;
#pragma unroll 4
  for (u32 first = 0; first < length; first += 32) {
    const u32 entry = first + lane < length ? list[first + lane] : 0;
    const u32 wanted = __ballot_sync(ALL_LANES, entry & bit);
    if (entry & bit) own[count + __popc(wanted & ((1u << lane) - 1))] = entry;
    count += __popc(wanted);
  }
  if (lane < STRIP_BLOCKS) own[count + lane] = 0;
  __syncwarp();
  return count;
}

// ---- rows together ----

INLINE void multiply_keys(Sums& logits, u32 queries, Tiles& ring) {
  ring.wait_until_full();
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    wgmma(logits, describe_slice(queries, slice), describe_slice(ring.tile(), slice), slice > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  settle(logits);
  ring.release();
}

// Values are summed down their columns, so wgmma reads them transposed, 16 tokens of one panel at a time.
INLINE void multiply_values(Running<PANELS>& running, const Fragment (&weights)[TILE / 16], Tiles& ring) {
#pragma unroll
  for (Sums& panel : running.out) settle(panel);
  ring.wait_until_full();
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < TILE / 16 * PANELS; ++i) {
    const Fragment& a = weights[i / PANELS];
    const u64 b = describe_slice(ring.tile(), i % PANELS * PANEL_SLICES) + i / PANELS * 2 * NEXT_ROWS;
    asm volatile(WGMMA_ADDING("{" INPUT_2 ", " INPUT_3 ", " INPUT_4 ", " INPUT_5 "}, " INPUT_1 ", p, 1, 1, 1")
                 : SUMS(running.out[i % PANELS])
                 : "r"(1), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
  wgmma_commit();
  wgmma_wait<0>();
#pragma unroll
  for (Sums& panel : running.out) settle(panel);
  ring.release();
}

// Whether any row's sums have a NaN. The warps of all the rows wait here for each other.
INLINE bool any_row_is_spoilt(const Running<PANELS>& running) {
  float largest = 0;
#pragma unroll
  for (const Sums& panel : running.out) {
#pragma unroll
    for (const float sum : panel) largest = larger(largest, sum);
  }
  u32 any;
  asm volatile("{ .reg .pred p; setp.nan.f32 p, %1, %1; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "f"(largest), "n"(32 * ROWS)
               : "memory");
  return any;
}

// ---- the kernel ----

// Each key head is an argument of its own, because the heads of a cache with spare room are not adjacent.
#define KEYS_PARAMETER(head) const u16 *keys_##head,
#define VALUES_PARAMETER(head) const u16 *values_##head,
#define CHOOSE_CACHE(head) if (blockIdx.y == head) keys.start = keys_##head, values.start = values_##head;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const int* first_position, const float* scale, const u16* q, const int* ids, const u8* valid,
                EACH_KEY_HEAD(KEYS_PARAMETER) EACH_KEY_HEAD(VALUES_PARAMETER) void* out, int rows, int group,
                int kept) {
  Matrix<u16> keys{nullptr, WIDTH}, values{nullptr, WIDTH};
  EACH_KEY_HEAD(CHOOSE_CACHE)
  const int pos = *first_position;
  extern __shared__ __align__(1024) u8 memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  Tiles ring{shared + RING_AT, shared + BARRIERS_AT};
  ring.init(ROWS);
  if (threadIdx.x == 0) barrier_init(shared + PACE_AT, ROWS);

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), row = blockIdx.x * ROWS + warp;
  const int end_token = pos + min(int(blockIdx.x + 1) * ROWS, rows);
  const u32 queries = shared + warp / 4 * TILE_BYTES;
  const Copier copier{is_aligned(q) && is_aligned(keys.start) && is_aligned(values.start)};
  if (const Heads heads = Heads::of(row, rows, group); warp < ROWS) {
    load_queries(strip_of_warp(queries), copier, {q + heads.first * WIDTH, WIDTH}, heads.count);
  }

  const Selection selection{{ids, kept}, {valid, kept}, kept, rows, pos};
  const u32 length = __shfl_sync(ALL_LANES, list_union(selection, end_token, memory), 0);
  copier.finish();
  fence_for_copies();
  __syncthreads();
  const u32* const list = reinterpret_cast<const u32*>(memory + LIST_AT);
  // On an H100 the two ways take the same time when the union has 40 to 60% of the rows' blocks.
  bool together = 2 * length <= ROWS * (kept + 1);
  const Share tiles = Share::of((length + TILE_BLOCKS - 1) / TILE_BLOCKS);

  if (warp >= ROWS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (!together) return;
#pragma unroll 1
    for (u32 load = 2 * tiles.first; load < 2 * tiles.end; ++load) {
      const u32* entries = list + load / 2 * TILE_BLOCKS + (warp - ROWS) * STRIP_BLOCKS;
      ring.wait_until_empty();
      load_blocks(strip_of_warp(ring.tile()), copier, load % 2 ? values : keys, entries, end_token);
      ring.filled(copier);
    }
    copier.finish();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const Query query{1u << warp, pos + row, *scale};
    Running<PANELS> running;
    if (together) {
      for (u32 tile = tiles.first; tile < tiles.end; ++tile) {
        Sums logits;
        Fragment weights[TILE / 16];
        multiply_keys(logits, queries, ring);
        query.scale_and_mask(logits, list + tile * TILE_BLOCKS);
        weigh(weights, logits, running);
        multiply_values(running, weights, ring);
      }
      together = !any_row_is_spoilt(running);
    }
    if (!together) {
      running = {};
      u32* const own = reinterpret_cast<u32*>(memory + ROW_LISTS_AT) + warp * ROW_LENGTH;
      const u32 own_length =
          list_row(own, list + tiles.first * TILE_BLOCKS, (tiles.end - tiles.first) * TILE_BLOCKS, query.bit);
      // The warp's strips of two tiles of the ring, and then that of its queries.
      const u32 first_stage = strip_of_warp(queries) + STAGES * TILE_BYTES;
      using Alone = Team<1, 1 + STAGES / QUERY_TILES, -QUERY_TILES * TILE_BYTES>;
      // The L1 cache is too small to help once the rows have an eighth of their blocks in common.
      const bool shares = 8 * length > 7 * ROWS * kept;
      const Alone alone{first_stage, nullptr, copier, keys, values, shares ? 0xff ^ query.bit : 0};
      const u32 last_entry = (end_token - 1) / RATIO << ROW_BITS;
      const u32 shift = min(__clz(length / BETWEEN_MARKS) - __clz(last_entry), 31u);
      Pace pace{shared + PACE_AT, shares && !SPLIT ? shift : 31};
      alone.attend(running, query, own, (own_length + STRIP_BLOCKS - 1) / STRIP_BLOCKS, pace);
      pace.reach(last_entry);
    }
    // Worked out anew, since there is no register in which to keep them.
    u32 thread = threadIdx.x;
    settle(thread);
    store(running, out, Heads::of(blockIdx.x * ROWS + thread / 32, rows, group), 0);
  }
}
