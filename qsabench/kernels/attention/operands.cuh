// What survey.cu, quantise.cu and values.cu share, after prepare.cu's header and codes.cuh.
//
// A block has 2 * WIDTH threads. It takes either KEY_GROUP tokens of two heads of q or k, which it prepares
// into shared memory, or tokens of one head of v, of which a thread takes four channels.

constexpr int HEADS_PER_BLOCK = 2;
// The values' range is found in this many parts of the tokens, one for each lane that needs it.
constexpr int RANGE_PARTS = 8;
// As in plain.py.
constexpr float TINY = 1e-30f, DAMPING = 0.25f, CENTRE_ROOM = 3 << 19, GAIN_ROOM = 1 << 19, UNIT_GAIN = 32;

// How the queries and keys of one key head are centred and balanced. Scores are exponents of two.
template <int WIDTH>
struct alignas(16) Centring {
  // A channel is multiplied by its factor, and then its offset is added.
  struct Channels {
    float factors[WIDTH], offsets[WIDTH];
  };

  Channels queries, keys;
  // A key's bias is its product with this.
  float shift[WIDTH];
  float least_scale;
};

// Stores 16 codes where the tensor cores expect them, in a matrix whose rows have ROW_BYTES.
template <int ROW_BYTES>
__device__ __forceinline__ void store_codes(uint8_t* matrix, int row, int column, uint4 codes) {
  const unsigned offset = row * ROW_BYTES + column;
  *reinterpret_cast<uint4*>(matrix + (offset ^ (offset >> 3 & (ROW_BYTES - 16)))) = codes;
}

template <typename T>
__device__ __forceinline__ void rotate_value(float (&rotated)[4], const Pack<T, 4>& value) {
#pragma unroll
  for (int c = 0; c < 4; ++c) rotated[c] = static_cast<float>(value.at[c]);
  rotate_value(rotated);
}

// The larger of two parts of a range. With CAUSAL it leaves out a NaN, which only later queries must see.
template <bool CAUSAL>
__device__ __forceinline__ float wider(float a, float b) {
  return CAUSAL ? fmaxf(a, b) : larger(a, b);
}

// One sequence of a [batch, tokens, heads, width] input.
template <int N, typename T, typename Strides>
__device__ __forceinline__ View<T, N> sequence_of(const T* first, const Strides& strides, int sequence) {
  return {first + sequence * strides[0], strides[1], strides[2], strides[3]};
}

template <typename T, int WIDTH, int ROTATED, bool INTERLEAVED, int VECTOR>
struct Stager {
  static constexpr int THREADS = 2 * WIDTH, LANES = WIDTH / (2 * VECTOR) < 32 ? WIDTH / (2 * VECTOR) : 32;
  // A head is cut into pieces of 32 channels, one for each thread. Padding spreads them over the banks.
  static constexpr int PIECES = WIDTH / 32;
  using Piece = Pack<T, 8>[5];
  using Head = Piece[KEY_GROUP][PIECES];

  View<float, VECTOR> cos_table, sin_table;
  float eps;

  // Fills each row of COUNT heads. `source_of(row)` gives its token, and which COUNT heads of the input.
  // A token past the end reads the last one. The caller must then synchronise the block.
  template <int HEADS, bool NORM, int COUNT, typename SourceOf>
  __device__ __forceinline__ void stage(Head* staged, View<T, VECTOR> in, View<T, VECTOR> weight, int tokens,
                                        SourceOf source_of) const {
    // Without tests of the edges, the compiler keeps pairs of 16-bit values packed.
    constexpr int ENDLESS = 0x7fffffff;
#pragma unroll 1
    for (int first = 0; first < KEY_GROUP; first += THREADS / LANES) {
      const int row = first + threadIdx.x / LANES;
      const int2 source = source_of(row);
      const int token = min(source.x, tokens - 1), heads = source.y;
      __builtin_assume(token < ENDLESS);
      __builtin_assume(heads >= 0 && heads < (HEADS + COUNT - 1) / COUNT);
      const Preparer<T, WIDTH, ROTATED, INTERLEAVED, VECTOR, LANES, COUNT> preparer{
          cos_table, sin_table, eps, ENDLESS, token, static_cast<int>(threadIdx.x % LANES)};
      const auto out = [&](int head) {
        return [&, head](int channel, const Pack<T, VECTOR>& pack) {
          Piece& piece = staged[head % COUNT][row][channel / 32];
          reinterpret_cast<Pack<T, VECTOR>*>(piece)[channel % 32 / VECTOR] = pack;
        };
      };
      preparer.template run<HEADS, NORM, true>(in, weight, out, heads);
    }
  }
};
