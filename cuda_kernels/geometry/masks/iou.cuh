// What mask IoU and boundary IoU have in common: listed pairs of masks, and the pixels that two lists of runs share.
#pragma once
#include "common/cells.cuh"
#include "geometry/masks/runs.cuh"

// The two masks of a pair have one size.
struct MaskPairs {
  const i64* count;      // [1] There are so many pairs. A launch may have more items, so that the host need not know.
  const i32* detection;  // [P]
  const i32* gt;         // [P]
  const Mask* detection_masks;
  const Run* detection_runs;
  const Mask* gt_masks;
  const Run* gt_runs;
  const u8* gt_flags;
  f64 threshold;  // A similarity below this may be given as any other value below it.
};

DEVICE f64 pixel_iou(i64 shared, i64 detection, i64 gt, bool crowd) {
  return shared ? (f64)shared / (f64)(crowd ? detection : detection + gt - shared) : 0;
}

// The runs ascend and do not overlap.
struct RunList {
  const Run* first;
  const Run* end;
};

DEVICE RunList runs_of(const Mask& mask, const Run* pool) { return {pool + mask.first, pool + mask.end}; }

// Counts the pixels that are in `other` and in this lane's share of `own`.
DEVICE u32 shared_pixels(RunList own, RunList other) {
  const Share part = lane_share(0, own.end - own.first);
  if (part.first == part.end) return 0;
  own = {own.first + part.first, own.first + part.end};
  other.first +=
      partition_point(0, other.end - other.first, [&](i64 run) { return other.first[run].end <= own.first->start; });
  u32 pixels = 0;
  while (own.first < own.end && other.first < other.end) {
    const Run a = *own.first;
    const Run b = *other.first;
    const u32 start = maximum(a.start, b.start);
    pixels += maximum(start, minimum(a.end, b.end)) - start;
    if (a.end < b.end)
      ++own.first;
    else
      ++other.first;
  }
  return pixels;
}
