// Box IoU, in the reference's order of operations.
#pragma once
#include "prelude.cuh"

struct Box {
  f64 x, y, width, height;
};

DEVICE Box box_at(const f64* boxes, i64 row) {
  return {boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3]};
}

// 0 if the boxes share no area. Neither this nor the IoU branches on that, which a CPU could not predict.
DEVICE f64 intersection(const Box& a, const Box& b) {
  const f64 width = smaller(a.x + a.width, b.x + b.width) - larger(a.x, b.x);
  const f64 height = smaller(a.y + a.height, b.y + b.height) - larger(a.y, b.y);
  return from_bits(choose<u64>(smaller(width, height) > 0, bits_of(width * height), 0));
}

DEVICE f64 box_iou(const Box& detection, const Box& object, bool crowd) {
  const f64 shared = intersection(detection, object);
  const f64 own = detection.width * detection.height;
  const f64 iou = shared / (crowd ? own : (own + object.width * object.height) - shared);
  return from_bits(choose<u64>(bits_of(shared) != 0, bits_of(iou), 0));
}
