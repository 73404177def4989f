// One pass over a row, which a block keeps in registers as float32. With NORM, the row becomes
// rms_norm(x) * weight * (1 + scale) + shift. With a GROUP, it is then rotated and rounded to int8 as in
// int8.py, and otherwise rounded to T. launch.py supplies the constants in capitals.

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Channels {
  T at[N];

  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(at[i]); }
};

// Combines one value from each thread. `shared` has a place for each warp, and is used only once.
template <int THREADS, typename Value, typename Combine>
__device__ __forceinline__ Value over_block(Value value, Value* shared, Combine combine) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value = combine(value, __shfl_xor_sync(0xffffffffu, value, mask));
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  value = shared[0];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, shared[warp]);
  return value;
}

// The Hadamard matrix acts on each base-4 digit of a channel's number in turn. Of four channels that differ in
// that digit, number i becomes v[i] + v[i ^ 1] + v[i ^ 2] - v[i ^ 3]. A thread has the two low digits.
template <int GROUP>
__device__ __forceinline__ void rotate(float (&v)[16]) {
#pragma unroll
  for (int stride = 1; stride <= 4; stride *= 4) {
#pragma unroll
    for (int other = 0; other < 4; ++other) {
      float* at = v + other * (4 / stride);
      const float sum_low = at[0] + at[stride], difference_low = at[0] - at[stride];
      const float sum_high = at[2 * stride] + at[3 * stride], difference_high = at[2 * stride] - at[3 * stride];
      at[0] = sum_low + difference_high, at[stride] = sum_low - difference_high;
      at[2 * stride] = sum_high + difference_low, at[3 * stride] = sum_high - difference_low;
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < GROUP / 16; lanes *= 4) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float partner = __shfl_xor_sync(0xffffffffu, v[i], lanes);
      v[i] = v[i] + partner + __shfl_xor_sync(0xffffffffu, v[i] - partner, 2 * lanes);
    }
  }
}

// Four codes in a word. Conversions are slow, so each is rounded into the low byte of a float's mantissa.
__device__ __forceinline__ unsigned pack_codes(const float* values, float factor) {
  constexpr float UNIT_STEP = 12582912.0f;
  const auto code = [&](int i) { return __float_as_uint(fmaf(values[i], factor, UNIT_STEP)); };
  return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
}

// Threads past the row's end hold zeros, since the shuffles need whole warps.
template <typename T, int WIDTH, int VECTOR, int THREADS>
struct Row {
  using Vector = Channels<T, VECTOR>;
  static constexpr int VECTORS = WIDTH / VECTOR, STEPS = (VECTORS + THREADS - 1) / THREADS;

  float values[STEPS][VECTOR];

  static __device__ __forceinline__ int place(int step) { return step * THREADS + threadIdx.x; }

  template <bool ALIGNED>
  static __device__ __forceinline__ Vector load(const T* __restrict__ row, int step) {
    Vector vector;
    if constexpr (ALIGNED) {
      vector = reinterpret_cast<const Vector*>(row)[place(step)];
    } else {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) vector.at[i] = row[place(step) * VECTOR + i];
    }
    return vector;
  }

  template <bool ALIGNED>
  __device__ __forceinline__ void read(const T* x) {
    // Every load is issued before the first use, to keep enough bytes in flight.
    Vector held[STEPS] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (place(step) < VECTORS) held[step] = load<ALIGNED>(x, step);
    }
#pragma unroll
    for (int i = 0; i < STEPS * VECTOR; ++i) values[i / VECTOR][i % VECTOR] = held[i / VECTOR][i % VECTOR];
  }

  template <bool ALIGNED>
  __device__ __forceinline__ void normalise(const T* weight, const T* scale, const T* shift, float eps) {
    __shared__ float sums[THREADS / 32];
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < STEPS * VECTOR; ++i) {
      squares += values[i / VECTOR][i % VECTOR] * values[i / VECTOR][i % VECTOR];
    }
    const float total = over_block<THREADS>(squares, sums, [](float a, float b) { return a + b; });
    const float factor = rsqrtf(total / WIDTH + eps);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (place(step) >= VECTORS) break;
      const Vector weights = load<ALIGNED>(weight, step);
      const Vector scales = load<ALIGNED>(scale, step), shifts = load<ALIGNED>(shift, step);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const float normed = values[step][i] * factor * weights[i];
        values[step][i] = normed + normed * scales[i] + shifts[i];
      }
    }
  }

  template <int GROUP>
  __device__ __forceinline__ void write(T* y, float*) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      Vector result;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) result.at[i] = static_cast<T>(values[step][i]);
      if (place(step) < VECTORS) reinterpret_cast<Vector*>(y)[place(step)] = result;
    }
  }

  template <int GROUP>
  __device__ __forceinline__ void write(int8_t* codes, float* scale) {
    __shared__ unsigned peaks[THREADS / 32];
    // Magnitudes are compared by their bits, which puts a NaN above all others, so that it reaches the scale.
    unsigned peak = 0;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      rotate<GROUP>(values[step]);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) peak = ::max(peak, __float_as_uint(values[step][i]) & 0x7fffffffu);
    }
    peak = over_block<THREADS>(peak, peaks, [](unsigned a, unsigned b) { return ::max(a, b); });
    // What makes the matrix orthogonal.
    constexpr float SHRINK = GROUP == 256 ? 1.0f / 16 : GROUP == 64 ? 1.0f / 8 : 1.0f / 4;
    const float fitted = __uint_as_float(peak) * SHRINK / 127.0f, row_scale = fitted < 1e-30f ? 1e-30f : fitted;
    if (threadIdx.x == 0) *scale = row_scale;
    const float factor = SHRINK / row_scale;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const auto word = [&](int i) { return pack_codes(values[step] + 4 * i, factor); };
      if (place(step) >= VECTORS) break;
      reinterpret_cast<uint4*>(codes)[place(step)] = make_uint4(word(0), word(1), word(2), word(3));
    }
  }
};

// ---- kernel body ----
const size_t first = static_cast<size_t>(blockIdx.x) * WIDTH;
const float eps = __int_as_float(EPS_BITS);
if (INDEXED) {
  // A negative pick counts from the end, as in mx.take. One out of range must not read past the table.
  const int rows = scale_shape[0], given = static_cast<int>(picks[blockIdx.x]);
  const size_t pick = ::min(::max(given < 0 ? given + rows : given, 0), rows - 1);
  scale += pick * WIDTH, shift += pick * WIDTH;
}
Row<T, WIDTH, VECTOR, THREADS> row;
// A slice of a larger array can start anywhere.
const auto is_aligned = [](const T* array) {
  return reinterpret_cast<size_t>(array) % alignof(Channels<T, VECTOR>) == 0;
};
if (is_aligned(x + first)) {
  row.template read<true>(x + first);
} else {
  row.template read<false>(x + first);
}
if (NORM && is_aligned(weight) && is_aligned(scale) && is_aligned(shift)) {
  row.template normalise<true>(weight, scale, shift, eps);
} else if (NORM) {
  row.template normalise<false>(weight, scale, shift, eps);
}
row.template write<GROUP>(y + first, scales + blockIdx.x);
