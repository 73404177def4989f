// The products of attend.cu, on the tensor cores. Each integer one covers 32 elements of the sum.

// Where an operand starts in shared memory, in the tensor cores' units of 16 bytes.
struct Start {
  u32 units;

  INLINE Start after(u32 bytes) const { return {units + bytes / 16}; }

  // An operand in swizzled rows of 64 or 128 bytes.
  template <int ROW_BYTES>
  INLINE u64 rows() const {
    constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : 2, EIGHT_ROWS = 8 * ROW_BYTES / 16;
    return SWIZZLE << 62 | EIGHT_ROWS << 32 | units;
  }

  // An operand with one Terms in each row, and no swizzle. A step of 0 along the sum reads them twice.
  INLINE u64 terms() const { return u64{8 * sizeof(Terms) / 16} << 32 | units; }
};

// An asm statement cannot loop over its operands, so these spell them out.
#define FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64 \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define EACH_4(x, i) "+r"(x[i]), "+r"(x[i + 1]), "+r"(x[i + 2]), "+r"(x[i + 3])
#define EACH_16(x, i) EACH_4(x, i), EACH_4(x, i + 4), EACH_4(x, i + 8), EACH_4(x, i + 12)
#define EACH_32(x, i) EACH_16(x, i), EACH_16(x, i + 16)
#define PRODUCT(shape, add, operands) \
  "{ .reg .pred p; setp.ne.u32 p, " add ", 0; wgmma.mma_async.sync.aligned." shape " " operands ", p; }"

// scores = the bits of the float32 products of 64 queries' terms and 128 keys'.
INLINE void multiply_terms(u32 (&scores)[64], u64 queries, u64 keys) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
               "{" FIRST_64 "}, %64, %65, 0, 1, 1, 0, 0;"
               : EACH_32(scores, 0), EACH_32(scores, 32)
               : "l"(queries), "l"(keys));
}

// scores += 64 queries * 128 transposed keys, both signed and in shared memory.
INLINE void multiply_keys(u32 (&scores)[64], u64 queries, u64 keys) {
  asm volatile(PRODUCT("m64n128k32.s32.s8.s8", "1", "{" FIRST_64 "}, %64, %65")
               : EACH_32(scores, 0), EACH_32(scores, 32)
               : "l"(queries), "l"(keys));
}

// sums (+)= weights * values, both unsigned. The weights must not change until the product is done.
INLINE void multiply_values(u32 (&sums)[64], const u32 (&weights)[4], u64 values, bool add) {
  asm volatile(PRODUCT("m64n128k32.s32.u8.u8", "%69", "{" FIRST_64 "}, {%64, %65, %66, %67}, %68")
               : EACH_32(sums, 0), EACH_32(sums, 32)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values),
                 "r"(u32{add}));
}

INLINE void multiply_values(u32 (&sums)[32], const u32 (&weights)[4], u64 values, bool add) {
  asm volatile(PRODUCT("m64n64k32.s32.u8.u8", "%37", "{" FIRST_32 "}, {%32, %33, %34, %35}, %36")
               : EACH_32(sums, 0)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values),
                 "r"(u32{add}));
}

// Waits for the product, and keeps every use of its results after that.
template <int COUNT>
INLINE void wait_for(u32 (&results)[COUNT]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) settle(results[i]);
}
