// Probabilistic IoU: one minus the Hellinger distance of the Gaussians that stand for two oriented boxes.
#include "common/exponential.cuh"
#include "instances/pair_list.cuh"
#include "instances/spatial_index.cuh"

struct Gaussian {
  f64 x, y;
  f64 xx, yy, xy;  // the covariances
};

DEVICE f64 determinant(const Gaussian& gaussian) { return gaussian.xx * gaussian.yy - gaussian.xy * gaussian.xy; }

// A third of the corners' covariance is that of a filled rectangle or parallelogram.
DEVICE Gaussian gaussian_at(const f64* corners, i64 row) {
  const f64* own = corners + 8 * row;
  Gaussian sums = {((own[0] + own[4]) + (own[2] + own[6])) / 4, ((own[1] + own[5]) + (own[3] + own[7])) / 4, 0, 0, 0};
  for (int corner = 0; corner < 4; ++corner) {
    const f64 x = own[2 * corner] - sums.x;
    const f64 y = own[2 * corner + 1] - sums.y;
    sums.xx += x * x;
    sums.yy += y * y;
    sums.xy += x * y;
  }
  return {sums.x, sums.y, sums.xx / 12, sums.yy / 12, sums.xy / 12};
}

// The box that extends `reach` standard deviations from the mean. Rounding moves far less than its margin.
DEVICE Box box_within(const Gaussian& gaussian, f64 reach) {
  const f64 x = reach * sqrt(gaussian.xx) + 1e-9 * fabs(gaussian.x);
  const f64 y = reach * sqrt(gaussian.yy) + 1e-9 * fabs(gaussian.y);
  return {gaussian.x - x, gaussian.y - y, 2 * x, 2 * y};
}

KERNEL(bound_gaussians, const f64* __restrict__ corners,  // [G, 8]
       f64 reach,
       f64* __restrict__ bounds) {  // [G, 4] xywh
  FOR_EACH(gt) {
    const Box bound = box_within(gaussian_at(corners, gt), reach);
    ((Box*)bounds)[gt] = is_bounded(bound) ? bound : Box{0, 0, not_a_number(), not_a_number()};
  }
}

struct GaussianPairs {
  const f64* corners;       // [N, 8] the detections'
  const f64* polygon_area;  // [N] not positive for one that matches nothing
  const f64* gt_corners;    // [G, 8]
};

// Pairs each row with the GTs whose bounds meet its own, and a few others.
KERNEL(list_pairs_by_gaussian, PairList list, SpatialIndex index, GaussianPairs shapes, f64 reach) {
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      const i32 detection = list.order[row];
      if (!(shapes.polygon_area[detection] > 0)) return;
      if (span.end - span.first <= 2) {  // Two pairs cost no more than a look at a node.
        for (i32 position = span.first; position < span.end; ++position) add(gt_at(index, position));
        return;
      }
      const Box box = box_within(gaussian_at(shapes.corners, detection), reach);
      const auto wanted = [&](const IndexNode& node) {
        return children_meeting(node, X_AXIS, {box.x, box.x + box.width}) &
               children_meeting(node, Y_AXIS, {box.y, box.y + box.height});
      };
      search(index, span, wanted, [&](i32 position) { add(gt_at(index, position)); });
    });
  }
}

// A shape without an area is similar to nothing.
DEVICE f64 probabilistic_iou(const Gaussian& one, const Gaussian& other) {
  const Gaussian gap = {one.x - other.x, one.y - other.y, one.xx + other.xx, one.yy + other.yy, one.xy + other.xy};
  if (!(determinant(one) > 0 && determinant(other) > 0 && determinant(gap) > 0)) return 0;
  const f64 distance =
      (gap.yy * gap.x * gap.x + gap.xx * gap.y * gap.y - 2 * gap.xy * gap.x * gap.y) / determinant(gap);
  const f64 likeness = sqrt(4 * sqrt(determinant(one) * determinant(other)) / determinant(gap));
  const f64 bhattacharyya = likeness * exponential(-distance / 4);
  return is_finite(bhattacharyya) ? 1 - sqrt(maximum(1 - bhattacharyya, 0.0)) : 0;
}

KERNEL(measure_gaussians, PairList list, GaussianPairs shapes, f64* __restrict__ iou) {  // [P]
  FOR_EACH(pair) {
    const i64 detection = list.detection[pair];
    iou[pair] = 0;
    if (shapes.polygon_area[detection] > 0)
      iou[pair] =
          probabilistic_iou(gaussian_at(shapes.corners, detection), gaussian_at(shapes.gt_corners, list.gt[pair]));
  }
}
