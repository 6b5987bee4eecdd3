// Runs a kernel's threads one after another, or a group's in lock step, and judges or counts their loads and stores.
//
// The kernels are compiled with GCC's thread and undefined-behaviour sanitizers, which put a call before every access.
// The functions below take those calls in place of the sanitizers' own runtime. A counting build also has a call
// at the start of each basic block, and a table of the blocks' lengths.
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <numeric>
#include <random>
#include <tuple>
#include <unordered_map>
#include <vector>

// Each byte of device memory has a 64-bit state. From the bottom it holds these flags, the last five again for the
// current phase alone, the last lane to touch the byte, and the phase in which it did. A phase is an item, or in a
// group the part of an item between two calls of `sync_lanes`.
enum State : uint64_t {
  ALLOCATED = 1,
  INITIALISED = 2,
  SHARED = 4,  // Several items of the launch have touched it. The next four flags say how any of them did.
  READ = 8,
  WRITE = 16,
  ATOMIC_READ = 32,
  ATOMIC_WRITE = 64,
};
const uint64_t ACCESS_FLAGS = SHARED | READ | WRITE | ATOMIC_READ | ATOMIC_WRITE;
const int PHASE_FLAGS_SHIFT = 5;
const int LANE_SHIFT = 12;
const int PHASE_SHIFT = 17;
const int LANES = 32;

struct Tally {
  uint64_t accesses;
  uint64_t most_accesses;
  uint64_t warp_instructions;
  uint64_t most_instructions;
  uint64_t sampled_warp_accesses;
  uint64_t sampled_sectors;
};

struct Launch {
  void (*kernel)(const char*);
  const char* arguments;
  uint64_t blocks;
  uint64_t block_threads;
  uint64_t in_groups;
  uint64_t seed;
  uintptr_t memory;
  uint64_t memory_bytes;
  uint64_t* shadow;
  uintptr_t image_begin;
  uintptr_t image_end;
  Tally* tally;  // If this is given, accesses are counted and not judged, and there is no shadow.
};

static Launch launch;
static uint64_t thread;
static uint64_t lane;          // Outside a group this stays 0.
static uint64_t phase;         // Phases are numbered through all launches, so a launch never has to clear the shadow.
static uint64_t launch_phase;  // The launch began with this phase.
static uint64_t item_phase;    // The item began with this one.
static uintptr_t stack_top;
static const char* fault;
static std::jmp_buf abandon;

[[noreturn]] static void fail(const char* what) {
  fault = what;
  _longjmp(abandon, 1);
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
  const uint64_t last_phase = state >> PHASE_SHIFT;
  uint64_t in_launch = last_phase >= launch_phase ? state & ACCESS_FLAGS : 0;
  if (in_launch && last_phase < item_phase) in_launch |= SHARED;
  if (in_launch & SHARED && in_launch & conflicts_of(access)) fail("a race between two items");
  uint64_t in_phase = last_phase == phase ? state >> PHASE_FLAGS_SHIFT & ACCESS_FLAGS : 0;
  if (in_phase && (state >> LANE_SHIFT) % LANES != lane) in_phase |= SHARED;
  if (in_phase & SHARED && in_phase & conflicts_of(access)) fail("a race between two lanes");
  const uint64_t flags = ALLOCATED | INITIALISED | in_launch | access | (in_phase | access) << PHASE_FLAGS_SHIFT;
  return phase << PHASE_SHIFT | lane << LANE_SHIFT | flags;
}

// An access is made by an instruction, which is known by its address.
struct Access {
  const void* instruction;
  uintptr_t address;
};
const uint64_t WIDEST_ACCESS = 16;
const uint64_t SECTOR_BYTES = 32;
const uint64_t MOST_SAMPLES = 1024;  // This many of a lane's accesses are kept between two collectives.

static uint64_t accesses_of_lane[LANES];
static uint64_t instructions_of_lane[LANES];
static std::unordered_map<const void*, uint64_t> block_lengths;  // by the address after the block's hook
static std::vector<Access> samples_of_lane[LANES];
static bool warp_is_sampled;

static inline void count(uintptr_t address, uint64_t size, const void* instruction) {
  accesses_of_lane[thread % LANES] += (size + WIDEST_ACCESS - 1) / WIDEST_ACCESS;
  std::vector<Access>& samples = samples_of_lane[thread % LANES];
  if (warp_is_sampled && samples.size() < MOST_SAMPLES) samples.push_back({instruction, address});
}

// The nth time that each lane runs an instruction is taken to be one access by the warp.
static void count_sectors() {
  std::vector<std::tuple<const void*, uint64_t, uintptr_t>> touched;
  for (std::vector<Access>& samples : samples_of_lane) {
    std::unordered_map<const void*, uint64_t> times;
    for (const Access& sample : samples)
      touched.emplace_back(sample.instruction, times[sample.instruction]++, sample.address / SECTOR_BYTES);
    samples.clear();
  }
  std::sort(touched.begin(), touched.end());
  decltype(touched)::value_type previous;
  for (const auto& next : touched) {
    launch.tally->sampled_sectors += next != previous;
    launch.tally->sampled_warp_accesses +=
        std::get<0>(next) != std::get<0>(previous) || std::get<1>(next) != std::get<1>(previous);
    previous = next;
  }
}

// It is always inlined, so that the return address is the hook's, and lies in the kernel.
template <State access>
__attribute__((always_inline)) static inline void check(const void* pointer, uint64_t size) {
  const uintptr_t address = (uintptr_t)pointer;
  if (address - launch.memory >= launch.memory_bytes) {
    const bool on_stack = address < stack_top && address >= (uintptr_t)__builtin_frame_address(0);
    const bool is_constant = access == READ && address >= launch.image_begin && address < launch.image_end;
    if (!on_stack && !is_constant) fail("an access outside this device's memory");
    return;
  }
  if (launch.tally) return count(address, size, __builtin_return_address(0));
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

// Each lane of a group has a stack of its own. It runs until it comes to a collective or to its end, and when all have
// done so, and have come to the same one, they go on.
struct Lane {
  std::jmp_buf resume;
  std::jmp_buf start;
  const void* stopped_at;  // This is the collective's place in the code, or null at the kernel's end.
  alignas(64) char stack[1 << 16];
};
enum Step { KEEP_PHASE, NEXT_PHASE, NEXT_ITEM };

static Lane lanes[LANES];
static std::jmp_buf scheduler;
static Step next_step;
static uint64_t offered[LANES];   // The lanes put their values for a collective here.
static uint64_t received[LANES];  // They read them here, while quicker lanes already offer the next.

static void stop_lane(const void* place, Step step) {
  lanes[lane].stopped_at = place;
  next_step = step;
  if (!_setjmp(lanes[lane].resume)) _longjmp(scheduler, 1);
}

static void run_lane() {
  if (_setjmp(lanes[lane].start)) launch.kernel(launch.arguments);
  lanes[lane].stopped_at = nullptr;
  _longjmp(scheduler, 1);
}

// Switching with ucontext makes a system call, so it is used only to get onto each stack for the first time.
static bool make_lanes() {
  for (lane = 0; lane < LANES; ++lane) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {lanes[lane].stack, 0, sizeof(Lane::stack)};
    makecontext(&context, run_lane, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

__attribute__((noinline)) static void give_turn(uint64_t first_thread, bool is_first_turn) {
  thread = first_thread + lane;
  stack_top = (uintptr_t)std::end(lanes[lane].stack);
  if (!_setjmp(scheduler)) _longjmp(is_first_turn ? lanes[lane].start : lanes[lane].resume, 1);
}

static void run_group(uint64_t first_thread) {
  [[maybe_unused]] static const bool made = make_lanes();
  for (bool is_first_turn = true; is_first_turn || lanes[0].stopped_at; is_first_turn = false) {
    for (uint64_t turn = 0; turn < LANES; ++turn) {
      lane = (turn ^ launch.seed) % LANES;
      give_turn(first_thread, is_first_turn);
    }
    for (const Lane& other : lanes)
      if (other.stopped_at != lanes[0].stopped_at) fail("lanes that disagree about a collective");
    if (warp_is_sampled) count_sectors();
    std::copy_n(offered, LANES, received);
    phase += next_step != KEEP_PHASE;
    if (next_step == NEXT_ITEM) item_phase = phase;
  }
}

// Runs the warps in order. About 64 are sampled, at an odd step, so that they take every position in a block.
static void count_warps() {
  const uint64_t threads = launch.blocks * launch.block_threads;
  const uint64_t step = std::max<uint64_t>(7, threads / LANES / 64) | 1;
  for (uint64_t first = 0; first < threads; first += LANES) {
    warp_is_sampled = first / LANES % step == 0;
    std::fill_n(accesses_of_lane, LANES, 0);
    std::fill_n(instructions_of_lane, LANES, 0);
    if (launch.in_groups)
      run_group(first);
    else
      for (thread = first; thread < std::min(first + LANES, threads); ++thread) launch.kernel(launch.arguments);
    if (warp_is_sampled) count_sectors();
    for (const uint64_t accesses : accesses_of_lane) {
      launch.tally->accesses += accesses;
      launch.tally->most_accesses = std::max(launch.tally->most_accesses, accesses);
    }
    const uint64_t slowest = *std::max_element(instructions_of_lane, instructions_of_lane + LANES);
    launch.tally->warp_instructions += slowest;
    launch.tally->most_instructions = std::max(launch.tally->most_instructions, slowest);
  }
}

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

struct BasicBlock {
  const void* after_hook;
  uint64_t instructions;
};
void add_basic_blocks(const BasicBlock* block) {
  for (; block->after_hook; ++block) block_lengths[block->after_hook] = block->instructions;
}
void __sanitizer_cov_trace_pc() { instructions_of_lane[thread % LANES] += block_lengths[__builtin_return_address(0)]; }

Dimension block_index() { return {(unsigned)(thread / launch.block_threads)}; }
Dimension thread_index() { return {(unsigned)(thread % launch.block_threads)}; }
Dimension block_size() { return {(unsigned)launch.block_threads}; }
Dimension grid_size_for_next_item() {
  if (launch.in_groups)
    stop_lane(&launch, NEXT_ITEM);
  else
    item_phase = ++phase;
  return {(unsigned)launch.blocks};
}

const uint64_t* meet_other_lanes(uint64_t value, bool orders_memory) {
  if (!launch.in_groups) fail("a collective outside a group kernel");
  offered[lane] = value;
  stop_lane(__builtin_return_address(0), orders_memory ? NEXT_PHASE : KEEP_PHASE);
  return received;
}

// Runs the threads in shuffled order. Returns null, or the first fault, at which the launch was abandoned.
const char* run_threads(const Launch* given) {
  launch = *given;
  launch_phase = phase + 1;
  lane = 0;
  stack_top = (uintptr_t)__builtin_frame_address(0);
  warp_is_sampled = false;
  if (launch.tally) {
    if (_setjmp(abandon)) return fault;
    count_warps();
    return nullptr;
  }
  std::vector<uint32_t> order(launch.blocks * launch.block_threads / (launch.in_groups ? LANES : 1));
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(launch.seed));
  if (_setjmp(abandon)) return fault;
  for (const uint32_t next : order) {
    thread = next;
    item_phase = ++phase;
    if (launch.in_groups)
      run_group(next * LANES);
    else
      launch.kernel(launch.arguments);
  }
  return nullptr;
}
}
