// Metal's library as declarations in C++ for OpenCL, whose address spaces are as strict as Metal's.
// Nothing here runs, and only the types of pointers need to be right.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define device __global
#define constant __constant
#define threadgroup __local
#define thread __private
#define METAL_FUNC inline
#define INFINITY __builtin_inff()

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using size_t = ulong;
using int8_t = signed char;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using int32_t = int;
using int64_t = long;
using bfloat = half;
using bfloat16_t = half;
using float16_t = half;

namespace metal {

template <typename T>
struct without_space { using type = T; };
template <typename T>
struct without_space<thread T> { using type = T; };
template <typename T>
using remove_addrspace_t = typename without_space<T>::type;

template <typename T, int N>
struct vec {
  T x, y, z, w;
  vec() = default;
  template <typename... U>
  vec(T, U...);
  thread T& operator[](int) const;
};
using uint3 = vec<uint, 3>;
using ulong2 = vec<ulong, 2>;
using float4 = vec<float, 4>;

template <typename To, typename From>
To as_type(From);

#define BY_VALUE(name)                 \
  template <typename T, typename... U> \
  T name(T, U...);
#define MATHS \
  BY_VALUE(abs) BY_VALUE(cos) BY_VALUE(sin) BY_VALUE(exp) BY_VALUE(exp2) BY_VALUE(fma) BY_VALUE(rint) BY_VALUE(rsqrt)
MATHS
namespace precise { MATHS }
namespace fast { MATHS }
BY_VALUE(min) BY_VALUE(max) BY_VALUE(clamp)
BY_VALUE(simd_shuffle) BY_VALUE(simd_shuffle_xor) BY_VALUE(simd_prefix_exclusive_sum)
BY_VALUE(simd_sum) BY_VALUE(simd_max)

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

enum memory_order { memory_order_relaxed };
template <typename T>
struct atomic { T value; };
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

template <typename T, int COLUMNS, int ROWS = COLUMNS>
struct simdgroup_matrix {
  thread T* thread_elements();
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;
template <typename T, int COLUMNS, int ROWS = COLUMNS>
simdgroup_matrix<T, COLUMNS, ROWS> make_filled_simdgroup_matrix(T);
template <typename... Matrices>
void simdgroup_multiply_accumulate(thread Matrices&...);

// These take device and threadgroup memory, and no other.
#define IN_SPACE(space)                                                                        \
  template <typename T>                                                                        \
  T atomic_load_explicit(const space atomic<T>*, memory_order);                                \
  template <typename T, typename U>                                                            \
  void atomic_store_explicit(space atomic<T>*, U, memory_order);                               \
  template <typename T, typename U>                                                            \
  T atomic_fetch_add_explicit(space atomic<T>*, U, memory_order);                              \
  template <typename T, typename... Layout>                                                    \
  void simdgroup_load(thread simdgroup_matrix<T, 8, 8>&, const space T*, Layout...);           \
  template <typename T, typename... Layout>                                                    \
  void simdgroup_store(simdgroup_matrix<T, 8, 8>, space T*, Layout...);
IN_SPACE(device)
IN_SPACE(threadgroup)

enum : size_t { dynamic_extent = ~size_t(0) };
template <typename T, size_t N>
struct array { T values[N]; };
template <typename Index, size_t RANK>
struct dextents { dextents(Index, Index); };
struct tensor_inline;
template <int COUNT>
struct execution_simdgroups;

// T carries the address space.
template <typename T, typename Extents, typename Kind>
struct tensor {
  tensor(T*, Extents, array<int32_t, 2> = {});
  template <size_t... SIZES>
  tensor slice(int32_t, int32_t) const;
};

}  // namespace metal

namespace mpp::tensor_ops {

// A class cannot be a template's argument before C++20, so the descriptor converts to an int.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  constexpr matmul2d_descriptor(int, int, int, bool, bool, bool, mode) {}
  constexpr operator int() const { return 0; }
};

struct cooperative_tensor {
  ushort get_capacity() const;
  bool is_valid_element(ushort) const;
  thread float& operator[](ushort);
  metal::vec<int, 2> get_multidimensional_index(ushort) const;
};

template <int DESCRIPTOR, typename Scope>
struct matmul2d {
  template <typename Left, typename Right, typename Element>
  cooperative_tensor get_destination_cooperative_tensor() const;
  template <typename Left, typename Right>
  void run(thread Left&, thread Right&, thread cooperative_tensor&) const;
};

}  // namespace mpp::tensor_ops

using namespace metal;
