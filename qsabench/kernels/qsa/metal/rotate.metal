// The mean of RATIO rows, its norm and its rotation, by one simdgroup for each vector of the output.
// Queries have a RATIO of 1; pooled keys have one head, and a `pos` that counts blocks. T is the input's
// type and U the output's.

namespace qsabench {

// A slot is a pair that turns together or, past the PAIRS of those, two neighbours that pass through.
template <int PAIRS>
METAL_FUNC int channel_of(int slot, int side) {
  return slot < PAIRS ? slot + side * PAIRS : 2 * slot + side;
}

template <typename T>
METAL_FUNC float rounded(float value) {
  return static_cast<float>(static_cast<T>(value));
}

}  // namespace qsabench

// ---- kernel body ----
constexpr int SLOTS_PER_LANE = (WIDTH + 63) / 64;

const int lane = static_cast<int>(thread_index_in_simdgroup);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int item = static_cast<int>(threadgroup_position_in_grid.x) * SIMDGROUPS + group;
if (item >= count) return;
const size_t start = static_cast<size_t>(item) * WIDTH;

float held[2 * SLOTS_PER_LANE];
float squares = 0.0f;
#pragma clang loop unroll(full)
for (int i = 0; i < 2 * SLOTS_PER_LANE; ++i) {
  const int channel = qsabench::channel_of<PAIRS>(lane + i / 2 * 32, i % 2);
  held[i] = 0.0f;
  if (channel < WIDTH) {
    float total = static_cast<float>(x[start * RATIO + channel]);
    for (int r = 1; r < RATIO; ++r) total += static_cast<float>(x[start * RATIO + r * WIDTH + channel]);
    held[i] = qsabench::rounded<T>(total / RATIO);
  }
  squares += held[i] * held[i];
}
const float inverse = metal::precise::rsqrt(metal::simd_sum(squares) / WIDTH + eps);
const float position = static_cast<float>((pos + item / HEADS) * RATIO);

#pragma clang loop unroll(full)
for (int s = 0; s < SLOTS_PER_LANE; ++s) {
  const int slot = lane + 32 * s;
  float pair[2] = {0.0f, 0.0f};
#pragma clang loop unroll(full)
  for (int side = 0; side < 2; ++side) {
    const int channel = qsabench::channel_of<PAIRS>(slot, side);
    if (channel < WIDTH) {
      const float unit = qsabench::rounded<U>(held[2 * s + side] * inverse);
      pair[side] = qsabench::rounded<U>(unit * static_cast<float>(weight[channel]));
    }
  }
  if (slot < PAIRS) {
    // Angles reach the length of the context, far outside the range of the fast functions.
    const float angle = position * frequencies[slot];
    const float cosine = metal::precise::cos(angle) * amplitude;
    const float sine = metal::precise::sin(angle) * amplitude;
    const float first = pair[0];
    pair[0] = first * cosine - pair[1] * sine;
    pair[1] = pair[1] * cosine + first * sine;
  }
#pragma clang loop unroll(full)
  for (int side = 0; side < 2; ++side) {
    const int channel = qsabench::channel_of<PAIRS>(slot, side);
    if (channel < WIDTH) y[start + channel] = static_cast<U>(pair[side]);
  }
}
