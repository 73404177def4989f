// Runs one kernel over its grid: PROGRAM ENTRY GRID[3] THREADGROUP[3] FILE...
// Each file is a buffer, and is written back at the end.
//
// A Metal thread that waits for others keeps a real thread, but only one runs at a time, and each as far as
// it can: first to last in one threadgroup, last to first in the next. So results repeat, and a missing
// barrier shows every time instead of now and then.

#include "runtime.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

namespace emulation {
namespace {

constexpr size_t GROUP_BYTES = 32 * 1024;
constexpr uint32_t MOST_THREADS = 1024;

struct Worker {
  std::condition_variable turn;
};

enum class State { ready, waiting, returned };

struct Thread {
  Position position;
  State state = State::ready;
  Worker* worker = nullptr;
  Scope scope = Scope::group;
  int line = 0;
  uint64_t offered = 0;
  uint64_t uniform[2] = {};
};

struct Block {
  int line;
  void* data;
  size_t bytes;
};

Entry entry;
metal::uint3 grid, shape, groups;
char** files;
std::vector<void*> buffers;
std::vector<size_t> buffer_bytes;

uint32_t groups_begun = 0;
std::vector<Thread> threads;
std::vector<Block> blocks;
Gathered gathered[MOST_THREADS / LANES];
Thread* current = nullptr;

std::mutex baton;
Worker* running = nullptr;
std::vector<Worker*> idle;

void* allocate(size_t bytes, size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, std::max(alignment, sizeof(void*)), bytes)) fail("out of memory");
  return data;
}

void read_buffer(const char* path) {
  std::FILE* file = std::fopen(path, "rb");
  if (!file) fail("cannot open a buffer's file");
  std::fseek(file, 0, SEEK_END);
  buffer_bytes.push_back(std::ftell(file));
  buffers.push_back(allocate(buffer_bytes.back(), 256));
  std::rewind(file);
  if (std::fread(buffers.back(), 1, buffer_bytes.back(), file) != buffer_bytes.back()) fail("short read");
  std::fclose(file);
}

[[noreturn]] void finish() {
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::FILE* file = std::fopen(files[i], "r+b");
    if (!file || std::fwrite(buffers[i], 1, buffer_bytes[i], file) != buffer_bytes[i]) fail("short write");
    std::fclose(file);
  }
  // Idle workers are still waiting, so nothing may be destroyed.
  std::_Exit(0);
}

metal::uint3 unravel(uint32_t index, metal::uint3 size) {
  return {index % size.x, index / size.x % size.y, index / (size.x * size.y)};
}

void begin_group() {
  Position at;
  at.threadgroup_position_in_grid = unravel(groups_begun++, groups);
  at.threads_per_grid = grid;
  at.threadgroups_per_grid = groups;
  at.threads_per_simdgroup = at.thread_execution_width = LANES;
  metal::uint3 origin;
  for (int axis = 0; axis < 3; ++axis) {
    origin[axis] = at.threadgroup_position_in_grid[axis] * shape[axis];
    at.threads_per_threadgroup[axis] = std::min(shape[axis], grid[axis] - origin[axis]);
  }
  const metal::uint3 size = at.threads_per_threadgroup;
  const uint32_t count = size.x * size.y * size.z;
  at.simdgroups_per_threadgroup = (count + LANES - 1) / LANES;
  threads.assign(count, Thread{});
  for (uint32_t index = 0; index < count; ++index) {
    at.thread_index_in_threadgroup = index;
    at.thread_index_in_simdgroup = index % LANES;
    at.simdgroup_index_in_threadgroup = index / LANES;
    at.thread_position_in_threadgroup = unravel(index, size);
    for (int axis = 0; axis < 3; ++axis) {
      at.thread_position_in_grid[axis] = origin[axis] + at.thread_position_in_threadgroup[axis];
    }
    threads[index].position = at;
  }
  for (Block& block : blocks) std::memset(block.data, 0xff, block.bytes);
}

void check_uniform() {
  for (size_t i = 0; i < threads.size(); ++i) {
    const auto agrees = [i](Scope scope, size_t with) {
      return threads[i].uniform[int(scope)] == threads[with].uniform[int(scope)];
    };
    if (!agrees(Scope::simdgroup, i / LANES * LANES) || !agrees(Scope::group, 0)) {
      fail("threads diverged at a matrix operation that they must make together");
    }
  }
}

// Frees the threads of [first, last) if they have all met. Only a simdgroup may go on without some.
void release(size_t first, size_t last, Scope scope) {
  const Thread* waiter = nullptr;
  for (size_t i = first; i < last; ++i) {
    const Thread& thread = threads[i];
    if (thread.state == State::returned && scope == Scope::simdgroup) continue;
    if (thread.state != State::waiting || thread.scope != scope) return;
    if (waiter && waiter->line != thread.line) return;
    waiter = &thread;
  }
  if (!waiter) return;
  if (scope == Scope::simdgroup) gathered[first / LANES] = {};
  for (size_t i = first; i < last; ++i) {
    if (threads[i].state == State::returned) continue;
    threads[i].state = State::ready;
    if (scope == Scope::group) continue;
    gathered[first / LANES].bits[i - first] = threads[i].offered;
    gathered[first / LANES].present[i - first] = true;
  }
}

Thread* first_ready() {
  const size_t count = threads.size();
  for (size_t i = 0; i < count; ++i) {
    Thread& thread = threads[groups_begun % 2 ? i : count - 1 - i];
    if (thread.state == State::ready) return &thread;
  }
  return nullptr;
}

// Chooses who runs after the current thread has waited or returned.
void advance() {
  const size_t first = current->position.simdgroup_index_in_threadgroup * LANES;
  release(first, std::min(first + LANES, threads.size()), Scope::simdgroup);
  if ((current = first_ready())) return;
  release(0, threads.size(), Scope::group);
  if ((current = first_ready())) return;
  for (const Thread& thread : threads) {
    if (thread.state == State::waiting) fail("threads diverged at a barrier or simd operation");
  }
  check_uniform();
  if (groups_begun == groups.x * groups.y * groups.z) finish();
  begin_group();
  current = first_ready();
}

void await_turn(Worker* self) {
  std::unique_lock lock(baton);
  self->turn.wait(lock, [self] { return running == self; });
}

void hand_over(Worker* to) {
  {
    std::lock_guard lock(baton);
    running = to;
  }
  to->turn.notify_one();
}

// Starts Metal threads one after another, until it is the turn of one that has its own worker.
[[noreturn]] void work(Worker* self) {
  for (;;) {
    await_turn(self);
    while (!current->worker) {
      current->worker = self;
      entry(buffers.data(), current->position);
      current->state = State::returned;
      advance();
    }
    idle.push_back(self);
    hand_over(current->worker);
  }
}

Worker* spare_worker() {
  if (idle.empty()) {
    idle.push_back(new Worker);
    std::thread(work, idle.back()).detach();
  }
  Worker* worker = idle.back();
  idle.pop_back();
  return worker;
}

#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

template <typename T>
UNCHECKED __attribute__((always_inline)) inline float value_at(const T* at) {
  if constexpr (std::is_same_v<T, float>) {
    return *at;
  } else {
    return T::widen(at->bits);
  }
}

// Nearly all the time goes here, so the sanitizers stay out and the common case can use vectors.
template <typename T>
UNCHECKED __attribute__((noinline)) float unchecked_dot(const T* a, ptrdiff_t a_stride, const T* b,
                                                        ptrdiff_t b_stride, int count) {
  float parts[8] = {}, sum = 0.0f;
  for (; a_stride == 1 && b_stride == 1 && count >= 8; count -= 8, a += 8, b += 8) {
    for (int i = 0; i < 8; ++i) parts[i] += value_at(a + i) * value_at(b + i);
  }
  for (; count > 0; --count, a += a_stride, b += b_stride) sum += value_at(a) * value_at(b);
  for (float part : parts) sum += part;
  return sum;
}

template <typename T>
void touch(const T* at) {
  static_cast<void>(*reinterpret_cast<const volatile char*>(at));
}

}  // namespace

void fail(const char* why) {
  std::fprintf(stderr, "error: %s\n", why);
  std::_Exit(1);
}

const Position& position() { return current->position; }

int group_size() { return threads.size(); }

void meet(Scope scope, int line) {
  Worker* self = current->worker;
  current->state = State::waiting;
  current->scope = scope;
  current->line = line;
  advance();
  hand_over(current->worker ? current->worker : spare_worker());
  await_turn(self);
}

Gathered gather(uint64_t bits, int line) {
  current->offered = bits;
  meet(Scope::simdgroup, line);
  return gathered[current->position.simdgroup_index_in_threadgroup];
}

void note_uniform(Scope scope, uint64_t value) {
  uint64_t& digest = current->uniform[int(scope)];
  digest = (digest ^ value) * 0x100000001b3 + 1;
}

void* group_memory(int line, size_t bytes, size_t alignment) {
  size_t total = bytes;
  for (const Block& block : blocks) {
    if (block.line == line) return block.data;
    total += block.bytes;
  }
  if (total > GROUP_BYTES) fail("the kernel needs more than 32 KiB of threadgroup memory");
  blocks.push_back({line, allocate(bytes, alignment), bytes});
  return std::memset(blocks.back().data, 0xff, bytes);
}

template <typename T>
float dot(const T* a, ptrdiff_t a_stride, const T* b, ptrdiff_t b_stride, int count) {
  if (count < 1) fail("a product has no depth");
  touch(a), touch(a + (count - 1) * a_stride), touch(b), touch(b + (count - 1) * b_stride);
  return unchecked_dot(a, a_stride, b, b_stride, count);
}

template float dot(const float*, ptrdiff_t, const float*, ptrdiff_t, int);
template float dot(const Half*, ptrdiff_t, const Half*, ptrdiff_t, int);
template float dot(const BFloat*, ptrdiff_t, const BFloat*, ptrdiff_t, int);

}  // namespace emulation

int main(int count, char** arguments) {
  using namespace emulation;
  entry = ENTRIES[std::atoi(arguments[1])];
  uint64_t asked = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const int threads = std::atoi(arguments[2 + axis]), together = std::atoi(arguments[5 + axis]);
    if (threads < 1 || together < 1) fail("the grid or the threadgroup is empty");
    asked *= together;
    grid[axis] = threads;
    // MLX clamps the threadgroup to the grid.
    shape[axis] = std::min(together, threads);
    groups[axis] = (grid[axis] + shape[axis] - 1) / shape[axis];
  }
  if (asked > MOST_THREADS) fail("a threadgroup has more than 1024 threads");
  files = arguments + 8;
  for (int i = 8; i < count; ++i) read_buffer(arguments[i]);
  begin_group();
  current = first_ready();
  work(running = new Worker);
}
