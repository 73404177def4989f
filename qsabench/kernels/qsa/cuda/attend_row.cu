// Attention with a block of threads for each row and key head. Hopper runs it for a few rows, and other
// cards for any number.
//
// Few rows take less time than the host needs to launch them. So MLX compiles this kernel itself, which lets
// it read each operand through its strides, with no step in the graph to cut or copy one.

constexpr int WARPS = 4, THREADS = 32 * WARPS, STAGES = 2;
// A row has up to MOST_KEPT blocks and a tail. The list is padded with zeros.
constexpr int OWN = MOST_KEPT / THREADS + 1;
constexpr int EXCHANGE_AT = STAGES * TILE_BYTES, LIST_AT = EXCHANGE_AT + 32 * THREADS;
static_assert(LIST_AT + 4 * OWN * THREADS == SHARED_BYTES);

// Lists the row's slots as they come, and leaves out a block that an earlier slot has. Only `slots` need
// to be right. Ids that ascend, as `top_blocks` gives them, cannot repeat and are not searched.
INLINE void list_slots(Selection selection, Share slots, u32* list) {
  int blocks[OWN];
  selection.read(blocks, blockIdx.x, threadIdx.x, THREADS);
  u32 entries[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    list[i * THREADS + threadIdx.x] = entries[i] = blocks[i] < 0 ? 0 : blocks[i] << ROW_BITS | 1;
  }
  __syncthreads();
  bool ascending = true;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int slot = i * THREADS + threadIdx.x;
    // A gap before this slot wraps round, and so counts as disorder.
    if (slot && slot < selection.kept && entries[i]) ascending &= list[slot - 1] - 1 < entries[i] - 1;
  }
  if (__syncthreads_and(ascending)) return;

#pragma unroll 1
  for (u32 first = slots.first; first < slots.end; first += THREADS) {
    const u32 slot = first + threadIdx.x;
    bool repeated = false;
    if (slot < slots.end) {
      for (u32 earlier = 0; earlier < slot; ++earlier) repeated |= list[earlier] == list[slot];
    }
    __syncthreads();
    if (repeated) list[slot] = 0;
    __syncthreads();
  }
}

// `q` has the query heads of this block's row and key head.
INLINE void attend_row(Matrix<u16> q, Matrix<u16> keys, Matrix<u16> values, Selection selection,
                       Copier copier, float scale, float* parts) {
  extern __shared__ __align__(1024) u8 memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  float4* const exchange = reinterpret_cast<float4*>(memory + EXCHANGE_AT);
  const Team<WARPS, STAGES, TILE_BYTES> team{shared, exchange, copier, keys, values};
  // One warp fetches the queries while the others wait for the ids.
  if (team.member() == WARPS - 1) load_queries(team.stage(STAGES - 1), copier, q, GROUP);

  const Share steps = Share::of(selection.kept / TILE_BLOCKS + 1);
  u32* const list = reinterpret_cast<u32*>(memory + LIST_AT);
  list_slots(selection, {steps.first * TILE_BLOCKS, steps.end * TILE_BLOCKS}, list);
  copier.finish();
  __syncthreads();

  Running<1> running;
  const Query query{1, selection.pos + int(blockIdx.x), scale};
  Pace unpaced;
  team.attend(running, query, list + steps.first * TILE_BLOCKS, steps.end - steps.first, unpaced);
  store(running, parts, Heads::of(blockIdx.x, selection.rows, GROUP), team.member());
}

// A multiprocessor has only a warp or two for each scheduler, so every instruction shows in the time. The
// usual layout gets a copy of the code in which its strides are constants.
INLINE void attend_any_layout(Matrix<u16> q, Matrix<u16> keys, Matrix<u16> values, Selection selection,
                              float scale, float* parts) {
  const bool has_packed_lists = (selection.ids.step == 1) & (selection.valid.step == 1);
  if (q.is_packed() & keys.is_packed() & values.is_packed() & has_packed_lists) {
    selection.ids.step = selection.valid.step = 1;
    attend_row({q.start, WIDTH}, {keys.start, WIDTH}, {values.start, WIDTH}, selection, {true}, scale, parts);
  } else {
    const Copier copier{q.has_aligned_chunks() && keys.has_aligned_chunks() && values.has_aligned_chunks()};
    attend_row(q, keys, values, selection, copier, scale, parts);
  }
}

// The matrix that begins `offset` elements into an array, and spans two of its axes.
template <typename Element, typename Stored, typename Strides>
INLINE Matrix<Element> matrix_in(const Stored* array, long long offset, const Strides& strides, int axis) {
  return {reinterpret_cast<const Element*>(array) + offset, strides[axis], strides[axis + 1]};
}

// ---- kernel body ----
const int row = blockIdx.x, key_head = blockIdx.y;
attend_any_layout(matrix_in<u16>(q, row * q_strides[0] + key_head * GROUP * q_strides[1], q_strides, 1),
                  matrix_in<u16>(keys, key_head * keys_strides[0], keys_strides, 1),
                  matrix_in<u16>(values, key_head * values_strides[0], values_strides, 1),
                  {matrix_in<int>(ids, 0, ids_strides, 0), matrix_in<u8>(valid, 0, valid_strides, 0),
                   ids_shape[1], int(gridDim.x), *pos},
                  *scale, parts);
