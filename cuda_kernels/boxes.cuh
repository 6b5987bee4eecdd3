// Box IoU, in the reference's order of operations.
#pragma once
#include "prelude.cuh"

struct Box {
  f64 x, y, width, height;
};

DEVICE Box box_at(const f64* boxes, i64 row) {
  return {boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3]};
}

// 0 if the boxes share no area.
DEVICE f64 intersection(const Box& a, const Box& b) {
  const f64 width = smaller(a.x + a.width, b.x + b.width) - larger(a.x, b.x);
  const f64 height = smaller(a.y + a.height, b.y + b.height) - larger(a.y, b.y);
  return smaller(width, height) > 0 ? width * height : 0;
}

DEVICE f64 box_iou(const Box& detection, const Box& object, bool crowd) {
  const f64 shared = intersection(detection, object);
  if (shared == 0) return 0;
  const f64 own = detection.width * detection.height;
  return shared / (crowd ? own : (own + object.width * object.height) - shared);
}

// An IoU of `floor` takes that fraction of the detection's width and of its height, crowd or not. So the object must
// reach that far in from each side: at 0.5, to the centre. Few objects do, and it takes no product to tell.
struct Core {
  Pair low, high;
};

DEVICE Core core_of(const Box& box, f64 floor) {
  const f64 across = floor * box.width - 1e-9 * (fabs(box.x) + box.width);  // less a margin for rounding
  const f64 down = floor * box.height - 1e-9 * (fabs(box.y) + box.height);
  return {Pair{box.x + across, box.y + down}, Pair{box.x + box.width - across, box.y + box.height - down}};
}

DEVICE bool reaches(const f64* box, const Core& core) {
  const Pair corner = {box[0], box[1]}, size = {box[2], box[3]};
  return all_at_most(core.low, corner + size, corner, core.high);
}
