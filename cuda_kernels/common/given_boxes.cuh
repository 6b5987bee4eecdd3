// Boxes as the caller gave them, in any format, number type and strides.
#pragma once
#include "common/boxes.cuh"
#include "common/columns.cuh"
#include "common/status.cuh"

enum BoxFormat { XYWH, XYXY, CXCYWH };

struct BoxInput {
  Column column;
  i64 format;
  i64 is_ground_truth;
  i64 refuse_negative;
};

// Boxes become xywh in their own number type and are widened after, as training frameworks do.
DEVICE Box convert_box(const char* address, i64 stride, i64 type, i64 format) {
  const f64 a = load_number(address, type);
  const f64 b = load_number(address + stride, type);
  const f64 c = load_number(address + 2 * stride, type);
  const f64 d = load_number(address + 3 * stride, type);
  if (format == XYWH) return {a, b, c, d};
  if (format == XYXY) return {a, b, round_as(c - a, type), round_as(d - b, type)};
  return {round_as(a - round_as(0.5 * c, type), type), round_as(b - round_as(0.5 * d, type), type), c, d};
}

// The usual types are passed as constants, which takes the switch on the type out of each load.
DEVICE Box read_box(const BoxInput& boxes, i64 row) {
  const char* address = address_of(boxes.column, row);
  const i64 stride = boxes.column.part_stride;
  if (boxes.column.type == FLOAT32) return convert_box(address, stride, FLOAT32, boxes.format);
  if (boxes.column.type == FLOAT64) return convert_box(address, stride, FLOAT64, boxes.format);
  return convert_box(address, stride, boxes.column.type, boxes.format);
}

// Copies and checks one row's box and area, and returns its notes. A row that is not kept gets an empty box.
DEVICE u64 take_box(const BoxInput& boxes, i64 row, bool kept, f64* box_out, f64* area_out, Status* status) {
  const Box box = kept ? read_box(boxes, row) : Box{};
  const f64 area = box.width * box.height;
  *(Box*)box_out = box;
  *area_out = area;
  if (!is_finite((box.x + box.width) + (box.y + box.height) + area))
    report_fault(status, row, BAD_BOX);
  else if (boxes.refuse_negative && minimum(box.width, box.height) < 0)
    report_fault(status, row, NEGATIVE_BOX);
  if (!boxes.is_ground_truth || !kept) return 0;
  u64 notes = box.width > box.x && box.height > box.y ? 0 : NO_CORNERS;
  notes |= 4 * box.x < box.width ? NEAR_ORIGIN : 0;
  notes |= 2 * box.x > box.width && 2 * box.y > box.height ? FAR_FROM_ORIGIN : 0;
  return notes;
}
