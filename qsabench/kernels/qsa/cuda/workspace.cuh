// The scores and maxima that scores.cu leaves for top.cu.

// Parameters that only a chunk of rows has.
#if CHUNKED
#define IF_CHUNKED(...) __VA_ARGS__,
#else
#define IF_CHUNKED(...)
#endif

// One row of a matrix in which INTERLEAVED rows take turns, PIECE columns at a time. With eight, each store
// of a warp's scores is contiguous. With one, the matrix is row-major.
template <typename Element, int PIECE>
struct Row {
  Element* start;

  INLINE Row(Element* matrix, u32 row, u32 pitch)
      : start(matrix + u64{row / INTERLEAVED * INTERLEAVED} * pitch + row % INTERLEAVED * PIECE) {}

  // The rest of the column's piece follows it in memory.
  INLINE Element* at(u32 column) const {
    return start + column / PIECE * PIECE * INTERLEAVED + column % PIECE;
  }
};

// top.cu reads all of a row's maxima, so a piece of them is a whole cache line.
constexpr int SCORES_PIECE = 16, MAXIMA_PIECE = 32;
