// What quantise.cu must know about all the tokens: the keys' centre, and the range of each channel of the
// values. cuda.py supplies the constants in capitals.

// Writes the least and the greatest of each channel, over one part of a head's tokens.
template <int WIDTH, bool PACKED, typename T>
__device__ __forceinline__ void find_range(View<T, 4> v, int head, int tokens, int part, float2* range) {
  constexpr int LANES = WIDTH / 4, ROWS = 2 * WIDTH / LANES, AT_ONCE = PACKED ? 16 : 1;
  __shared__ float2 found[ROWS][WIDTH];
  const int row = threadIdx.x / LANES, channel = threadIdx.x % LANES * 4;
  const float infinity = __int_as_float(0x7f800000);
  float low[4] = {infinity, infinity, infinity, infinity};
  float high[4] = {-infinity, -infinity, -infinity, -infinity};
  for (int first = part * ROWS * AT_ONCE; first < tokens; first += RANGE_PARTS * ROWS * AT_ONCE) {
    Pack<T, 4> packs[AT_ONCE];
    // Reading the last token again changes no range.
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      packs[i] = v.template load<PACKED>(min(first + i * ROWS + row, tokens - 1), head, channel);
    }
#pragma unroll
    for (int i = 0; i < 4 * AT_ONCE; ++i) {
      const float value = static_cast<float>(packs[i / 4].at[i % 4]);
      low[i % 4] = smaller(low[i % 4], value), high[i % 4] = larger(high[i % 4], value);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) found[row][channel + i] = {low[i], high[i]};
  __syncthreads();
  if (threadIdx.x >= WIDTH) return;
  float2 all = found[0][threadIdx.x];
#pragma unroll
  for (int i = 1; i < ROWS; ++i) {
    all = {smaller(all.x, found[i][threadIdx.x].x), larger(all.y, found[i][threadIdx.x].y)};
  }
  range[threadIdx.x] = all;
}

// ---- kernel body ----
constexpr int PAIRS = (K_HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK;
constexpr int JOBS = PAIRS + K_HEADS * RANGE_PARTS;
const int job = blockIdx.x % JOBS, sequence = blockIdx.x / JOBS, tokens = k_shape[1];

if (job < PAIRS) {
  using Keys = Stager<T, WIDTH, ROTATED, INTERLEAVED, VECTOR>;
  __shared__ typename Keys::Staged staged;
  const Keys keys{staged,
                  {cos_table, cos_table_strides[0], 0, cos_table_strides[1]},
                  {sin_table, sin_table_strides[0], 0, sin_table_strides[1]},
                  __int_as_float(EPS_BITS)};
  keys.template stage<K_HEADS, K_NORM>(
      sequence_of<VECTOR>(k, k_strides, sequence), {k_norm, 0, 0, k_norm_strides[0]}, job, tokens,
      [&](int row) { return static_cast<int>((2ll * row + 1) * tokens / (2 * KEY_GROUP)); });
  const int h = threadIdx.x / WIDTH, channel = threadIdx.x % WIDTH, head = job * HEADS_PER_BLOCK + h;
  if (head >= K_HEADS) return;
  float sum = 0.0f;
  for (int row = 0; row < KEY_GROUP; ++row) {
    sum += static_cast<float>(staged[h][row][channel / 32][channel % 32 / 8].at[channel % 8]);
  }
  centres[(static_cast<size_t>(sequence) * K_HEADS + head) * WIDTH + channel] = sum / KEY_GROUP;
} else {
  const int head = (job - PAIRS) % K_HEADS, part = (job - PAIRS) / K_HEADS;
  const View<T, 4> values = sequence_of<4>(v, v_strides, sequence);
  const size_t place = (static_cast<size_t>(sequence) * K_HEADS + head) * RANGE_PARTS + part;
  float2* const range = reinterpret_cast<float2*>(ranges) + place * WIDTH;
  if (values.packed()) {
    find_range<WIDTH, true>(values, head, tokens, part, range);
  } else {
    find_range<WIDTH, false>(values, head, tokens, part, range);
  }
}
