// RMSNorm, RoPE and the head-major layout of q, k and v in one pass. launch.py explains the division
// of the work and supplies the constants in capitals.

namespace qsabench {

template <typename T, int N>
struct alignas((sizeof(T) * N < 16) ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, typename T>
METAL_FUNC Pack<T, N> load_pack(const device T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const device Pack<T, N>*>(from);
  return pack;
}

// MLX passes an input of under eight elements in the constant address space, which no cast can leave.
// For the same reason, the functions below take their pointer types as template parameters.
template <int N, typename T>
METAL_FUNC Pack<T, N> load_pack(const constant T* from) {
  Pack<T, N> pack;
  for (int i = 0; i < N; ++i) pack.at[i] = from[i];
  return pack;
}

template <typename T, int WIDTH, int ROTATED, bool INTERLEAVED, int VECTOR, int LANES, int HEADS_PER_THREAD>
struct Preparer {
  // A slot is two vectors of a head. A lane has several only when a head is too wide for a simdgroup.
  static constant constexpr const int SLOTS = WIDTH / (2 * VECTOR);
  static constant constexpr const int SLOTS_PER_LANE = (SLOTS + LANES - 1) / LANES;
  static constant constexpr const int ROTATED_SLOTS = ROTATED / (2 * VECTOR);

  // The first channel of a slot's vector 0 or 1.
  static METAL_FUNC int channel(int slot, int side) {
    if (INTERLEAVED) return (2 * slot + side) * VECTOR;
    if (slot < ROTATED_SLOTS) return slot * VECTOR + side * (ROTATED / 2);
    return ROTATED / 2 + slot * VECTOR + side * ((WIDTH - ROTATED) / 2);
  }

  // `head` is this lane's vectors, slot by slot. Rounds where MLX does: after the scaling, and again
  // after the weight.
  template <typename Weights>
  static METAL_FUNC void normalise(thread Pack<T, VECTOR>* head, Weights weights, float eps, int lane) {
    float squares = 0.0f;
#pragma clang loop unroll(full)
    for (int i = 0; i < 2 * SLOTS_PER_LANE * VECTOR; ++i) {
      const float value = static_cast<float>(head[i / VECTOR].at[i % VECTOR]);
      squares += value * value;
    }
#pragma clang loop unroll(full)
    for (int mask = LANES / 2; mask > 0; mask /= 2) {
      squares += metal::simd_shuffle_xor(squares, static_cast<ushort>(mask));
    }
    const float scale = metal::precise::rsqrt(squares / WIDTH + eps);
#pragma clang loop unroll(full)
    for (int v = 0; v < 2 * SLOTS_PER_LANE; ++v) {
      const int slot = lane + v / 2 * LANES;
      if (slot >= SLOTS) continue;
      const Pack<T, VECTOR> gain = load_pack<VECTOR, T>(weights + channel(slot, v % 2));
#pragma clang loop unroll(full)
      for (int i = 0; i < VECTOR; ++i) {
        const T scaled = static_cast<T>(static_cast<float>(head[v].at[i]) * scale);
        head[v].at[i] = static_cast<T>(static_cast<float>(gain.at[i]) * static_cast<float>(scaled));
      }
    }
  }

  static METAL_FUNC void turn(thread Pack<T, VECTOR>* slot, Pack<float, VECTOR> c, Pack<float, VECTOR> s) {
#pragma clang loop unroll(full)
    for (int i = 0; i < VECTOR; ++i) {
      const int first = INTERLEAVED ? 2 * i : i;
      const int second = INTERLEAVED ? 2 * i + 1 : i + VECTOR;
      const float a = static_cast<float>(slot[first / VECTOR].at[first % VECTOR]);
      const float b = static_cast<float>(slot[second / VECTOR].at[second % VECTOR]);
      slot[first / VECTOR].at[first % VECTOR] = static_cast<T>(a * c.at[i] - b * s.at[i]);
      slot[second / VECTOR].at[second % VECTOR] = static_cast<T>(a * s.at[i] + b * c.at[i]);
    }
  }

  // Threads past an edge carry zeros to the end instead of returning: the shuffles need every lane.
  template <int HEADS, bool NORM, bool ROPE, typename Input, typename Weights, typename Table>
  static METAL_FUNC void run(Input input, Weights weights, Table cos_table, Table sin_table, device T* output,
                             float eps, int tokens, int token, int head_group, int lane) {
    const int first_head = head_group * HEADS_PER_THREAD;

    // Every load is issued before the first use, to keep enough bytes in flight.
    Pack<T, VECTOR> data[HEADS_PER_THREAD][2 * SLOTS_PER_LANE] = {};
#pragma clang loop unroll(full)
    for (int h = 0; h < HEADS_PER_THREAD; ++h) {
      const size_t row = (static_cast<size_t>(token) * HEADS + first_head + h) * WIDTH;
#pragma clang loop unroll(full)
      for (int v = 0; v < 2 * SLOTS_PER_LANE; ++v) {
        const int slot = lane + v / 2 * LANES;
        if (token < tokens && first_head + h < HEADS && slot < SLOTS) {
          data[h][v] = load_pack<VECTOR, T>(input + row + channel(slot, v % 2));
        }
      }
    }
    Pack<float, VECTOR> cosines[SLOTS_PER_LANE] = {};
    Pack<float, VECTOR> sines[SLOTS_PER_LANE] = {};
#pragma clang loop unroll(full)
    for (int s = 0; s < SLOTS_PER_LANE; ++s) {
      const int slot = lane + s * LANES;
      if (ROPE && slot < ROTATED_SLOTS && token < tokens) {
        const size_t entry = static_cast<size_t>(token) * (ROTATED / 2) + slot * VECTOR;
        cosines[s] = load_pack<VECTOR, float>(cos_table + entry);
        sines[s] = load_pack<VECTOR, float>(sin_table + entry);
      }
    }

#pragma clang loop unroll(full)
    for (int h = 0; h < HEADS_PER_THREAD; ++h) {
      if (NORM) normalise(data[h], weights, eps, lane);
      const size_t row = (static_cast<size_t>(first_head + h) * tokens + token) * WIDTH;
#pragma clang loop unroll(full)
      for (int s = 0; s < SLOTS_PER_LANE; ++s) {
        const int slot = lane + s * LANES;
        if (ROPE && slot < ROTATED_SLOTS) turn(data[h] + 2 * s, cosines[s], sines[s]);
        if (token >= tokens || first_head + h >= HEADS || slot >= SLOTS) continue;
        *reinterpret_cast<device Pack<T, VECTOR>*>(output + row + channel(slot, 0)) = data[h][2 * s];
        *reinterpret_cast<device Pack<T, VECTOR>*>(output + row + channel(slot, 1)) = data[h][2 * s + 1];
      }
    }
  }
};

}  // namespace qsabench

// ---- kernel body ----
using Preparer = qsabench::Preparer<T, WIDTH, ROTATED, INTERLEAVED, VECTOR, LANES, HEADS_PER_THREAD>;
constexpr int Q_GROUPS = (Q_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int K_GROUPS = (K_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int V_GROUPS = (V_HEADS + HEADS_PER_THREAD - 1) / HEADS_PER_THREAD;
constexpr int GROUPS = Q_GROUPS + K_GROUPS + V_GROUPS;

// Heads vary fastest, so that threadgroups which run together read whole rows.
const int block = static_cast<int>(threadgroup_position_in_grid.x);
const int group = block % GROUPS;
const int member = static_cast<int>(simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup);
const int token = block / GROUPS * (THREADS / LANES) + member / LANES;
const int lane = member % LANES;
const int tokens = q_shape[0];
const int eps_bits = EPS_BITS;
const float eps = as_type<float>(eps_bits);

if (group < Q_GROUPS) {
  Preparer::template run<Q_HEADS, Q_NORM, true>(
      q, q_norm, cos_table, sin_table, q_out, eps, tokens, token, group, lane);
} else if (group < Q_GROUPS + K_GROUPS) {
  Preparer::template run<K_HEADS, K_NORM, true>(
      k, k_norm, cos_table, sin_table, k_out, eps, tokens, token, group - Q_GROUPS, lane);
} else {
  Preparer::template run<V_HEADS, false, false>(
      v, k_norm, cos_table, sin_table, v_out, eps, tokens, token, group - Q_GROUPS - K_GROUPS, lane);
}
