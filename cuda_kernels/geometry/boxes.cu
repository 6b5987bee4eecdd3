// Boxes: their intake beside another geometry, and the IoU of each detection with the GTs of its cell.
#include "common/given_boxes.cuh"
#include "instances/pair_list.cuh"
#include "instances/similarities.cuh"

KERNEL(intake_boxes, BoxInput boxes,
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ box,          // [N, 4] xywh
       f64* __restrict__ area,         // [N]
       Status* status) {
  u64 notes = 0;
  FOR_EACH(row) notes |= take_box(boxes, row, image[row] >= 0, box + 4 * row, area + row, status);
  report_notes(status, notes);
}

// Pairs each row with the GTs whose box IoU reaches the `threshold` that its span was found with. At a threshold of 0
// those are all the GTs of its cell, and they are listed in their given order, as retained IoUs are stored.
KERNEL(list_pairs_by_box, PairList list, BoxIous ious, GroundTruth ground_truth, f64 threshold) {
  FOR_EACH(row) {
    list_pairs(list, row, [&](Span span, auto add) {
      if (threshold <= 0) {
        for (i32 gt = span.first; gt < span.end; ++gt) add(gt);
      } else if (span.end - span.first <= 2) {  // Both ends of a span are known to reach the threshold.
        for (i32 position = span.first; position < span.end; ++position) add(gt_at(ious.index, position));
      } else {
        const IousOfBox iou = similarities_of(ious, ground_truth, row, span, threshold);
        iou.each([&](i32 position) {
          if (iou.may_reach(position)) add(iou.gt(position));
        });
      }
    });
  }
}

// Each span is a whole cell, and the IoUs are written in the GTs' given order.
KERNEL(measure_boxes, PairList list, BoxIous ious, GroundTruth ground_truth, f64* __restrict__ iou) {  // [P]
  FOR_EACH(row) {
    const i64 first_pair = list.offsets[row];
    const i64 pairs = list.offsets[row + 1] - first_pair;
    if (!pairs) continue;
    for (i64 pair = first_pair; pair < first_pair + pairs; ++pair) iou[pair] = 0;
    const Span span = {list.span_first[row], (i32)(list.span_first[row] + pairs)};
    const IousOfBox of_box = similarities_of(ious, ground_truth, row, span, EPSILON);  // Any overlap reaches that.
    of_box.each([&](i32 position) { iou[first_pair + (of_box.gt(position) - span.first)] = of_box.to(position); });
  }
}
