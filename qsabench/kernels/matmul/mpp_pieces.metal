// Y = X W^T with each simdgroup multiplying a 32 x 32 piece of the tile by itself, as MLX's own kernel for the
// M5 divides its work. metal.py puts the functions of mpp.metal in front of this text.

// ---- kernel body ----
const int m = x_shape[0];
const int n = w_shape[0];
const int depth = x_shape[1];
const qsabench::Piece piece = qsabench::piece_at<TILE_M, TILE_N, TILE_K, WALK>(
    static_cast<int>(threadgroup_position_in_grid.x), static_cast<int>(simdgroup_index_in_threadgroup), m, n, depth);
// Only a cut tile has pieces outside Y, and its simdgroups meet at no barrier.
if (piece.rows <= 0 || piece.columns <= 0) return;

device T* x_piece = (device T*)x + static_cast<size_t>(piece.row) * depth;
device T* w_piece = (device T*)w + static_cast<size_t>(piece.column) * depth;
device T* y_piece = y + static_cast<size_t>(piece.row) * n + piece.column;
qsabench::multiply_piece<T, TILE_K>(x_piece, w_piece, y_piece, n, depth, piece, qsabench::Rounded{});
