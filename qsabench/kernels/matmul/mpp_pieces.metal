// Y = X W^T with each simdgroup multiplying a 32 x 32 piece of the tile by itself, as MLX's own kernel for the
// M5 divides its work. metal.py puts the functions of mpp.metal in front of this text.

// ---- kernel body ----
constexpr int PIECE = 32;
const int m = x_shape[0];
const int n = w_shape[0];
const int depth = x_shape[1];
const qsabench::Tile tile =
    qsabench::tile_at<TILE_M, TILE_N, WALK>(static_cast<int>(threadgroup_position_in_grid.x), m, n);
const int group = static_cast<int>(simdgroup_index_in_threadgroup);
const int row = tile.row + group / (TILE_N / PIECE) * PIECE;
const int column = tile.column + group % (TILE_N / PIECE) * PIECE;
// Only a cut tile has pieces outside Y, and its simdgroups meet at no barrier.
if (row >= m || column >= n) return;

device T* x_piece = (device T*)x + static_cast<size_t>(row) * depth;
device T* w_piece = (device T*)w + static_cast<size_t>(column) * depth;
device T* y_piece = y + static_cast<size_t>(row) * n + column;

// The tile decides, not the piece, because the whole path has a barrier that every simdgroup must reach.
if (tile.rows == TILE_M && tile.columns == TILE_N && depth % TILE_K == 0) {
  qsabench::multiply_whole<T, PIECE, PIECE, TILE_K, 1>(x_piece, w_piece, y_piece, n, depth);
} else {
  qsabench::multiply_ragged<T, PIECE, PIECE, TILE_K, 1>(
      x_piece, w_piece, y_piece, n, depth, metal::min(PIECE, m - row), metal::min(PIECE, n - column));
}
