// What must be known about all the tokens before any is rounded: how to centre the queries and keys, and the
// range of each channel of the values. cuda.py supplies the constants in capitals.

// Writes the greatest of each rotated channel and of its negative, over one part of a head's tokens.
template <int WIDTH, bool CAUSAL, bool PACKED, typename T>
__device__ __forceinline__ void find_range(View<T, 4> v, int head, int tokens, int part, float2* range) {
  constexpr int LANES = WIDTH / 4, ROWS = 2 * WIDTH / LANES, AT_ONCE = PACKED ? 16 : 1;
  __shared__ float2 found[ROWS][WIDTH];
  const int row = threadIdx.x / LANES, channel = threadIdx.x % LANES * 4;
  const auto widen = [](float2& ends, float below, float above) {
    ends = {wider<CAUSAL>(ends.x, below), wider<CAUSAL>(ends.y, above)};
  };
  float2 own[4];
#pragma unroll
  for (float2& ends : own) ends.x = ends.y = __int_as_float(0xff800000);
  for (int first = part * ROWS * AT_ONCE; first < tokens; first += RANGE_PARTS * ROWS * AT_ONCE) {
    Pack<T, 4> packs[AT_ONCE];
    // Reading the last token again changes no range.
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      packs[i] = v.template load<PACKED>(min(first + i * ROWS + row, tokens - 1), head, channel);
    }
#pragma unroll
    for (const Pack<T, 4>& pack : packs) {
      float rotated[4];
      rotate_value(rotated, pack);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        // This turns an infinity into a NaN.
        const float value = CAUSAL ? fmaf(rotated[c], 0.0f, rotated[c]) : rotated[c];
        widen(own[c], -value, value);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) found[row][channel + c] = own[c];
  __syncthreads();
  if (threadIdx.x >= WIDTH) return;
  float2 all = found[0][threadIdx.x];
#pragma unroll
  for (int i = 1; i < ROWS; ++i) widen(all, found[i][threadIdx.x].x, found[i][threadIdx.x].y);
  range[threadIdx.x] = all;
}

// A channel's mean over the sample, and its mean distance from that. Each end moves to its neighbour first.
template <typename Head>
__device__ __forceinline__ float2 centre_and_spread(const Head& sample, int channel) {
  const auto value = [&](int row) {
    const float x = static_cast<float>(sample[row][channel / 32][channel % 32 / 8].at[channel % 8]);
    return isfinite(x) ? x : 0.0f;
  };
  float least = fminf(value(0), value(1)), greatest = fmaxf(value(0), value(1));
  float low = greatest, high = least;
  for (int row = 2; row < KEY_GROUP; ++row) {
    const float x = value(row);
    low = fminf(low, fmaxf(least, x)), least = fminf(least, x);
    high = fmaxf(high, fminf(greatest, x)), greatest = fmaxf(greatest, x);
  }
  const auto clipped = [&](int row) { return fminf(fmaxf(value(row), low), high); };
  float centre = 0.0f, spread = 0.0f;
  for (int row = 0; row < KEY_GROUP; ++row) centre += clipped(row) / KEY_GROUP;
  for (int row = 0; row < KEY_GROUP; ++row) spread += fabsf(clipped(row) - centre) / KEY_GROUP;
  return {centre, spread};
}

// One warp does this, from the centres and spreads of the queries and of the keys.
template <int WIDTH>
__device__ __forceinline__ void write_centring(Centring<WIDTH>& centring, const float2 (&of_queries)[WIDTH],
                                               const float2 (&of_keys)[WIDTH], float softmax) {
  const auto mean_spread = [](const float2 (&found)[WIDTH]) {
    float sum = 0.0f;
    for (int c = threadIdx.x; c < WIDTH; c += 32) sum += found[c].y;
    return fmaxf(sum_of_lanes<32>(sum) / WIDTH, TINY);
  };
  const float q_spread = mean_spread(of_queries), k_spread = mean_spread(of_keys);
  float shifts[WIDTH / 32], largest = TINY, squares = 0.0f;
#pragma unroll
  for (int i = 0; i < WIDTH / 32; ++i) {
    const int c = 32 * i + threadIdx.x;
    const float2 q = of_queries[c], k = of_keys[c];
    const float balance = sqrtf((k.y / k_spread + DAMPING) / (q.y / q_spread + DAMPING));
    centring.queries.factors[c] = balance, centring.queries.offsets[c] = -q.x * balance;
    centring.keys.factors[c] = 1 / balance, centring.keys.offsets[c] = -k.x * (1 / balance);
    centring.shift[c] = shifts[i] = q.x * balance * softmax;
    largest = fmaxf(largest, fabsf(shifts[i]));
  }
  largest = largest_of_lanes<32>(largest);
#pragma unroll
  for (float shift : shifts) squares += (shift / largest) * (shift / largest);
  const float length = sqrtf(sum_of_lanes<32>(squares)) * largest;
  if (threadIdx.x == 0) centring.least_scale = length * (127 / CENTRE_ROOM);
}

// ---- kernel body ----
constexpr int JOBS = K_HEADS * (1 + RANGE_PARTS), SHARING = Q_HEADS / K_HEADS;
const int job = blockIdx.x % JOBS, sequence = blockIdx.x / JOBS, head = job % K_HEADS;
const size_t place = static_cast<size_t>(sequence) * K_HEADS + head;

if (job < K_HEADS) {
  using Rows = Stager<T, WIDTH, ROTATED, INTERLEAVED, VECTOR>;
  __shared__ typename Rows::Head samples[2];
  __shared__ float2 found[2][WIDTH];
  const Rows rows{{cos_table, cos_table_strides[0], 0, cos_table_strides[1]},
                  {sin_table, sin_table_strides[0], 0, sin_table_strides[1]},
                  __int_as_float(EPS_BITS)};
  const auto sampled = [](int row, int tokens) { return int((2ll * row + 1) * tokens / (2 * KEY_GROUP)); };
  rows.template stage<Q_HEADS, Q_NORM, 1>(
      &samples[0], sequence_of<VECTOR>(q, q_strides, sequence), {q_norm, 0, 0, q_norm_strides[0]}, q_shape[1],
      [&](int row) { return int2{sampled(row, q_shape[1]), head * SHARING + row % SHARING}; });
  rows.template stage<K_HEADS, K_NORM, 1>(
      &samples[1], sequence_of<VECTOR>(k, k_strides, sequence), {k_norm, 0, 0, k_norm_strides[0]}, k_shape[1],
      [&](int row) { return int2{sampled(row, k_shape[1]), head}; });
  __syncthreads();
  const int operand = threadIdx.x / WIDTH, channel = threadIdx.x % WIDTH;
  found[operand][channel] = centre_and_spread(samples[operand], channel);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  write_centring(reinterpret_cast<Centring<WIDTH>*>(centrings)[place], found[0], found[1],
                 __int_as_float(SCALE_BITS));
} else {
  const int part = job / K_HEADS - 1;
  const View<T, 4> values = sequence_of<4>(v, v_strides, sequence);
  float2* const range = reinterpret_cast<float2*>(ranges) + (place * RANGE_PARTS + part) * WIDTH;
  if (values.packed()) {
    find_range<WIDTH, CAUSAL, true>(values, head, k_shape[1], part, range);
  } else {
    find_range<WIDTH, CAUSAL, false>(values, head, k_shape[1], part, range);
  }
}
