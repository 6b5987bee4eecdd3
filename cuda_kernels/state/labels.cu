// Finds and renumbers the image and category labels of stored rows.
#include "common/ids.cuh"

// A cell's rows share their labels, so a CPU thread, whose rows are consecutive, seldom has to look one up.
KERNEL(relabel, IdMap map, const i32* __restrict__ labels, i32* __restrict__ indices) {  // [N]
  i64 previous = REFUSE;
  i64 index = 0;
  FOR_EACH(row) {
    if (labels[row] != previous) index = look_up(map, labels[row]);
    previous = labels[row];
    indices[row] = index;
  }
}

// Marks each label from 0 to `limit` - 1 that occurs. All other labels share the last mark.
KERNEL(mark_labels, const i32* __restrict__ labels, i64 limit, u32* __restrict__ marked) {  // [limit + 1] zeroed
  FOR_EACH(row) {
    u32* mark = &marked[minimum<i64>((u32)labels[row], limit)];
    if (!atomic_load(mark)) atomic_or(mark, 1u);
  }
}

KERNEL(mark_images, const i32* __restrict__ image, u32* __restrict__ marked) {
  FOR_EACH(row)
    if (image[row] >= 0 && !atomic_load(&marked[image[row]])) atomic_or(&marked[image[row]], 1u);
}
