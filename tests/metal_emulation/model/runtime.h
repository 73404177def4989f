// What the model of Metal asks of the program that runs a kernel.

#pragma once

#include <stddef.h>
#include <stdint.h>

#include "types.h"

namespace emulation {

constexpr int LANES = 32;

// The attributes that MLX can add to a kernel's signature.
struct Position {
  metal::uint3 thread_position_in_grid, thread_position_in_threadgroup, threadgroup_position_in_grid;
  metal::uint3 threads_per_grid, threads_per_threadgroup, threadgroups_per_grid;
  uint32_t thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
  uint32_t simdgroups_per_threadgroup, threads_per_simdgroup, thread_execution_width;
};

using Entry = void (*)(void** buffers, const Position&);
// The generated file defines this.
extern const Entry ENTRIES[];

enum class Scope { simdgroup, group };

[[noreturn]] void fail(const char* why);
const Position& position();
int group_size();

// Waits for the scope's other threads, which must come to the same line.
void meet(Scope scope, int line);

// What every lane of the simdgroup gave, by lane. Lanes that have returned are absent.
struct Gathered {
  uint64_t bits[LANES];
  bool present[LANES];
};
Gathered gather(uint64_t bits, int line);

// Records an argument that the whole scope must agree on. They are compared when the threadgroup ends.
void note_uniform(Scope scope, uint64_t value);

// The threadgroup variable declared at `line`. Every threadgroup finds it full of NaN.
void* group_memory(int line, size_t bytes, size_t alignment);

// The product of two runs of `count` values, whose first and last the sanitizer checks.
template <typename T>
float dot(const T* a, ptrdiff_t a_stride, const T* b, ptrdiff_t b_stride, int count);

}  // namespace emulation
