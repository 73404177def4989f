// RMSNorm, RoPE and the head-major layout of q, k and v in one pass. launch.py explains the division
// of the work and supplies the constants in capitals.

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <typename T, int WIDTH, int ROTATED, bool INTERLEAVED, int VECTOR, int LANES, int HEADS_PER_THREAD>
struct Preparer {
  // A slot is two vectors of a head. A lane has several only when a head is too wide for a warp.
  static constexpr int SLOTS = WIDTH / (2 * VECTOR);
  static constexpr int SLOTS_PER_LANE = (SLOTS + LANES - 1) / LANES;
  static constexpr int ROTATED_SLOTS = ROTATED / (2 * VECTOR);

  const float* cos_table;
  const float* sin_table;
  float eps;
  int tokens;
  int token;
  int lane;

  // The first channel of a slot's vector 0 or 1.
  static __device__ __forceinline__ int channel(int slot, int half) {
    if (INTERLEAVED) return (2 * slot + half) * VECTOR;
    if (slot < ROTATED_SLOTS) return slot * VECTOR + half * (ROTATED / 2);
    return ROTATED / 2 + slot * VECTOR + half * ((WIDTH - ROTATED) / 2);
  }

  // Rounds where MLX does: after the scaling, and again after the weight.
  __device__ __forceinline__ void normalise(Pack<T, VECTOR> (&head)[SLOTS_PER_LANE][2],
                                            const T* weight) const {
    float squares = 0.0f;
#pragma unroll
    for (int s = 0; s < SLOTS_PER_LANE; ++s) {
#pragma unroll
      for (int i = 0; i < 2 * VECTOR; ++i) {
        const float value = static_cast<float>(head[s][i / VECTOR].at[i % VECTOR]);
        squares += value * value;
      }
    }
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) squares += __shfl_xor_sync(0xffffffffu, squares, step);
    const float scale = rsqrtf(squares / WIDTH + eps);
#pragma unroll
    for (int s = 0; s < SLOTS_PER_LANE; ++s) {
      const int slot = lane + s * LANES;
      if (slot >= SLOTS) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto gain = load_pack<VECTOR>(weight + channel(slot, half));
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          T& value = head[s][half].at[i];
          value = gain.at[i] * static_cast<T>(static_cast<float>(value) * scale);
        }
      }
    }
  }

  static __device__ __forceinline__ void rotate(Pack<T, VECTOR> (&slot)[2], const Pack<float, VECTOR>& c,
                                                const Pack<float, VECTOR>& s) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int first = INTERLEAVED ? 2 * i : i;
      const int second = INTERLEAVED ? 2 * i + 1 : i + VECTOR;
      T& x = slot[first / VECTOR].at[first % VECTOR];
      T& y = slot[second / VECTOR].at[second % VECTOR];
      const float a = static_cast<float>(x), b = static_cast<float>(y);
      x = static_cast<T>(a * c.at[i] - b * s.at[i]);
      y = static_cast<T>(a * s.at[i] + b * c.at[i]);
    }
  }

  // Threads past an edge carry zeros to the end instead of returning: the shuffles need the whole warp.
  template <int HEADS, bool NORM, bool ROPE>
  __device__ __forceinline__ void run(const T* __restrict__ in, const T* __restrict__ weight,
                                      T* __restrict__ out, int head_group) const {
    const int first_head = head_group * HEADS_PER_THREAD;
    const auto inside = [&](int h, int slot) {
      return token < tokens && first_head + h < HEADS && slot < SLOTS;
    };

    // Every load is issued before the first use, to keep enough bytes in flight.
    Pack<T, VECTOR> data[HEADS_PER_THREAD][SLOTS_PER_LANE][2] = {};
#pragma unroll
    for (int h = 0; h < HEADS_PER_THREAD; ++h) {
      const T* row = in + (static_cast<size_t>(token) * HEADS + first_head + h) * WIDTH;
#pragma unroll
      for (int s = 0; s < SLOTS_PER_LANE; ++s) {
        const int slot = lane + s * LANES;
        if (!inside(h, slot)) continue;
        data[h][s][0] = load_pack<VECTOR>(row + channel(slot, 0));
        data[h][s][1] = load_pack<VECTOR>(row + channel(slot, 1));
      }
    }
    Pack<float, VECTOR> cosines[SLOTS_PER_LANE] = {}, sines[SLOTS_PER_LANE] = {};
#pragma unroll
    for (int s = 0; s < SLOTS_PER_LANE; ++s) {
      const int slot = lane + s * LANES;
      if (!ROPE || slot >= ROTATED_SLOTS || token >= tokens) continue;
      const size_t entry = static_cast<size_t>(token) * (ROTATED / 2) + slot * VECTOR;
      cosines[s] = load_pack<VECTOR>(cos_table + entry);
      sines[s] = load_pack<VECTOR>(sin_table + entry);
    }

#pragma unroll
    for (int h = 0; h < HEADS_PER_THREAD; ++h) {
      if (NORM) normalise(data[h], weight);
      T* row = out + (static_cast<size_t>(first_head + h) * tokens + token) * WIDTH;
#pragma unroll
      for (int s = 0; s < SLOTS_PER_LANE; ++s) {
        const int slot = lane + s * LANES;
        if (ROPE && slot < ROTATED_SLOTS) rotate(data[h][s], cosines[s], sines[s]);
        if (!inside(h, slot)) continue;
        *reinterpret_cast<Pack<T, VECTOR>*>(row + channel(slot, 0)) = data[h][s][0];
        *reinterpret_cast<Pack<T, VECTOR>*>(row + channel(slot, 1)) = data[h][s][1];
      }
    }
  }
};

// ---- kernel body ----
constexpr int Q_GROUPS = (Q_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int K_GROUPS = (K_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int V_GROUPS = (V_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int GROUPS = Q_GROUPS + K_GROUPS + V_GROUPS;

// Heads vary fastest, so that blocks which run together read whole rows.
const int group = blockIdx.x % GROUPS;
const int token = blockIdx.x / GROUPS * (THREADS / LANES) + threadIdx.x / LANES;
const Preparer<T, WIDTH, ROTATED, INTERLEAVED, VECTOR, LANES, HEADS_PER_THREAD> preparer{
    cos_table, sin_table, __int_as_float(EPS_BITS), q_shape[0], token, static_cast<int>(threadIdx.x % LANES)};

if (group < Q_GROUPS) {
  preparer.run<Q_HEADS, Q_NORM, true>(q, q_norm, q_out, group);
} else if (group < Q_GROUPS + K_GROUPS) {
  preparer.run<K_HEADS, K_NORM, true>(k, k_norm, k_out, group - Q_GROUPS);
} else {
  preparer.run<V_HEADS, false, false>(v, nullptr, v_out, group - Q_GROUPS - K_GROUPS);
}
