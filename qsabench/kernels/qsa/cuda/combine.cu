// Joins the partial results of attend.cu. A block has one head of one row, and a thread one column of it.

constexpr int WIDTH = 256;

// `statistics` has each part's largest logit, in base 2, and the sum of its weights at that scale.
extern "C" __global__ void __launch_bounds__(WIDTH, 2)
    KERNEL_NAME(const float* parts, const float2* statistics, u16* out, int splits) {
  const u64 first = u64{blockIdx.x} * splits;
  __shared__ float2 known[MOST_SPLITS];
  // The time goes in waiting for memory, so every load starts before any is used.
  float values[MOST_SPLITS];
#pragma unroll
  for (int i = 0; i < MOST_SPLITS; ++i) values[i] = i < splits ? parts[(first + i) * WIDTH + threadIdx.x] : 0;
  if (threadIdx.x < MOST_SPLITS) {
    known[threadIdx.x] = threadIdx.x < splits ? statistics[first + threadIdx.x] : float2{minus_infinity(), 0};
  }
  __syncthreads();

  float peak = minus_infinity(), sum = 0, total = 0;
#pragma unroll
  for (const float2 part : known) peak = fmaxf(peak, part.x);
#pragma unroll
  for (int i = 0; i < MOST_SPLITS; ++i) {
    const float weight = exp2f(known[i].x - peak);
    sum += weight * values[i];
    total += weight * known[i].y;
  }
  out[u64{blockIdx.x} * WIDTH + threadIdx.x] = round_pair(sum / total, 0);
}
