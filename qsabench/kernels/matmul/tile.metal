// Which part of Y a threadgroup computes. metal.py puts this text in front of the matmul kernels.

namespace qsabench {

// A tile's first row and column, and its size once Y's edges have cut it.
struct Tile {
  int row;
  int column;
  int rows;
  int columns;
};

// The `index`th tile of an m x n output, in the order of tile_at in config.py.
template <int TILE_M, int TILE_N, int WALK>
METAL_FUNC Tile tile_at(int index, int m, int n) {
  constexpr int BAND = WALK > 0 ? WALK : 1;
  const int down = (m + TILE_M - 1) / TILE_M;
  const int across = (n + TILE_N - 1) / TILE_N;
  const int first = index / (BAND * across) * BAND;
  const int height = metal::min(BAND, down - first);
  const int within = index - first * across;
  Tile tile;
  tile.row = (first + within % height) * TILE_M;
  tile.column = within / height * TILE_N;
  tile.rows = metal::min(TILE_M, m - tile.row);
  tile.columns = metal::min(TILE_N, n - tile.column);
  return tile;
}

}  // namespace qsabench
