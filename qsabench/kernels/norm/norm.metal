// One pass over a row, which a threadgroup keeps in registers as float32. With NORM, the row becomes
// rms_norm(x) * weight * (1 + scale) + shift. With a GROUP, it is then rotated and rounded to int8 as in
// int8.py, and otherwise rounded to T. launch.py supplies the constants in capitals.

namespace qsabench {

// The Hadamard matrix acts on each base-4 digit of a channel's number in turn. Of four channels that differ in
// that digit, number i becomes v[i] + v[i ^ 1] + v[i ^ 2] - v[i ^ 3]. A thread has the two low digits.
template <int GROUP>
METAL_FUNC void rotate_sixteen(thread float* v) {
#pragma clang loop unroll(full)
  for (int i = 0; i < 8; ++i) {
    const int stride = i < 4 ? 1 : 4, first = i < 4 ? 4 * i : i - 4;
    const float a = v[first], b = v[first + stride], c = v[first + 2 * stride], d = v[first + 3 * stride];
    v[first] = (a + b) + (c - d);
    v[first + stride] = (a + b) - (c - d);
    v[first + 2 * stride] = (c + d) + (a - b);
    v[first + 3 * stride] = (c + d) - (a - b);
  }
#pragma clang loop unroll(full)
  for (int lanes = 1; lanes < GROUP / 16; lanes *= 4) {
#pragma clang loop unroll(full)
    for (int i = 0; i < 16; ++i) {
      const float partner = metal::simd_shuffle_xor(v[i], static_cast<ushort>(lanes));
      v[i] = v[i] + partner + metal::simd_shuffle_xor(v[i] - partner, static_cast<ushort>(2 * lanes));
    }
  }
}

}  // namespace qsabench

// ---- kernel body ----
constexpr int STEPS = (WIDTH / VECTOR + THREADS - 1) / THREADS;
threadgroup float sums[THREADS / 32];
threadgroup uint peaks[THREADS / 32];
const int member = static_cast<int>(simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup);
const size_t row = static_cast<size_t>(threadgroup_position_in_grid.x) * WIDTH;

// Channels are read one by one, since a slice of a larger array can start anywhere. Threads past the row's
// end hold zeros, since the shuffles need whole simdgroups.
float held[STEPS * VECTOR];
float squares = 0.0f;
#pragma clang loop unroll(full)
for (int i = 0; i < STEPS * VECTOR; ++i) {
  const int channel = (i / VECTOR * THREADS + member) * VECTOR + i % VECTOR;
  held[i] = channel < WIDTH ? static_cast<float>(x[row + channel]) : 0.0f;
  squares += held[i] * held[i];
}

if (NORM) {
  squares = metal::simd_sum(squares);
  if (thread_index_in_simdgroup == 0) sums[simdgroup_index_in_threadgroup] = squares;
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (int group = 0; group < THREADS / 32; ++group) total += sums[group];
  const int eps_bits = EPS_BITS;
  const float factor = metal::precise::rsqrt(total / WIDTH + as_type<float>(eps_bits));
  size_t picked = 0;
  if (INDEXED) {
    // A negative pick counts from the end, as in mx.take. One out of range must not read past the table.
    const int rows = scale_shape[0], given = static_cast<int>(picks[threadgroup_position_in_grid.x]);
    picked = static_cast<size_t>(metal::min(metal::max(given < 0 ? given + rows : given, 0), rows - 1)) * WIDTH;
  }
#pragma clang loop unroll(full)
  for (int i = 0; i < STEPS * VECTOR; ++i) {
    const int channel = (i / VECTOR * THREADS + member) * VECTOR + i % VECTOR;
    if (channel >= WIDTH) continue;
    const float normed = held[i] * factor * static_cast<float>(weight[channel]);
    const float scaled = normed + normed * static_cast<float>(scale[picked + channel]);
    held[i] = scaled + static_cast<float>(shift[picked + channel]);
  }
}

if (GROUP > 0) {
#pragma clang loop unroll(full)
  for (int i = 0; i + 16 <= STEPS * VECTOR; i += 16) qsabench::rotate_sixteen<GROUP>(held + i);
  // Magnitudes are compared by their bits, which puts a NaN above all others, so that it reaches the scale.
  uint peak = 0;
#pragma clang loop unroll(full)
  for (int i = 0; i < STEPS * VECTOR; ++i) peak = metal::max(peak, as_type<uint>(held[i]) & 0x7fffffffu);
  peak = metal::simd_max(peak);
  if (thread_index_in_simdgroup == 0) peaks[simdgroup_index_in_threadgroup] = peak;
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (int group = 0; group < THREADS / 32; ++group) peak = metal::max(peak, peaks[group]);
  // What makes the matrix orthogonal.
  constexpr float SHRINK = GROUP == 256 ? 1.0f / 16 : GROUP == 64 ? 1.0f / 8 : 1.0f / 4;
  const float fitted = as_type<float>(peak) * SHRINK / 127.0f, row_scale = fitted < 1e-30f ? 1e-30f : fitted;
  if (member == 0) scales[threadgroup_position_in_grid.x] = row_scale;
  const float factor = SHRINK / row_scale;
#pragma clang loop unroll(full)
  for (int i = 0; i < STEPS * VECTOR; ++i) held[i] = metal::rint(held[i] * factor);
}

#pragma clang loop unroll(full)
for (int i = 0; i < STEPS * VECTOR; ++i) {
  const int channel = (i / VECTOR * THREADS + member) * VECTOR + i % VECTOR;
  if (channel < WIDTH) y[row + channel] = static_cast<Stored>(held[i]);
}
