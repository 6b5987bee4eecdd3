// The two sources of a ranked detection's similarity to the GTs that it might match.
//
// A detection's span is a range of positions: those of the spatial index for box IoU, and those of its own list of
// pairs for any other similarity. The GTs at those positions are in no particular order, so ties go by the GTs'
// numbers.
//
// `similarities_of` gives something with four methods. `each(visit)` lists, in ascending order, at least those
// positions of the span whose similarity reaches the threshold. `gt(position)` is the GT there, and `to(position)` its
// similarity. `may_reach(position)` is a cheap test of a listed position, which never wrongly says no.
#pragma once
#include "common/grid.cuh"
#include "instances/spatial_index.cuh"

// Box IoU is cheaper to compute again than to store.
struct BoxIous {
  const i32* order;  // [N] each ranked row's position in `boxes`
  const f64* boxes;  // [N, 4]
  SpatialIndex index;
};

struct IousOfBox {
  const SpatialIndex& index;
  const f64* gt_box;
  const u8* gt_flags;
  Box box;
  Span span;
  f64 threshold;

  template <typename Visit>
  DEVICE void each(Visit visit) const {
    search_by_iou(index, span, box, threshold, visit);
  }
  DEVICE i32 gt(i32 position) const { return gt_at(index, position); }
  DEVICE bool may_reach(i32 position) const {
    const bool over_detection = gt_flags[gt(position)] & IOU_OVER_DETECTION;
    return (threshold <= 0) | box_iou_may_reach(box, box_at(gt_box, gt(position)), over_detection, threshold);
  }
  DEVICE f64 to(i32 position) const {
    return box_iou(box, box_at(gt_box, gt(position)), gt_flags[gt(position)] & IOU_OVER_DETECTION);
  }
};

DEVICE IousOfBox similarities_of(const BoxIous& ious, const GroundTruth& ground_truth, i64 row, Span span,
                                 f64 threshold) {
  return {ious.index, ground_truth.box, ground_truth.flags, box_at(ious.boxes, ious.order[row]), span, threshold};
}

// On the CPU this saves up to a sixth of `find_spans` and a quarter of `match_boxes`.
DEVICE void prefetch_box(const BoxIous& ious, i64 row) { prefetch(ious.boxes + 4 * (i64)ious.order[row]); }

DEVICE i32 gt_in_span(const BoxIous& ious, i64, i32 position) { return gt_at(ious.index, position); }

// Any other similarity is measured first, for every listed pair of a detection and a GT.
struct Pairs {
  const i32* first;        // [N] the position of each row's first pair
  const i64* offsets;      // [N + 1] each row's first pair
  OPTIONAL const i32* gt;  // [P], or null if each pair's position is the number of its GT
  const f64* similarity;   // [P]
};

struct PairsOfRow {
  const i32* pair_gt;
  const f64* similarity;
  i64 offset;  // from a position to its pair
  Span span;
  f64 threshold;

  template <typename Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll 1
    for (i32 position = span.first; position < span.end; ++position)
      if (to(position) >= threshold) visit(position);
  }
  DEVICE i32 gt(i32 position) const { return pair_gt ? pair_gt[offset + position] : position; }
  DEVICE bool may_reach(i32) const { return true; }
  DEVICE f64 to(i32 position) const { return similarity[offset + position]; }
};

DEVICE i32 gt_in_span(const Pairs& pairs, i64 row, i32 position) {
  return pairs.gt ? pairs.gt[pairs.offsets[row] + (position - pairs.first[row])] : position;
}

DEVICE PairsOfRow similarities_of(const Pairs& pairs, const GroundTruth&, i64 row, Span span, f64 threshold) {
  const i64 offset = pairs.offsets[row] - pairs.first[row];
  while (span.first < span.end && pairs.similarity[offset + span.first] < threshold) ++span.first;
  while (span.first < span.end && pairs.similarity[offset + span.end - 1] < threshold) --span.end;
  return {pairs.gt, pairs.similarity, offset, span, threshold};
}
