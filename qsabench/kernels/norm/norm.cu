// rms_norm(x) * weight * (1 + scale) + shift in float32, rounded once. A block takes one row, and keeps it
// in registers. launch.py supplies the constants in capitals.

template <typename T, int N>
struct alignas(sizeof(T) * N) Channels {
  T at[N];

  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(at[i]); }
};

template <typename T, int WIDTH, int VECTOR, int THREADS, bool ALIGNED>
__device__ __forceinline__ void normalise_row(const T* __restrict__ x, const T* __restrict__ weight,
                                              const T* __restrict__ scale, const T* __restrict__ shift,
                                              T* __restrict__ y, float eps, float* warp_sums) {
  using Vector = Channels<T, VECTOR>;
  constexpr int VECTORS = WIDTH / VECTOR, STEPS = (VECTORS + THREADS - 1) / THREADS;
  const auto load = [](const T* row, int at) {
    Vector vector;
    if constexpr (ALIGNED) {
      vector = reinterpret_cast<const Vector*>(row)[at];
    } else {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) vector.at[i] = row[at * VECTOR + i];
    }
    return vector;
  };

  // Every load is issued before the first use, to keep enough bytes in flight.
  Vector held[STEPS] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int at = step * THREADS + threadIdx.x;
    if (at < VECTORS) held[step] = load(x, at);
  }
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < STEPS * VECTOR; ++i) {
    const float value = held[i / VECTOR][i % VECTOR];
    squares += value * value;
  }
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) squares += __shfl_xor_sync(0xffffffffu, squares, mask);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = squares;
  __syncthreads();
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) total += warp_sums[warp];
  const float factor = rsqrtf(total / WIDTH + eps);

#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int at = step * THREADS + threadIdx.x;
    if (at >= VECTORS) break;
    const Vector weights = load(weight, at), scales = load(scale, at), shifts = load(shift, at);
    Vector result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float normed = held[step][i] * factor * weights[i];
      result.at[i] = static_cast<T>(normed + normed * scales[i] + shifts[i]);
    }
    reinterpret_cast<Vector*>(y)[at] = result;
  }
}

// ---- kernel body ----
__shared__ float warp_sums[THREADS / 32];
const size_t row = static_cast<size_t>(blockIdx.x) * WIDTH;
const float eps = __int_as_float(EPS_BITS);
// A slice of a larger array can start anywhere.
const size_t addresses = reinterpret_cast<size_t>(x) | reinterpret_cast<size_t>(weight) |
                         reinterpret_cast<size_t>(scale) | reinterpret_cast<size_t>(shift);
if (addresses % (sizeof(T) * VECTOR) == 0) {
  normalise_row<T, WIDTH, VECTOR, THREADS, true>(x + row, weight, scale, shift, y + row, eps, warp_sums);
} else {
  normalise_row<T, WIDTH, VECTOR, THREADS, false>(x + row, weight, scale, shift, y + row, eps, warp_sums);
}
