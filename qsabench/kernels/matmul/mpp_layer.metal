// A linear layer with its epilogue. With PIECES the work is divided as in mpp_pieces.metal, and otherwise as in
// mpp.metal, whose functions metal_linear.py puts in front of this text. The operands are of type In.
// If that is int8, each row of both has a scale.

namespace qsabench {

// What becomes of a sum. A pointer starts at the piece's first row of X, first row of W, or first element of Y.
// SwiGLU takes two passes. The first leaves the gates in Y, each written by the thread that later reads it.
template <typename T, bool INT8, bool BIAS, bool RESIDUAL, bool INDEXED>
struct Ending {
  const device float* x_scales;
  const device float* w_scales;
  const device T* bias;
  const device T* gates;
  const device T* residuals;
  const device int* picks;
  int gate_rows;
  int n;
  bool times_silu;
};

template <typename T, bool INT8, bool BIAS, bool RESIDUAL, bool INDEXED>
METAL_FUNC T finished(
    Ending<T, INT8, BIAS, RESIDUAL, INDEXED> with, float sum, device T* y, size_t at, int row, int column) {
  if (INT8) sum = sum * with.x_scales[row] * with.w_scales[column];
  if (BIAS) sum += static_cast<float>(with.bias[column]);
  if (with.times_silu) {
    const float gate = static_cast<float>(y[at]);
    sum *= gate / (1.0f + metal::exp(-gate));
  }
  if (!RESIDUAL) return static_cast<T>(sum);
  // A negative pick counts from the end, as in mx.take. One out of range must not read past the table.
  const int given = INDEXED ? with.picks[row] : 0;
  const int pick = metal::min(metal::max(given < 0 ? given + with.gate_rows : given, 0), with.gate_rows - 1);
  const float gate = static_cast<float>(with.gates[static_cast<size_t>(pick) * with.n + column]);
  return static_cast<T>(static_cast<float>(with.residuals[at]) + gate * sum);
}

}  // namespace qsabench

// ---- kernel body ----
constexpr int PIECE_M = PIECES ? 32 : TILE_M, PIECE_N = PIECES ? 32 : TILE_N, SCOPE = PIECES ? 1 : SIMDGROUPS;
constexpr int HALVES = GATED ? 2 : 1;
const int m = x_shape[0];
const int n = w_shape[0] / HALVES;
const int depth = x_shape[1];
const int group = PIECES ? static_cast<int>(simdgroup_index_in_threadgroup) : 0;
const qsabench::Piece piece = qsabench::piece_at<TILE_M, TILE_N, TILE_K, WALK, PIECE_M, PIECE_N>(
    static_cast<int>(threadgroup_position_in_grid.x), group, m, n, depth);
if (piece.rows <= 0 || piece.columns <= 0) return;

const size_t first = static_cast<size_t>(piece.row) * n + piece.column;
device In* x_piece = (device In*)x + static_cast<size_t>(piece.row) * depth;
for (int pass = 0; pass < HALVES; ++pass) {
  const int w_row = piece.column + (VALUE_FIRST ? 1 - pass : pass) * n;
  const qsabench::Ending<T, sizeof(In) == 1, BIAS, RESIDUAL, INDEXED> with = {
      x_scales + piece.row, w_scales + w_row, bias + w_row, gate + piece.column, residual + first,
      picks + piece.row, INDEXED ? gate_shape[0] : 1, n, pass == 1};
  device In* w_piece = (device In*)w + static_cast<size_t>(w_row) * depth;
  qsabench::multiply_piece<T, TILE_K, PIECE_M, PIECE_N, SCOPE>(
      x_piece, w_piece, y + first, n, depth, piece, with);
}
