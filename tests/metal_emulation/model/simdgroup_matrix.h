// <metal_simdgroup_matrix>. A lane loads a whole matrix, but computes and stores only two elements of it.

#pragma once

#include "metal.h"

namespace emulation {

// The first of a lane's two cells. This is the layout that MLX's own kernels assume of Apple GPUs.
constexpr unsigned FIRST_CELL[LANES] = {0,  2,  8,  10, 16, 18, 24, 26, 4,  6,  12, 14, 20, 22, 28, 30,
                                        32, 34, 40, 42, 48, 50, 56, 58, 36, 38, 44, 46, 52, 54, 60, 62};

}  // namespace emulation

namespace metal {

template <typename T, int COLUMNS, int ROWS = COLUMNS>
struct simdgroup_matrix {
  static_assert(COLUMNS == 8 && ROWS == 8, "simdgroup matrices are 8 x 8");

  // A matrix that was never set holds NaN.
  simdgroup_matrix() { __builtin_memset(static_cast<void*>(cells), 0xff, sizeof(cells)); }

  T* thread_elements() {
    whole = false;
    return cells + emulation::FIRST_CELL[emulation::lane()];
  }

  // After a product, the other lanes' elements have to be fetched before it can be a factor.
  void complete(int line) {
    if (whole) return;
    uint64_t pair = 0;
    __builtin_memcpy(&pair, thread_elements(), 2 * sizeof(T));
    const emulation::Gathered all = emulation::gather(pair, line);
    for (int lane = 0; lane < emulation::LANES; ++lane) {
      if (!all.present[lane]) emulation::fail("a lane returned before a matrix operation");
      void* to = cells + emulation::FIRST_CELL[lane];
      __builtin_memcpy(to, all.bits + lane, 2 * sizeof(T));
    }
    whole = true;
  }

  T cells[64];
  bool whole = true;
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <typename T, int COLUMNS, int ROWS = COLUMNS>
simdgroup_matrix<T, COLUMNS, ROWS> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, COLUMNS, ROWS> matrix;
  for (T& cell : matrix.cells) cell = value;
  return matrix;
}

template <typename T>
void simdgroup_load(simdgroup_matrix<T, 8, 8>& matrix, const T* from, ulong pitch = 8, ulong2 origin = 0,
                    bool transpose = false) {
  from += origin.y * pitch + origin.x;
  emulation::note_uniform(emulation::Scope::simdgroup, reinterpret_cast<uintptr_t>(from) + pitch);
  for (int row = 0; row < 8; ++row) {
    if (transpose) {
      for (int i = 0; i < 8; ++i) matrix.cells[8 * i + row] = from[row * pitch + i];
    } else {
      __builtin_memcpy(static_cast<void*>(matrix.cells + 8 * row), from + row * pitch, 8 * sizeof(T));
    }
  }
  matrix.whole = true;
}

template <typename T>
void simdgroup_store(const simdgroup_matrix<T, 8, 8>& matrix, T* to, ulong pitch = 8, ulong2 origin = 0,
                     bool transpose = false) {
  to += origin.y * pitch + origin.x;
  emulation::note_uniform(emulation::Scope::simdgroup, reinterpret_cast<uintptr_t>(to) + pitch);
  const unsigned first = emulation::FIRST_CELL[emulation::lane()];
  for (unsigned cell = first; cell < first + 2; ++cell) {
    to[transpose ? cell % 8 * pitch + cell / 8 : cell / 8 * pitch + cell % 8] = matrix.cells[cell];
  }
}

template <typename R, typename T>
void simdgroup_multiply_accumulate(simdgroup_matrix<R, 8, 8>& d, simdgroup_matrix<T, 8, 8>& a,
                                   simdgroup_matrix<T, 8, 8>& b, const simdgroup_matrix<R, 8, 8>& c,
                                   int line = __builtin_LINE()) {
  emulation::note_uniform(emulation::Scope::simdgroup, line);
  a.complete(line);
  b.complete(line);
  const unsigned cell = emulation::FIRST_CELL[emulation::lane()];
  const T* row = a.cells + cell / 8 * 8;
  const float first = c.cells[cell] + emulation::dot(row, 1, b.cells + cell % 8, 8, 8);
  const float second = c.cells[cell + 1] + emulation::dot(row, 1, b.cells + cell % 8 + 1, 8, 8);
  d.cells[cell] = R(first);
  d.cells[cell + 1] = R(second);
  d.whole = false;
}

}  // namespace metal
