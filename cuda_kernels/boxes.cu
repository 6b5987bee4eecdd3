// Boxes: intake, and the IoU of each detection with the objects of its cell.
#include "given_boxes.cuh"
#include "similarities.cuh"
#include "status.cuh"

KERNEL(intake_boxes, GivenBoxes boxes, i64 is_ground_truth, i64 refuse_negative,
       i64 first,                      // where the batch's first row lies in the next three
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ box,          // [N, 4] xywh
       f64* __restrict__ area,         // [N]
       u64* __restrict__ status) {
  u64 notes = 0;
  FOR_EACH(row) {
    const bool kept = image[first + row] >= 0;
    const Box read = kept ? read_box(boxes, row) : Box{};
    ((Box*)box)[first + row] = read;
    const f64 product = area[first + row] = read.width * read.height;
    if (!is_finite((read.x + read.width) + (read.y + read.height) + product)) report_fault(status, row, BAD_BOX);
    else if (refuse_negative && smaller(read.width, read.height) < 0) report_fault(status, row, NEGATIVE_BOX);
    if (is_ground_truth && kept) {
      notes |= read.width > read.x && read.height > read.y ? 0 : NO_CORNERS;
      notes |= 4 * read.x < read.width ? NEAR_ORIGIN : 0;
      notes |= 2 * read.x > read.width && 2 * read.y > read.height ? FAR_FROM_ORIGIN : 0;
    }
  }
  report_notes(status, notes);
}

// Each span is a whole cell, and the IoUs are written in the objects' given order.
KERNEL(measure_boxes, BoxIous ious, Objects objects, const i32* __restrict__ span_first,  // [N]
       const i64* __restrict__ offsets,                                                   // [N + 1]
       f64* __restrict__ similarity) {                                                    // [P]
  FOR_EACH(row) {
    const i64 first_pair = offsets[row], pairs = offsets[row + 1] - first_pair;
    if (!pairs) continue;
    for (i64 pair = first_pair; pair < first_pair + pairs; ++pair) similarity[pair] = 0;
    const Span span = {span_first[row], (i32)(span_first[row] + pairs)};
    const IousOfBox iou = similarities_of(ious, objects, row, span, EPSILON);  // so low that any overlap passes
    iou.each([&](i32 place) { similarity[first_pair + (iou.object(place) - span.first)] = iou.to(place); });
  }
}
