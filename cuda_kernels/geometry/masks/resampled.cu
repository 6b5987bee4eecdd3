// Small masks to runs at their image's size, without ever being enlarged.
//
// A small mask is a grid of nodes. A pixel of the image is set if the bilinear value at its centre is above the
// threshold. `pack_tiles` has left a bit for each node that is above it, and a cell whose four corners agree needs no
// more. Down a column of pixels the value is linear between two rows of nodes, so each end of a run is one division:
//
//     node row      0      1      2      3
//     value      -3.0   -1.0    3.0    2.0      at this column of pixels, less the threshold
//     bit           0      0      1      1      a run begins at row 1 + 1 / (1 + 3) = 1.25
//
// The work thus follows a mask's outline, and not its area. A run that falls between two pixels' centres is empty.
//
// With a `mask_grid`, all that happens on the grid's pixels. Each pixel of the image then copies one of those.
#include "common/frames.cuh"
#include "common/given_boxes.cuh"
#include "geometry/masks/tiles.cuh"

enum MaskExtent {
  OVER_INPUT,  // The nodes cover the model's input, and go on unchanged beyond the outermost.
  CUT_TO_BOX,  // The same, but no pixel outside the box is set.
  OVER_BOX,    // The nodes cover the box, and are 0 beyond it.
  OVER_ROUNDED_BOX
};

// Along one axis of the image, in pixels: the nodes cover `length` from `start` on, and only [first, end) may be set.
struct ExtentAxis {
  f64 start;
  f64 length;
  i64 first;
  i64 end;
};

struct Extent {
  ExtentAxis x;
  ExtentAxis y;
};

// The first pixel whose number is at least `bound`, within [first, end]. NaN gives `first`.
DEVICE i64 pixel_from(f64 bound, i64 first, i64 end) {
  return bound > (f64)first ? (i64)ceil(minimum(bound, (f64)end)) : first;
}

// The box's sides are `low` and `high`. They have the number type `type`, in which torchvision computes.
DEVICE ExtentAxis extent_along(const PlacedAxis& placed, i64 extent, f64 low, f64 high, i64 nodes, i64 type) {
  const i64 pixels = placed.pixels <= (int)LONGEST_SIDE ? (i64)placed.pixels : 0;  // The host refuses a longer side.
  if (extent == OVER_BOX) return {low, high - low, 0, high > low ? pixels : 0};
  if (extent == OVER_ROUNDED_BOX) {
    // torchvision adds a border of zeros, grows the box to match, cuts its sides to whole numbers, and fills both.
    const f64 growth = round_as((f64)(nodes + 2) / (f64)nodes, type == FLOAT64 ? FLOAT64 : FLOAT32);
    const f64 half = round_as(round_as(high - low, type) * 0.5 * growth, type);
    const f64 centre = round_as(high + low, type) * 0.5;
    const f64 first = trunc(round_as(centre - half, type));
    const f64 end = trunc(round_as(centre + half, type)) + 1;
    const f64 cell = maximum(end - first, 1.0) / (f64)(nodes + 2);
    return {first + cell, cell * (f64)nodes, pixel_from(first, 0, pixels), pixel_from(end, 0, pixels)};
  }
  ExtentAxis axis = {position_in_image(placed, 0), length_in_image(placed, placed.input_length), 0, pixels};
  if (extent == CUT_TO_BOX) axis.first = pixel_from(low, 0, pixels), axis.end = pixel_from(high, 0, pixels);
  return axis;
}

// An OVER_INPUT axis, as if the image were `pixels` long.
DEVICE ExtentAxis on_grid(const ExtentAxis& axis, i64 pixels) {
  if (!pixels || !axis.end) return axis;
  return {axis.start * (f64)pixels / (f64)axis.end, axis.length * (f64)pixels / (f64)axis.end, 0, pixels};
}

// Along one axis, the pixel of the grid that each pixel of the image copies: torch's "nearest", which is in float32.
class GridAxis {
 public:
  // A `grid` of 0 stands for the image's own pixels.
  DEVICE GridAxis(i64 grid, i64 pixels)
      : grid(pixels ? grid : 0), pixels(pixels), scale(this->grid ? round_as((f64)grid / (f64)pixels, FLOAT32) : 1) {}

  DEVICE i64 source(i64 pixel) const {
    return grid ? minimum((i64)round_as((f64)pixel * scale, FLOAT32), grid - 1) : pixel;
  }

  // The first pixel of the image whose source is at least `bound`.
  DEVICE i64 first_from(i64 bound) const {
    if (!grid) return bound;
    i64 pixel = pixel_from((f64)bound / scale - 1, 0, pixels);  // Rounding moves the answer by less than a pixel.
    while (pixel < pixels && source(pixel) < bound) ++pixel;
    return pixel;
  }

 private:
  i64 grid, pixels;
  f64 scale;
};

// Each row is an item. `boxes` are in the image's pixels.
KERNEL(find_extents, Layout layout, const Placement* __restrict__ placements, BoxInput boxes, i64 extent, i64 node_rows,
       i64 node_columns,                 // Only OVER_ROUNDED_BOX reads these.
       i64 grid_rows, i64 grid_columns,  // 0 without a grid
       const i32* __restrict__ image, Extent* __restrict__ extents,
       i32* __restrict__ sizes,  // [N, 2] the image's height and width, or 0 for a row that is left out
       Mask* __restrict__ masks, Status* status) {
  i64 slot = 0;
  FOR_EACH(row) {
    slot = slot_of(layout, row, slot);
    const Placement placed = placements[slot];
    extents[row] = {};
    sizes[2 * row] = image[row] < 0 ? 0 : (i32)minimum(placed.y.pixels, (f64)LARGEST_I32);
    sizes[2 * row + 1] = image[row] < 0 ? 0 : (i32)minimum(placed.x.pixels, (f64)LARGEST_I32);
    if (image[row] < 0) continue;
    masks[row].height = sizes[2 * row];
    masks[row].width = sizes[2 * row + 1];
    Box box = {};
    f64 right = 0, bottom = 0;
    if (extent != OVER_INPUT) {
      box = read_box(boxes, row);
      // A corner that was given is taken as it is, since a rounded width could move it across a pixel.
      const char* third = address_of(boxes.column, row) + 2 * boxes.column.part_stride;
      const bool has_corners = boxes.format == XYXY;
      right = has_corners ? load_number(third, boxes.column.type) : box.x + box.width;
      bottom = has_corners ? load_number(third + boxes.column.part_stride, boxes.column.type) : box.y + box.height;
      if (!is_finite((right - box.x) * (bottom - box.y))) {
        report_fault(status, row, BAD_BOX);
        masks[row].has_nan = 1;
        continue;
      }
    }
    extents[row] = {
        on_grid(extent_along(placed.x, extent, box.x, right, node_columns, boxes.column.type), grid_columns),
        on_grid(extent_along(placed.y, extent, box.y, bottom, node_rows, boxes.column.type), grid_rows)};
  }
}

// Node n lies at position n. Pixel p has its centre at p + 0.5 in the image.
DEVICE f64 node_position(const ExtentAxis& axis, f64 nodes_per_pixel, i64 pixel) {
  return ((f64)pixel + 0.5 - axis.start) * nodes_per_pixel - 0.5;
}
DEVICE f64 pixel_position(const ExtentAxis& axis, f64 pixels_per_node, f64 node) {
  return (node + 0.5) * pixels_per_node + axis.start - 0.5;
}

// The node at or before a position, within [lowest, highest].
DEVICE int node_before(f64 position, int lowest, int highest) {
  return position > lowest ? (int)floor(minimum(position, (f64)highest)) : lowest;
}

// Strides are in bytes. All images' prototypes have one shape and number type.
struct Prototypes {
  const i64* addresses;  // [slots]
  i64 type;
  i64 channels;
  i64 height;
  i64 width;
  i64 channel_stride;
  i64 row_stride;
  i64 column_stride;
};

// Adds one channel's share to VECTOR neighbouring nodes.
DEVICE void add_channel(f64* sums, f64 weight, const char* line, i64 column, i64 last, i64 stride, i64 type) {
  SIDE_BY_SIDE
  for (int n = 0; n < VECTOR; ++n) sums[n] += weight * load_number(line + minimum(column + n, last) * stride, type);
}

// Sums the prototypes, weighted by each row's coefficients, at the nodes that the row's box needs. There is an item for
// each row of nodes of the rows from `first_row` on.
GROUP_KERNEL(combine_prototypes, Layout layout, Prototypes prototypes, Column coefficients, i64 first_row,
             const i32* __restrict__ image, const Extent* __restrict__ extents,
             f64* __restrict__ nodes,  // [rows, height, width] zeroed
             Status* status) {
  const i64 width = prototypes.width;
  const bool is_usual = prototypes.type == FLOAT32 && prototypes.column_stride == 4;
  i64 slot = 0;
  FOR_EACH_GROUP(item) {
    const i64 row = first_row + (u32)item / (u32)prototypes.height;
    const int line = (u32)item % (u32)prototypes.height;
    if (image[row] < 0) continue;
    const char* weights = address_of(coefficients, row);
    const auto weight = [&](i64 channel) {
      return load_number(weights + channel * coefficients.part_stride, coefficients.type);
    };
    f64* out = nodes + item * width;
    bool is_sound = true;
#pragma unroll 1
    for (i64 channel = 0; channel < prototypes.channels && line == 0; ++channel) is_sound &= is_finite(weight(channel));
    if (!is_sound) {
      report_fault(status, row, BAD_COEFFICIENTS);
      if (lane() == 0) out[0] = not_a_number();
      continue;
    }
    const Extent& extent = extents[row];
    if (extent.x.first >= extent.x.end || extent.y.first >= extent.y.end) continue;
    const auto node_of = [&](const ExtentAxis& axis, i64 count, i64 pixel) {
      return node_before(node_position(axis, (f64)count / axis.length, pixel), 0, count - 1);
    };
    // One more node on each side allows for the rounding of `Walk`, which goes the other way.
    if (line + 1 < node_of(extent.y, prototypes.height, extent.y.first)) continue;
    if (line > node_of(extent.y, prototypes.height, extent.y.end - 1) + 2) continue;
    const i64 left = maximum(node_of(extent.x, width, extent.x.first) - 1, 0);
    const i64 end = minimum<i64>(node_of(extent.x, width, extent.x.end - 1) + 3, width);
    slot = slot_of(layout, row, slot);
    const char* first_line = (const char*)prototypes.addresses[slot] + line * prototypes.row_stride;
    for (i64 column = left + lane() * VECTOR; column < end; column += GROUP_VALUES) {
      f64 sums[VECTOR] = {};
      const char* at = first_line;
      if (is_usual && column + VECTOR <= width) {  // Constants let the CPU load the nodes side by side.
        for (i64 channel = 0; channel < prototypes.channels; ++channel, at += prototypes.channel_stride)
          add_channel(sums, weight(channel), at + 4 * column, 0, VECTOR, 4, FLOAT32);
      } else {
#pragma unroll 1
        for (i64 channel = 0; channel < prototypes.channels; ++channel, at += prototypes.channel_stride)
          add_channel(sums, weight(channel), at, column, width - 1, prototypes.column_stride, prototypes.type);
      }
      for (int n = 0; n < VECTOR && column + n < end; ++n) {
        if (!is_finite(sums[n]) && is_finite(weight(0))) report_fault(status, row, BAD_PROTOTYPES);
        out[column + n] = is_finite(sums[n]) ? sums[n] : not_a_number();
      }
    }
  }
}

struct Resampling {
  const Extent* extents;  // [N]
  i64 type;               // of the nodes
  i64 is_binary;          // A node that is not 0 then counts as 1.
  f64 threshold;
  i64 has_border;  // of zeros, which the threshold must not be below
  i64 grid_rows;
  i64 grid_columns;
};

// One strip of one small mask, and the columns of pixels whose left nodes lie in it.
class Walk {
 public:
  i64 row;  // of the batch
  i64 first_column, end_column;

  DEVICE Walk(const Tiles& tiles, const Resampling& how, const DenseStack& stack, i64 item)
      : tiles(tiles), how(how), stack(stack), across(strips_across(stack)) {
    const u32 number = (u32)(item - stack.first_strip) / across;
    strip = (u32)(item - stack.first_strip) % across;
    row = stack.first_row + number;
    address = (const char*)stack.address + number * stack.mask_stride;
    first_tile = stack.first_tile + number * tiles_down(stack) * across;
    first_column = end_column = 0;
    const auto is_filled = [&](int band) {
      const u8* filled = tiles.filled + first_tile + band * across + strip;
      return filled[0] || (strip + 1 < across && filled[1]);
    };
    lowest_band = tiles_down(stack) - 1;
    for (highest_band = 0; highest_band <= lowest_band && !is_filled(highest_band);) ++highest_band;
    if (highest_band > lowest_band) return;
    while (!is_filled(lowest_band)) --lowest_band;
    extent = how.extents[row];
    if (extent.x.first >= extent.x.end || extent.y.first >= extent.y.end) return;
    nodes_per_column = (f64)stack.width / extent.x.length;
    rows_per_node = extent.y.length / (f64)stack.height;
    const auto column_from = [&](i64 node) {
      const f64 position = pixel_position(extent.x, extent.x.length / (f64)stack.width, (f64)node);
      return pixel_from(position, extent.x.first, extent.x.end);
    };
    first_column = strip ? column_from(strip * STRIP_COLUMNS) : how.has_border ? column_from(-1) : extent.x.first;
    end_column = strip + 1 < across ? column_from((strip + 1) * STRIP_COLUMNS)
                 : how.has_border   ? column_from(stack.width)
                                    : extent.x.end;
  }

  DEVICE void go_to(i64 column) {
    const f64 position = node_position(extent.x, nodes_per_column, column);
    const int lowest = strip ? strip * STRIP_COLUMNS : how.has_border ? -1 : 0;
    left = node_before(position, lowest, minimum<int>((strip + 1) * STRIP_COLUMNS, stack.width) - 1);
    right = how.has_border ? left + 1 : minimum<int>(left + 1, stack.width - 1);
    rightness = position > left ? minimum(position - left, 1.0) : 0;
  }

  // Calls `change(node, is_set)` wherever the value in this column is on another side than at the node above.
  template <typename Change>
  DEVICE void each_change(Change change) const {
    u32 above = 0;
#pragma unroll 1
    for (int band = highest_band; band <= lowest_band + 1; ++band) {
      const u32 of_left = bits(band, left), of_right = bits(band, right);
      u32 word = of_left & of_right;
      for (u32 open = of_left ^ of_right; open; open &= open - 1)
        word |= (u32)(value(band * TILE_ROWS + lowest_bit(open)) > 0) << lowest_bit(open);
      for (u32 changes = word ^ (word << 1 | above); changes; changes &= changes - 1)
        change(band * TILE_ROWS + lowest_bit(changes), word >> lowest_bit(changes) & 1);
      above = word >> 31;
    }
  }

  // The first row of pixels after a change. A value that equals the threshold is not set.
  DEVICE i64 row_after(int node, bool is_set) const {
    if (!how.has_border && (node == 0 || node == stack.height)) return node ? extent.y.end : extent.y.first;
    const f64 before = value(node - 1);
    const f64 share = before / (before - value(node));
    const f64 position = pixel_position(extent.y, rows_per_node, (node - 1) + (share > 0 ? minimum(share, 1.0) : 0));
    return pixel_from(is_set ? floor(position) + 1 : position, extent.y.first, extent.y.end);
  }

  // Calls `use` with the value of each pixel of this column in the rows [first, end).
  template <typename Use>
  DEVICE void each_value(i64 first, i64 end, Use use) const {
    const f64 nodes_per_row = (f64)stack.height / extent.y.length;
    int upper = -2;
    f64 at_upper = 0, at_lower = 0;
#pragma unroll 1
    for (i64 pixel = first; pixel < end; ++pixel) {
      const f64 position = node_position(extent.y, nodes_per_row, pixel);
      if (upper < -1 || position >= upper + 1) {
        upper = node_before(position, how.has_border ? -1 : 0, stack.height - 1);
        at_upper = value(upper);
        at_lower = value(how.has_border ? upper + 1 : minimum<int>(upper + 1, stack.height - 1));
      }
      use(how.threshold + at_upper + maximum(position - upper, 0.0) * (at_lower - at_upper));
    }
  }

 private:
  DEVICE u32 bits(int band, int column) const {
    if (column < 0 || column >= stack.width || band > lowest_band) return 0;
    const i64 tile = first_tile + band * across + column / STRIP_COLUMNS;
    return tiles.filled[tile] ? tiles.words[tile * STRIP_COLUMNS + column % STRIP_COLUMNS] : 0;
  }

  // Infinities are taken for very large numbers, so that they can be interpolated.
  DEVICE f64 node(int line, int column) const {
    if ((u32)line >= stack.height || (u32)column >= stack.width) return 0;
    const f64 value = load_number(address + line * stack.row_stride + column * stack.column_stride, how.type);
    return how.is_binary ? value != 0 : maximum(minimum(value, 1e150), -1e150);
  }

  // At a row of nodes, less the threshold.
  DEVICE f64 value(int line) const {
    return (1 - rightness) * (node(line, left) - how.threshold) + rightness * (node(line, right) - how.threshold);
  }

  const Tiles& tiles;
  const Resampling& how;
  const DenseStack& stack;
  const u32 across;
  u32 strip;
  const char* address;
  i64 first_tile;
  int highest_band, lowest_band;
  Extent extent = {};
  f64 nodes_per_column = 0, rows_per_node = 0;
  int left, right;  // the columns of nodes around this column of pixels
  f64 rightness;    // from 0 at the left one to 1 at the right one
};

// In the next three kernels each strip is an item, whose lanes share its columns of pixels.
GROUP_KERNEL(count_resampled_runs, Tiles tiles, Resampling how, u32* __restrict__ run_counts) {  // [strips]
  i64 stack = 0;
  FOR_EACH_GROUP(item) {
    stack = stack_of(tiles, &DenseStack::first_strip, item, stack);
    Walk walk(tiles, how, tiles.stacks[stack], item);
    u32 runs = 0;
    const GridAxis x(how.grid_columns, tiles.masks[walk.row].width);
    const i64 end = x.first_from(walk.end_column);
    for (i64 column = x.first_from(walk.first_column) + lane(); column < end; column += LANES) {
      walk.go_to(x.source(column));
      walk.each_change([&](int, bool is_set) { runs += is_set; });
    }
    runs = group_sum(runs);
    if (lane() == 0) run_counts[item] = runs;
  }
}

// Writes the runs, and completes the masks, whose sizes `find_extents` has written.
GROUP_KERNEL(trace_resampled_runs, Tiles tiles, Resampling how,
             const i64* __restrict__ first_run,  // [strips + 1]
             i64 base,                           // the position of `runs` in the pool
             Run* runs) {
  i64 stack = 0;
  FOR_EACH_GROUP(item) {
    stack = stack_of(tiles, &DenseStack::first_strip, item, stack);
    const DenseStack& small = tiles.stacks[stack];
    const u32 across = strips_across(small);
    Mask& mask = tiles.masks[small.first_row + (u32)(item - small.first_strip) / across];
    const i64 first = first_run[item];
    const i64 end = first_run[item + 1];
    if ((u32)(item - small.first_strip) % across == 0 && lane() == 0) {
      mask.first = base + first;
      mask.end = base + first_run[item + across];
    }
    if (first == end) continue;
    Walk walk(tiles, how, small, item);
    const u32 height = mask.height;
    const GridAxis x(how.grid_columns, mask.width), y(how.grid_rows, height);
    const Share columns = lane_share(x.first_from(walk.first_column), x.first_from(walk.end_column));
    write_in_lanes((u32*)(runs + first), 2 * (end - first), [&](auto emit) {
      for (i64 column = columns.first; column < columns.end; ++column) {
        walk.go_to(x.source(column));
        i64 reached = 0;
        walk.each_change([&](int node, bool is_set) {
          reached = maximum(reached, walk.row_after(node, is_set));
          emit((u32)(column * height + y.first_from(reached)));
        });
      }
    });
    tally_in_lanes(runs, first, end, mask, height);
  }
}

// Probabilities are summed as integers, so that the order of the threads changes no bit.
const f64 WHOLE_PROBABILITY = 1u << 31;

// Within 1e-9. It uses plain sums and products, since the libraries' exponentials differ between the two devices.
DEVICE f64 sigmoid(f64 logit) {
  const f64 x = maximum(minimum(logit, 32.0), -32.0) * (-1.0 / 64);
  f64 power = 1 + x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720))))));
  for (int doubling = 0; doubling < 6; ++doubling) power *= power;
  return 1 / (1 + power);
}

GROUP_KERNEL(sum_probabilities, Tiles tiles, Resampling how, i64 are_logits,
             u64* __restrict__ sums) {  // [N, 2] zeroed: of the probabilities, and of the pixels that have them
  i64 stack = 0;
  FOR_EACH_GROUP(item) {
    stack = stack_of(tiles, &DenseStack::first_strip, item, stack);
    Walk walk(tiles, how, tiles.stacks[stack], item);
    if (walk.first_column >= walk.end_column) continue;
    u64 sum = 0, pixels = 0;
    for (i64 column = walk.first_column + lane(); column < walk.end_column; column += LANES) {
      walk.go_to(column);
      i64 reached = 0;
      walk.each_change([&](int node, bool is_set) {
        const i64 first = reached;
        reached = maximum(reached, walk.row_after(node, is_set));
        if (is_set) return;
        pixels += reached - first;
        walk.each_value(first, reached, [&](f64 value) {
          const f64 probability = are_logits ? sigmoid(value) : maximum(minimum(value, 1.0), 0.0);
          sum += (i64)(probability * WHOLE_PROBABILITY + 0.5);
        });
      });
    }
    sum = group_sum(sum);
    pixels = group_sum(pixels);
    if (lane() == 0) atomic_add(&sums[2 * walk.row], sum), atomic_add(&sums[2 * walk.row + 1], pixels);
  }
}

// Mask2Former's score. One that fits a float32 still does, since the sort's key has been sized for that.
KERNEL(weigh_scores, const f64* __restrict__ score, const u64* __restrict__ sums, const Mask* __restrict__ masks,
       f64* __restrict__ weighed) {
  FOR_EACH(row) {
    const f64 sum =
        masks[row].pixels ? (f64)(i64)sums[2 * row] : 0;  // The image may miss every pixel of a grid's mask.
    const f64 product = score[row] * (sum / WHOLE_PROBABILITY / ((f64)(i64)sums[2 * row + 1] + 1e-6));
    weighed[row] = bits_of(score[row]) << 35 || !is_finite(product) ? product : round_as(product, FLOAT32);
  }
}

// Copies [images, masks, rows, columns] of any strides, in bytes, to an array in C order. Each row is an item.
GROUP_KERNEL(copy_nodes, i64 address, i64 bytes, i64 masks, i64 rows, i64 columns, i64 image_stride, i64 mask_stride,
             i64 row_stride, i64 column_stride, void* __restrict__ copy) {
  FOR_EACH_GROUP(item) {
    const char* line = (const char*)address + item / rows / masks * image_stride + item / rows % masks * mask_stride +
                       item % rows * row_stride;
    const auto copy_as = [&](auto* target) {
      for (i64 column = lane(); column < columns; column += LANES)
        target[item * columns + column] = *(decltype(target))(line + column * column_stride);
    };
    bytes == 1   ? copy_as((u8*)copy)
    : bytes == 2 ? copy_as((u16*)copy)
    : bytes == 4 ? copy_as((u32*)copy)
                 : copy_as((u64*)copy);
  }
}
