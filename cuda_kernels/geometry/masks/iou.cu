// Mask IoU of listed pairs.
#include "geometry/masks/iou.cuh"

KERNEL(describe_masks, const Mask* __restrict__ masks, i64 area_of_box,
       OPTIONAL const f64* __restrict__ given_area,  // [N] NaN where none was given
       f64* __restrict__ box,                        // [N, 4] xywh
       f64* __restrict__ area) {                     // [N]
  FOR_EACH(row) {
    const Box tight = tight_box(masks[row]);
    ((Box*)box)[row] = tight;
    if (masks[row].has_nan) box[4 * row] = not_a_number();
    area[row] = area_of_box ? tight.width * tight.height : (i64)masks[row].pixels;
    if (given_area && given_area[row] == given_area[row]) area[row] = given_area[row];
  }
}

// False if areas and tight boxes alone show that the IoU is 0 or below the threshold.
DEVICE bool needs_runs(const Mask& detection, const Mask& gt, bool crowd, f64 threshold) {
  const i64 box_overlap = intersection(tight_box(detection), tight_box(gt));
  const i64 most = minimum((i64)minimum(detection.pixels, gt.pixels), box_overlap);
  return most && pixel_iou(most, detection.pixels, gt.pixels, crowd) >= threshold;
}

// Finds the detections whose runs must be read from their strings. Each pair is an item.
KERNEL(count_needed_runs, MaskPairs pairs, u32* __restrict__ run_counts) {  // [N] zeroed
  FOR_EACH(pair) {
    if (pair >= *pairs.count) continue;
    const Mask& mask = pairs.detection_masks[pairs.detection[pair]];
    const i32 gt = pairs.gt[pair];
    u32* count = &run_counts[pairs.detection[pair]];
    if (!atomic_load(count) &&
        needs_runs(mask, pairs.gt_masks[gt], pairs.gt_flags[gt] & IOU_OVER_DETECTION, pairs.threshold))
      atomic_or(count, (u32)(mask.end - mask.first));
  }
}

// Each pair is an item, whose lanes share the detection's runs.
GROUP_KERNEL(measure_masks, MaskPairs pairs,
             OPTIONAL u32* __restrict__ shared,  // [P] the pixels in both masks
             f64* __restrict__ similarity) {     // [P]
  FOR_EACH_GROUP(pair) {
    if (pair >= *pairs.count) continue;
    const Mask& detection = pairs.detection_masks[pairs.detection[pair]];
    const Mask& gt = pairs.gt_masks[pairs.gt[pair]];
    const bool crowd = pairs.gt_flags[pairs.gt[pair]] & IOU_OVER_DETECTION;
    u32 pixels = 0;
    if (needs_runs(detection, gt, crowd, pairs.threshold))
      pixels = group_sum(shared_pixels(runs_of(detection, pairs.detection_runs), runs_of(gt, pairs.gt_runs)));
    if (lane() != 0) continue;
    if (shared) shared[pair] = pixels;
    similarity[pair] = pixel_iou(pixels, detection.pixels, gt.pixels, crowd);
  }
}
