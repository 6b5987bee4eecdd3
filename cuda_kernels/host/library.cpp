// The CPU build: every kernel, and the entry points that Python calls through ctypes.
#include "all_kernels.inc"
#include "sort.hpp"

typedef void (*Kernel)(ItemRange, const char*);

struct Launch {
  Kernel kernel;
  i64 items;
  i64 items_per_task;
  Threads threads;
};

EXPORT ThreadPool* new_thread_pool() { return new ThreadPool; }

// A `Launch` and then the kernel's arguments, in one buffer: ctypes takes longer over each further argument.
EXPORT void launch(const char* packed) {
  const Launch launch = load<Launch>(packed);
  const i64 step = launch.items_per_task;
  run_tasks((launch.items + step - 1) / step, launch.threads, [&](i64 task) {
    launch.kernel({task * step, std::min(launch.items, (task + 1) * step)}, packed + sizeof(Launch));
  });
}

// `order` and `scratch` are [rows]. Returns false if memory ran out.
EXPORT bool stable_order(const Key* keys, i64 key_count, i64 rows, ThreadPool* pool, i64 threads, i32* order,
                         u64* scratch) {
  try {
    Sorter(keys, key_count, rows, {pool, threads}, order, scratch);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Most of the time of these two goes into the faults of fresh pages, and several threads can take those at once.
EXPORT void fill_with_zeros(char* bytes, i64 size, ThreadPool* pool, i64 threads) {
  const i64 step = 1 << 18;
  run_tasks((size + step - 1) / step, {pool, threads},
            [&](i64 task) { std::memset(bytes + task * step, 0, std::min(step, size - task * step)); });
}

// `starts` is [count + 1]: the first byte of each part in `joined`.
EXPORT void join_parts(const char* const* parts, const i64* starts, i64 count, char* joined, ThreadPool* pool,
                       i64 threads) {
  run_tasks(count, {pool, threads},
            [&](i64 part) { std::memcpy(joined + starts[part], parts[part], starts[part + 1] - starts[part]); });
}

// `offsets` is [rows + 1]. NumPy's cumsum takes several times as long when it has to widen.
EXPORT void running_sum(const char* counts, i64 type, i64 element_bytes, i64 rows, i64* offsets) {
  i64 sum = offsets[0] = 0;
  for (i64 row = 0; row < rows; ++row) offsets[row + 1] = sum += load_integer(counts + row * element_bytes, type);
}
