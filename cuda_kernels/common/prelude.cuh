// Hides the differences between the two builds: NVRTC for the GPU, the host compiler for the CPU.
//
// A kernel is a loop over independent work items:
//
//     KERNEL(double_all, const f64* input, f64* output) {
//       FOR_EACH(row) output[row] = 2 * input[row];
//     }
//
// In a GROUP_KERNEL, which loops with FOR_EACH_GROUP, each item is worked on by a group of LANES threads: a warp of 32
// on the GPU, and one thread on the CPU. All lanes of a group must make the same calls of the functions in groups.cuh.
//
// Variables declared before the loop belong to one thread, which may be given any of the items, in ascending order.
// Python reads the KERNEL lines, and the structs and enums that they use, to check each launch. So that both builds lay
// arguments out alike, every parameter and struct field is a pointer, an i64, an f64 or a struct of those. Python lets
// a pointer be null only if it is marked OPTIONAL.
#pragma once

#define OPTIONAL

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef double f64;

#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define KERNEL(name, ...) extern "C" __global__ void name(const i64 items, __VA_ARGS__)
#define ITEMS_END items
#define FOR_EACH(item)                                                                          \
  _Pragma("unroll 1") for (i64 item = (i64)blockIdx.x * blockDim.x + threadIdx.x; item < items; \
                           item += (i64)gridDim.x * blockDim.x)

#define FOR_EACH_GROUP(item)                                                          \
  for (i64 item = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / LANES; item < items; \
       item += (i64)gridDim.x * (blockDim.x / LANES))

const int LANES = 32;
DEVICE int lane() { return threadIdx.x % LANES; }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <typename T>
DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0u, value, source_lane);
}
DEVICE void sync_lanes() { __syncwarp(); }

template <typename T>
DEVICE T load(const char* address) {
  return *(const T*)address;
}
template <typename T>
DEVICE T atomic_load(const T* address) {
  return *(const volatile T*)address;
}
template <typename T>
DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}
template <typename T>
DEVICE T atomic_or(T* address, T value) {
  return atomicOr(address, value);
}
template <typename T>
DEVICE T atomic_swap_if(T* address, T expected, T value) {
  return atomicCAS(address, expected, value);
}
template <typename T>
DEVICE T atomic_exchange(T* address, T value) {
  return atomicExch(address, value);
}
DEVICE u64 atomic_min(u64* address, u64 value) { return atomicMin(address, value); }
DEVICE u64 atomic_max(u64* address, u64 value) { return atomicMax(address, value); }

DEVICE void prefetch(const void*) {}  // A GPU hides the wait for memory behind other threads.

DEVICE int lowest_bit(u64 word) { return __ffsll((i64)word) - 1; }
DEVICE int leading_zeros(u32 word) { return __clz(word); }
DEVICE int count_bits(u64 word) { return __popcll(word); }
DEVICE u64 bits_of(f64 value) { return (u64)__double_as_longlong(value); }
DEVICE f64 from_bits(u64 bits) { return __longlong_as_double((i64)bits); }

// CuPy compiles with -ftz=true, under which a plain cast would turn denormal float32 scores into zero.
DEVICE f64 widen_float32(u32 bits) {
  f64 wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(__uint_as_float(bits)));
  return wide;
}

#else
#include "host/prelude.hpp"
#endif

#define GROUP_KERNEL KERNEL

// Where neighbouring values take the same steps, one thread takes this many. The CPU then works on vectors.
enum Vector { CPU_VECTOR = 8, GPU_VECTOR = 1 };
const int VECTOR = LANES == 1 ? CPU_VECTOR : GPU_VECTOR;

const i32 LARGEST_I32 = 0x7fffffff;
const f64 EPSILON = 2.220446049250313e-16;  // 2^-52, NumPy's spacing(1)

template <typename T>
DEVICE T minimum(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
DEVICE T maximum(T a, T b) {
  return a > b ? a : b;
}

// The bits below the lowest that is set.
DEVICE u64 below_lowest(u64 bits) { return ~bits & (bits - 1); }

DEVICE f64 not_a_number() { return from_bits(0x7ff8ull << 48); }
DEVICE f64 infinity() { return from_bits(0x7ffull << 52); }
DEVICE bool is_finite(f64 value) { return (bits_of(value) >> 52 & 0x7ff) != 0x7ff; }

// Returns the first index in [begin, end) at which `before` is false. It must be true up to some index and false from
// there.
template <typename Before>
DEVICE i64 partition_point(i64 begin, i64 end, Before before) {
  for (i64 length = end - begin; length > 0;) {
    const i64 half = length >> 1;
    begin += before(begin + half) * (length - half);
    length = half;
  }
  return begin;
}

// The same in fewer steps, where the answer is close to `begin`.
template <typename Before>
DEVICE i64 partition_point_near(i64 begin, i64 end, Before before) {
  i64 reach = 16;
  for (; begin + reach < end && before(begin + reach); reach *= 2) begin += reach;
  return partition_point(begin, minimum(begin + reach, end), before);
}
