// Reading q, k and v for survey.cu and quantise.cu, after prepare.cu's header and codes.cuh.
//
// A block has 2 * WIDTH threads. It takes either KEY_GROUP tokens of two heads of q or k, which it prepares
// into shared memory, or tokens of one head of v, of which a thread takes four channels.

constexpr int HEADS_PER_BLOCK = 2;
// The values' range is found in this many parts of the tokens, one for each lane that needs it.
constexpr int RANGE_PARTS = 8;
constexpr float TINY = 1e-30f;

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
  using Staged = Piece[HEADS_PER_BLOCK][KEY_GROUP][PIECES];

  Staged& staged;
  View<float, VECTOR> cos_table, sin_table;
  float eps;

  // Prepares token `token_of(row)` of two heads into each row. A token past the end reads the last one.
  template <int HEADS, bool NORM, typename TokenOf>
  __device__ __forceinline__ void stage(View<T, VECTOR> in, View<T, VECTOR> weight, int pair, int tokens,
                                        TokenOf token_of) const {
    // Without tests of the edges, the compiler keeps pairs of 16-bit values packed.
    constexpr int ENDLESS = 0x7fffffff;
    __builtin_assume(pair >= 0 && pair < (HEADS + HEADS_PER_BLOCK - 1) / HEADS_PER_BLOCK);
#pragma unroll 1
    for (int first = 0; first < KEY_GROUP; first += THREADS / LANES) {
      const int row = first + threadIdx.x / LANES;
      const int token = min(token_of(row), tokens - 1);
      __builtin_assume(token < ENDLESS);
      const Preparer<T, WIDTH, ROTATED, INTERLEAVED, VECTOR, LANES, HEADS_PER_BLOCK> preparer{
          cos_table, sin_table, eps, ENDLESS, token, static_cast<int>(threadIdx.x % LANES)};
      const auto out = [&](int head) {
        return [&, head](int channel, const Pack<T, VECTOR>& pack) {
          Piece& piece = staged[head % HEADS_PER_BLOCK][row][channel / 32];
          reinterpret_cast<Pack<T, VECTOR>*>(piece)[channel % 32 / VECTOR] = pack;
        };
      };
      preparer.template run<HEADS, NORM, true>(in, weight, out, pair);
    }
    __syncthreads();
  }
};
