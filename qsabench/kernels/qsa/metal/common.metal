// What the QSA kernels share.

#include <metal_simdgroup_matrix>

// The operator rounds each product before it adds, and Metal would fuse the two even in safe mode.
#pragma clang fp contract(off)

namespace qsabench {

// Aligned only as T is, since a view may start anywhere.
template <typename T, int N>
struct Run {
  T at[N];
};

template <int N, typename T>
METAL_FUNC Run<T, N> load_run(const device T* from) {
  return *reinterpret_cast<const device Run<T, N>*>(from);
}

// MLX passes an input of under eight elements in the constant address space, which no cast can leave.
template <int N, typename T>
METAL_FUNC Run<T, N> load_run(const constant T* from) {
  Run<T, N> run;
  for (int i = 0; i < N; ++i) run.at[i] = from[i];
  return run;
}

template <int N, typename T>
METAL_FUNC Run<T, N> zero_run() {
  Run<T, N> run;
#pragma clang loop unroll(full)
  for (int i = 0; i < N; ++i) run.at[i] = static_cast<T>(0.0f);
  return run;
}

// Entries `first` onwards of a row, or zeros past its end. WIDTH is a multiple of N.
template <int N, int WIDTH, typename T>
METAL_FUNC Run<T, N> load_padded(const device T* row, int first) {
  if (WIDTH % 32 != 0 && first >= WIDTH) return zero_run<N, T>();
  return load_run<N, T>(row + first);
}

// A lane holds two neighbours in one row of an 8 x 8 matrix. Apple does not specify which, but MLX's own
// products depend on this layout, and the probe checks it. Lanes that differ in bits 0 and 3 share a row.
METAL_FUNC int lane_row(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
METAL_FUNC int lane_column(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }

METAL_FUNC simdgroup_float8x8 matrix_of(float first, float second) {
  simdgroup_float8x8 result = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  result.thread_elements()[0] = first;
  result.thread_elements()[1] = second;
  return result;
}

// Products are made in float, because bfloat arithmetic is slow before the M5.
template <bool TF32, typename T>
METAL_FUNC float widened(T value) {
  const float wide = static_cast<float>(value);
  return TF32 ? as_type<float>(as_type<uint>(wide) & 0xffffe000u) : wide;
}

// A dot product may take its terms in any order. Of four matrices that cover 32 channels, matrix m takes
// channel 4 i + m as its term i. A lane then needs neighbouring channels, and reads them straight from
// device memory: eight from 4 * lane_column in a left factor, four from 4 * lane_row in a right one.
template <bool TF32, typename T>
METAL_FUNC simdgroup_float8x8 factor(T first, T second) {
  return matrix_of(widened<TF32, T>(first), widened<TF32, T>(second));
}

// Unlike metal::max, this keeps a NaN, as mx.maximum does.
METAL_FUNC float relu(float value) { return value < 0.0f ? 0.0f : value; }

// `total` is the sum over the heads. Among scores of zero, the last term makes the lowest block win.
METAL_FUNC float block_score(float total, float divisor, int block, int visible) {
  return block < visible ? total / divisor - static_cast<float>(block) * 1e-12f : -INFINITY;
}

// A softmax weight, from a logit and a peak in units of ln 2. The fast function is not trusted with -inf.
METAL_FUNC float weight_of(float logit, float peak) {
  const float gap = logit - peak;
  return gap < -126.0f ? 0.0f : metal::fast::exp2(gap);
}

}  // namespace qsabench
