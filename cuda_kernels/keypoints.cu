// Keypoints: intake, and object keypoint similarity (OKS).
#include "boxes.cuh"
#include "columns.cuh"
#include "grid.cuh"
#include "pair_list.cuh"
#include "spatial_index.cuh"
#include "status.cuh"

// A column whose parts are joints, each of x, y and visibility, `value_stride` bytes apart.
struct Joints {
  Column column;
  i64 count;  // J
  i64 value_stride;
};

DEVICE f64 joint_value(const Joints& joints, const char* row, i64 joint, int which, i64 type) {
  return load_number(row + joint * joints.column.part_stride + which * joints.value_stride, type);
}

// Copies one row's points. Returns the box around all of them, labelled or not, or NaN unless all are finite.
DEVICE Box copy_points(const Joints joints, const char* row, i64 type, f64* __restrict__ points) {
  f64 left = joint_value(joints, row, 0, 0, type), top = joint_value(joints, row, 0, 1, type), right = left, bottom = top;
  bool finite = true;
  for (i64 joint = 0; joint < joints.count; ++joint) {
    const f64 x = points[2 * joint] = joint_value(joints, row, joint, 0, type);
    const f64 y = points[2 * joint + 1] = joint_value(joints, row, joint, 1, type);
    left = smaller(left, x), right = larger(right, x), top = smaller(top, y), bottom = larger(bottom, y);
    finite &= is_finite(x + y);
  }
  return {left, top, finite ? right - left : not_a_number(), bottom - top};
}

// The box is where loadRes takes a detection's area from.
KERNEL(intake_keypoints, Joints joints, const i32* __restrict__ image,
       f64* __restrict__ points,  // [N, J, 2]
       f64* __restrict__ box, f64* __restrict__ area, u64* __restrict__ status) {
  FOR_EACH(row) {
    if (image[row] < 0) continue;
    const char* address = address_of(joints.column, row);
    f64* own = points + 2 * row * joints.count;
    const Box around = joints.column.type == FLOAT32 ? copy_points(joints, address, FLOAT32, own)  // unswitched
                                                     : copy_points(joints, address, joints.column.type, own);
    ((Box*)box)[row] = around;
    if (!is_finite(area[row] = around.width * around.height)) report_fault(status, row, BAD_KEYPOINTS);
  }
}

// An object with no labelled joint is ignored, unless its file counted some.
KERNEL(intake_visibility, Joints joints, const i32* __restrict__ image,
       u8* __restrict__ labelled,  // [G, J]
       u8* __restrict__ flags, u64* __restrict__ status) {
  FOR_EACH(row) {
    if (image[row] < 0) continue;
    bool any = false;
    for (i64 joint = 0; joint < joints.count; ++joint) {
      const f64 visibility = joint_value(joints, address_of(joints.column, row), joint, 2, joints.column.type);
      if (!is_finite(visibility)) report_fault(status, row, BAD_KEYPOINTS);
      any |= labelled[row * joints.count + joint] = visibility > 0;
    }
    if (!any && !(flags[row] & COUNTED_JOINTS)) flags[row] |= IGNORED;
  }
}

// e^x to within an ULP, from plain sums and products. The libraries' exp differs between the two devices.
DEVICE f64 exponential(f64 x) {
  if (!(x > -708)) return 0;
  x = smaller(x, 700.0);
  const f64 doublings = floor(x * 1.4426950408889634 + 0.5);
  const f64 rest = (x - doublings * 0.693145751953125) - doublings * 1.4286068203094173e-06;  // ln 2, in two parts
  f64 series = 0, factorial = 6227020800.0;
#pragma unroll
  for (int power = 13; power >= 2; factorial /= power--) series = series * rest + 1 / factorial;
  return (1 + (rest + rest * rest * series)) * from_bits((u64)((i64)doublings + 1023) << 52);
}

struct Figures {
  const f64* points;   // [G, J, 2]
  const u8* labelled;  // [G, J]
  const f64* box;      // [G, 4]
  const f64* area;     // [G]
};

// In a crowded image the skeletons are read in an order that a CPU cannot foresee, and they outgrow its caches.
const i64 SKELETONS_AHEAD = 4;

DEVICE void prefetch_skeleton(const f64* points, i64 joints, i64 row) {
  for (i64 joint = 0; joint < joints; joint += 4) prefetch(points + 2 * (joints * row + joint));  // 64 bytes apart
}

// Where a detection's joint must lie on one axis to be within `reach` of the interval between two ends.
DEVICE void cover(Interval& covered, f64 one_end, f64 other_end, f64 reach) {
  const f64 margin = reach + 1e-9 * (fabs(one_end) + fabs(other_end)) + 1e-100;  // far more than rounding can move
  covered.low = smaller(covered.low, smaller(one_end, other_end) - margin);
  covered.high = larger(covered.high, larger(one_end, other_end) + margin);
}

// Gives each object a box in which a detection must have a joint, if their OKS is to reach some floor.
//
// OKS is a mean of terms exp(-d^2 / (2 * variance * area)), so at least one term must reach the floor too. That joint
// lies within sqrt(-2 * ln(floor) * variance * area) of the object's own, or of its widened box if none is labelled.
KERNEL(bound_keypoints, Figures objects, i64 joints,
       const f64* __restrict__ reaches,  // [J] that distance for an area of 1
       f64* __restrict__ bounds) {       // [G, 4] xywh
  FOR_EACH(object) {
    const f64* points = objects.points + 2 * joints * object;
    const f64 side = sqrt(larger(objects.area[object], 0.0) + EPSILON);
    Interval x = {1e308, -1e308};
    Interval y = x;
    f64 longest = 0;
    bool any_labelled = false;
    for (i64 joint = 0; joint < joints; ++joint) {
      longest = larger(longest, reaches[joint]);
      if (!objects.labelled[joints * object + joint]) continue;
      any_labelled = true;
      cover(x, points[2 * joint], points[2 * joint], reaches[joint] * side);
      cover(y, points[2 * joint + 1], points[2 * joint + 1], reaches[joint] * side);
    }
    if (!any_labelled) {
      const Box box = box_at(objects.box, object);
      cover(x, box.x - box.width, box.x + box.width * 2, longest * side);
      cover(y, box.y - box.height, box.y + box.height * 2, longest * side);
    }
    Box bound = {x.low, y.low, x.high - x.low, y.high - y.low};
    // A negative area makes the terms grow with distance, so there is no bound.
    if (objects.area[object] < 0 || !is_bounded(bound)) bound = {0, 0, not_a_number(), not_a_number()};
    ((Box*)bounds)[object] = bound;
  }
}

// Pairs each row with the objects in whose bounds it has a joint, and a few others. The joints are looked up one by one,
// because models put those that they did not find at the origin, and a box around them all would then cover the image.
KERNEL(list_pairs_by_joints, PairList list, SpatialIndex index, const f64* __restrict__ detected_points, i64 joints) {
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      if (span.end - span.first <= 8) {  // measuring so few costs less than looking every joint up twice
        for (i32 place = span.first; place < span.end; ++place) add(object_at(index, place));
        return;
      }
      prefetch_skeleton(detected_points, joints, list.order[smaller(row + SKELETONS_AHEAD, ITEMS_END - 1)]);
      const f64* points = detected_points + 2 * joints * list.order[row];
      const auto wanted = [&](const IndexNode& node) {
        u64 children = 0;
        for (i64 joint = 0; joint < joints; ++joint) {
          const f64 x = points[2 * joint];
          const f64 y = points[2 * joint + 1];
          children |= children_meeting(node, X_AXIS, {x, x}) & children_meeting(node, Y_AXIS, {y, y});
        }
        return children;
      };
      search(index, span, wanted, [&](i32 place) { add(object_at(index, place)); });
    });
  }
}

KERNEL(measure_keypoints, const i32* __restrict__ pair_detection, const i32* __restrict__ pair_object,  // [P]
       const f64* __restrict__ detected_points,                                                        // [N, J, 2]
       Figures objects, i64 joints,
       const f64* __restrict__ variances,  // [2, J]: (2 sigma)^2, and its reciprocal
       f64 least,                          // a similarity below this may be given as 0
       f64* __restrict__ similarity) {
  FOR_EACH(pair) {
    const i64 soon = smaller(pair + SKELETONS_AHEAD, ITEMS_END - 1);
    prefetch_skeleton(detected_points, joints, pair_detection[soon]);
    prefetch_skeleton(objects.points, joints, pair_object[soon]);
    prefetch(objects.labelled + joints * pair_object[soon]);
    prefetch(objects.area + pair_object[soon]);
    const i64 object = pair_object[pair];
    const f64* found = detected_points + 2 * joints * pair_detection[pair];
    const f64* wanted = objects.points + 2 * joints * object;
    const u8* labelled = objects.labelled + joints * object;
    const Box box = box_at(objects.box, object);
    i64 labelled_count = 0;
    for (i64 joint = 0; joint < joints; ++joint) labelled_count += labelled[joint];
    const i64 terms = labelled_count ? labelled_count : joints;

    if (labelled_count && objects.area[object] > 0) {  // most pairs are far apart, and e^-x lies below its chords
      const f64 scale = 0.5 / (objects.area[object] + EPSILON);
      f64 most = 0;
      for (i64 joint = 0; joint < joints; ++joint) {
        const f64 dx = found[2 * joint] - wanted[2 * joint], dy = found[2 * joint + 1] - wanted[2 * joint + 1];
        const f64 x = (dx * dx + dy * dy) * variances[joints + joint] * scale;
        most += labelled[joint] * larger(larger(1 - 0.632 * x, 0.527 - 0.159 * x), 0.05);
      }
      if (most < least * terms * (1 - 1e-9)) {
        similarity[pair] = 0;
        continue;
      }
    }

    i64 joint = -1;
    const auto next_term = [&] {
      do ++joint;
      while (labelled_count && !labelled[joint]);
      const f64 x = found[2 * joint], y = found[2 * joint + 1];
      f64 dx = x - wanted[2 * joint], dy = y - wanted[2 * joint + 1];
      if (!labelled_count) {  // the distance outside the box, widened by its own size on each side
        dx = larger(0.0, (box.x - box.width) - x) + larger(0.0, x - (box.x + box.width * 2));
        dy = larger(0.0, (box.y - box.height) - y) + larger(0.0, y - (box.y + box.height * 2));
      }
      return exponential(-((dx * dx + dy * dy) / variances[joint] / (objects.area[object] + EPSILON) / 2));
    };
    // NumPy's sum: eight strided lanes joined in pairs, then the leftovers in order.
    f64 lanes[8] = {};
    for (i64 round = 0; round < terms / 8; ++round)
      for (f64& lane : lanes) lane += next_term();
    f64 sum = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
    for (i64 leftover = 0; leftover < terms % 8; ++leftover) sum += next_term();
    similarity[pair] = sum / terms;
  }
}
