// Y = X * transposed W on Hopper's tensor cores. cuda_plan.py supplies the constants in capitals.
//
// A block stays on its multiprocessor and takes every gridDim.x-th tile of the walk. One thread feeds a ring
// of shared-memory stages through the copy engine, and WARPS warps multiply, each 16 * SLABS rows of W by all
// of the tile's rows of X. W is wgmma's operand A, the only one that can come from registers, so quantised
// weights can be decoded on the way. The sums are therefore transposed until they are stored.
//
// With INT8, both operands are 8-bit integers with a scale for each row. They are copied as if each pair of
// them were one 16-bit element, so `k` counts pairs, and only the instruction and the scaling differ.
//
// epilogue.cuh says what may follow the product. With SWIGLU, a tile takes the same rows of both halves of W,
// so that one thread has both sums.
//
// Tensor maps are made on the device, in a scratch output, because MLX has no addresses while it builds a
// graph. A finished tile waits in spare registers, and is stored while the next one is multiplied.
//
// With the best tiles the tensor cores are always busy and the chip runs below its top clock, so only less
// energy makes it faster. Large tiles move the fewest bytes for each product, and decoding in registers costs
// energy for every row of tiles. Tiles have unusual heights to fill the last wave: on 132 multiprocessors,
// 4181 x 5376 is 3.98 waves of 168 x 256, but 5.25 of 128 x 256. Walk 0 reads all of W for each row of tiles,
// and is bound by memory when a wave spans less than a row, as is a last band of one row.
//
// Blocks must not form clusters. MLX reuses a CUDA graph by swapping its kernels, and ordinary kernels that
// run after one with clusters can then give wrong results, with no error.

using s8 = signed char;

constexpr bool FUSED = BITS < 16;
constexpr int TILE_K = 64;
constexpr int SLICES = TILE_K / 16;
constexpr int SLABS = TILE_N / (16 * WARPS);
// The columns of Y in a tile, and in a warp's share of it.
constexpr int TILE_COLUMNS = TILE_N / HALVES, WARP_COLUMNS = TILE_COLUMNS / WARPS;

// A stage holds a step of W and of X.
constexpr int W_ROW_BYTES = TILE_K * BITS / 8, X_ROW_BYTES = TILE_K * 2;
constexpr int W_BYTES = TILE_N * W_ROW_BYTES, OPERAND_BYTES = W_BYTES + TILE_M * X_ROW_BYTES;

// The scales and biases of quantised weights are loaded for a span of SPAN steps, since one step has too few of
// them in a row to read well. A row's share may start in the middle of a word, so it has one to spare, which
// also keeps eight rows in different banks.
constexpr int STEP_GROUPS = (TILE_K + GROUP - 1) / GROUP, SPAN_GROUPS = SPAN * TILE_K / GROUP;
constexpr int SHARE_WORDS = SPAN_GROUPS / 2 + 1, SHARES_BYTES = FUSED ? 4 * SHARE_WORDS * TILE_N : 0;
constexpr int SPAN_BYTES = 2 * SHARES_BYTES;
static_assert(SPAN_GROUPS % 2 == 0);

// A warp stores its columns of the tile in chunks of CHUNK rows. The last one may overlap the one before.
constexpr int CHUNKS = (TILE_M + CHUNK - 1) / CHUNK;
constexpr int CHUNK_ROW_BYTES = 2 * WARP_COLUMNS, CHUNK_BYTES = CHUNK * CHUNK_ROW_BYTES;

// A tile's notes are what its epilogue needs besides the sums: a word for each row of X or of W.
constexpr bool NOTES = INT8 || BIAS || INDEXED;
constexpr int X_SCALES_AT = 0, W_SCALES_AT = X_SCALES_AT + (INT8 ? 4 * TILE_M : 0);
constexpr int BIASES_AT = W_SCALES_AT + (INT8 ? 4 * TILE_N : 0), PICKS_AT = BIASES_AT + (BIAS ? 4 * TILE_N : 0);
// Picks are still read during the next tile, so the tiles take turns between two sets.
constexpr int NOTE_BYTES = PICKS_AT + (INDEXED ? 8 * TILE_M : 0) + (NOTES ? 16 : 0);
// Three warps load the notes and the spans.
constexpr int NOTE_THREADS = FUSED ? 32 : 96, SPAN_THREADS = NOTES ? 64 : 96;

constexpr int CHUNKS_AT = STAGES * OPERAND_BYTES;
constexpr int SPANS_AT = CHUNKS_AT + WARPS * CHUNK_BYTES, SPAN_BARRIERS_AT = SPANS_AT + 2 * SPAN_BYTES;
constexpr int BARRIERS_AT = SPAN_BARRIERS_AT + (FUSED ? 32 : 0);
constexpr int NOTES_AT = BARRIERS_AT + 16 * STAGES;
static_assert(NOTES_AT + NOTE_BYTES == SHARED_BYTES);
static_assert(TILE_M % 8 == 0 && CHUNK % 8 == 0 && HELD <= CHUNKS && (SLABS == 1 || !FUSED));
static_assert(!SWIGLU || FUSED || SLABS == 2);

struct Maps {
  TensorMap x, w, y;
};

// A tile's first row and column in Y.
struct Corner {
  int m, n;
};

// The order of config.tile_at.
struct Walk {
  u32 rows, columns, band;

  INLINE u32 count() const { return rows * columns; }

  INLINE Corner at(u32 index) const {
    const u32 first_row = index / (band * columns) * band;
    const u32 height = min(band, rows - first_row), within = index - first_row * columns;
    return {int(first_row + within % height) * TILE_M, int(within / height) * TILE_COLUMNS};
  }
};

// A scale and a bias for each group of each row of W.
struct Groups {
  const u16 *scales, *biases;
  u32 count;

  INLINE bool splits_words() const {
    return (reinterpret_cast<u64>(scales) | reinterpret_cast<u64>(biases)) % 4;
  }
};

// A position in the ring of stages. A stage is full once its copies have landed, and empty once every
// multiplying warp has read it.
struct Ring {
  u32 shared;
  u32 stage = 0, parity = 0;

  INLINE u32 w() const { return shared + stage * OPERAND_BYTES; }
  INLINE u32 x() const { return w() + W_BYTES; }
  INLINE u32 full() const { return shared + BARRIERS_AT + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  INLINE void release_previous() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(stage ? empty() - 16 : empty() + 16 * (STAGES - 1));
  }
};

// A span, by its number among all of this block's. Two take turns, with barriers like a stage's.
struct Span {
  u32 shared, number;

  INLINE u32 scales() const { return shared + SPANS_AT + number % 2 * SPAN_BYTES; }
  INLINE u32 full() const { return shared + SPAN_BARRIERS_AT + number % 2 * 16; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 parity() const { return number / 2 % 2; }

  // A multiplying warp has used all that it read of the span before.
  INLINE void enter() const {
    if (number && threadIdx.x % 32 == 0) barrier_arrive(Span{shared, number - 1}.empty());
    barrier_wait(full(), parity());
  }
};

// One barrier says that a tile's notes are written, and the other that every multiplying thread has read them.
struct Notes {
  u32 start;
  u32 parity = 0;

  INLINE u32 picks(u32 set) const { return start + PICKS_AT + set * 4 * TILE_M; }
  INLINE u32 written() const { return start + NOTE_BYTES - 16; }
  INLINE u32 read() const { return written() + 8; }
};

// ---- loading ----

// These threads have a whole tile's time, so plain loads will do, which need no alignment or padding.
INLINE void write_notes(Notes notes, const Factors& from, const Output& out, Walk walk, int member) {
  for (u32 index = blockIdx.x; index < walk.count(); index += gridDim.x, notes.parity ^= 1) {
    const Corner tile = walk.at(index);
    barrier_wait(notes.read(), notes.parity ^ 1);
#pragma unroll 1
    for (int i = member; i < TILE_M; i += NOTE_THREADS) {
      const int row = min(tile.m + i, out.m - 1);
      if (INT8) store_word(notes.start + X_SCALES_AT + 4 * i, __float_as_uint(from.x_scales[row]));
      if (INDEXED) store_word(notes.picks(notes.parity) + 4 * i, from.pick(row));
    }
#pragma unroll 1
    for (int i = member; i < TILE_N; i += NOTE_THREADS) {
      const int row = start_of(i / TILE_COLUMNS, out.n) + min(tile.n + i % TILE_COLUMNS, out.n - 1);
      if (INT8) store_word(notes.start + W_SCALES_AT + 4 * i, __float_as_uint(from.w_scales[row]));
      if (BIAS) store_word(notes.start + BIASES_AT + 4 * i, __float_as_uint(widen(from.bias[row])));
    }
    barrier_arrive(notes.written());
  }
}

// Each of a tile's last steps asks for some rows of the residual, so that the epilogue finds them cached.
INLINE void prefetch_residual(const Output& out, Corner tile, int steps_left) {
  const int first = tile.m + 8 * steps_left, end = min(min(first + 8, tile.m + TILE_M), out.m);
  const u32 bytes = 2 * min(TILE_COLUMNS, out.n - tile.n);
#pragma unroll 1
  for (int row = first; row < end; ++row) prefetch_bytes(out.residual + out.at(row, tile.n), bytes);
}

// Groups past the last one get zeros, and rows past the last one repeat it.
INLINE void load_spans(Span span, const Groups& groups, int n, Walk walk, u32 member) {
  for (u32 index = blockIdx.x; index < walk.count(); index += gridDim.x) {
    const int first_column = walk.at(index).n;
    for (u32 first_group = 0; first_group < groups.count; first_group += SPAN_GROUPS, ++span.number) {
      const int count = min(groups.count - first_group, SPAN_GROUPS);
      barrier_wait(span.empty(), span.parity() ^ 1);
#pragma unroll 1
      for (u32 i = member; i < SHARE_WORDS * TILE_N; i += SPAN_THREADS) {
        const u32 place = i / SHARE_WORDS, word = i % SHARE_WORDS;
        const int column = min(first_column + int(place % TILE_COLUMNS), n - 1);
        const u32 row = start_of(place / TILE_COLUMNS, n) + column;
        const u64 start = u64{row} * groups.count + first_group;
        const int skipped = start % 2, left = skipped + count - int(2 * word);
        const u64 at = start - skipped + (left > 0 ? 2 * word : 0);
        const u32 bytes = 2 * min(max(left, 0), 2);
        load_word(span.scales() + 4 * i, groups.scales + at, bytes);
        load_word(span.scales() + SHARES_BYTES + 4 * i, groups.biases + at, bytes);
      }
      barrier_arrive_after_words(span.full());
    }
  }
  wait_for_words();
}

INLINE void load_tiles(Ring ring, const Maps* maps, const Output& out, Walk walk, int steps) {
  for (u32 index = blockIdx.x; index < walk.count(); index += gridDim.x) {
    const Corner tile = walk.at(index);
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_arrive_expecting(ring.full(), OPERAND_BYTES);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const int row = tile.n + start_of(half, out.n);
        load_box(ring.w() + half * (W_BYTES / HALVES), &maps->w, row, step * (W_ROW_BYTES / 2), ring.full());
      }
      load_box(ring.x(), &maps->x, tile.m, step * (X_ROW_BYTES / 2), ring.full());
      if constexpr (RESIDUAL) prefetch_residual(out, tile, steps - 1 - step);
    }
  }
}

// ---- multiplying ----
// Each kind of step multiplies the ring's current stage, and releases the one before it.

#if INT8
using Sum = int;

// The integer form of hopper.cuh's wgmma, over 32 elements of K.
template <int COUNT>
INLINE void wgmma(int (&sums)[COUNT], u64 a, u64 b, bool add) {
  asm volatile(WGMMA_ADDING(INPUT_2 ", " INPUT_1 ", p") : SUMS(sums) : "r"(u32{add}), "l"(b), "l"(a));
}
#else
using Sum = float;
#endif
using Sums = Sum[SLABS][TILE_M / 2];

// The slabs take turns in groups of eight rows of W, which gives each warp neighbouring columns of Y.
// With SWIGLU, one slab is the gates and the other the values.
INLINE void dense_step(Sums& sums, Ring ring, int warp, bool first) {
  constexpr int TURNS = SWIGLU ? 1 : SLABS;
  constexpr u64 NEXT_SLAB = (SWIGLU ? TILE_COLUMNS / 8 : 1) * NEXT_ROWS;
  const u64 w = describe_operand<TURNS>(ring.w() + warp / 4 * 64 * TURNS * W_ROW_BYTES);
  const u64 x = describe_operand<1>(ring.x());
  barrier_wait(ring.full(), ring.parity);
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      wgmma(sums[slab], w + slab * NEXT_SLAB + slice * NEXT_SLICE, x + slice * NEXT_SLICE, slice || !first);
    }
  }
  wgmma_commit();
  wgmma_wait<1>();
  if (!first) ring.release_previous();
}

// A lane holds two rows of W: eight apart, or with SWIGLU a gate's and its value's. Register i of a slice is
// a pair of neighbouring weights in row i % 2, and 8 * (i / 2) further along K. `scales` is the address of the
// step's first scale for the first of the two rows.
template <typename Sums>
INLINE void fused_step(Sums& sums, Ring ring, u32 scales, bool first) {
  constexpr int APART = SWIGLU ? TILE_COLUMNS : 8;
  const u32 row = threadIdx.x / 32 * WARP_COLUMNS + threadIdx.x % 32 / 4;
  const u64 x = describe_operand<1>(ring.x());
  barrier_wait(ring.full(), ring.parity);

  // Every read is issued before the first use, so that their latencies overlap.
  u32 scale[STEP_GROUPS][2], offset[STEP_GROUPS][2], w[SLICES][4];
#pragma unroll
  for (int i = 0; i < 2 * STEP_GROUPS; ++i) {
    const u32 at = scales + i % 2 * APART * 4 * SHARE_WORDS + i / 2 * 2;
    scale[i / 2][i % 2] = load_bits<16>(at);
    offset[i / 2][i % 2] = load_bits<16>(at + SHARES_BYTES);
  }
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const u32 start = ring.w() + swizzled<W_ROW_BYTES>(row * W_ROW_BYTES + slice * 16 * BITS / 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 column = i / 2 * 8 + threadIdx.x % 4 * 2;
      w[slice][i] = load_bits<2 * BITS>(start + i % 2 * APART * W_ROW_BYTES + column * BITS / 8);
    }
  }

#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    // A slice is decoded while the one before it multiplies.
    wgmma_wait<1>();
    if (slice == 1 && !first) ring.release_previous();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int group = slice * 16 / GROUP;
      w[slice][i] = Affine::of(scale[group][i % 2], offset[group][i % 2]).decode(w[slice][i]);
      settle(w[slice][i]);
    }
    wgmma_begin();
    wgmma(sums[0], w[slice], x + slice * NEXT_SLICE, slice || !first);
    wgmma_commit();
  }
}

// ---- storing ----

// Eight rows of a warp's columns of Y, rounded.
constexpr int ROW_WORDS = WARP_COLUMNS / 8;
using Rows = Words<ROW_WORDS>;

// Volatile, or the compiler would load a whole tile's scales at once, into registers that it does not have.
INLINE float2 load_floats(u32 address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

// A lane has sums for 2 * SLABS rows of W. With SWIGLU they are gates and values in turn.
struct Rounder {
  float scales[2 * SLABS], biases[2 * SLABS];
  u32 x_scales;

  INLINE Rounder(Notes notes) : x_scales(notes.start + X_SCALES_AT + threadIdx.x % 4 * 8) {
    if (NOTES) barrier_wait(notes.written(), notes.parity);
    const u32 first = notes.start + 4 * (threadIdx.x / 32 * WARP_COLUMNS + threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const u32 word = first + 4 * (i % HALVES * TILE_COLUMNS + i / HALVES * 8);
      if (INT8) scales[i] = __uint_as_float(load_bits<32>(word + W_SCALES_AT));
      if (BIAS) biases[i] = __uint_as_float(load_bits<32>(word + BIASES_AT));
    }
  }

  INLINE void round(Rows& rows, const Sums& sums, int first) const {
    float2 x_scale;
    if (INT8) x_scale = load_floats(x_scales + 4 * first);
    const auto product = [&](int i, int row) {
      float sum = sums[i % SLABS][first / 2 + i / SLABS * 2 + row];
      if (INT8) sum = sum * (row ? x_scale.y : x_scale.x) * scales[i];
      return BIAS ? sum + biases[i] : sum;
    };
    const auto result = [&](int i, int row) {
      if constexpr (SWIGLU) return silu(product(2 * i, row)) * product(2 * i + 1, row);
      return product(i, row);
    };
#pragma unroll
    for (int i = 0; i < ROW_WORDS; ++i) rows.at[i] = round_pair(result(i, 0), result(i, 1));
  }
};

INLINE constexpr int first_row_of(int chunk) { return chunk + 1 < CHUNKS ? chunk * CHUNK : TILE_M - CHUNK; }

// Four lanes share a row of the chunk in `buffer`. The residual arrives in `rows`, as no other registers are
// free. Rows that the chunk before has covered are left out.
INLINE void store_with_residual(Rows* rows, u32 buffer, u32 picks, const Output& out, Corner corner,
                                int chunk) {
  const int lane = threadIdx.x % 32, covered = (chunk * CHUNK - first_row_of(chunk)) / 8;
  const int row = corner.m + lane / 4, column = corner.n + lane % 4 * (WARP_COLUMNS / 4);
  if (column >= out.n) return;
  const auto inside = [&](int i) { return i >= covered && 8 * i < out.m - row; };
  const u64 first = out.at(row, column);
  const u32 stride = 8 * out.width;
#pragma unroll
  for (u32 i = 0; i < CHUNK / 8; ++i) {
    if (inside(i)) rows[i] = *reinterpret_cast<const Rows*>(out.residual + first + u64{i} * stride);
  }
  const auto gate_at = [&](u32 pick) {
    return *reinterpret_cast<const Rows*>(out.gate + out.at(pick, column));
  };
  Rows gate;
  if (!INDEXED) gate = gate_at(0);
  const u32 products = buffer + swizzled<CHUNK_ROW_BYTES>(lane * sizeof(Rows));
#pragma unroll
  for (u32 i = 0; i < CHUNK / 8; ++i) {
    if (INDEXED) gate = gate_at(load_bits<32>(picks + 4 * (first_row_of(chunk) + 8 * i + lane / 4)));
    Rows sum = load_words<ROW_WORDS>(products + 8 * i * CHUNK_ROW_BYTES);
#pragma unroll
    for (int j = 0; j < ROW_WORDS; ++j) sum.at[j] = multiply_add_pairs(gate.at[j], sum.at[j], rows[i].at[j]);
    if (inside(i)) *reinterpret_cast<Rows*>(out.y + first + u64{i} * stride) = sum;
  }
}

// Each warp has a buffer of its own, so that it never waits for another.
INLINE void store_chunk(Rows* rows, u32 shared, u32 picks, const TensorMap* y, const Output& out,
                        Corner tile, int chunk) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 buffer = shared + CHUNKS_AT + warp * CHUNK_BYTES;
  if (lane == 0) wait_for_stores();
  __syncwarp();
  const u32 offset = swizzled<CHUNK_ROW_BYTES>(lane % 8 * CHUNK_ROW_BYTES + lane / 8 % ROW_WORDS * 16);
#pragma unroll
  for (int i = 0; i < CHUNK / 8; ++i) store_transposed(buffer + offset + 8 * i * CHUNK_ROW_BYTES, rows[i].at);
  const Corner corner{tile.m + first_row_of(chunk), tile.n + WARP_COLUMNS * int(warp)};
  if constexpr (RESIDUAL) {
    __syncwarp();
    store_with_residual(rows, buffer, picks, out, corner, chunk);
    __syncwarp();
  } else {
    fence_for_copies();
    __syncwarp();
    if (lane == 0) store_box(buffer, y, corner.m, corner.n);
  }
}

// All blocks finish a tile at the same moment, and storing it whole would stall the tensor cores behind a
// burst of writes. So HELD chunks wait in registers, rounded, and leave one by one during the next tile.
INLINE void multiply_tiles(Ring ring, const TensorMap* y, const Output& out, Walk walk, int steps, int warp,
                           u32 groups) {
  constexpr int HELD_ROWS = HELD < CHUNKS ? HELD * CHUNK : TILE_M;
  Sums sums;
  Rows held[HELD ? HELD_ROWS / 8 : 1];
  Corner finished;
  Notes notes{ring.shared + NOTES_AT};
  const auto store_held = [&](int chunk) {
    store_chunk(held + first_row_of(chunk) / 8, ring.shared, notes.picks(notes.parity ^ 1), y, out, finished,
                chunk);
  };
  // Neighbouring groups of warps store at different times, so that one of them is always multiplying.
  const int turn = warp / 4 % 2;
  // Tiles and halves start on even rows of W, so only its place in the tile decides where a row's share starts.
  const u32 row = threadIdx.x / 32 * WARP_COLUMNS + threadIdx.x % 32 / 4;
  const u32 share = 4 * SHARE_WORDS * row + row * groups % 2 * 2;
  u32 first_span = 0;

  for (u32 index = blockIdx.x; index < walk.count(); index += gridDim.x) {
    // The first step ignores the sums, but the compiler cannot know that. Clearing them frees their registers
    // for the notes while the tile before is stored.
#pragma unroll
    for (int i = 0; i < (NOTES ? SLABS * TILE_M / 2 : 0); ++i) sums[i % SLABS][i / SLABS] = 0;
    int step = 0;
#pragma unroll 1
    for (int part = 0; part <= HELD; ++part) {
      const int end = part == HELD ? steps : steps * (2 * part + 1 + turn) / (2 * HELD + 2);
#pragma unroll 1
      for (; step < end; ++step, ring.advance()) {
        if constexpr (FUSED) {
          const Span span{ring.shared, first_span + u32(step) / SPAN};
          const u32 within = u32(step) % SPAN;
          if (within == 0) span.enter();
          fused_step(sums, ring, span.scales() + share + 2 * (within * TILE_K / GROUP), step == 0);
        } else {
          dense_step(sums, ring, warp, step == 0);
        }
      }
      if (index == blockIdx.x) continue;
#pragma unroll
      for (int chunk = 0; chunk < HELD; ++chunk) {
        if (chunk == part) store_held(chunk);
      }
    }
    first_span += (steps + SPAN - 1) / SPAN;
    finished = walk.at(index);
    wgmma_wait<0>();
    ring.release_previous();

    const Rounder rounder(notes);
#pragma unroll
    for (int chunk = HELD; chunk < CHUNKS; ++chunk) {
      Rows rows[CHUNK / 8];
#pragma unroll
      for (int i = 0; i < CHUNK / 8; ++i) rounder.round(rows[i], sums, first_row_of(chunk) + 8 * i);
      store_chunk(rows, ring.shared, notes.picks(notes.parity), y, out, finished, chunk);
    }
#pragma unroll
    for (int i = 0; i < HELD_ROWS / 8; ++i) rounder.round(held[i], sums, 8 * i);
    if (NOTES) barrier_arrive(notes.read());
    notes.parity ^= 1;
  }

#pragma unroll
  for (int chunk = 0; chunk < HELD; ++chunk) store_held(chunk);
  wait_for_stores();
}

// ---- the kernel ----

INLINE float dot(const u16* x_row, const void* w, const Groups& groups, u64 w_row, int k) {
  Sum sum = 0;
#pragma unroll 1
  for (int i = 0; i < k; ++i) {
    const u64 at = w_row * k + i;
    if constexpr (INT8) {
      const s8 *left = reinterpret_cast<const s8*>(x_row + i), *right = static_cast<const s8*>(w) + 2 * at;
      sum += left[0] * right[0] + left[1] * right[1];
    } else if constexpr (FUSED) {
      const u32 code = static_cast<const u8*>(w)[at * BITS / 8] >> (at * BITS % 8) & ((1 << BITS) - 1);
      const Affine affine = Affine::of(groups.scales[at / GROUP], groups.biases[at / GROUP]);
      sum += widen(x_row[i]) * widen(affine.decode(code));
    } else {
      sum += widen(x_row[i]) * widen(static_cast<const u16*>(w)[at]);
    }
  }
  return sum;
}

// The copy engine needs 16-byte alignment, which a view into the middle of an array can lack. The launcher
// never sees an address, so such operands are multiplied here, slowly.
INLINE void multiply_unaligned(const u16* x, const void* w, const Groups& groups, const Factors& factors,
                               const Output& out, int k) {
  const u64 threads = u64{gridDim.x} * blockDim.x, outputs = static_cast<u64>(out.m) * out.n;
  for (u64 output = blockIdx.x * blockDim.x + threadIdx.x; output < outputs; output += threads) {
    const u64 row = output / out.n, column = output % out.n;
    store_finished(out, factors, row, column, [&](int half) {
      const u64 w_row = start_of(half, out.n) + column;
      const float sum = dot(x + row * k, w, groups, w_row, k);
      return INT8 ? sum * factors.x_scales[row] * factors.w_scales[w_row] : sum;
    });
  }
}

// Hidden by the parameters of a kernel for quantised weights.
constexpr decltype(nullptr) scales{}, biases{};

// Y is m by n. Rows of X, W and Y are whole multiples of 16 bytes, and with an epilogue `y_width` is n.
// `all_maps` is scratch, with an entry for each block.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    KERNEL_NAME(const u16* x, const void* w,
#if BITS < 16
                const u16* scales, const u16* biases,
#endif
#if INT8
                const float* x_scales, const float* w_scales,
#endif
#if RESIDUAL
                const u16* gate, const u16* residual,
#endif
#if BIAS
                const u16* bias,
#endif
#if INDEXED
                const int* picks,
#endif
                u16* y, Maps* all_maps, int m, int n, int k, int y_width, u32 band, int gates) {
  const Output out{y, gate, residual, m, n, y_width};
  const Factors factors{x_scales, w_scales, bias, picks, gates};
  const Walk walk{(m - 1u) / TILE_M + 1, (n - 1u) / TILE_COLUMNS + 1, band};
  const Groups groups{scales, biases, static_cast<u32>(k) / GROUP};
  if (unaligned(x) || unaligned(w) || unaligned(gate) || unaligned(residual) ||
      (FUSED && groups.splits_words())) {
    return multiply_unaligned(x, w, groups, factors, out, k);
  }

  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) u8 memory[];
  const Ring ring{static_cast<u32>(__cvta_generic_to_shared(memory))};
  const Notes notes{ring.shared + NOTES_AT};
  Maps* const maps = all_maps + blockIdx.x;
  // The shuffle shows the compiler that every lane has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 draft = ring.shared + warp * sizeof(TensorMap);
  if (warp == 0) {
    make_map<TILE_COLUMNS, W_ROW_BYTES>(&maps->w, draft, w, HALVES * n, k / (16 / BITS));
  } else if (warp == 1) {
    make_map<TILE_M, X_ROW_BYTES>(&maps->x, draft, x, m, k);
  } else if (warp == 2) {
    make_map<CHUNK, CHUNK_ROW_BYTES>(&maps->y, draft, y, m, y_width);
  } else if (threadIdx.x == 3 * 32) {
    for (Ring at = ring; at.parity == 0; at.advance()) {
      barrier_init(at.full(), 1);
      barrier_init(at.empty(), WARPS);
    }
    for (Span at{ring.shared, 0}; FUSED && at.number < 2; ++at.number) {
      barrier_init(at.full(), SPAN_THREADS);
      barrier_init(at.empty(), WARPS);
    }
    if (NOTES) barrier_init(notes.written(), NOTE_THREADS), barrier_init(notes.read(), 32 * WARPS);
  }
  fence_for_copies();
  __syncthreads();

  // Registers move between whole groups of four warps, so one such group loads: a thread for the stages, and
  // the other three warps for the notes and the spans.
  const int steps = (k + TILE_K - 1) / TILE_K;
  if (warp >= WARPS) {
    if (WARPS > 4) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (threadIdx.x == 32 * WARPS) load_tiles(ring, maps, out, walk, steps);
    const int member = threadIdx.x - 32 * (WARPS + 1);
    if (FUSED && warp >= WARPS + 4 - SPAN_THREADS / 32) {
      load_spans({ring.shared, 0}, groups, n, walk, member - (96 - SPAN_THREADS));
    } else if (NOTES && warp > WARPS) {
      write_notes(notes, factors, out, walk, member);
    }
  } else {
    if (WARPS > 4) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    multiply_tiles(ring, &maps->y, out, walk, steps, warp, groups.count);
  }
}
