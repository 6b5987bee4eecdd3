// Takes coordinates from a model's input to the original image.
#include "common/frames.cuh"
#include "common/status.cuh"

enum FrameKind { STRETCH, LETTERBOX, PAD, NO_FRAME };  // Without a frame, the input is the image itself.

// Each slot is an item. One that is left out, or has no size, is placed as an image of one pixel.
KERNEL(place_images, i64 kind, f64 input_height, f64 input_width,
       OPTIONAL const f64* __restrict__ rectangles,    // [slots, 4] xywh
       Column given_sizes,                             // [slots, 2] height and width
       OPTIONAL const i64* __restrict__ listed_sizes,  // [I, 2] the same from a dataset, or 0
       const i32* __restrict__ slot_image, Placement* __restrict__ placements, Status* status) {
  FOR_EACH(slot) {
    const i32 image = slot_image[slot];
    i64 size[2] = {0, 0};
    for (int side = 0; side < 2 && image >= 0; ++side) {
      Column sides = given_sizes;
      if (!sides.data) {
        size[side] = listed_sizes ? listed_sizes[2 * image + side] : 0;
        continue;
      }
      sides.data = (const char*)sides.data + side * sides.part_stride;
      if (!read_integer(sides, slot, &size[side])) size[side] = 0;
    }
    const bool has_size = size[0] > 0 && size[1] > 0;
    if (image >= 0 && !has_size) report_fault(status, slot, given_sizes.data ? BAD_IMAGE_SIZE : NO_IMAGE_SIZE);
    const f64 height = has_size ? size[0] : 1;
    const f64 width = has_size ? size[1] : 1;
    PlacedAxis x = {0, width, width, width};
    PlacedAxis y = {0, height, height, height};
    if (kind != NO_FRAME) {
      x.length = x.input_length = input_width;
      y.length = y.input_length = input_height;
    }
    if (rectangles) {
      const f64* own = rectangles + 4 * slot;
      x.start = own[0], y.start = own[1], x.length = own[2], y.length = own[3];
    } else if (kind == LETTERBOX || kind == PAD) {
      x.length = minimum(input_width, width * input_height / height);
      y.length = minimum(input_height, height * input_width / width);
      if (kind == LETTERBOX) x.start = (input_width - x.length) / 2, y.start = (input_height - y.length) / 2;
    }
    placements[slot] = {x, y};
  }
}

// The column's parts are points, of which each has an x, a y and perhaps further values, which are copied. From part
// `positions` on, x and y are a width and a height. Each row is an item, and padding gets zeros.
KERNEL(unframe_points, Layout layout, const Placement* __restrict__ placements, Column given, i64 parts, i64 positions,
       i64 values, i64 value_stride,  // The stride is in bytes.
       const i32* __restrict__ slot_image,
       f64* __restrict__ out) {  // [N, parts, values]
  i64 slot = 0;
  FOR_EACH(row) {
    slot = slot_of(layout, row, slot);
    const bool is_read = slot_image[slot] >= 0 && is_in_use(layout, row, slot);
    const char* address = address_of(given, row);
#pragma unroll 1
    for (i64 part = 0; part < parts; ++part) {
#pragma unroll 1
      for (i64 which = 0; which < values; ++which) {
        f64 value = is_read ? load_number(address + part * given.part_stride + which * value_stride, given.type) : 0;
        if (is_read && which < 2) {
          const PlacedAxis& axis = which ? placements[slot].y : placements[slot].x;
          value = part < positions ? position_in_image(axis, value) : length_in_image(axis, value);
        }
        out[(row * parts + part) * values + which] = value;
      }
    }
  }
}
