// What NVRTC gives a kernel, for the host compiler. With this in front, the kernels' source takes its CUDA branch.
#define __CUDACC__
#define __device__
#define __global__ __attribute__((noinline))
#define __forceinline__ inline __attribute__((always_inline))
#define UNCHECKED __attribute__((no_sanitize("thread", "undefined"), noinline))

struct Dimension {
  unsigned x;
};

extern "C" {
Dimension block_index();
Dimension thread_index();
Dimension block_size();
Dimension grid_size_for_next_item();
void check_atomic(void* address, unsigned long size);
const unsigned long* meet_other_lanes(unsigned long value, bool orders_memory);
extern const char __ehdr_start[], _end[];
}

#define blockIdx block_index()
#define threadIdx thread_index()
#define blockDim block_size()
// A kernel reads the grid's size only to step to its next item, which is how the checker tells one item from another.
#define gridDim grid_size_for_next_item()

#define fabs __builtin_fabs
#define sqrt __builtin_sqrt
#define ceil __builtin_ceil
#define trunc __builtin_trunc
#define floor __builtin_floor
#define __ffsll __builtin_ffsll
#define __clz __builtin_clz
#define __popcll __builtin_popcountll
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
// The kernels' one line of PTX widens a float32.
#define asm(...) wide = __builtin_bit_cast(float, bits)

#define __ballot_sync(mask, vote) ballot_of(meet_other_lanes(vote, false))
#define __shfl_sync(mask, value, source) value_of_lane<decltype(value)>(meet_other_lanes(as_word(value), false), source)
#define __syncwarp() meet_other_lanes(0, true)

UNCHECKED static unsigned ballot_of(const unsigned long* votes) {
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

template <typename T>
UNCHECKED unsigned long as_word(T value) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  unsigned long word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  return word;
}

template <typename T>
UNCHECKED T value_of_lane(const unsigned long* words, unsigned lane) {
  T value;
  __builtin_memcpy(&value, &words[lane % 32], sizeof(T));
  return value;
}

#define DEFINE_ATOMIC(name, result)       \
  template <typename T>                   \
  UNCHECKED T name(T* address, T value) { \
    check_atomic(address, sizeof(T));     \
    const T old = *address;               \
    *address = result;                    \
    return old;                           \
  }
DEFINE_ATOMIC(atomicAdd, old + value)
DEFINE_ATOMIC(atomicExch, value)
DEFINE_ATOMIC(atomicOr, old | value)
DEFINE_ATOMIC(atomicMin, value < old ? value : old)
DEFINE_ATOMIC(atomicMax, value > old ? value : old)

template <typename T>
UNCHECKED T atomicCAS(T* address, T expected, T value) {
  check_atomic(address, sizeof(T));
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <typename T>
UNCHECKED T take_argument(const char*& packed) {
  T value;
  __builtin_memcpy(&value, packed, sizeof(T));
  packed += sizeof(T);
  return value;
}

template <typename... Parameters>
UNCHECKED void call_kernel(void (*kernel)(Parameters...), const char* packed) {
  struct Call {
    UNCHECKED Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  Call{kernel, take_argument<Parameters>(packed)...};  // The elements of a braced list are evaluated in order.
}

template <typename... Parameters>
UNCHECKED int list_sizes(void (*)(Parameters...), long* sizes) {
  int count = 0;
  ((sizes[count++] = sizeof(Parameters)), ...);
  return count;
}

// The library's own image holds the kernels' constants, which they may read.
extern "C" UNCHECKED void find_image(const char** ends) {
  ends[0] = __ehdr_start;
  ends[1] = _end;
}

#define EXPORT_KERNEL(name, in_groups)                                                      \
  extern "C" UNCHECKED void call_##name(const char* packed) { call_kernel(name, packed); }  \
  extern "C" UNCHECKED int sizes_of_##name(long* sizes) { return list_sizes(name, sizes); } \
  extern "C" UNCHECKED int lanes_of_##name() { return in_groups ? 32 : 1; }
