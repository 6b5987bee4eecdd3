// The one form of a mask: its foreground as runs of pixels, numbered column by column as COCO numbers them.
//
// A mask's runs ascend and do not overlap. They may be empty, touch each other, or go on into the next column.
#pragma once
#include "common/boxes.cuh"

// The pixels [start, end).
struct alignas(8) Run {
  u32 start, end;
};

// The host fills in the size and zeroes the rest.
struct Mask {
  u64 height;
  u64 width;
  u64 first;  // its runs are [first, end) of the pool
  u64 end;
  u64 pixels;
  u64 not_left;  // the tight box; left and top are inverted, so that all four sides grow from zero
  u64 not_top;
  u64 right;
  u64 bottom;
  u64 has_nan;  // This is nonzero for a dense mask with a NaN among its pixels.
};

// All zero for an empty mask.
DEVICE Box tight_box(const Mask& mask) {
  if (!mask.pixels) return {0, 0, 0, 0};
  const i32 left = ~mask.not_left, top = ~mask.not_top;
  return {(f64)left, (f64)top, (f64)((i32)mask.right - left), (f64)((i32)mask.bottom - top)};
}

// Masks that were given in one form, each cut into work items, and where their runs go.
struct MaskGroup {
  i64 count;              // M
  const i64* rows;        // [M] places in `masks`
  const i64* first_item;  // [M + 1]
  Mask* masks;
  i64 base;  // the place in the pool of this group's first run
};

// Dense masks and polygons are worked on in strips of this many columns.
enum MaskStrip { STRIP_COLUMNS = 16 };

// The member of a group that an item belongs to. `member` is the answer for this thread's previous item, or 0.
DEVICE i64 member_of(const i64* first_item, i64 count, i64 item, i64 member) {
  if (item < first_item[member + 1]) return member;
  if (item < first_item[member + 2]) return member + 1;
  return partition_point(member + 2, count, [&](i64 at) { return first_item[at + 1] <= item; });
}

// Gathers the area and the tight box of some of a mask's runs, which must come in ascending order.
class MaskTally {
 public:
  DEVICE void add(u32 start, u32 end, u32 height) {
    if (start == end) return;
    if (start - next_column >= height) next_column = start - start % height;  // most runs are in the next column
    const u32 row = start - next_column, row_end = row + (end - start);
    first = minimum(first, start), last = end, pixels += end - start, next_column += height;
    top = minimum(top, row_end > height ? 0 : row), bottom = maximum(bottom, row_end);
  }

  // For a mask that no other item adds to.
  DEVICE void write_to(Mask& mask) {
    if (!pixels) return;
    const u32 height = mask.height;
    mask.pixels = pixels;
    mask.not_left = ~(u64)(first / height), mask.right = (last - 1) / height + 1;
    mask.not_top = ~(u64)top, mask.bottom = minimum(bottom, height);
  }

  DEVICE void add_to(Mask& mask) {
    if (!pixels) return;
    Mask part = {mask.height};
    write_to(part);
    atomic_add(&mask.pixels, part.pixels);
    atomic_max(&mask.not_left, part.not_left), atomic_max(&mask.right, part.right);
    atomic_max(&mask.not_top, part.not_top), atomic_max(&mask.bottom, part.bottom);
  }

 private:
  u32 pixels = 0, first = ~0u, last = 0, top = ~0u, bottom = 0, next_column = 0;
};

// For a mask whose items have their runs at `first_run` [items + 1].
DEVICE void place_runs(const MaskGroup& group, i64 member, const i64* first_run) {
  Mask& mask = group.masks[group.rows[member]];
  mask.first = group.base + first_run[group.first_item[member]];
  mask.end = group.base + first_run[group.first_item[member + 1]];
}

// One of `shares` nearly equal parts of [first, end).
struct Share {
  i64 first, end;
};

DEVICE Share share_of(i64 first, i64 end, i64 share, i64 shares) {
  if (shares == 1) return {first, end};
  return {first + (end - first) * share / shares, first + (end - first) * (share + 1) / shares};
}

// Shell's sort: in place, and quick on the two or four values that are usual.
DEVICE void sort_pixels(u32* values, i64 count, i64 stride) {
  i64 gap = 1;
  while (9 * gap < count) gap = 3 * gap + 1;
  for (; gap; gap /= 3) {
    for (i64 next = gap; next < count; ++next) {
      const u32 value = values[next * stride];
      i64 at = next;
      for (; at >= gap && values[(at - gap) * stride] > value; at -= gap)
        values[at * stride] = values[(at - gap) * stride];
      values[at * stride] = value;
    }
  }
}

// Replaces runs in any order by as many proper ones, of the pixels that at least `depth` of them cover. With starts and
// ends sorted apart, those pixels lie between start i + depth - 1 and end i.
DEVICE void keep_covered(Run* runs, i64 count, i64 depth) {
  if (!count) return;
  sort_pixels((u32*)runs, count, 2);
  sort_pixels((u32*)runs + 1, count, 2);
  u32 reached = 0;
  for (i64 at = 0; at < count; ++at) {
    const u32 start = at + depth <= count ? runs[at + depth - 1].start : ~0u;
    runs[at].start = minimum(maximum(start, reached), runs[at].end);
    reached = runs[at].end;
  }
}
