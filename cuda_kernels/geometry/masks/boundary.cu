// Boundary IoU of listed pairs, once their mask IoU is known.
//
// A mask's core is its erosion by a square of side 2 * reach + 1, and its band is the rest of it. Cores are made from
// runs, as runs, once for each mask that needs one. Bands are never made, because a core lies within its mask:
//
//     |band A and band B| = |A and B| - |core A and B| - |A and core B| + |core A and core B|
//
// The masks are numbered detections first, and then GTs.
#include "geometry/masks/iou.cuh"

struct Core {
  i64 first;  // Its runs are [first, end) of the pool.
  i64 end;
  i64 pixels;
};

struct Cores {
  Core* table;  // [N + G] written only for the masks that were chosen
  Run* runs;
  i64 detections;  // N
};

// Tells whether the bands' IoU could be lower than the masks', and matter.
DEVICE bool needs_bands(const MaskPairs& pairs, i64 pair, f64 similarity) {
  return similarity > 0 && similarity >= pairs.threshold && !(pairs.gt_flags[pairs.gt[pair]] & IOU_OVER_DETECTION);
}

// Each pair is an item. All the masks of an image have one reach.
KERNEL(choose_masks_to_erode, MaskPairs pairs,
       const i32* __restrict__ reaches,     // [N] for each detection, at least 1
       const f64* __restrict__ similarity,  // [P] mask IoU
       i64 detections,
       u32* __restrict__ mask_reaches) {  // [N + G] zeroed: stays 0 for a mask that is not chosen
  FOR_EACH(pair) {
    if (pair >= *pairs.count || !needs_bands(pairs, pair, similarity[pair])) continue;
    const u32 reach = reaches[pairs.detection[pair]];
    atomic_or(&mask_reaches[pairs.detection[pair]], reach);
    atomic_or(&mask_reaches[detections + pairs.gt[pair]], reach);
  }
}

struct NumberedMask {
  const Mask& mask;
  const Run* pool;
};

DEVICE NumberedMask mask_numbered(const MaskPairs& pairs, i64 detections, i64 number) {
  if (number < detections) return {pairs.detection_masks[number], pairs.detection_runs};
  return {pairs.gt_masks[number - detections], pairs.gt_runs};
}

// Erodes this lane's share of the runs up and down. It calls `emit(run, column_start)` for each stretch of a column
// that has `reach` more of the mask above it and below it, in ascending order. A mask too small to have a core gives
// none.
template <typename Emit>
DEVICE void erode_columns(const NumberedMask& given, i64 reach, Emit emit) {
  const Box box = tight_box(given.mask);
  if (minimum(box.width, box.height) <= 2 * reach) return;
  const i64 height = given.mask.height;
  const RunList runs = runs_of(given.mask, given.pool);
  const Share share = lane_share(0, runs.end - runs.first);
  const Run* const share_end = runs.first + share.end;
  const Run* run = runs.first + share.first;
  // Runs that touch are one, and belong to the lane that has the first of them.
  while (run > runs.first && run < share_end && run[-1].end == run->start) ++run;
  i64 column_start = run < share_end ? run->start - run->start % (u32)height : 0;
  while (run < share_end) {
    i64 start = run->start;
    i64 end = run->end;
    for (++run; run < runs.end && run->start == end; ++run) end = run->end;
    while (end - start > 2 * reach) {
      while (start >= column_start + height) column_start += height;
      const i64 stop = minimum(end, column_start + height);
      if (stop - start > 2 * reach) emit(Run{(u32)(start + reach), (u32)(stop - reach)}, column_start);
      start = stop;
    }
  }
}

// Each mask is an item. It gets space for two lists, each as long as any step of the mask's erosion can make one.
//
// Eroding sideways intersects a window of columns. A gap within a column can cut a run in each window that holds it.
// But gaps are at least a window tall by then, which bounds how many runs fit into a column: 25 at the default ratio.
GROUP_KERNEL(bound_core_runs, MaskPairs pairs, i64 detections, const u32* __restrict__ mask_reaches,
             i64* __restrict__ run_counts) {  // [N + G] zeroed
  FOR_EACH_GROUP(number) {
    const i64 reach = mask_reaches[number];
    if (!reach) continue;
    const NumberedMask given = mask_numbered(pairs, detections, number);
    i64 runs = 0;
    i64 columns = 0;
    i64 first_column_start = -1;
    i64 last_column_start = -1;
    erode_columns(given, reach, [&](Run, i64 column_start) {
      if (!runs++) first_column_start = column_start;
      columns += column_start != last_column_start;
      last_column_start = column_start;
    });
    // A column that goes on in the next lane that has runs is counted there.
    const u32 later_lanes = ballot(runs) >> lane() >> 1;
    const i64 next_column_start = shuffle(first_column_start, later_lanes ? lane() + 1 + lowest_bit(later_lanes) : 0);
    columns = group_sum(columns - (later_lanes && next_column_start == last_column_start));
    runs = group_sum(runs);
    const i64 window = 2 * reach + 1;
    const i64 most_in_column = ((i64)tight_box(given.mask).height + 1) / (window + 1);
    if (lane() == 0) run_counts[number] = 2 * minimum(columns + (runs - columns) * window, columns * most_in_column);
  }
}

// Emits the pixels p of this lane's share of the runs for which p + `distance` is in the runs too, moved on by `shift`.
template <typename Emit>
DEVICE void intersect_with_self(const Run* runs, i64 count, i64 distance, i64 shift, Emit emit) {
  const Share share = lane_share(0, count);
  if (share.first == share.end) return;
  i64 own = share.first;
  i64 ahead = partition_point(own, count, [&](i64 run) { return runs[run].end - distance <= runs[own].start; });
  while (own < share.end && ahead < count) {
    const i64 own_end = runs[own].end;
    const i64 ahead_end = runs[ahead].end - distance;
    const i64 start = maximum<i64>(runs[own].start, runs[ahead].start - distance);
    const i64 end = minimum(own_end, ahead_end);
    if (start < end) emit(Run{(u32)(start + shift), (u32)(end + shift)});
    own += own_end <= ahead_end;
    ahead += ahead_end <= own_end;
  }
}

// Each mask is an item. After eroding up and down, each step doubles the number of columns, from a pixel's own
// rightwards, that must all hold its row. The last step completes the window, and moves the result to its middle
// column.
GROUP_KERNEL(erode_masks, MaskPairs pairs, const u32* __restrict__ mask_reaches,
             const i64* __restrict__ first_run,  // [N + G + 1] where each mask's two lists begin
             Cores cores) {
  FOR_EACH_GROUP(number) {
    const i64 reach = mask_reaches[number];
    if (!reach) continue;
    const NumberedMask given = mask_numbered(pairs, cores.detections, number);
    const i64 height = given.mask.height;
    const i64 capacity = (first_run[number + 1] - first_run[number]) / 2;
    Run* runs = cores.runs + first_run[number];
    Run* spare = runs + capacity;
    i64 count = write_in_lanes(runs, capacity,
                               [&](auto emit) { erode_columns(given, reach, [&](Run run, i64) { emit(run); }); });
    const i64 window = 2 * reach + 1;
    for (i64 covered = 1; covered < window && count;) {
      const i64 step = minimum(covered, window - covered);
      covered += step;
      const i64 shift = covered == window ? reach * height : 0;
      count = write_in_lanes(spare, capacity,
                             [&](auto emit) { intersect_with_self(runs, count, step * height, shift, emit); });
      Run* const written = spare;
      spare = runs;
      runs = written;
    }
    i64 pixels = 0;
    for (i64 run = lane(); run < count; run += LANES) pixels += runs[run].end - runs[run].start;
    pixels = group_sum(pixels);
    if (lane() == 0) cores.table[number] = {runs - cores.runs, runs - cores.runs + count, pixels};
  }
}

DEVICE RunList runs_of(const Cores& cores, i64 number) {
  return {cores.runs + cores.table[number].first, cores.runs + cores.table[number].end};
}

// Boundary IoU is the lesser of the masks' IoU and the bands'. Each pair is an item.
GROUP_KERNEL(measure_bands, MaskPairs pairs, Cores cores,
             const u32* __restrict__ shared,  // [P] the pixels in both masks
             f64* similarity) {               // [P] mask IoU, which becomes boundary IoU
  FOR_EACH_GROUP(pair) {
    if (pair >= *pairs.count) continue;
    const f64 mask_iou = broadcast(lane() == 0 ? similarity[pair] : 0);
    if (!needs_bands(pairs, pair, mask_iou)) continue;
    const i64 detection = pairs.detection[pair];
    const i64 gt = pairs.gt[pair];
    const RunList mask_a = runs_of(pairs.detection_masks[detection], pairs.detection_runs);
    const RunList mask_b = runs_of(pairs.gt_masks[gt], pairs.gt_runs);
    const RunList core_a = runs_of(cores, detection);
    const RunList core_b = runs_of(cores, cores.detections + gt);
    // The sum wraps around on its way, but ends within 32 bits.
    const u32 change = shared_pixels(core_a, core_b) - shared_pixels(core_a, mask_b) - shared_pixels(core_b, mask_a);
    const u32 in_both_bands = shared[pair] + group_sum(change);
    const i64 band_a = pairs.detection_masks[detection].pixels - cores.table[detection].pixels;
    const i64 band_b = pairs.gt_masks[gt].pixels - cores.table[cores.detections + gt].pixels;
    if (lane() == 0) similarity[pair] = minimum(mask_iou, pixel_iou(in_both_bands, band_a, band_b, false));
  }
}
