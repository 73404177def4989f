// Y = X W^T with matmul2d of Metal Performance Primitives: one threadgroup for each tile, operands read
// straight from device memory, and sums kept in registers. Tensors list their contiguous axis first.

#include <metal_tensor>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

namespace qsabench {

using mpp::tensor_ops::matmul2d;
using mpp::tensor_ops::matmul2d_descriptor;

// Products of int8 are summed as integers, and all others as floats.
template <typename Operand>
struct Summed {
  using As = float;
};

template <>
struct Summed<int8_t> {
  using As = int32_t;
};

template <typename Sums>
METAL_FUNC void clear_sums(thread Sums& sums) {
#pragma clang loop unroll(full)
  for (ushort i = 0; i < sums.get_capacity(); ++i) {
    if (sums.is_valid_element(i)) sums[i] = 0;
  }
}

// An epilogue is a type with a function `finished`, which gives the value to store in y[at].
// This one only rounds.
struct Rounded {};

template <typename T>
METAL_FUNC T finished(Rounded, float sum, device T* y, size_t at, int row, int column) {
  return static_cast<T>(sum);
}

// A cooperative tensor's own store() neither rounds float to T nor respects the edges of Y.
template <typename T, typename Sums, typename Epilogue>
METAL_FUNC void write_sums(thread Sums& sums, device T* y, int n, int rows, int columns, Epilogue epilogue) {
#pragma clang loop unroll(full)
  for (ushort i = 0; i < sums.get_capacity(); ++i) {
    if (sums.is_valid_element(i)) {
      auto position = sums.get_multidimensional_index(i);
      const int column = static_cast<int>(position[0]);
      const int row = static_cast<int>(position[1]);
      const size_t at = static_cast<size_t>(row) * n + column;
      if (row < rows && column < columns) {
        y[at] = finished(epilogue, static_cast<float>(sums[i]), y, at, row, column);
      }
    }
  }
}

// For a whole tile, when TILE_K divides the depth. Slices of a fixed size skip all edge tests.
template <typename T, int TILE_M, int TILE_N, int TILE_K, int SIMDGROUPS, typename In, typename Epilogue>
METAL_FUNC void multiply_whole(device In* x, device In* w, device T* y, int n, int depth, Epilogue epilogue) {
  using View = metal::tensor<device In, metal::dextents<int32_t, 2>, metal::tensor_inline>;
  constexpr auto fixed_depth = matmul2d_descriptor(
      TILE_M, TILE_N, TILE_K, false, true, false, matmul2d_descriptor::mode::multiply_accumulate);
  matmul2d<fixed_depth, metal::execution_simdgroups<SIMDGROUPS>> product;

  View x_rows(x, metal::dextents<int32_t, 2>(depth, TILE_M));
  View w_rows(w, metal::dextents<int32_t, 2>(depth, TILE_N));
  auto x_first = x_rows.template slice<TILE_K, TILE_M>(0, 0);
  auto w_first = w_rows.template slice<TILE_K, TILE_N>(0, 0);
  // From Metal 4.1, the type of a local variable includes its address space.
  auto sums = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(x_first)>, metal::remove_addrspace_t<decltype(w_first)>,
      typename Summed<In>::As>();
  clear_sums(sums);
  for (int k = 0; k < depth; k += TILE_K) {
    // Keeps the simdgroups at the same k, so that they find each other's operands in the cache.
    threadgroup_barrier(mem_flags::mem_none);
    auto left = x_rows.template slice<TILE_K, TILE_M>(k, 0);
    auto right = w_rows.template slice<TILE_K, TILE_N>(k, 0);
    product.run(left, right, sums);
  }
  write_sums(sums, y, n, TILE_M, TILE_N, epilogue);
}

// For any tile and depth. matmul2d tests edges only when its k is dynamic. The sums are this operation's
// own, since two descriptors need not spread a tile over the threads in the same way.
template <typename T, int TILE_M, int TILE_N, int TILE_K, int SIMDGROUPS, typename In, typename Epilogue>
METAL_FUNC void multiply_ragged(
    device In* x, device In* w, device T* y, int n, int depth, int rows, int columns, Epilogue epilogue) {
  using View = metal::tensor<device In, metal::dextents<int32_t, 2>, metal::tensor_inline>;
  constexpr auto any_depth = matmul2d_descriptor(
      TILE_M, TILE_N, static_cast<int>(metal::dynamic_extent), false, true, false,
      matmul2d_descriptor::mode::multiply_accumulate);
  matmul2d<any_depth, metal::execution_simdgroups<SIMDGROUPS>> product;

  auto sums = product.template get_destination_cooperative_tensor<View, View, typename Summed<In>::As>();
  clear_sums(sums);
  for (int k = 0; k < depth; k += TILE_K) {
    // A simdgroup with a piece of its own cannot wait for the others, which may have none.
    if (SIMDGROUPS > 1) threadgroup_barrier(mem_flags::mem_none);
    const int span = metal::min(TILE_K, depth - k);
    View left(x + k, metal::dextents<int32_t, 2>(span, rows), metal::array<int32_t, 2>{1, depth});
    View right(w + k, metal::dextents<int32_t, 2>(span, columns), metal::array<int32_t, 2>{1, depth});
    product.run(left, right, sums);
  }
  write_sums(sums, y, n, rows, columns, epilogue);
}

// The part of a tile that one simdgroup multiplies by itself, or else the whole tile. It has no rows or
// no columns if it lies outside Y.
struct Piece {
  int row;
  int column;
  int rows;
  int columns;
  bool is_whole;
};

template <int TILE_M, int TILE_N, int TILE_K, int WALK, int PIECE_M = 32, int PIECE_N = 32>
METAL_FUNC Piece piece_at(int index, int group, int m, int n, int depth) {
  const Tile tile = tile_at<TILE_M, TILE_N, WALK>(index, m, n);
  Piece piece;
  piece.row = tile.row + group / (TILE_N / PIECE_N) * PIECE_M;
  piece.column = tile.column + group % (TILE_N / PIECE_N) * PIECE_N;
  piece.rows = metal::min(PIECE_M, m - piece.row);
  piece.columns = metal::min(PIECE_N, n - piece.column);
  // The tile decides, not the piece, because the whole path has a barrier that every simdgroup must reach.
  piece.is_whole = tile.rows == TILE_M && tile.columns == TILE_N && depth % TILE_K == 0;
  return piece;
}

template <typename T, int TILE_K, int PIECE_M = 32, int PIECE_N = 32, int SIMDGROUPS = 1, typename In,
          typename Epilogue>
METAL_FUNC void multiply_piece(
    device In* x, device In* w, device T* y, int n, int depth, Piece piece, Epilogue epilogue) {
  if (piece.is_whole) {
    multiply_whole<T, PIECE_M, PIECE_N, TILE_K, SIMDGROUPS>(x, w, y, n, depth, epilogue);
  } else {
    multiply_ragged<T, PIECE_M, PIECE_N, TILE_K, SIMDGROUPS>(
        x, w, y, n, depth, piece.rows, piece.columns, epilogue);
  }
}

}  // namespace qsabench

// ---- kernel body ----
// Shapes are read at run time, so the probe tries the very code that is timed.
const int m = x_shape[0];
const int n = w_shape[0];
const int depth = x_shape[1];
const qsabench::Tile tile =
    qsabench::tile_at<TILE_M, TILE_N, WALK>(static_cast<int>(threadgroup_position_in_grid.x), m, n);

// Tensors refuse const elements, and their 32-bit offsets need only span one tile's rows.
device T* x_tile = (device T*)x + static_cast<size_t>(tile.row) * depth;
device T* w_tile = (device T*)w + static_cast<size_t>(tile.column) * depth;
device T* y_tile = y + static_cast<size_t>(tile.row) * n + tile.column;

if (tile.rows == TILE_M && tile.columns == TILE_N && depth % TILE_K == 0) {
  qsabench::multiply_whole<T, TILE_M, TILE_N, TILE_K, SIMDGROUPS>(
      x_tile, w_tile, y_tile, n, depth, qsabench::Rounded{});
} else {
  qsabench::multiply_ragged<T, TILE_M, TILE_N, TILE_K, SIMDGROUPS>(
      x_tile, w_tile, y_tile, n, depth, tile.rows, tile.columns, qsabench::Rounded{});
}
