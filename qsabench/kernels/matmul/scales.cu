// Lays quantised weights' scales and biases out for wgmma.cu: a table of Affine words, [groups, width], in
// which a tile's share of a group is one aligned copy. MLX's [n, groups] arrays are seldom aligned, and
// reading them from the main loop stalls it. cuda_decode.py supplies the constants in capitals.

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const u16* __restrict__ scales, const u16* __restrict__ biases, u32* __restrict__ table,
                int n, int groups, int width) {
  // The spare word keeps a column's words in different banks.
  __shared__ u32 square[SIDE][SIDE + 1];
  constexpr int PASS = THREADS / SIDE;
  const int across = (groups + SIDE - 1) / SIDE;
  const int first_row = blockIdx.x / across * SIDE, first_group = blockIdx.x % across * SIDE;
  const int major = threadIdx.x / SIDE, minor = threadIdx.x % SIDE;

  // Rows past n repeat the last one. Their sums are never stored.
#pragma unroll
  for (int i = 0; i < SIDE; i += PASS) {
    const u64 row = min(first_row + major + i, n - 1);
    const u64 entry = row * groups + min(first_group + minor, groups - 1);
    square[major + i][minor] = Affine::of(scales[entry], biases[entry]).word;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE; i += PASS) {
    const u64 group = first_group + major + i;
    if (group < groups) table[group * width + first_row + minor] = square[minor][major + i];
  }
}
