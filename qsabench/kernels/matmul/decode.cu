// MLX's affine weights to 16-bit floats, at the speed of memory. A thread writes PIECES pieces of eight
// weights. cuda_decode.py supplies the constants in capitals.

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const u32* __restrict__ packed, const u16* __restrict__ scales,
                const u16* __restrict__ biases, uint4* __restrict__ weights, int n, int k) {
  constexpr int WORDS = BITS / 4;
  constexpr int PAIRS_PER_WORD = 16 / BITS;
  const u64 count = static_cast<u64>(n) * (k / 8);
  const u64 first = static_cast<u64>(blockIdx.x) * (THREADS * PIECES) + threadIdx.x;

  // Every load is issued before the first use, to keep enough bytes in flight.
  u32 words[PIECES][WORDS];
  u16 scale[PIECES], bias[PIECES];
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    const u64 piece = min(first + p * THREADS, count - 1);
#pragma unroll
    for (int w = 0; w < WORDS; ++w) words[p][w] = packed[piece * WORDS + w];
    scale[p] = scales[piece / (GROUP / 8)];
    bias[p] = biases[piece / (GROUP / 8)];
  }

#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    const Affine affine = Affine::of(scale[p], bias[p]);
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 codes = words[p][i / PAIRS_PER_WORD] >> (i % PAIRS_PER_WORD * 2 * BITS);
      pairs[i] = affine.decode(codes & ((1u << 2 * BITS) - 1));
    }
    const u64 piece = first + p * THREADS;
    if (piece < count) weights[piece] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
}
