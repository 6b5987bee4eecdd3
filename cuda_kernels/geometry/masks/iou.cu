// Mask IoU of listed pairs. Each pair's work is cut into `shares` items.
#include "geometry/masks/iou.cuh"

KERNEL(describe_masks, const Mask* __restrict__ masks, i64 area_of_box,
       f64* __restrict__ box,     // [N, 4]
       f64* __restrict__ area) {  // [N] filled in where it is NaN
  FOR_EACH(row) {
    const Box tight = ((Box*)box)[row] = tight_box(masks[row]);
    if (masks[row].has_nan) box[4 * row] = not_a_number();
    if (!is_finite(area[row])) area[row] = area_of_box ? tight.width * tight.height : (i64)masks[row].pixels;
  }
}

// False if areas and tight boxes alone show that the IoU is 0 or below the floor.
DEVICE bool needs_runs(const MaskPairs& pairs, i64 pair) {
  const Mask &a = pairs.detection_masks[pairs.detection[pair]], &b = pairs.object_masks[pairs.object[pair]];
  const i64 most = minimum((i64)minimum(a.pixels, b.pixels), (i64)intersection(tight_box(a), tight_box(b)));
  return most && pixel_iou(most, a.pixels, b.pixels, pairs.object_flags[pairs.object[pair]] & IOU_OVER_DETECTION) >=
                     pairs.floor;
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
    const u32 pixels =
        shared_pixels(runs_of(a, pairs.detection_runs), runs_of(b, pairs.object_runs), item % shares, shares);
    if (pixels) atomic_add(&shared[pair], pixels);
  }
}

KERNEL(measure_masks, MaskPairs pairs, const u32* __restrict__ shared, f64* __restrict__ similarity) {
  FOR_EACH(pair) {
    const i32 object = pairs.object[pair];
    similarity[pair] = pixel_iou(shared[pair], pairs.detection_masks[pairs.detection[pair]].pixels,
                                 pairs.object_masks[object].pixels, pairs.object_flags[object] & IOU_OVER_DETECTION);
  }
}
