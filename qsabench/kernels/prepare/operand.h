// What primitive.cpp hands to prepare.cpp.
#pragma once

#include <stdint.h>

// `in` is [tokens, heads, width] with strides in elements, and `out` a contiguous [heads, tokens, width].
// Without a norm `weight` is null, and without RoPE so are the tables.
struct Operand {
  const void* in;
  void* out;
  const void* weight;
  const float* cos;
  const float* sin;
  int64_t tokens, heads;
  int64_t token_stride, head_stride, channel_stride;
  float eps;
};
