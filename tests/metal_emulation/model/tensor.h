// <metal_tensor>: two-dimensional views of memory, with the contiguous axis first.

#pragma once

#include "metal.h"

namespace metal {

constexpr size_t dynamic_extent = ~size_t(0);

template <typename T, size_t N>
struct array {
  T values[N];
  T operator[](size_t i) const { return values[i]; }
};

template <typename Index, size_t FIRST, size_t SECOND>
struct extents {
  static constexpr size_t fixed[2] = {FIRST, SECOND};
  Index sizes[2];
  extents(Index first, Index second) : sizes{first, second} {}
};

template <typename Index, size_t RANK>
  requires(RANK == 2)
using dextents = extents<Index, dynamic_extent, dynamic_extent>;

struct tensor_inline {};

template <int COUNT>
struct execution_simdgroups {
  static constexpr int threads = emulation::LANES * COUNT;
};

template <typename T, typename Extents, typename Kind>
struct tensor {
  static_assert(!std::is_const_v<T>, "matmul2d refuses tensors of const elements");
  using value_type = T;
  using extents_type = Extents;

  tensor(T* data, Extents size) : tensor(data, size, {1, size.sizes[0]}) {}
  tensor(T* data, Extents size, array<int32_t, 2> strides) : data(data), size(size), strides(strides) {
    if (strides[0] != 1 || strides[1] < size.sizes[0]) {
      emulation::fail("a tensor's rows overlap, or are not contiguous");
    }
  }

  // A dynamic size reaches to the parent's edge. A fixed one is never tested against it on the GPU.
  template <size_t FIRST = dynamic_extent, size_t SECOND = dynamic_extent>
  tensor<T, extents<int32_t, FIRST, SECOND>, Kind> slice(int32_t first, int32_t second) const {
    const int32_t left[2] = {size.sizes[0] - first, size.sizes[1] - second};
    const extents<int32_t, FIRST, SECOND> part(FIRST == dynamic_extent ? left[0] : int32_t(FIRST),
                                               SECOND == dynamic_extent ? left[1] : int32_t(SECOND));
    if (first < 0 || second < 0 || part.sizes[0] > left[0] || part.sizes[1] > left[1]) {
      emulation::fail("a slice reaches outside its tensor");
    }
    return {data + first + ptrdiff_t(second) * strides[1], part, strides};
  }

  T* data;
  Extents size;
  array<int32_t, 2> strides;
};

}  // namespace metal
