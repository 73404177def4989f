// Hopper's barriers, copy engine (TMA) and tensor cores (wgmma), one PTX idiom a function.
// A u32 address is in shared memory.

// ---- shared memory ----

template <int COUNT>
INLINE u32 load_bits(u32 address) {
  u32 bits;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(address), "n"(COUNT) : "memory");
  return bits;
}

// Neighbouring words that move in one access.
template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 at[COUNT];
};

template <int COUNT>
INLINE Words<COUNT> load_words(u32 address) {
  return *static_cast<const Words<COUNT>*>(__cvta_shared_to_generic(address));
}

INLINE void store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// ---- barriers ----

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE bool barrier_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed;
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  while (!barrier_passed(barrier, parity)) {}
}

INLINE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(barrier), "r"(bytes)
               : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Orders this thread's accesses to shared memory before the copy engine's.
INLINE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- the copy engine ----

struct alignas(128) TensorMap {
  u32 words[32];
};

// Where the copy engine puts a byte of a box whose rows have ROW_BYTES: 16, 32, 64 or 128.
template <int ROW_BYTES>
INLINE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

#define MAP_FIELD(field, operands) "tensormap.replace.tile." field " [%0], " operands ";"
#define MAP_WORD(field, operands) MAP_FIELD(field ".shared::cta.b1024.b32", operands)

// Describes a row-major matrix of 16-bit elements, copied in swizzled boxes. Loads past an edge give zeros
// and stores there are dropped. A whole warp calls this, with 128 bytes of shared memory for the draft.
template <int BOX_ROWS, int BOX_ROW_BYTES>
INLINE void make_map(TensorMap* map, u32 draft, const void* matrix, int rows, int width) {
  constexpr int SWIZZLE = BOX_ROW_BYTES == 128 ? 3 : BOX_ROW_BYTES / 32;
  const u32 lane = threadIdx.x % 32;
  store_word(draft + 4 * lane, 0);
  __syncwarp();
  if (lane == 0) {
    asm volatile(MAP_FIELD("global_address.shared::cta.b1024.b64", "%1")
                 MAP_WORD("rank", "1")  // The rank less one.
                 MAP_WORD("box_dim", "0, %2")
                 MAP_WORD("box_dim", "1, %3")
                 MAP_WORD("global_dim", "0, %4")
                 MAP_WORD("global_dim", "1, %5")
                 MAP_FIELD("global_stride.shared::cta.b1024.b64", "0, %6")
                 MAP_WORD("element_stride", "0, 1")
                 MAP_WORD("element_stride", "1, 1")
                 MAP_WORD("elemtype", "1")  // Unsigned 16 bits.
                 MAP_WORD("interleave_layout", "0")
                 MAP_WORD("swizzle_mode", "%7")
                 MAP_WORD("fill_mode", "0")
                 :
                 : "r"(draft), "l"(matrix), "r"(BOX_ROW_BYTES / 2), "r"(BOX_ROWS), "r"(width), "r"(rows),
                   "l"(2ull * width), "n"(SWIZZLE)
                 : "memory");
  }
  __syncwarp();
  // The empty group of copies makes the warp wait until the fence has dropped any cached map.
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
      " [%0], [%1], 128;"
      "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
      :
      : "l"(map), "r"(draft)
      : "memory");
}

INLINE void load_box(u32 to, const TensorMap* map, int row, int column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(to), "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// Both addresses and the count are multiples of 16.
INLINE void load_bytes(u32 to, const void* from, u32 count, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(count), "r"(barrier)
               : "memory");
}

// Starts to copy a word's first `count` bytes, and fills the rest with zeros. It needs only a word's alignment.
INLINE void load_word(u32 to, const void* from, u32 count) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(count) : "memory");
}

// Arrives once this thread's words have landed.
INLINE void barrier_arrive_after_words(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void wait_for_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts to bring bytes into the L2 cache. The address and the count are multiples of 16.
INLINE void prefetch_bytes(const void* from, u32 count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count) : "memory");
}

INLINE void store_box(u32 from, const TensorMap* map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
      "cp.async.bulk.commit_group;"
      :
      : "r"(from), "l"(map), "r"(column), "r"(row)
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
INLINE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---- the tensor cores ----

// Transposes and writes a warp's 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_transposed(u32 row, const u32 (&pairs)[1]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};"
               :
               : "r"(row), "r"(pairs[0])
               : "memory");
}

INLINE void store_transposed(u32 row, const u32 (&pairs)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :
               : "r"(row), "r"(pairs[0]), "r"(pairs[1])
               : "memory");
}

INLINE void store_transposed(u32 row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Added to a descriptor, these move its operand by 16 elements along K, or by eight rows.
constexpr u64 NEXT_SLICE = 32 / 16, NEXT_ROWS = 1024 / 16;

// An operand in swizzled rows of 128 bytes, made of every STRIDE-th group of eight rows.
template <int STRIDE>
INLINE u64 describe_operand(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62;
  return SWIZZLE_128 | STRIDE * NEXT_ROWS << 32 | (address & 0x3ffff) / 16;
}

// An asm statement cannot loop over its operands, so the launcher spells out the instruction with its
// sums (WGMMA), their constraints (SUMS), and the numbers of the operands that follow them (INPUT_0...).
#define WGMMA_ADDING(operands) "{ .reg .pred p; setp.ne.u32 p, " INPUT_0 ", 0; " WGMMA ", " operands "; }"

// sums (+)= A * transposed B over 16 elements of K, with both in shared memory.
template <int COUNT>
INLINE void wgmma(float (&sums)[COUNT], u64 a, u64 b, bool add) {
  asm volatile(WGMMA_ADDING(INPUT_2 ", " INPUT_1 ", p, 1, 1, 0, 0")
               : SUMS(sums)
               : "r"(u32{add}), "l"(b), "l"(a));
}

// The same with A in registers, which must not change until the product is done.
template <int COUNT>
INLINE void wgmma(float (&sums)[COUNT], const u32 (&a)[4], u64 b, bool add) {
  asm volatile(WGMMA_ADDING("{" INPUT_2 ", " INPUT_3 ", " INPUT_4 ", " INPUT_5 "}, " INPUT_1 ", p, 1, 1, 0")
               : SUMS(sums)
               : "r"(u32{add}), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's computation past this point.
INLINE void settle(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
