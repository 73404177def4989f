// RMSNorm, RoPE and the head-major layout of q, k and v in one pass. launch.py explains the division
// of the work and supplies the constants in capitals.

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Left to itself, the compiler stores 16-bit elements one by one for some counts of heads, which triples the
// kernel's time.
template <typename T, int N>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
  if constexpr (sizeof(pack) == 16) {
    unsigned words[4];
    memcpy(words, &pack, sizeof(pack));
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
}

// An input at any strides, such as a slice of a fused projection. An axis that it lacks has the stride 0.
template <typename T, int N>
struct View {
  const T* first;
  int64_t token_stride, head_stride, channel_stride;

  // Whether N neighbouring channels can be read in one access.
  __device__ __forceinline__ bool packed() const {
    const size_t offsets = reinterpret_cast<size_t>(first) | (token_stride | head_stride) * sizeof(T);
    return channel_stride == 1 && offsets % alignof(Pack<T, N>) == 0;
  }

  template <bool PACKED>
  __device__ __forceinline__ Pack<T, N> load(int token, int head, int channel) const {
    const T* row = first + token * token_stride + head * head_stride;
    Pack<T, N> pack = {};
    if constexpr (PACKED) {
      pack = *reinterpret_cast<const Pack<T, N>*>(row + channel);
    } else {
      // The values shift in one by one. Unrolled, this rare path would raise the kernel's count of registers.
#pragma unroll 1
      for (int next = channel; next < channel + N; ++next) {
#pragma unroll
        for (int i = 1; i < N; ++i) pack.at[i - 1] = pack.at[i];
        pack.at[N - 1] = row[next * channel_stride];
      }
    }
    return pack;
  }
};

template <typename T, int WIDTH, int ROTATED, bool INTERLEAVED, int VECTOR, int LANES, int HEADS_PER_THREAD>
struct Preparer {
  using Input = View<T, VECTOR>;

  // A slot is two vectors of a head. A lane has several only when a head is too wide for a warp.
  static constexpr int SLOTS = WIDTH / (2 * VECTOR);
  static constexpr int SLOTS_PER_LANE = (SLOTS + LANES - 1) / LANES;
  static constexpr int ROTATED_SLOTS = ROTATED / (2 * VECTOR);

  View<float, VECTOR> cos_table, sin_table;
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
  template <bool PACKED>
  __device__ __forceinline__ void normalise(Pack<T, VECTOR> (&head)[SLOTS_PER_LANE][2], Input weight) const {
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
        const auto gain = weight.template load<PACKED>(0, 0, channel(slot, half));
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

  // `out(head)` gives a function that stores a prepared vector of that head at a channel.
  template <int HEADS, bool NORM, bool ROPE, typename Output>
  __device__ __forceinline__ void run(Input in, Input weight, Output out, int head_group) const {
    const int first_head = head_group * HEADS_PER_THREAD;
    const bool tables_packed = !ROPE || !ROTATED || (cos_table.packed() && sin_table.packed());
    if (in.packed() && (!NORM || weight.packed()) && tables_packed) {
      prepare<HEADS, NORM, ROPE, true, HEADS_PER_THREAD>(in, weight, out, first_head);
    } else {
      // Head by head, so that this rare path does not raise the kernel's count of registers.
#pragma unroll 1
      for (int h = 0; h < HEADS_PER_THREAD; ++h) {
        prepare<HEADS, NORM, ROPE, false, 1>(in, weight, out, first_head + h);
      }
    }
  }

  // Threads past an edge carry zeros to the end instead of returning: the shuffles need the whole warp.
  template <int HEADS, bool NORM, bool ROPE, bool PACKED, int COUNT, typename Output>
  __device__ __forceinline__ void prepare(Input in, Input weight, Output out, int first_head) const {
    const auto inside = [&](int h, int slot) {
      return token < tokens && first_head + h < HEADS && slot < SLOTS;
    };

    // Every load is issued before the first use, to keep enough bytes in flight.
    Pack<T, VECTOR> data[COUNT][SLOTS_PER_LANE][2] = {};
#pragma unroll
    for (int h = 0; h < COUNT; ++h) {
#pragma unroll
      for (int s = 0; s < SLOTS_PER_LANE; ++s) {
        const int slot = lane + s * LANES;
        if (!inside(h, slot)) continue;
        data[h][s][0] = in.template load<PACKED>(token, first_head + h, channel(slot, 0));
        data[h][s][1] = in.template load<PACKED>(token, first_head + h, channel(slot, 1));
      }
    }
    Pack<float, VECTOR> cosines[SLOTS_PER_LANE] = {}, sines[SLOTS_PER_LANE] = {};
#pragma unroll
    for (int s = 0; s < SLOTS_PER_LANE; ++s) {
      const int slot = lane + s * LANES;
      if (!ROPE || slot >= ROTATED_SLOTS || token >= tokens) continue;
      cosines[s] = cos_table.template load<PACKED>(token, 0, slot * VECTOR);
      sines[s] = sin_table.template load<PACKED>(token, 0, slot * VECTOR);
    }

#pragma unroll
    for (int h = 0; h < COUNT; ++h) {
      if (NORM) normalise<PACKED>(data[h], weight);
      const auto store = out(first_head + h);
#pragma unroll
      for (int s = 0; s < SLOTS_PER_LANE; ++s) {
        const int slot = lane + s * LANES;
        if (ROPE && slot < ROTATED_SLOTS) rotate(data[h][s], cosines[s], sines[s]);
        if (!inside(h, slot)) continue;
        store(channel(slot, 0), data[h][s][0]);
        store(channel(slot, 1), data[h][s][1]);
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
    {cos_table, cos_table_strides[0], 0, cos_table_strides[1]},
    {sin_table, sin_table_strides[0], 0, sin_table_strides[1]},
    __int_as_float(EPS_BITS), q_shape[0], token, static_cast<int>(threadIdx.x % LANES)};
const auto into = [&](T* out, int heads) {
  return [=](size_t head) {
    const size_t place =
        TOKEN_MAJOR ? static_cast<size_t>(token) * heads + head : head * preparer.tokens + token;
    T* row = out + place * WIDTH;
    return [=](int channel, const Pack<T, VECTOR>& pack) { store_pack(row + channel, pack); };
  };
};

if (group < Q_GROUPS) {
  preparer.run<Q_HEADS, Q_NORM, true>({q, q_strides[0], q_strides[1], q_strides[2]},
                                      {q_norm, 0, 0, q_norm_strides[0]}, into(q_out, Q_HEADS), group);
} else if (group < Q_GROUPS + K_GROUPS) {
  preparer.run<K_HEADS, K_NORM, true>({k, k_strides[0], k_strides[1], k_strides[2]},
                                      {k_norm, 0, 0, k_norm_strides[0]}, into(k_out, K_HEADS),
                                      group - Q_GROUPS);
} else {
  preparer.run<V_HEADS, false, false>({v, v_strides[0], v_strides[1], v_strides[2]}, {},
                                      into(v_out, V_HEADS), group - Q_GROUPS - K_GROUPS);
}
