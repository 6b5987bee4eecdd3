// Boxes: intake, and the IoU of each detection with the objects of its cell.
#include "similarities.cuh"
#include "status.cuh"

KERNEL(intake_boxes, GivenBoxes boxes, i64 refuse_negative,
       i64 first,                      // where the batch's first row lies in the next three
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ box,          // [N, 4] xywh, or null if the boxes stay where they are
       f64* __restrict__ area,         // [N]
       u64* __restrict__ status) {
  FOR_EACH(row) {
    const Box read = image[first + row] < 0 ? Box{} : read_box(boxes, row);
    if (box) ((Box*)box)[first + row] = read;
    const f64 product = area[first + row] = read.width * read.height;
    if (!is_finite((read.x + read.width) + (read.y + read.height) + product)) report_fault(status, row, BAD_BOX);
    if (refuse_negative && smaller(read.width, read.height) < 0) report_fault(status, row, NEGATIVE_BOX);
  }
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
