// The rules that CrowdPose and COCO-WholeBody add to COCO's.
#include "common/stored.cuh"

// A detected pose none of whose keypoints is visible takes no part: it ranks last, matches nothing and lies in no
// range.
KERNEL(set_aside_invisible, const i32* __restrict__ image,     // [N]
       const u8* __restrict__ labelled, i64 joints,            // [N, J]
       f64 far_away, f64* __restrict__ points,                 // [N, J, 2]
       f64* __restrict__ score, const f64* __restrict__ area,  // [N]
       f64* __restrict__ scored_area) {                        // [N]
  FOR_EACH(row) {
    scored_area[row] = not_a_number();
    if (image[row] < 0) continue;  // The intake has written no area for it.
    bool takes_part = false;
    for (i64 joint = 0; joint < joints && !takes_part; ++joint) takes_part = labelled[row * joints + joint];
    if (takes_part) {
      scored_area[row] = area[row];
      continue;
    }
    for (i64 value = 0; value < 2 * joints; ++value) points[2 * joints * row + value] = far_away;
    score[row] = LAST_SCORE;
  }
}

KERNEL(multiply_weights, const u32* __restrict__ factor, u32* __restrict__ weight) {  // [I]
  FOR_EACH(image) weight[image] *= factor[image];
}
