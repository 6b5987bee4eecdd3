// Boundary IoU of listed pairs, once their mask IoU is known.
//
// A mask's core is its erosion by a square of side 2 * reach + 1, and its band is the rest of it. Cores are made from
// runs, as runs, once for each mask that needs one. Bands are never made, because a core lies within its mask:
//
//     |band A and band B| = |A and B| - |core A and B| - |A and core B| + |core A and core B|
//
// The masks are numbered detections first, and then objects.
#include "geometry/masks/iou.cuh"

struct Core {
  i64 first;  // its runs are [first, end) of the pool
  i64 end;
  i64 pixels;
};

struct Cores {
  Core* table;  // [N + G] written only for the masks that were chosen
  Run* runs;
  i64 detections;  // N
};

// Whether the bands' IoU could be lower than the masks', and matter.
DEVICE bool needs_bands(const MaskPairs& pairs, i64 pair, f64 similarity) {
  return similarity > 0 && similarity >= pairs.floor && !(pairs.object_flags[pairs.object[pair]] & IOU_OVER_DETECTION);
}

// One item per pair. All the masks of an image have one reach.
KERNEL(choose_masks_to_erode, MaskPairs pairs,
       const i32* __restrict__ reaches,     // [N] for each detection, at least 1
       const f64* __restrict__ similarity,  // [P] mask IoU
       i64 detections,
       u32* __restrict__ mask_reaches) {  // [N + G] zeroed: stays 0 for a mask that is not chosen
  FOR_EACH(pair) {
    if (!needs_bands(pairs, pair, similarity[pair])) continue;
    const u32 reach = reaches[pairs.detection[pair]];
    atomic_or(&mask_reaches[pairs.detection[pair]], reach);
    atomic_or(&mask_reaches[detections + pairs.object[pair]], reach);
  }
}

struct NumberedMask {
  const Mask& mask;
  const Run* pool;
};

DEVICE NumberedMask mask_numbered(const MaskPairs& pairs, i64 detections, i64 number) {
  if (number < detections) return {pairs.detection_masks[number], pairs.detection_runs};
  return {pairs.object_masks[number - detections], pairs.object_runs};
}

// Erodes up and down. It calls `emit(run, column_start)` for each stretch of a column that has `reach` more of the mask
// above it and below it, in ascending order. A mask too narrow or too low to have a core gives none.
template <typename Emit>
DEVICE void erode_columns(const NumberedMask& given, i64 reach, Emit emit) {
  const Box box = tight_box(given.mask);
  if (minimum(box.width, box.height) <= 2 * reach) return;
  const i64 height = given.mask.height;
  const RunList runs = runs_of(given.mask, given.pool);
  i64 column_start = (i64)box.x * height;
  for (const Run* run = runs.first; run < runs.end;) {
    i64 start = run->start;
    i64 end = run->end;
    for (++run; run < runs.end && run->start == end; ++run) end = run->end;  // runs that touch are one
    while (end - start > 2 * reach) {
      while (start >= column_start + height) column_start += height;
      const i64 stop = minimum(end, column_start + height);
      if (stop - start > 2 * reach) emit(Run{(u32)(start + reach), (u32)(stop - reach)}, column_start);
      start = stop;
    }
  }
}

// One item per mask. It gives room for two lists, each as long as any step of the mask's erosion can make one.
//
// Eroding sideways intersects a window of columns. A gap within a column can cut a run in each window that holds it.
// But gaps are at least a window tall by then, which bounds how many runs fit into a column: 25 at the default ratio.
KERNEL(bound_core_runs, MaskPairs pairs, i64 detections, const u32* __restrict__ mask_reaches,
       i64* __restrict__ run_counts) {  // [N + G]
  FOR_EACH(number) {
    run_counts[number] = 0;
    const i64 reach = mask_reaches[number];
    if (!reach) continue;
    const NumberedMask given = mask_numbered(pairs, detections, number);
    i64 runs = 0;
    i64 columns = 0;
    i64 last_column_start = -1;
    erode_columns(given, reach, [&](Run, i64 column_start) {
      ++runs;
      columns += column_start != last_column_start;
      last_column_start = column_start;
    });
    const i64 window = 2 * reach + 1;
    const i64 most_in_column = ((i64)tight_box(given.mask).height + 1) / (window + 1);
    run_counts[number] = 2 * minimum(columns + (runs - columns) * window, columns * most_in_column);
  }
}

// Writes the pixels p for which both p and p + `distance` are in the runs, moved on by `shift`. Returns how many runs.
DEVICE i64 intersect_with_self(const Run* __restrict__ runs, i64 count, i64 distance, i64 shift,
                               Run* __restrict__ result) {
  i64 written = 0;
  i64 own = 0;
  i64 ahead = 0;
  while (own < count && ahead < count) {
    const i64 own_end = runs[own].end;
    const i64 ahead_end = runs[ahead].end - distance;
    const i64 start = maximum<i64>(runs[own].start, runs[ahead].start - distance);
    const i64 end = minimum(own_end, ahead_end);
    if (start < end) result[written++] = {(u32)(start + shift), (u32)(end + shift)};
    own += own_end <= ahead_end;
    ahead += ahead_end <= own_end;
  }
  return written;
}

// One item per mask. After eroding up and down, each step doubles the number of columns, from a pixel's own rightwards,
// that must all hold its row. The last step completes the window, and moves the result to the window's middle column.
KERNEL(erode_masks, MaskPairs pairs, const u32* __restrict__ mask_reaches,
       const i64* __restrict__ first_run,  // [N + G + 1] where each mask's room begins
       Cores cores) {
  FOR_EACH(number) {
    const i64 reach = mask_reaches[number];
    if (!reach) continue;
    const NumberedMask given = mask_numbered(pairs, cores.detections, number);
    const i64 height = given.mask.height;
    Run* runs = cores.runs + first_run[number];
    Run* spare = runs + (first_run[number + 1] - first_run[number]) / 2;
    i64 count = 0;
    erode_columns(given, reach, [&](Run run, i64) { runs[count++] = run; });
    const i64 window = 2 * reach + 1;
    for (i64 covered = 1; covered < window && count;) {
      const i64 step = minimum(covered, window - covered);
      covered += step;
      count = intersect_with_self(runs, count, step * height, covered == window ? reach * height : 0, spare);
      Run* const written = spare;
      spare = runs;
      runs = written;
    }
    i64 pixels = 0;
    for (i64 run = 0; run < count; ++run) pixels += runs[run].end - runs[run].start;
    cores.table[number] = {runs - cores.runs, runs - cores.runs + count, pixels};
  }
}

DEVICE RunList runs_of(const Cores& cores, i64 number) {
  return {cores.runs + cores.table[number].first, cores.runs + cores.table[number].end};
}

// Each pair's work is cut into `shares` items. The sum wraps around on its way, but ends within 32 bits.
KERNEL(intersect_bands, MaskPairs pairs, i64 shares, Cores cores,
       const f64* __restrict__ similarity,  // [P] mask IoU
       u32* __restrict__ shared) {          // [P] the pixels in both masks, which become those in both bands
  FOR_EACH(item) {
    const i64 pair = item / shares;
    const i64 share = item % shares;
    if (!needs_bands(pairs, pair, similarity[pair])) continue;
    const RunList mask_a = runs_of(pairs.detection_masks[pairs.detection[pair]], pairs.detection_runs);
    const RunList mask_b = runs_of(pairs.object_masks[pairs.object[pair]], pairs.object_runs);
    const RunList core_a = runs_of(cores, pairs.detection[pair]);
    const RunList core_b = runs_of(cores, cores.detections + pairs.object[pair]);
    const u32 change = shared_pixels(core_a, core_b, share, shares) - shared_pixels(core_a, mask_b, share, shares) -
                       shared_pixels(core_b, mask_a, share, shares);
    if (change) atomic_add(&shared[pair], change);
  }
}

// Boundary IoU is the lesser of the masks' IoU and the bands'.
KERNEL(measure_bands, MaskPairs pairs, Cores cores, const u32* __restrict__ shared, f64* __restrict__ similarity) {
  FOR_EACH(pair) {
    if (!needs_bands(pairs, pair, similarity[pair])) continue;
    const i32 detection = pairs.detection[pair];
    const i32 object = pairs.object[pair];
    const i64 band_a = pairs.detection_masks[detection].pixels - cores.table[detection].pixels;
    const i64 band_b = pairs.object_masks[object].pixels - cores.table[cores.detections + object].pixels;
    similarity[pair] = minimum(similarity[pair], pixel_iou(shared[pair], band_a, band_b, false));
  }
}
