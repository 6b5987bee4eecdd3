// Runs a kernel's threads one after another, and judges each of their loads and stores.
//
// The kernels are compiled with GCC's thread and undefined-behaviour sanitizers, which put a call before every access.
// The functions below take those calls in place of the sanitizers' own runtime.
#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

// Each byte of device memory has a 64-bit state. Above these flags is the number of the last item to touch the byte.
enum State : uint64_t {
  ALLOCATED = 1,
  INITIALISED = 2,
  SHARED = 4,  // Several items of the launch have touched it. The next four flags say how any of them did.
  READ = 8,
  WRITE = 16,
  ATOMIC_READ = 32,
  ATOMIC_WRITE = 64,
};
const int ITEM_SHIFT = 7;

struct Launch {
  void (*kernel)(const char*);
  const char* arguments;
  uint64_t blocks;
  uint64_t block_threads;
  uint64_t seed;
  uintptr_t memory;
  uint64_t memory_bytes;
  uint64_t* shadow;
  uintptr_t image_begin;
  uintptr_t image_end;
};

static Launch launch;
static uint64_t thread;
static uint64_t item;        // Items are numbered through all launches, so a launch never has to clear the shadow.
static uint64_t first_item;  // This is the number of the launch's first item.
static uintptr_t stack_top;
static const char* fault;
static std::jmp_buf abandon;

[[noreturn]] static void fail(const char* what) {
  fault = what;
  std::longjmp(abandon, 1);
}

// Returns the accesses by other items that would race with this one.
constexpr uint64_t conflicts_of(State access) {
  if (access == READ) return WRITE | ATOMIC_WRITE;
  if (access == ATOMIC_READ) return WRITE;
  if (access == ATOMIC_WRITE) return READ | WRITE;
  return READ | WRITE | ATOMIC_READ | ATOMIC_WRITE;
}

template <State access>
static inline uint64_t state_after(uint64_t state) {
  if (!(state & ALLOCATED)) fail(access == WRITE ? "a write out of bounds" : "a read out of bounds");
  if (access != WRITE && !(state & INITIALISED)) fail("a read of uninitialised memory");
  const uint64_t last_item = state >> ITEM_SHIFT;
  uint64_t flags = ALLOCATED | INITIALISED;
  if (last_item >= first_item) {
    flags |= state & ((1 << ITEM_SHIFT) - 1);
    if (last_item != item) flags |= SHARED;
    if (flags & SHARED && flags & conflicts_of(access)) fail("a race between two items");
  }
  return item << ITEM_SHIFT | flags | access;
}

template <State access>
static inline void check(const void* pointer, uint64_t size) {
  const uintptr_t address = (uintptr_t)pointer;
  if (address - launch.memory >= launch.memory_bytes) {
    const bool on_stack = address < stack_top && address >= (uintptr_t)__builtin_frame_address(0);
    const bool is_constant = access == READ && address >= launch.image_begin && address < launch.image_end;
    if (!on_stack && !is_constant) fail("an access outside this device's memory");
    return;
  }
  uint64_t* const states = launch.shadow + (address - launch.memory);
  uint64_t before = states[0];
  uint64_t after = state_after<access>(before);
  for (uint64_t byte = 0; byte < size; ++byte) {
    if (states[byte] != before) after = state_after<access>(before = states[byte]);
    states[byte] = after;
  }
}

#define DEFINE_HOOKS(size)                                                \
  void __tsan_read##size(void* address) { check<READ>(address, size); }   \
  void __tsan_write##size(void* address) { check<WRITE>(address, size); } \
  void __tsan_volatile_read##size(void* address) { check<ATOMIC_READ>(address, size); }

struct Dimension {
  unsigned x;
};

extern "C" {

DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)
void __tsan_read_range(void* address, unsigned long size) { check<READ>(address, size); }
void __tsan_write_range(void* address, unsigned long size) { check<WRITE>(address, size); }
void __tsan_init() {}
void check_atomic(void* address, unsigned long size) {
  if ((uintptr_t)address % size) fail("a misaligned access");
  check<ATOMIC_WRITE>(address, size);
}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }
void __ubsan_handle_out_of_bounds(void*, void*) { fail("an index out of the bounds of a fixed array"); }

Dimension block_index() { return {(unsigned)(thread / launch.block_threads)}; }
Dimension thread_index() { return {(unsigned)(thread % launch.block_threads)}; }
Dimension block_size() { return {(unsigned)launch.block_threads}; }
Dimension grid_size_for_next_item() {
  ++item;
  return {(unsigned)launch.blocks};
}

// Runs the threads in shuffled order. Returns null, or the first fault, at which the launch was abandoned.
const char* run_threads(const Launch* given) {
  launch = *given;
  first_item = item + 1;
  stack_top = (uintptr_t)__builtin_frame_address(0);
  std::vector<uint32_t> order(launch.blocks * launch.block_threads);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(launch.seed));
  if (setjmp(abandon)) return fault;
  for (const uint32_t next : order) {
    thread = next;
    ++item;
    launch.kernel(launch.arguments);
  }
  return nullptr;
}
}
