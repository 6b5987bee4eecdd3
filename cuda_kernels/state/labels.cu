// Finds and renumbers the image and category labels of stored rows.
#include "common/ids.cuh"

KERNEL(relabel, IdMap map, const i32* __restrict__ labels, i32* __restrict__ indices) {
  i64 previous = REFUSE;
  i64 index = 0;
  FOR_EACH(row) {
    if (labels[row] != previous) index = look_up(map, previous = labels[row]);
    indices[row] = index;
  }
}

// Enters labels into an open-addressed set of 2^bits entries, each 0 or 2^32 + the label's bits. If a label finds no
// room nearby, the word after the entries is set, and the caller tries a larger set.
KERNEL(collect_labels, const i32* __restrict__ labels, i64 bits, u64* __restrict__ set) {
  const u64 size = 1ull << bits;
  u64 previous = 0;
  FOR_EACH(row) {
    const u64 entry = 1ull << 32 | (u32)labels[row];
    if (entry == previous) continue;
    previous = entry;
    u64 at = entry * 0x9e3779b97f4a7c15ull >> (64 - bits);
    bool entered = false;
    for (int probe = 0; probe < 32 && !entered; ++probe, at = (at + 1) & (size - 1)) {
      u64 found = atomic_load(&set[at]);
      if (found == 0) found = atomic_swap_if(&set[at], 0ull, entry);
      entered = found == 0 || found == entry;
    }
    if (!entered) atomic_or(&set[size], 1ull);
  }
}

KERNEL(mark_images, const i32* __restrict__ image, u32* __restrict__ marked) {
  FOR_EACH(row)
    if (image[row] >= 0 && !atomic_load(&marked[image[row]])) atomic_or(&marked[image[row]], 1u);
}
