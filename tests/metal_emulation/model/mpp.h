// matmul2d of Metal Performance Primitives, into a cooperative tensor.

#pragma once

#include "tensor.h"

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;

  constexpr matmul2d_descriptor(int m, int n, int k = -1, bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode matmul_mode = mode::multiply)
      : m(m), n(n), k(k), transpose_left(transpose_left), transpose_right(transpose_right),
        relaxed_precision(relaxed_precision), matmul_mode(matmul_mode) {}
};

}  // namespace mpp::tensor_ops

namespace emulation {

using mpp::tensor_ops::matmul2d_descriptor;

// One thread's share of a tile. The real layout is unspecified, so this one is perverse on purpose: it runs
// backwards, begins with an invalid element, and starts as NaN, or as -1.
template <typename Sum>
class Share {
 public:
  Share(int rows, int columns, int threads) : rows(rows), columns(columns), threads(threads) {
    if (get_capacity() > MOST) fail("the tile is too large for its threads' registers");
    __builtin_memset(values, 0xff, sizeof(Sum) * get_capacity());
  }

  uint16_t get_capacity() const { return (rows * columns + threads - 1) / threads + 1; }
  bool is_valid_element(uint16_t i) const { return i > 0 && cell(i) >= 0; }

  Sum& operator[](uint16_t i) {
    if (!is_valid_element(i)) fail("an invalid element of a cooperative tensor was used");
    return values[i];
  }

  metal::array<int32_t, 2> get_multidimensional_index(uint16_t i) const {
    return {cell(i) / rows, cell(i) % rows};
  }

 private:
  static constexpr int MOST = 513;
  int cell(int i) const { return rows * columns - 1 - (i - 1) * threads - member; }

  int rows, columns, threads;
  int member = position().thread_index_in_threadgroup % threads;
  Sum values[MOST];
};

// An operand as `lines` runs of `depth` values, whichever way round it is stored.
template <typename T>
struct Operand {
  template <typename Tensor>
  Operand(const Tensor& tensor, int depth_axis)
      : data(tensor.data), lines(tensor.size.sizes[1 - depth_axis]), depth(tensor.size.sizes[depth_axis]),
        line_stride(tensor.strides[1 - depth_axis]), depth_stride(tensor.strides[depth_axis]) {}

  const T* data;
  int lines, depth;
  ptrdiff_t line_stride, depth_stride;
};

template <typename T, typename Sum>
void multiply(const matmul2d_descriptor& d, int threads, Operand<T> left, Operand<T> right, Share<Sum>& sums) {
  if (threads != LANES && threads != group_size()) fail("matmul2d needs exactly the simdgroups of its scope");
  const Scope scope = threads == LANES ? Scope::simdgroup : Scope::group;
  note_uniform(scope, reinterpret_cast<uintptr_t>(left.data));
  note_uniform(scope, reinterpret_cast<uintptr_t>(right.data));
  if (left.lines < 1 || right.lines < 1) fail("an operand of matmul2d is empty");
  if (d.k < 0 && left.depth != right.depth) fail("matmul2d's operands differ in depth");
  if (d.k > 0 && (left.depth < d.k || right.depth < d.k || left.lines < d.m || right.lines < d.n)) {
    fail("matmul2d with a fixed k reads past the edge of an operand");
  }
  const int capacity = sums.get_capacity(), depth = d.k < 0 ? left.depth : d.k;
  for (int i = 0; i < capacity; ++i) {
    if (!sums.is_valid_element(i)) continue;
    const auto [column, row] = sums.get_multidimensional_index(i).values;
    Sum& sum = sums[i];
    if (d.matmul_mode == matmul2d_descriptor::mode::multiply) sum = 0;
    if (row >= left.lines || column >= right.lines) {
      __builtin_memset(&sum, 0xff, sizeof(sum));
    } else if constexpr (std::is_integral_v<Sum>) {
      for (int k = 0; k < depth; ++k) {
        sum += left.data[row * left.line_stride + k * left.depth_stride] *
               right.data[column * right.line_stride + k * right.depth_stride];
      }
    } else {
      sum += dot(left.data + row * left.line_stride, left.depth_stride,
                 right.data + column * right.line_stride, right.depth_stride, depth);
    }
  }
}

// int8 operands are summed as int32, and no others are.
template <typename Tensor>
using SumOf = std::conditional_t<std::is_same_v<typename Tensor::value_type, int8_t>, int32_t, float>;

template <matmul2d_descriptor D, typename Left, typename Right>
struct Destination : Share<SumOf<Left>> {
  explicit Destination(int threads) : Share<SumOf<Left>>(D.m, D.n, threads) {}
};

template <typename Tensor>
constexpr bool fits(int depth_axis, int k, int lines) {
  const size_t depth = Tensor::extents_type::fixed[depth_axis];
  const size_t across = Tensor::extents_type::fixed[1 - depth_axis];
  return (depth == metal::dynamic_extent || k < 0 || depth == size_t(k)) &&
         (across == metal::dynamic_extent || across == size_t(lines));
}

}  // namespace emulation

namespace mpp::tensor_ops {

template <matmul2d_descriptor D, typename Scope>
struct matmul2d {
  static_assert(D.m % 16 == 0 && D.n % 16 == 0, "m and n must be multiples of 16");
  static_assert(D.k == -1 || (D.k > 0 && D.k % 32 == 0), "k must be dynamic or a multiple of 32");

  template <typename Left, typename Right, typename Element>
    requires std::is_same_v<Element, emulation::SumOf<Left>>
  emulation::Destination<D, Left, Right> get_destination_cooperative_tensor() const {
    return emulation::Destination<D, Left, Right>(Scope::threads);
  }

  // The operands are non-const references, of the very types that the destination was made for.
  template <typename Left, typename Right>
  void run(Left& left, Right& right, emulation::Destination<D, Left, Right>& sums) const {
    constexpr int LEFT_DEPTH = D.transpose_left ? 1 : 0, RIGHT_DEPTH = D.transpose_right ? 0 : 1;
    static_assert(emulation::fits<Left>(LEFT_DEPTH, D.k, D.m) &&
                      emulation::fits<Right>(RIGHT_DEPTH, D.k, D.n),
                  "a fixed slice disagrees with the descriptor");
    using T = typename Left::value_type;
    emulation::multiply<T, emulation::SumOf<Left>>(D, Scope::threads, {left, LEFT_DEPTH}, {right, RIGHT_DEPTH}, sums);
  }
};

}  // namespace mpp::tensor_ops
