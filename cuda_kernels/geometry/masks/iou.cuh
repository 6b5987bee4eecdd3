// What mask IoU and boundary IoU have in common: listed pairs of masks, and the pixels that two lists of runs share.
#pragma once
#include "common/cells.cuh"
#include "geometry/masks/runs.cuh"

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

// Ascending runs that do not overlap.
struct RunList {
  const Run* first;
  const Run* end;
};

DEVICE RunList runs_of(const Mask& mask, const Run* pool) { return {pool + mask.first, pool + mask.end}; }

// The pixels that are in `other` and in one of `shares` nearly equal parts of `own`.
DEVICE u32 shared_pixels(RunList own, RunList other, i64 share, i64 shares) {
  const Share part = share_of(0, own.end - own.first, share, shares);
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
