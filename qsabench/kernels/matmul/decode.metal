// MLX's affine weights to dense ones, ahead of the product. Decoding in the tile loop would repeat the work
// for every row of tiles, and most MPP tiles of W would not fit in threadgroup memory.

namespace qsabench {

template <typename T, int N>
struct alignas(16) Decoded {
  T at[N];
};

}  // namespace qsabench

// ---- kernel body ----
// A thread decodes COUNT neighbours, which lie in one group. A word's low bits come first.
constexpr int PER_WORD = 32 / BITS;
const size_t first = static_cast<size_t>(thread_position_in_grid.x) * COUNT;
const float scale = static_cast<float>(scales[first / GROUP_SIZE]);
const float offset = static_cast<float>(biases[first / GROUP_SIZE]);

qsabench::Decoded<T, COUNT> values;
#pragma clang loop unroll(full)
for (int i = 0; i < COUNT; ++i) {
  const uint word = words[first / PER_WORD + i / PER_WORD];
  const uint code = (word >> (i % PER_WORD * BITS)) & ((1u << BITS) - 1u);
  values.at[i] = static_cast<T>(scale * static_cast<float>(code) + offset);
}
*reinterpret_cast<device qsabench::Decoded<T, COUNT>*>(w + first) = values;
