// Boxes: intake, and the IoU of each detection with a span of objects.
#include "given_boxes.cuh"
#include "grid.cuh"
#include "status.cuh"

KERNEL(intake_boxes, GivenBoxes boxes, i64 refuse_negative,
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ box,          // [N, 4] xywh, or null if the boxes stay where they are
       f64* __restrict__ area,         // [N]
       u64* __restrict__ status) {
  FOR_EACH(row) {
    const Box read = image[row] < 0 ? Box{} : read_box(boxes, row);
    if (box) ((Box*)box)[row] = read;
    const f64 product = area[row] = read.width * read.height;
    if (!is_finite((read.x + read.width) + (read.y + read.height) + product)) report_fault(status, row, BAD_BOX);
    if (refuse_negative && smaller(read.width, read.height) < 0) report_fault(status, row, NEGATIVE_BOX);
  }
}

KERNEL(measure_boxes, const i32* __restrict__ order, const i32* __restrict__ span_first,  // [N]
       const i64* __restrict__ offsets,                                                   // [N + 1]
       GivenBoxes boxes, const f64* __restrict__ object_box, const u8* __restrict__ object_flags,
       f64* __restrict__ similarity) {  // [P]
  FOR_EACH(row) {
    if (offsets[row] == offsets[row + 1]) continue;
    const Box detection = read_box(boxes, order[row]);
    for (i64 pair = offsets[row], object = span_first[row]; pair < offsets[row + 1]; ++pair, ++object)
      similarity[pair] = box_iou(detection, box_at(object_box, object), object_flags[object] & CROWD);
  }
}
