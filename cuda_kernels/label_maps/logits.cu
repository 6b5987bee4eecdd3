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

// The first pixel, from `from` on, that lies in this cell or beyond.
DEVICE i64 first_pixel_of(const LogitAxis& axis, i64 cell, i64 from) {
  return partition_point_near(from, axis.pixels, [&](i64 pixel) { return logit_position(axis, pixel) < cell; });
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

// The labels are int16, and -1 near a NaN. Of equal classes the first wins. With one channel, a pixel is of class 1 if
// it is above the threshold. Each image has `most_rows` times `strips` items.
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
    const i64 top = first_pixel_of(down, row, 0);
    const i64 bottom = first_pixel_of(down, row + 1, top);
    if (top == bottom) continue;

    const int cells = minimum<i64>(STRIP, across.high + 1 - first_cell);
    const int reach = !across.is_aligned;
    const int corners = minimum<i64>(cells + reach, across.high + 1 - first_cell);
    const char* upper_row = map.data + row * map.row_stride + first_cell * map.pixel_stride;
    const i64 to_lower = row < down.high && !down.is_aligned ? map.row_stride : 0;
    i32 upper[STRIP + 1], lower[STRIP + 1], bar[STRIP];
    const auto read_class = [&](i64 index) {
      const char* own = upper_row + index * map.channel_stride;
      const i32 greatest =
          maximum(read_ranks(map, own, corners, upper), read_ranks(map, own + to_lower, corners, lower));
      upper[cells] = upper[corners - 1], lower[cells] = lower[corners - 1];
      return greatest;
    };

    i32 greatest = 0;
    for (int cell = 0; cell < cells; ++cell) bar[cell] = -LARGEST_I32;
    for (i64 index = 0; index < map.channels; ++index) {
      if (index + 2 < map.channels)
        for (int cell = 0; cell < corners; cell += 16)
          prefetch(upper_row + (index + 2) * map.channel_stride + to_lower + cell * map.pixel_stride);
      greatest = maximum(greatest, read_class(index));
      for (int cell = 0; cell < cells; ++cell) {
        const i32 least = minimum(minimum(upper[cell], lower[cell]), minimum(upper[cell + reach], lower[cell + reach]));
        bar[cell] = maximum(bar[cell], least);
      }
    }
    const i64 span = (map.channels + 32 * CANDIDATE_WORDS - 1) / (32 * CANDIDATE_WORDS);
    const int words = (map.channels - 1) / span / 32 + 1;
    u32 candidates[CANDIDATE_WORDS][STRIP];
    for (int word = 0; word < words; ++word)
      for (int cell = 0; cell < cells; ++cell) candidates[word][cell] = 0;
    for (i64 index = 0; index < map.channels; ++index) {
      read_class(index);
      const int place = (u32)index / (u32)span;
      const u32 bit = 1u << place % 32;
      for (int cell = 0; cell < cells; ++cell) {
        const i32 most = maximum(maximum(upper[cell], lower[cell]), maximum(upper[cell + reach], lower[cell + reach]));
        candidates[place / 32][cell] |= most >= bar[cell] ? bit : 0;
      }
    }

    i16* labels = (i16*)results[image].data;
    i64 right = first_pixel_of(across, first_cell, 0);
    for (int cell = 0; cell < cells; ++cell) {
      const i64 left = right;
      right = first_pixel_of(across, first_cell + cell + 1, left);
      int count = 0;
      int first_class = 0;
      for (int word = words - 1; word >= 0; --word) {
        count += count_bits(candidates[word][cell]);
        if (candidates[word][cell]) first_class = (32 * word + lowest_bit(candidates[word][cell])) * span;
      }
      const bool has_nan = greatest > rank_of_infinity(map.type);
      if (has_nan || (count * span == 1 && map.channels > 1)) {
        for (i64 y = top; y < bottom; ++y)
          for (i64 x = left; x < right; ++x) labels[y * across.pixels + x] = has_nan ? -1 : first_class;
        continue;
      }
      const i64 to_right = cell + reach < corners ? reach * map.pixel_stride : 0;
      for (i64 tile_top = top; tile_top < bottom; tile_top += LOGIT_TILE) {
        for (i64 tile_left = left; tile_left < right; tile_left += LOGIT_TILE) {
          f64 rightward[LOGIT_TILE], downward[LOGIT_TILE], best[LOGIT_TILE][LOGIT_TILE];
          i64 winner[LOGIT_TILE][LOGIT_TILE];
          for (int y = 0; y < LOGIT_TILE; ++y) {
            rightward[y] = logit_position(across, tile_left + y) - (first_cell + cell);
            downward[y] = logit_position(down, tile_top + y) - row;
            for (int x = 0; x < LOGIT_TILE; ++x)
              best[y][x] = map.channels == 1 ? threshold : -infinity(), winner[y][x] = first_class;
          }
          for (int word = 0; word < words; ++word) {
            for (u32 bits = candidates[word][cell]; bits; bits &= bits - 1) {
              const i64 first = (32 * word + lowest_bit(bits)) * span;
              for (i64 index = first; index < minimum(first + span, map.channels); ++index) {
                const char* own = upper_row + index * map.channel_stride + cell * map.pixel_stride;
                // An infinity is made finite, since a weight of 0 would turn it into NaN.
                const auto corner = [&](i64 offset) {
                  return minimum(maximum(load_number(own + offset, map.type), -1e300), 1e300);
                };
                const f64 a = corner(0), b = corner(to_right), c = corner(to_lower), d = corner(to_lower + to_right);
                const i64 label = map.channels == 1 ? 1 : index;
                f64 above[LOGIT_TILE], rise[LOGIT_TILE];
                for (int x = 0; x < LOGIT_TILE; ++x) {
                  above[x] = a + rightward[x] * (b - a);
                  rise[x] = c + rightward[x] * (d - c) - above[x];
                }
                for (int y = 0; y < LOGIT_TILE; ++y) {
                  for (int x = 0; x < LOGIT_TILE; ++x) {
                    const f64 value = above[x] + downward[y] * rise[x];
                    winner[y][x] ^= (winner[y][x] ^ label) & -(i64)(value > best[y][x]);
                    best[y][x] = maximum(value, best[y][x]);
                  }
                }
              }
            }
          }
          for (int y = 0; y < LOGIT_TILE; ++y)
            for (int x = 0; x < LOGIT_TILE; ++x)
              if (tile_top + y < bottom && tile_left + x < right)
                labels[(tile_top + y) * across.pixels + tile_left + x] = winner[y][x];
        }
      }
    }
  }
}
