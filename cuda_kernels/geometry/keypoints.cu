// Keypoints: intake, and object keypoint similarity (OKS).
#include "common/boxes.cuh"
#include "common/columns.cuh"
#include "common/exponential.cuh"
#include "common/given_boxes.cuh"
#include "common/grid.cuh"
#include "common/status.cuh"
#include "instances/pair_list.cuh"
#include "instances/spatial_index.cuh"

// The column's parts are joints. Each has an x, a y and a visibility, which are `value_stride` bytes apart.
struct KeypointInput {
  Column column;
  i64 joints;  // J
  i64 value_stride;
};

struct WrittenKeypoints {
  const i32* image;
  f64* points;            // [N, J, 2]
  f64* box;               // [N, 4] the box around the points, from which loadRes takes a detection's area
  f64* area;              // [N]
  OPTIONAL u8* labelled;  // [N, J]
  OPTIONAL u8* facts;     // [N] for ground truth only
};

DEVICE f64 joint_value(const KeypointInput& given, const char* row, i64 joint, int which, i64 type) {
  return load_number(row + joint * given.column.part_stride + which * given.value_stride, type);
}

// Copies one row's points. Returns the box around all of them, labelled or not, or NaN unless all are finite.
DEVICE Box copy_points(const KeypointInput given, const char* row, i64 type, f64* __restrict__ points) {
  Interval across = {joint_value(given, row, 0, 0, type), joint_value(given, row, 0, 0, type)};
  Interval down = {joint_value(given, row, 0, 1, type), joint_value(given, row, 0, 1, type)};
  bool finite = true;
  for (i64 joint = 0; joint < given.joints; ++joint) {
    const f64 x = joint_value(given, row, joint, 0, type);
    const f64 y = joint_value(given, row, joint, 1, type);
    points[2 * joint] = x;
    points[2 * joint + 1] = y;
    across = {minimum(across.low, x), maximum(across.high, x)};
    down = {minimum(down.low, y), maximum(down.high, y)};
    finite &= is_finite(x + y);
  }
  return {across.low, down.low, finite ? across.high - across.low : not_a_number(), down.high - down.low};
}

KERNEL(intake_keypoints, KeypointInput given, WrittenKeypoints out, Status* status) {
  const i64 type = given.column.type;
  FOR_EACH(row) {
    if (out.image[row] < 0) continue;
    const char* address = address_of(given.column, row);
    f64* points = out.points + 2 * row * given.joints;
    // The usual type is passed as a constant, which takes the switch on the type out of each load.
    const Box around =
        type == FLOAT32 ? copy_points(given, address, FLOAT32, points) : copy_points(given, address, type, points);
    ((Box*)out.box)[row] = around;
    out.area[row] = around.width * around.height;
    if (!is_finite(around.width * around.height)) report_fault(status, row, BAD_KEYPOINTS);
    if (!out.labelled) continue;
    bool any_labelled = false;
    for (i64 joint = 0; joint < given.joints; ++joint) {
      const f64 visibility = joint_value(given, address, joint, 2, type);
      if (!is_finite(visibility)) report_fault(status, row, BAD_KEYPOINTS);
      out.labelled[row * given.joints + joint] = visibility > 0;
      any_labelled |= visibility > 0;
    }
    if (out.facts && !any_labelled && !(out.facts[row] & COUNTS_KEYPOINTS)) out.facts[row] |= HAS_NO_KEYPOINTS;
  }
}

// OKS reads a GT's box only in place of an area or of labelled keypoints. Where it does not, and the box is absent or
// unsound, the box around the points stays.
KERNEL(intake_pose_boxes, BoxInput boxes, Column areas, i64 joints, WrittenKeypoints out, Status* status) {
  u64 notes = 0;
  FOR_EACH(row) {
    if (out.image[row] < 0) continue;
    const f64 area = read_number(areas, row);
    const bool has_area = area == area && area != -1;  // Either may stand for "not given".
    bool any_labelled = false;
    for (i64 joint = 0; joint < joints && !any_labelled; ++joint) any_labelled = out.labelled[row * joints + joint];
    const bool is_needed = !has_area || !any_labelled;
    if (!boxes.column.data) {
      if (is_needed) report_fault(status, row, NO_POSE_BOX);
      continue;
    }
    const Box box = read_box(boxes, row);
    const bool finite = is_finite((box.x + box.width) + (box.y + box.height) + box.width * box.height);
    if (!is_needed && !(finite && minimum(box.width, box.height) > 0)) continue;
    BoxInput checked = boxes;
    checked.refuse_negative = boxes.refuse_negative && !has_area;
    notes |= take_box(checked, row, true, out.box + 4 * row, out.area + row, status);
  }
  report_notes(status, notes);
}

struct Poses {
  const f64* points;   // [G, J, 2]
  const u8* labelled;  // [G, J]
  const f64* box;      // [G, 4]
  const f64* area;     // [G]
};

// Widens `covered` to where a detection's joint must lie on one axis to be within `reach` of the interval between two
// ends.
DEVICE void cover(Interval& covered, f64 one_end, f64 other_end, f64 reach) {
  const f64 margin = reach + 1e-9 * (fabs(one_end) + fabs(other_end)) + 1e-100;  // Rounding moves far less.
  covered.low = minimum(covered.low, minimum(one_end, other_end) - margin);
  covered.high = maximum(covered.high, maximum(one_end, other_end) + margin);
}

// Gives each GT a box in which a detection must have a joint, if their OKS is to reach some threshold.
//
// OKS is a mean of terms exp(-d^2 / (2 * variance * area)), so at least one term must reach the threshold too. That
// joint lies within sqrt(-2 * ln(threshold) * variance * area) of the GT's own, or of its widened box if none is
// labelled.
KERNEL(bound_keypoints, Poses poses, i64 joints,
       const f64* __restrict__ reaches,  // [J] that distance for an area of 1
       f64* __restrict__ bounds) {       // [G, 4] xywh
  FOR_EACH(gt) {
    const f64* points = poses.points + 2 * joints * gt;
    const f64 side = sqrt(maximum(poses.area[gt], 0.0) + EPSILON);
    Interval x = {1e308, -1e308};
    Interval y = x;
    f64 longest = 0;
    bool any_labelled = false;
    for (i64 joint = 0; joint < joints; ++joint) {
      longest = maximum(longest, reaches[joint]);
      if (!poses.labelled[joints * gt + joint]) continue;
      any_labelled = true;
      cover(x, points[2 * joint], points[2 * joint], reaches[joint] * side);
      cover(y, points[2 * joint + 1], points[2 * joint + 1], reaches[joint] * side);
    }
    if (!any_labelled) {
      const Box box = box_at(poses.box, gt);
      cover(x, box.x - box.width, box.x + box.width * 2, longest * side);
      cover(y, box.y - box.height, box.y + box.height * 2, longest * side);
    }
    Box bound = {x.low, y.low, x.high - x.low, y.high - y.low};
    // A negative area makes the terms grow with distance, so there is no bound.
    if (poses.area[gt] < 0 || !is_bounded(bound)) bound = {0, 0, not_a_number(), not_a_number()};
    ((Box*)bounds)[gt] = bound;
  }
}

// Pairs each row with the GTs in whose bounds it has a joint, and a few others. The joints are looked up one by one,
// because models put those that they did not find at the origin, and a box around them all would then cover the image.
KERNEL(list_pairs_by_joints, PairList list, SpatialIndex index, const f64* __restrict__ points, i64 joints) {
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      if (span.end - span.first <= 8) {  // Measuring so few costs less than looking every joint up twice.
        for (i32 position = span.first; position < span.end; ++position) add(gt_at(index, position));
        return;
      }
      const f64* own = points + 2 * joints * list.order[row];
      const auto wanted = [&](const IndexNode& node) {
        u64 children = 0;
        for (i64 joint = 0; joint < joints; ++joint) {
          const f64 x = own[2 * joint];
          const f64 y = own[2 * joint + 1];
          children |= children_meeting(node, X_AXIS, {x, x}) & children_meeting(node, Y_AXIS, {y, y});
        }
        return children;
      };
      search(index, span, wanted, [&](i32 position) { add(gt_at(index, position)); });
    });
  }
}

// Each pair is an item. A term's two divisions must stay as they are to give the reference's bits, so a bound that
// only multiplies settles the pairs that are far apart first.
KERNEL(measure_keypoints, PairList list,
       const f64* __restrict__ points,  // [N, J, 2] the detections'
       Poses poses, i64 joints,
       const f64* __restrict__ variances,  // [2, J] (2 sigma)^2, and its reciprocal
       f64 threshold,                      // An OKS below this may be given as 0.
       f64* __restrict__ oks) {            // [P]
  FOR_EACH(pair) {
    const i64 gt = list.gt[pair];
    const f64* detected = points + 2 * joints * list.detection[pair];
    const f64* wanted = poses.points + 2 * joints * gt;
    const u8* labelled = poses.labelled + joints * gt;
    const Box box = box_at(poses.box, gt);
    i64 labelled_count = 0;
    for (i64 joint = 0; joint < joints; ++joint) labelled_count += labelled[joint];
    const i64 terms = labelled_count ? labelled_count : joints;

    if (labelled_count && poses.area[gt] > 0) {  // Most pairs are far apart, and e^-x lies below its chords.
      const f64 scale = 0.5 / (poses.area[gt] + EPSILON);
      f64 most = 0;
      for (i64 joint = 0; joint < joints; ++joint) {
        const f64 dx = detected[2 * joint] - wanted[2 * joint];
        const f64 dy = detected[2 * joint + 1] - wanted[2 * joint + 1];
        const f64 x = (dx * dx + dy * dy) * variances[joints + joint] * scale;
        most += labelled[joint] * maximum(maximum(1 - 0.632 * x, 0.527 - 0.159 * x), 0.05);
      }
      if (most < threshold * terms * (1 - 1e-9)) {
        oks[pair] = 0;
        continue;
      }
    }

    i64 joint = -1;
    const auto next_term = [&] {
      do ++joint;
      while (labelled_count && !labelled[joint]);
      const f64 x = detected[2 * joint];
      const f64 y = detected[2 * joint + 1];
      f64 dx = x - wanted[2 * joint];
      f64 dy = y - wanted[2 * joint + 1];
      if (!labelled_count) {  // The distance is then to the box, widened by its own size on each side.
        dx = maximum(0.0, (box.x - box.width) - x) + maximum(0.0, x - (box.x + box.width * 2));
        dy = maximum(0.0, (box.y - box.height) - y) + maximum(0.0, y - (box.y + box.height * 2));
      }
      return exponential(-((dx * dx + dy * dy) / variances[joint] / (poses.area[gt] + EPSILON) / 2));
    };
    // NumPy adds eight strided sums in pairs, and then the leftovers in order.
    f64 sums[8] = {};
    for (i64 round = 0; round < terms / 8; ++round)
      for (f64& partial : sums) partial += next_term();
    f64 sum = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
    for (i64 leftover = 0; leftover < terms % 8; ++leftover) sum += next_term();
    oks[pair] = sum / terms;
  }
}
