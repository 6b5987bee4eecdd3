// Mask IoU and boundary IoU of listed pairs. Each pair's work is cut into `shares` items.
#include "grid.cuh"
#include "masks.cuh"

KERNEL(describe_masks, const Mask* __restrict__ masks, i64 area_of_box,
       f64* __restrict__ box,     // [N, 4]
       f64* __restrict__ area) {  // [N] filled in where it is NaN
  FOR_EACH(row) {
    const Box tight = ((Box*)box)[row] = tight_box(masks[row]);
    if (!is_finite(area[row])) area[row] = area_of_box ? tight.width * tight.height : (i64)masks[row].pixels;
  }
}

// The two masks of a pair have one size.
struct MaskPairs {
  const i32* detection;  // [P]
  const i32* object;     // [P]
  const Mask* detection_masks;
  const Run* detection_runs;
  const Mask* object_masks;
  const Run* object_runs;
  const u8* object_flags;
  f64 floor;  // a similarity below this may be given as any other value below it
};

DEVICE f64 pixel_iou(i64 shared, i64 detection, i64 object, bool crowd) {
  return shared ? (f64)shared / (f64)(crowd ? detection : detection + object - shared) : 0;
}

// The first of a mask's runs to end after a pixel.
DEVICE i64 run_reaching(const Run* runs, i64 first, i64 end, i64 pixel) {
  return first_not(first, end, [&](i64 run) { return runs[run].end <= pixel; });
}

// False if areas and tight boxes alone show that the IoU is 0 or below the floor.
DEVICE bool needs_runs(const MaskPairs& pairs, i64 pair) {
  const Mask &a = pairs.detection_masks[pairs.detection[pair]], &b = pairs.object_masks[pairs.object[pair]];
  const i64 most = smaller((i64)smaller(a.pixels, b.pixels), (i64)intersection(tight_box(a), tight_box(b)));
  return most && pixel_iou(most, a.pixels, b.pixels, pairs.object_flags[pairs.object[pair]] & CROWD) >= pairs.floor;
}

// For detections that have only been surveyed. One item per pair.
KERNEL(count_needed_runs, MaskPairs pairs, u32* __restrict__ run_counts) {  // [N] zeroed
  FOR_EACH(pair) {
    const Mask& mask = pairs.detection_masks[pairs.detection[pair]];
    u32* count = &run_counts[pairs.detection[pair]];
    if (!atomic_load(count) && needs_runs(pairs, pair)) atomic_or(count, (u32)(mask.end - mask.first));
  }
}

KERNEL(intersect_masks, MaskPairs pairs, i64 shares, u32* __restrict__ shared) {  // [P] zeroed
  FOR_EACH(item) {
    const i64 pair = item / shares;
    if (!needs_runs(pairs, pair)) continue;
    const Mask &a = pairs.detection_masks[pairs.detection[pair]], &b = pairs.object_masks[pairs.object[pair]];
    const Share share = share_of(a.first, a.end, item % shares, shares);
    if (share.first == share.end) continue;
    const Run *own = pairs.detection_runs + share.first, *const own_end = pairs.detection_runs + share.end;
    const Run* other = pairs.object_runs + run_reaching(pairs.object_runs, b.first, b.end, own->start);
    const Run* const other_end = pairs.object_runs + b.end;
    u32 pixels = 0;
    while (own < own_end && other < other_end) {
      const Run x = *own, y = *other;
      const u32 start = larger(x.start, y.start), end = smaller(x.end, y.end);
      pixels += larger(start, end) - start;
      if (x.end < y.end) ++own;
      else ++other;
    }
    if (pixels) atomic_add(&shared[pair], pixels);
  }
}

KERNEL(measure_masks, MaskPairs pairs, const u32* __restrict__ shared, f64* __restrict__ similarity) {
  FOR_EACH(pair) {
    const i32 object = pairs.object[pair];
    similarity[pair] = pixel_iou(shared[pair], pairs.detection_masks[pairs.detection[pair]].pixels,
                                 pairs.object_masks[object].pixels, pairs.object_flags[object] & CROWD);
  }
}

// A mask's band is the mask less its erosion by a square of side 2 * reach + 1. Bands are never stored: they are made
// from the runs in patches of 64 rows, one word per column, and counted on the spot.
enum BandPatch { PATCH_ROWS = 64, PATCH_COLUMNS = 32 };

// Rows [first, end) of a patch.
DEVICE u64 patch_rows(i64 first, i64 end) {
  first = larger<i64>(first, 0), end = smaller<i64>(end, PATCH_ROWS);
  return first < end ? ~0ull >> (PATCH_ROWS - (end - first)) << first : 0;
}

// Reads a patch's columns from left to right.
class PatchReader {
 public:
  u64 set, deep;  // the column's pixels, and those with `reach` more above them and below them

  DEVICE PatchReader(const Mask& mask, const Run* runs, i64 top, i64 reach, i64 column)
      : runs(runs), end(mask.end), height(mask.height), reach(reach), origin(column * height + top),
        above(smaller(top, reach)), below(smaller(height - top, PATCH_ROWS + reach)),
        next(run_reaching(runs, mask.first, end, origin - above)) {}

  DEVICE void read_column() {
    set = deep = 0;
    while (next < end && runs[next].end <= origin - above) ++next;
    for (i64 run = next; run < end && runs[run].start < origin + below; ++run) {
      const i64 first = larger(runs[run].start - origin, -above);
      while (run + 1 < end && runs[run + 1].start == runs[run].end && runs[run].end < origin + below) ++run;
      const i64 last = smaller(runs[run].end - origin, below);
      set |= patch_rows(first, last), deep |= patch_rows(first + reach, last - reach);
    }
    origin += height;
  }

 private:
  const Run* runs;
  i64 end, height, reach, origin, above, below, next;
};

// `columns` is at most 2 * reach + 1. Then every column's window is a suffix of the first one's window, and a prefix of
// the columns that follow that.
DEVICE void make_band_patch(const Mask& mask, const Run* runs, i64 top, i64 left, i64 columns, i64 reach, u64* band) {
  u64 suffixes[PATCH_COLUMNS + 1], prefix = ~0ull;
  for (i64 column = 0; column < columns; ++column) band[column] = 0;
  if (top >= (i64)mask.bottom || top + PATCH_ROWS <= (i64)~mask.not_top) return;
  suffixes[columns] = ~0ull;
  PatchReader reader(mask, runs, top, reach, left - reach);
  const auto read = [&](i64 column) {
    reader.read_column();
    if (column >= 0 && column < columns) band[column] = reader.set;
    return reader.deep;
  };
  for (i64 place = 0; place < columns; ++place) suffixes[place] = read(place - reach);
  for (i64 place = columns; place <= 2 * reach; ++place) suffixes[columns] &= read(place - reach);
  for (i64 place = columns; place--;) suffixes[place] &= suffixes[place + 1];
  for (i64 column = 0; column < columns; ++column) {
    if (column) prefix &= read(column + reach);
    band[column] &= ~(suffixes[column] & prefix);
  }
}

// Whether the bands' IoU could be lower than the masks', and matter.
DEVICE bool needs_bands(const MaskPairs& pairs, i64 pair, i64 reach, f64 similarity) {
  if (similarity == 0 || similarity < pairs.floor || pairs.object_flags[pairs.object[pair]] & CROWD) return false;
  const Box a = tight_box(pairs.detection_masks[pairs.detection[pair]]), b = tight_box(pairs.object_masks[pairs.object[pair]]);
  return larger(smaller(a.width, a.height), smaller(b.width, b.height)) > 2 * reach;
}

KERNEL(intersect_bands, MaskPairs pairs, i64 shares,
       const i32* __restrict__ reaches,     // [N] for each detection
       const f64* __restrict__ similarity,  // [P] mask IoU
       u32* __restrict__ tallies) {         // [P, 2] zeroed: pixels in both bands, and in either
  FOR_EACH(item) {
    const i64 pair = item / shares, reach = reaches[pairs.detection[pair]];
    if (!needs_bands(pairs, pair, reach, similarity[pair])) continue;
    const Mask &a = pairs.detection_masks[pairs.detection[pair]], &b = pairs.object_masks[pairs.object[pair]];
    const i64 left = ~larger(a.not_left, b.not_left), width = larger(a.right, b.right) - left;
    const i64 top = ~larger(a.not_top, b.not_top), height = larger(a.bottom, b.bottom) - top;
    const i64 columns = smaller<i64>(PATCH_COLUMNS, 2 * reach + 1), across = (width + columns - 1) / columns;
    u32 both = 0, either = 0;
    for (i64 patch = item % shares; patch < across * ((height + PATCH_ROWS - 1) / PATCH_ROWS); patch += shares) {
      const i64 patch_top = top + patch / across * PATCH_ROWS, patch_left = left + patch % across * columns;
      const i64 used = smaller(columns, left + width - patch_left);
      u64 own[PATCH_COLUMNS], other[PATCH_COLUMNS];
      make_band_patch(a, pairs.detection_runs, patch_top, patch_left, used, reach, own);
      make_band_patch(b, pairs.object_runs, patch_top, patch_left, used, reach, other);
      for (i64 column = 0; column < used; ++column)
        both += count_bits(own[column] & other[column]), either += count_bits(own[column] | other[column]);
    }
    if (either) atomic_add(&tallies[2 * pair], both), atomic_add(&tallies[2 * pair + 1], either);
  }
}

KERNEL(measure_bands, const u32* __restrict__ tallies, f64* __restrict__ similarity) {
  FOR_EACH(pair) {
    const f64 both = tallies[2 * pair], either = tallies[2 * pair + 1];
    if (either) similarity[pair] = smaller(similarity[pair], both / either);
  }
}
