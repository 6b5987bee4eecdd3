// Finds the rims of all of an image's segments at once. A pixel is on a rim if the square of some radius around it
// leaves its segment or the image. The result is int32: twice each label, plus 1 on a rim.
#include "common/groups.cuh"
#include "label_maps/maps.cuh"

// Looks along the rows. There are `most_rows` items for each image.
GROUP_KERNEL(mark_rims, const PixelMap* __restrict__ maps, const PixelMap* __restrict__ results,
             const i64* __restrict__ radii, i64 most_rows) {
  FOR_EACH_GROUP(item) {
    const PixelMap map = maps[item / most_rows];
    const i64 radius = radii[item / most_rows];
    const i64 row = item % most_rows;
    if (row >= map.height) continue;
    i32* out = (i32*)results[item / most_rows].data + row * map.width;
    i32 last = 0;   // The label of the last pixel that is done,
    i32 begun = 0;  // and where its run began.
    for (i64 done = 0; done < map.width; done += LANES) {
      const i64 x = minimum(done + lane(), map.width - 1);
      const bool is_inside = x == done + lane();
      const i32 label = label_at(map, map.data + row * map.row_stride + x * map.pixel_stride);
      const i32 left = shuffle(label, maximum(lane() - 1, 0));
      const bool begins_run = label != (lane() ? left : last);
      const i32 start = group_scan(begins_run ? (i32)x : begun, [](i32 a, i32 b) { return maximum(a, b); });
      if (is_inside) out[x] = 2 * label + 1;
      sync_lanes();
      if (is_inside && x - start >= 2 * radius) out[x - radius] = 2 * label;
      last = broadcast(label, LANES - 1);
      begun = broadcast(start, LANES - 1);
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
