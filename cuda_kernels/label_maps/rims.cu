// Finds the rims of all of an image's segments at once. A pixel is on a rim if the square of some radius around it
// leaves its segment or the image. The result is int32: twice each label, plus 1 on a rim.
#include "label_maps/maps.cuh"

// Looks along the rows. There are `most_rows` items for each image.
KERNEL(mark_rims, const PixelMap* __restrict__ maps, const PixelMap* __restrict__ results,
       const i64* __restrict__ radii, i64 most_rows) {
  FOR_EACH(item) {
    const PixelMap map = maps[item / most_rows];
    const i64 radius = radii[item / most_rows];
    const i64 row = item % most_rows;
    if (row >= map.height) continue;
    i32* out = (i32*)results[item / most_rows].data + row * map.width;
    i64 last = 0;
    i64 run = 0;
    for (i64 x = 0; x < map.width; ++x) {
      const i64 label = label_at(map, map.data + row * map.row_stride + x * map.pixel_stride);
      run = label == last ? run + 1 : 1;
      last = label;
      out[x] = 2 * label + 1;
      if (run > 2 * radius) out[x - radius] = 2 * label;
    }
  }
}

// Then looks down the columns, in place. An item is VECTOR of them, and there are `strips` items for each image.
KERNEL(widen_rims, const PixelMap* __restrict__ results, const i64* __restrict__ radii, i64 strips) {
  FOR_EACH(item) {
    const PixelMap map = results[item / strips];
    const i64 radius = radii[item / strips];
    const i64 first = item % strips * VECTOR;
    i32 last[VECTOR] = {};
    i32 run[VECTOR] = {};
    for (i64 row = 0; row < map.height; ++row) {
      for (int column = 0; column < VECTOR && first + column < map.width; ++column) {
        i32* pixel = (i32*)map.data + row * map.width + first + column;
        const i32 value = *pixel;
        run[column] = value & 1 ? 0 : value == last[column] ? run[column] + 1 : 1;
        last[column] = value;
        *pixel = value | 1;
        if (run[column] > 2 * radius) pixel[-radius * map.width] = value;
      }
    }
  }
}
