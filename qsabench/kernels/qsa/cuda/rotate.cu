// The mean of POOLED rows, then RMSNorm, then partial RoPE, in one pass and with plain.py's roundings.
//
// A warp makes one vector, and lane i has its elements i, i + 32 and so on. Queries have POOLED = 1.

constexpr int OWN = WIDTH / 32;

INLINE u16 narrow(float value) { return round_pair(value, 0); }

// Each `heads` vectors share a position. The first is `first * POOLED`, and the rest are POOLED apart.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    KERNEL_NAME(const u16* x, const u16* weight, const float* frequencies, u16* y, int vectors, int heads,
                int half, int first, float amplitude) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, vector = blockIdx.x * WARPS + warp;
  if (vector >= vectors) return;
  __shared__ u16 staged[WARPS][WIDTH];
  u16* const normed = staged[warp];

  float means[OWN], squares = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u16* from = x + u64(vector) * POOLED * WIDTH + 32 * i + lane;
    float sum = widen(*from);
#pragma unroll
    for (int row = 1; row < POOLED; ++row) sum += widen(from[row * WIDTH]);
    means[i] = widen(narrow(sum * (1.0f / POOLED)));
    squares += means[i] * means[i];
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
  const float factor = rsqrtf(squares / WIDTH + EPSILON);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    normed[32 * i + lane] = narrow(widen(narrow(means[i] * factor)) * widen(weight[32 * i + lane]));
  }
  __syncwarp();

  const float position = (first + vector / heads) * POOLED;
  for (int i = lane; i < half; i += 32) {
    float sine, cosine;
    sincosf(__fmul_rn(position, frequencies[i]), &sine, &cosine);
    sine *= amplitude, cosine *= amplitude;
    const float a = widen(normed[i]), b = widen(normed[i + half]);
    normed[i] = narrow(__fmul_rn(a, cosine) - __fmul_rn(b, sine));
    normed[i + half] = narrow(__fmul_rn(b, cosine) + __fmul_rn(a, sine));
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < OWN; ++i) y[u64(vector) * WIDTH + 32 * i + lane] = normed[32 * i + lane];
}
