// The maximum of each eight scores of a row, for scores that did not come from scores.cu.

extern "C" __global__ void KERNEL_NAME(const float* scores, float* maxima, int blocks, int groups) {
  const int group = blockIdx.y * blockDim.x + threadIdx.x;
  if (group >= groups) return;
  const float* row = scores + u64{blockIdx.x} * blocks;
  float best = minus_infinity();
#pragma unroll
  for (int i = 0; i < 8; ++i) best = larger(best, row[min(8 * group + i, blocks - 1)]);
  maxima[u64{blockIdx.x} * groups + group] = best;
}
