// rms_norm(x) * weight * (1 + scale) + shift in float32, rounded once. A threadgroup takes one row, and keeps
// it in registers. launch.py supplies the constants in capitals.

// ---- kernel body ----
constexpr int STEPS = (WIDTH / VECTOR + THREADS - 1) / THREADS;
threadgroup float sums[THREADS / 32];
const int member = static_cast<int>(simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup);
const size_t row = static_cast<size_t>(threadgroup_position_in_grid.x) * WIDTH;

// Channels are read one by one, since a slice of a larger array can start anywhere.
float held[STEPS * VECTOR];
float squares = 0.0f;
#pragma clang loop unroll(full)
for (int i = 0; i < STEPS * VECTOR; ++i) {
  const int channel = (i / VECTOR * THREADS + member) * VECTOR + i % VECTOR;
  held[i] = channel < WIDTH ? static_cast<float>(x[row + channel]) : 0.0f;
  squares += held[i] * held[i];
}
squares = metal::simd_sum(squares);
if (thread_index_in_simdgroup == 0) sums[simdgroup_index_in_threadgroup] = squares;
metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
float total = 0.0f;
for (int group = 0; group < THREADS / 32; ++group) total += sums[group];
const int eps_bits = EPS_BITS;
const float factor = metal::precise::rsqrt(total / WIDTH + as_type<float>(eps_bits));

#pragma clang loop unroll(full)
for (int i = 0; i < STEPS * VECTOR; ++i) {
  const int channel = (i / VECTOR * THREADS + member) * VECTOR + i % VECTOR;
  if (channel >= WIDTH) continue;
  const float normed = held[i] * factor * static_cast<float>(weight[channel]);
  const float scaled = normed + normed * static_cast<float>(scale[channel]);
  y[row + channel] = static_cast<T>(scaled + static_cast<float>(shift[channel]));
}
