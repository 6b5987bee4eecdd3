// The one form of a mask: its foreground as runs of pixels, numbered column by column as COCO numbers them.
//
// A mask's runs ascend and do not overlap. They may be empty, touch each other, or go on into the next column.
#pragma once
#include "common/boxes.cuh"
#include "common/groups.cuh"

enum MaskLimit { LONGEST_SIDE = 65535 };  // Pixels are numbered in 32 bits.

// The pixels [start, end).
struct alignas(8) Run {
  u32 start;
  u32 end;
};

// All but the size starts at zero.
struct Mask {
  u64 height;
  u64 width;
  u64 first;  // Its runs are [first, end) of the pool.
  u64 end;
  u64 pixels;
  u64 not_left;  // The tight box. Left and top are inverted, so that all four sides grow from zero.
  u64 not_top;
  u64 right;
  u64 bottom;
  u64 has_nan;  // nonzero for a dense mask with a NaN among its pixels
};

// The box of an empty mask is all zero.
DEVICE Box tight_box(const Mask& mask) {
  if (!mask.pixels) return {0, 0, 0, 0};
  const i32 left = ~mask.not_left;
  const i32 top = ~mask.not_top;
  return {(f64)left, (f64)top, (f64)((i32)mask.right - left), (f64)((i32)mask.bottom - top)};
}

// Masks that were given in one form, each cut into work items, and where their runs go.
struct MaskGroup {
  i64 count;              // M
  const i64* rows;        // [M] positions in `masks`
  const i64* first_item;  // [M + 1]
  Mask* masks;
  i64 base;  // the position in the pool of the group's first run
};

// Dense masks and polygons are worked on in strips of this many columns.
enum MaskStrip { STRIP_COLUMNS = 16 };

// Returns the member of a group that an item belongs to. `member` is the answer for this thread's previous item, or 0.
DEVICE i64 member_of(const i64* first_item, i64 count, i64 item, i64 member) {
  if (item < first_item[member + 1]) return member;
  if (item < first_item[member + 2]) return member + 1;
  return partition_point(member + 2, count, [&](i64 later) { return first_item[later + 1] <= item; });
}

// Gathers the area and the tight box of some of a mask's runs, which must come in ascending order.
class MaskTally {
 public:
  DEVICE void add(u32 start, u32 end, u32 height) {
    if (start == end) return;
    if (start - next_column >= height) next_column = start - start % height;  // Most runs are in the next column.
    const u32 row = start - next_column;
    const u32 row_end = row + (end - start);
    first = minimum(first, start);
    last = end;
    pixels += end - start;
    next_column += height;
    top = minimum(top, row_end > height ? 0 : row);
    bottom = maximum(bottom, row_end);
  }

  // Gives every lane the tally of all the lanes' runs.
  DEVICE void join_lanes() {
    const auto least = [](u32 a, u32 b) { return minimum(a, b); };
    const auto greatest = [](u32 a, u32 b) { return maximum(a, b); };
    pixels = group_sum(pixels);
    first = group_reduce(first, least);
    last = group_reduce(last, greatest);
    top = group_reduce(top, least);
    bottom = group_reduce(bottom, greatest);
  }

  // No other item may add to the mask.
  DEVICE void write_to(Mask& mask, u32 height) {
    if (!pixels) return;
    mask.pixels = pixels;
    mask.not_left = ~(u64)(first / height);
    mask.right = (last - 1) / height + 1;
    mask.not_top = ~(u64)top;
    mask.bottom = minimum(bottom, height);
  }

  DEVICE void add_to(Mask& mask, u32 height) {
    if (!pixels) return;
    Mask part;
    write_to(part, height);
    atomic_add(&mask.pixels, part.pixels);
    atomic_max(&mask.not_left, part.not_left);
    atomic_max(&mask.right, part.right);
    atomic_max(&mask.not_top, part.not_top);
    atomic_max(&mask.bottom, part.bottom);
  }

 private:
  u32 pixels = 0;
  u32 first = ~0u;
  u32 last = 0;
  u32 top = ~0u;
  u32 bottom = 0;
  u32 next_column = 0;
};

struct Share {
  i64 first;
  i64 end;
};

// Cuts [first, end) into nearly equal parts in the order of the lanes, and returns this lane's.
DEVICE Share lane_share(i64 first, i64 end) {
  return {first + (end - first) * lane() / LANES, first + (end - first) * (lane() + 1) / LANES};
}

// A group adds the runs [first, end) to a mask's area and tight box.
DEVICE void tally_in_lanes(const Run* runs, i64 first, i64 end, Mask& mask, u32 height) {
  MaskTally tally;
  for (i64 run = first + lane(); run < end; run += LANES) tally.add(runs[run].start, runs[run].end, height);
  tally.join_lanes();
  if (lane() == 0) tally.add_to(mask, height);
}

// A group writes one list, lane after lane, and learns its length. `produce(emit)` emits this lane's values. Where
// there are several lanes, it is first called to count them. Values beyond `capacity` are dropped.
template <typename T, typename Produce>
DEVICE i64 write_in_lanes(T* list, i64 capacity, Produce produce) {
  i64 position = 0;
  if (LANES > 1) {
    u32 count = 0;
    produce([&](T) { ++count; });
    position = group_scan(count) - count;
  }
  produce([&](T value) {
    if (position < capacity) list[position++] = value;
  });
  sync_lanes();
  return broadcast(position, LANES - 1);
}

// Shell's sort needs no memory and is quick on the two or four values that are usual.
DEVICE void sort_pixels(u32* values, i64 count, i64 stride) {
  i64 gap = 1;
  while (9 * gap < count) gap = 3 * gap + 1;
  for (; gap; gap /= 3) {
    for (i64 next = gap; next < count; ++next) {
      const u32 value = values[next * stride];
      i64 position = next;
      for (; position >= gap && values[(position - gap) * stride] > value; position -= gap)
        values[position * stride] = values[(position - gap) * stride];
      values[position * stride] = value;
    }
  }
}

// Replaces runs in any order by as many proper ones, of the pixels that at least `depth` of them cover. With
// starts and ends sorted apart, those pixels lie between start i + depth - 1 and end i.
DEVICE void keep_covered(Run* runs, i64 count, i64 depth) {
  if (!count) return;
  sort_pixels((u32*)runs, count, 2);
  sort_pixels((u32*)runs + 1, count, 2);
  u32 reached = 0;
  for (i64 position = 0; position < count; ++position) {
    const u32 start = position + depth <= count ? runs[position + depth - 1].start : ~0u;
    runs[position].start = minimum(maximum(start, reached), runs[position].end);
    reached = runs[position].end;
  }
}
