// A linear layer with its epilogue, in the pieces of mpp_pieces.metal. metal_linear.py puts the functions of
// mpp.metal in front of this text.

namespace qsabench {

// SwiGLU's second pass. The first has left the gates in Y, each written by the thread that reads it here.
struct TimesSilu {};

template <typename T>
METAL_FUNC T finished(TimesSilu, float sum, device T* y, size_t at, int column) {
  const float gate = static_cast<float>(y[at]);
  return static_cast<T>(gate / (1.0f + metal::exp(-gate)) * sum);
}

// The pointers start at the piece's first column and first element.
template <typename T>
struct PlusResidual {
  const device T* gates;
  const device T* residuals;
};

template <typename T>
METAL_FUNC T finished(PlusResidual<T> with, float sum, device T* y, size_t at, int column) {
  return static_cast<T>(static_cast<float>(with.residuals[at]) + static_cast<float>(with.gates[column]) * sum);
}

}  // namespace qsabench

// ---- kernel body ----
const int m = x_shape[0];
const int n = w_shape[0] / (GATED ? 2 : 1);
const int depth = x_shape[1];
const qsabench::Piece piece = qsabench::piece_at<TILE_M, TILE_N, TILE_K, WALK>(
    static_cast<int>(threadgroup_position_in_grid.x), static_cast<int>(simdgroup_index_in_threadgroup), m, n, depth);
if (piece.rows <= 0 || piece.columns <= 0) return;

const size_t first = static_cast<size_t>(piece.row) * n + piece.column;
device T* x_piece = (device T*)x + static_cast<size_t>(piece.row) * depth;
device T* w_piece = (device T*)w + static_cast<size_t>(piece.column) * depth;

if (RESIDUAL) {
  const qsabench::PlusResidual<T> with = {gate + piece.column, residual + first};
  qsabench::multiply_piece<T, TILE_K>(x_piece, w_piece, y + first, n, depth, piece, with);
} else {
  qsabench::multiply_piece<T, TILE_K>(x_piece, w_piece, y + first, n, depth, piece, qsabench::Rounded{});
}
if (GATED) {
  device T* values = w_piece + static_cast<size_t>(n) * depth;
  qsabench::multiply_piece<T, TILE_K>(x_piece, values, y + first, n, depth, piece, qsabench::TimesSilu{});
}
