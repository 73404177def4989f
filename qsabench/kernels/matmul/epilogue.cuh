// What follows the product X * transposed W, in the kernels of the linear layers.
//
// With BIAS, the product includes a number for each row of W. Two epilogues may follow. With SWIGLU, one half
// of W gives gates and the other values, and Y = silu(gate) * value is half as wide. With RESIDUAL,
// Y = residual + gate * product. The gate is one row, or with INDEXED a table from which each row of Y picks
// its own.

constexpr int HALVES = SWIGLU ? 2 : 1;

// Y is m by n, in rows of `width`. The residual has the same layout.
struct Output {
  u16* y;
  const u16 *gate, *residual;
  int m, n, width;

  INLINE u64 at(int row, int column) const { return static_cast<u64>(row) * width + column; }
};

// The scales are those of int8 operands. `picks` has a row of the gates for each row of Y.
struct Factors {
  const float *x_scales, *w_scales;
  const u16* bias;
  const int* picks;
  int gates;

  // A negative pick counts from the end, as in mx.take. One out of range must not read past the table.
  INLINE u32 pick(u64 row) const {
    const int given = picks[row];
    return min(max(given < 0 ? given + gates : given, 0), gates - 1);
  }
};

// The first row of W's gates (half 0) or values (half 1).
INLINE int start_of(int half, int n) { return (VALUE_FIRST ? 1 - half : half) * n; }

// Writes one element of Y. `sum` gives its bare product with each half of W.
template <typename SumOfHalf>
INLINE void store_finished(const Output& out, const Factors& factors, u64 row, u64 column, SumOfHalf sum) {
  const u64 at = out.at(row, column);
  const auto product = [&](int half) {
    return BIAS ? sum(half) + widen(factors.bias[start_of(half, out.n) + column]) : sum(half);
  };
  u32 rounded = round_pair(SWIGLU ? silu(product(0)) * product(1) : product(0), 0.0f);
  if constexpr (RESIDUAL) {
    const u16 gate = out.gate[out.at(INDEXED ? factors.pick(row) : 0, column)];
    rounded = multiply_add_pairs(gate, rounded, out.residual[at]);
  }
  out.y[at] = rounded;
}

INLINE bool unaligned(const void* array) { return reinterpret_cast<u64>(array) % 16; }

// The arrays that a variant of a kernel does not take. A parameter of the same name hides each.
constexpr decltype(nullptr) x_scales{}, w_scales{}, gate{}, residual{}, bias{}, picks{};
