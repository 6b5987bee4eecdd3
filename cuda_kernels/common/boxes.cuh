// Box IoU, in pycocotools' order of operations.
#pragma once
#include "common/prelude.cuh"

struct Box {
  f64 x, y, width, height;
};

DEVICE Box box_at(const f64* boxes, i64 row) {
  return {boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3]};
}

DEVICE f64 intersection(const Box& a, const Box& b) {
  const f64 width = minimum(a.x + a.width, b.x + b.width) - maximum(a.x, b.x);
  const f64 height = minimum(a.y + a.height, b.y + b.height) - maximum(a.y, b.y);
  return minimum(width, height) > 0 ? width * height : 0;
}

// With `over_detection`, as for a crowd, the divisor is the detection's area and not the union.
DEVICE f64 box_iou(const Box& detection, const Box& truth, bool over_detection) {
  const f64 shared = intersection(detection, truth);
  if (shared == 0) return 0;
  const f64 own = detection.width * detection.height;
  return shared / (over_detection ? own : (own + truth.width * truth.height) - shared);
}

// True if the IoU reaches a positive threshold, and may be if it falls a hair short. It neither divides, which
// is slow on most cards, nor branches, which a CPU could not predict.
DEVICE bool box_iou_may_reach(const Box& detection, const Box& truth, bool over_detection, f64 threshold) {
  const f64 width = minimum(detection.x + detection.width, truth.x + truth.width) - maximum(detection.x, truth.x);
  const f64 height = minimum(detection.y + detection.height, truth.y + truth.height) - maximum(detection.y, truth.y);
  const f64 shared = width * height;
  const f64 own = detection.width * detection.height;
  const f64 divisor = over_detection ? own : (own + truth.width * truth.height) - shared;
  return (minimum(width, height) > 0) & (shared >= threshold * (1 - 1e-9) * divisor);
}
