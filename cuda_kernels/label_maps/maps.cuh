// Reads a caller's label map where it lies, in any number type and with any strides.
#pragma once
#include "common/columns.cuh"

// One image. Strides are in bytes.
struct PixelMap {
  const char* data;
  i64 type;
  i64 channels;  // 1 for labels, 3 for the red, green and blue bytes of an id, or the classes of logits
  i64 height;
  i64 width;
  i64 channel_stride;
  i64 row_stride;
  i64 pixel_stride;
};

// Labels lie strictly between minus and plus this. Any other value, and a fraction, is read as minus this.
enum LabelLimit { LABEL_LIMIT = 1 << 29 };

DEVICE i64 label_at(const PixelMap& map, const char* pixel) {
  if (map.channels == 3)
    return load<u8>(pixel) | load<u8>(pixel + map.channel_stride) << 8 | load<u8>(pixel + 2 * map.channel_stride) << 16;
  if (map.type == UINT8) return load<u8>(pixel);
  i64 label = 0;
  bool is_whole = true;
  if (map.type == INT64)
    label = load<i64>(pixel);
  else if (map.type == INT32)
    label = load<i32>(pixel);
  else
    is_whole = read_integer(Column{pixel, map.type, 0, 0, 0, 0}, 0, &label);
  return is_whole && label > -LABEL_LIMIT && label < LABEL_LIMIT ? label : -LABEL_LIMIT;
}
