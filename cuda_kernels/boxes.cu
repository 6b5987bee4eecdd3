// Boxes: intake, and the IoU of listed pairs.
#include "boxes.cuh"
#include "columns.cuh"
#include "grid.cuh"
#include "status.cuh"

enum BoxFormat { XYWH, XYXY, CXCYWH };

// Boxes become xywh in their own number type and are widened after, as training frameworks do.
DEVICE Box read_box(const char* address, i64 stride, i64 type, i64 format) {
  const f64 a = load_number(address, type), b = load_number(address + stride, type);
  const f64 c = load_number(address + 2 * stride, type), d = load_number(address + 3 * stride, type);
  if (format == XYWH) return {a, b, c, d};
  if (format == XYXY) return {a, b, round_as(c - a, type), round_as(d - b, type)};
  return {round_as(a - round_as(0.5 * c, type), type), round_as(b - round_as(0.5 * d, type), type), c, d};
}

KERNEL(intake_boxes, Column boxes, i64 format, i64 refuse_negative,
       const i32* __restrict__ image,  // [N]
       f64* __restrict__ box,          // [N, 4] xywh
       f64* __restrict__ area,         // [N]
       u64* __restrict__ status) {
  FOR_EACH(row) {
    const char* address = address_of(boxes, row);
    const Box read = image[row] < 0          ? Box{}
                     : boxes.type == FLOAT32 ? read_box(address, boxes.part_stride, FLOAT32, format)  // the usual case
                                             : read_box(address, boxes.part_stride, boxes.type, format);
    ((Box*)box)[row] = read;
    const f64 product = area[row] = read.width * read.height;
    if (!is_finite((read.x + read.width) + (read.y + read.height) + product)) report_fault(status, row, BAD_BOX);
    if (refuse_negative && smaller(read.width, read.height) < 0) report_fault(status, row, NEGATIVE_BOX);
  }
}

KERNEL(measure_boxes,
       const i32* __restrict__ pair_detection, const i32* __restrict__ pair_object,  // [P]
       const f64* __restrict__ detection_box,                                        // [N, 4]
       const f64* __restrict__ object_box, const u8* __restrict__ object_flags,      // [G, 4], [G]
       f64* __restrict__ similarity) {                                               // [P]
  FOR_EACH(pair) {
    const i32 object = pair_object[pair];
    similarity[pair] =
        box_iou(box_at(detection_box, pair_detection[pair]), box_at(object_box, object), object_flags[object] & CROWD);
  }
}
