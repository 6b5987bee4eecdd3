// Boxes as the caller gave them, in any format, number type and strides.
#pragma once
#include "boxes.cuh"
#include "columns.cuh"

enum BoxFormat { XYWH, XYXY, CXCYWH };

struct GivenBoxes {
  Column column;
  i64 format;
};

// Boxes become xywh in their own number type and are widened after, as training frameworks do.
DEVICE Box convert_box(const char* address, i64 stride, i64 type, i64 format) {
  const f64 a = load_number(address, type), b = load_number(address + stride, type);
  const f64 c = load_number(address + 2 * stride, type), d = load_number(address + 3 * stride, type);
  if (format == XYWH) return {a, b, c, d};
  if (format == XYXY) return {a, b, round_as(c - a, type), round_as(d - b, type)};
  return {round_as(a - round_as(0.5 * c, type), type), round_as(b - round_as(0.5 * d, type), type), c, d};
}

DEVICE Box read_box(const GivenBoxes& boxes, i64 row) {
  const char* address = address_of(boxes.column, row);
  const i64 stride = boxes.column.part_stride, type = boxes.column.type;
  if (type == FLOAT32) return convert_box(address, stride, FLOAT32, boxes.format);  // the usual types, unswitched
  if (type == FLOAT64) return convert_box(address, stride, FLOAT64, boxes.format);
  return convert_box(address, stride, type, boxes.format);
}
