// Resizes logits bilinearly and takes each pixel's best class, without ever storing the resized logits.
//
// A cell is the square between four neighbouring logits. A class can win somewhere in a cell only if its greatest
// corner reaches the best of all classes' least corners. That leaves one candidate in most cells, and a few in the
// rest.
#include "common/frames.cuh"
#include "label_maps/maps.cuh"

enum LogitStrip { CPU_STRIP = 256, GPU_STRIP = 1 };  // So many cells of a row make an item.
const int STRIP = LANES == 1 ? CPU_STRIP : GPU_STRIP;
const int CANDIDATE_WORDS = 8;  // With more classes than these have bits, a bit stands for several.
const int LOGIT_TILE = 4;       // A cell's pixels are decided in squares of this side.

// Pixel i of the image reads the logits at `origin + i * step`, kept within those that the image covers.
struct LogitAxis {
  f64 origin;
  f64 step;
  i64 low;
  i64 high;
  i64 pixels;
  bool is_aligned;  // Every pixel lies on a logit, so a cell's far corners do not count.
};

DEVICE LogitAxis logit_axis(const PlacedAxis& placed, i64 logits, bool align_corners) {
  const f64 start = placed.start * logits / placed.input_length;
  const f64 length = placed.length * logits / placed.input_length;
  const f64 step = align_corners ? maximum(length - 1, 0.0) / maximum(placed.pixels - 1, 1.0) : length / placed.pixels;
  const f64 origin = align_corners ? start : start + 0.5 * step - 0.5;
  const f64 slack = 1e-3;  // A rectangle that was computed in float32 must not reach into the padding.
  const i64 low = minimum((i64)(start + slack), logits - 1);
  const i64 high = minimum(maximum((i64)(start + length - slack), low), logits - 1);
  return {origin, step, low, high, (i64)placed.pixels, step == 1 && origin == (f64)(i64)origin};
}

DEVICE f64 logit_position(const LogitAxis& axis, i64 pixel) {
  return minimum(maximum(axis.origin + pixel * axis.step, (f64)axis.low), (f64)axis.high);
}

// The first pixel that lies in this cell or beyond.
DEVICE i64 first_pixel_of(const LogitAxis& axis, i64 cell) {
  return partition_point(0, axis.pixels, [&](i64 pixel) { return logit_position(axis, pixel) < cell; });
}

// The end of a cell's pixels, given their beginning.
DEVICE i64 end_of_cell(const LogitAxis& axis, i64 cell, i64 pixel) {
  while (pixel < axis.pixels && logit_position(axis, pixel) < cell + 1) ++pixel;
  return pixel;
}

// Writes integers that never order two logits against their values, and returns the greatest magnitude among them.
template <typename Bits>
DEVICE i32 read_ranks(const char* address, i64 stride, int count, i32* __restrict__ ranks) {
  const int shift = 8 * (int)sizeof(Bits) - 32;
  i32 greatest = 0;
  for (int x = 0; x < count; ++x) {
    const Bits bits = load<Bits>(address + x * stride);
    i32 word;
    if constexpr (shift > 0)
      word = (i32)(bits >> shift) | ((u32)bits != 0);
    else
      word = (i32)((u32)bits << -shift);
    const i32 magnitude = word & LARGEST_I32;
    greatest = maximum(greatest, magnitude);
    ranks[x] = (magnitude ^ word >> 31) - (word >> 31);
  }
  return greatest;
}

DEVICE i32 read_ranks(const PixelMap& map, const char* address, int count, i32* __restrict__ ranks) {
  const i64 stride = map.pixel_stride;
  if (map.type == FLOAT64) return read_ranks<u64>(address, stride, count, ranks);
  if (map.type == FLOAT32)  // A constant stride lets the CPU work on vectors.
    return stride == 4 ? read_ranks<u32>(address, 4, count, ranks) : read_ranks<u32>(address, stride, count, ranks);
  return stride == 2 ? read_ranks<u16>(address, 2, count, ranks) : read_ranks<u16>(address, stride, count, ranks);
}

DEVICE i32 rank_of_infinity(i64 type) {
  return type == FLOAT64 ? 0x7ff00000 : type == FLOAT16 ? 0x7c000000 : 0x7f800000;
}

// Some neighbouring cells of one row, and the ranks of one class at their corners.
struct CellStrip {
  const char* first;  // class 0 at the first cell's top left corner
  i64 to_lower;       // the bytes from there to its bottom left corner, or 0 if the top row stands for both
  int cells;
  int corners;  // in a row. At the image's edge, the last one stands for its right neighbour too.
  int reach;    // from a cell's left corners to its right ones: 1, or 0 if the left ones stand for both
  i32 upper[STRIP + 1];
  i32 lower[STRIP + 1];
};

// Returns the greatest magnitude.
DEVICE i32 read_class(const PixelMap& map, i64 index, CellStrip& strip) {
  const char* own = strip.first + index * map.channel_stride;
  const i32 above = read_ranks(map, own, strip.corners, strip.upper);
  const i32 below = read_ranks(map, own + strip.to_lower, strip.corners, strip.lower);
  strip.upper[strip.cells] = strip.upper[strip.corners - 1];
  strip.lower[strip.cells] = strip.lower[strip.corners - 1];
  return maximum(above, below);
}

DEVICE void prefetch_class(const PixelMap& map, i64 index, const CellStrip& strip) {
  for (int cell = 0; cell < strip.corners && index < map.channels; cell += 16)
    prefetch(strip.first + index * map.channel_stride + strip.to_lower + cell * map.pixel_stride);
}

// Bit n of a cell's words stands for `span` classes from n * span on.
struct Candidates {
  int span;
  int words;
  u32 bits[CANDIDATE_WORDS][STRIP];
};

// Returns the greatest magnitude of any corner.
DEVICE i32 find_candidates(const PixelMap& map, CellStrip& strip, Candidates& candidates) {
  const int cells = strip.cells;
  const int reach = strip.reach;
  const i32* upper = strip.upper;
  const i32* lower = strip.lower;
  i32 bar[STRIP];
  i32 greatest = 0;
  for (int cell = 0; cell < cells; ++cell) bar[cell] = -LARGEST_I32;
  for (i64 index = 0; index < map.channels; ++index) {
    prefetch_class(map, index + 2, strip);
    greatest = maximum(greatest, read_class(map, index, strip));
    for (int cell = 0; cell < cells; ++cell) {
      const i32 least = minimum(minimum(upper[cell], lower[cell]), minimum(upper[cell + reach], lower[cell + reach]));
      bar[cell] = maximum(bar[cell], least);
    }
  }
  for (int word = 0; word < candidates.words; ++word)
    for (int cell = 0; cell < cells; ++cell) candidates.bits[word][cell] = 0;
  for (int index = 0; index < map.channels; ++index) {
    read_class(map, index, strip);
    const int place = index / candidates.span;
    const u32 bit = 1u << place % 32;
    for (int cell = 0; cell < cells; ++cell) {
      const i32 most = maximum(maximum(upper[cell], lower[cell]), maximum(upper[cell + reach], lower[cell + reach]));
      candidates.bits[place / 32][cell] |= most >= bar[cell] ? bit : 0;
    }
  }
  return greatest;
}

// For logits that need no resizing, and whose ranks are exact. Returns the greatest magnitude.
DEVICE i32 find_best_classes(const PixelMap& map, CellStrip& strip, i32* __restrict__ winners) {
  const int cells = strip.cells;
  i32 best[STRIP];
  i32 greatest = 0;
  for (int cell = 0; cell < cells; ++cell) best[cell] = -LARGEST_I32, winners[cell] = 0;
  for (i32 index = 0; index < map.channels; ++index) {
    prefetch_class(map, index + 2, strip);
    greatest = maximum(greatest, read_ranks(map, strip.first + index * map.channel_stride, cells, strip.upper));
    for (int cell = 0; cell < cells; ++cell) {
      winners[cell] = maximum(winners[cell], strip.upper[cell] > best[cell] ? index : 0);
      best[cell] = maximum(best[cell], strip.upper[cell]);
    }
  }
  return greatest;
}

// A cell's only candidate, or -1 if it has several.
DEVICE i32 sole_candidate(const Candidates& candidates, int cell) {
  int count = 0;
  i32 found = 0;
  for (int word = 0; word < candidates.words; ++word) {
    count += count_bits(candidates.bits[word][cell]);
    if (candidates.bits[word][cell]) found = 32 * word + lowest_bit(candidates.bits[word][cell]);
  }
  return count == 1 && candidates.span == 1 ? found : -1;
}

// Where a tile's pixels lie in their cell, from 0 to 1, and their classes.
struct LogitTile {
  f64 rightward[LOGIT_TILE];
  f64 downward[LOGIT_TILE];
  i64 winners[LOGIT_TILE][LOGIT_TILE];
};

DEVICE void decide_tile(const PixelMap& map, const CellStrip& strip, const Candidates& candidates, int cell,
                        f64 threshold, LogitTile& tile) {
  const i64 to_right = cell + strip.reach < strip.corners ? strip.reach * map.pixel_stride : 0;
  f64 best[LOGIT_TILE][LOGIT_TILE];
  for (int y = 0; y < LOGIT_TILE; ++y)
    for (int x = 0; x < LOGIT_TILE; ++x) best[y][x] = threshold, tile.winners[y][x] = 0;
  for (int word = 0; word < candidates.words; ++word) {
    for (u32 bits = candidates.bits[word][cell]; bits; bits &= bits - 1) {
      const i64 first = (32 * word + lowest_bit(bits)) * candidates.span;
      for (i64 index = first; index < minimum(first + candidates.span, map.channels); ++index) {
        const char* own = strip.first + index * map.channel_stride + cell * map.pixel_stride;
        const auto corner = [&](i64 offset) {  // A weight of 0 would turn an infinity into NaN.
          return minimum(maximum(load_number(own + offset, map.type), -1e300), 1e300);
        };
        const f64 a = corner(0), b = corner(to_right), c = corner(strip.to_lower),
                  d = corner(strip.to_lower + to_right);
        const i64 label = map.channels == 1 ? 1 : index;
        f64 above[LOGIT_TILE], rise[LOGIT_TILE];
        for (int x = 0; x < LOGIT_TILE; ++x) {
          above[x] = a + tile.rightward[x] * (b - a);
          rise[x] = c + tile.rightward[x] * (d - c) - above[x];
        }
        for (int y = 0; y < LOGIT_TILE; ++y) {
          for (int x = 0; x < LOGIT_TILE; ++x) {
            const f64 value = above[x] + tile.downward[y] * rise[x];
            tile.winners[y][x] ^= (tile.winners[y][x] ^ label) & -(i64)(value > best[y][x]);
            best[y][x] = maximum(value, best[y][x]);
          }
        }
      }
    }
  }
}

// The labels are int16, and -1 near a NaN. Of equal classes the first wins. With one channel, a pixel is of class 1 if
// it is above the threshold, which is otherwise minus infinity. Each image has `most_rows` times `strips` items.
KERNEL(label_logits, const PixelMap* __restrict__ logits, const Placement* __restrict__ placements, i64 align_corners,
       f64 threshold, i64 most_rows, i64 strips, const PixelMap* __restrict__ results) {
  FOR_EACH(item) {
    const i64 image = item / (most_rows * strips);
    const PixelMap map = logits[image];
    if (!results[image].height || !results[image].width) continue;
    const LogitAxis across = logit_axis(placements[image].x, map.width, align_corners);
    const LogitAxis down = logit_axis(placements[image].y, map.height, align_corners);
    const i64 row = down.low + item / strips % most_rows;
    const i64 first_cell = across.low + item % strips * STRIP;
    if (row > down.high || first_cell > across.high) continue;
    const i64 top = first_pixel_of(down, row);
    const i64 bottom = end_of_cell(down, row, top);
    if (top == bottom) continue;

    CellStrip strip;
    strip.first = map.data + row * map.row_stride + first_cell * map.pixel_stride;
    strip.to_lower = row < down.high && !down.is_aligned ? map.row_stride : 0;
    strip.reach = !across.is_aligned;
    strip.cells = minimum<i64>(STRIP, across.high + 1 - first_cell);
    strip.corners = minimum<i64>(strip.cells + strip.reach, across.high + 1 - first_cell);
    Candidates candidates;
    candidates.span = (map.channels + 32 * CANDIDATE_WORDS - 1) / (32 * CANDIDATE_WORDS);
    candidates.words = (int)(map.channels - 1) / candidates.span / 32 + 1;
    i32 winners[STRIP];  // -1 for a cell whose pixels must be decided one by one
    i32 greatest;
    if (across.is_aligned && down.is_aligned && map.type != FLOAT64 && map.channels > 1) {
      greatest = find_best_classes(map, strip, winners);
    } else {
      greatest = find_candidates(map, strip, candidates);
      for (int cell = 0; cell < strip.cells; ++cell)
        winners[cell] = map.channels > 1 ? sole_candidate(candidates, cell) : -1;
    }
    const bool has_nan = greatest > rank_of_infinity(map.type);

    i16* labels = (i16*)results[image].data;
    i64 right = first_pixel_of(across, first_cell);
    for (int cell = 0; cell < strip.cells; ++cell) {
      const i64 left = right;
      right = end_of_cell(across, first_cell + cell, left);
      if (has_nan || winners[cell] >= 0) {
        for (i64 y = top; y < bottom; ++y)
          for (i64 x = left; x < right; ++x) labels[y * across.pixels + x] = has_nan ? -1 : winners[cell];
        continue;
      }
      for (i64 tile_top = top; tile_top < bottom; tile_top += LOGIT_TILE) {
        for (i64 tile_left = left; tile_left < right; tile_left += LOGIT_TILE) {
          LogitTile tile;
          for (int step = 0; step < LOGIT_TILE; ++step) {
            tile.rightward[step] = logit_position(across, tile_left + step) - (first_cell + cell);
            tile.downward[step] = logit_position(down, tile_top + step) - row;
          }
          decide_tile(map, strip, candidates, cell, threshold, tile);
          for (int y = 0; y < LOGIT_TILE; ++y)
            for (int x = 0; x < LOGIT_TILE; ++x)
              if (tile_top + y < bottom && tile_left + x < right)
                labels[(tile_top + y) * across.pixels + tile_left + x] = tile.winners[y][x];
        }
      }
    }
  }
}
