// Dense masks to runs, and back.
//
// The caller's pixels are read once, in tiles of 32 rows of one strip. Neighbouring items read neighbouring memory, 16
// bytes at a time. Most tiles are blank and leave one byte behind; the others leave a 32-bit word per column.
#include "masks.cuh"

enum MaskTile { TILE_ROWS = 32 };

// Where a mask lies in the caller's memory. Strides are in bytes.
struct DenseMask {
  i64 address;
  i64 row_stride;
  i64 column_stride;
};

// Which pixels are set, told from their bits, since a GPU would flush denormals in a float32 comparison: the
// `positives` patterns from `lowest` on, and the `negatives` patterns from the sign bit on.
struct PixelRule {
  i64 bytes;
  i64 lowest;
  i64 positives;
  i64 negatives;
};

template <typename Bits> struct PixelTest {
  Bits lowest, positives, negatives;

  DEVICE bool operator()(Bits bits) const {
    if (sizeof(Bits) == 1) return bits != 0;
    const Bits sign = (Bits)1 << (8 * sizeof(Bits) - 1);
    return ((Bits)(bits - lowest) < positives) | ((Bits)(bits - sign) < negatives);
  }
};

template <typename Unit> struct alignas(16) PixelBlock {
  Unit units[16 / sizeof(Unit)];
};

// Whether a pixel is set in `lines` lines of `blocks` aligned blocks each.
template <typename Bits>
DEVICE bool any_pixel_set(i64 address, i64 stride, int lines, int blocks, const PixelTest<Bits>& is_set) {
  u64 bytes[2] = {0, 0};
  Bits found[16 / sizeof(Bits)] = {};
  for (int block = 0; block < blocks; ++block) {
#pragma unroll 8
    for (int line = 0; line < lines; ++line) {
      const i64 at = ((address + line * stride) & -16) + 16 * block;
      if (sizeof(Bits) == 1) {
        const PixelBlock<u64> read = *(const PixelBlock<u64>*)at;
        bytes[0] |= read.units[0], bytes[1] |= read.units[1];
      } else {
        const PixelBlock<Bits> read = *(const PixelBlock<Bits>*)at;
        for (u32 unit = 0; unit < 16 / sizeof(Bits); ++unit) found[unit] |= is_set(read.units[unit]);
      }
    }
  }
  for (u32 unit = 0; unit < 16 / sizeof(Bits); ++unit) bytes[0] |= found[unit];
  return bytes[0] | bytes[1];
}

// True only if the tile is blank. It reads the aligned blocks around the tile, so rows of any length get wide loads. It
// gives up where those would reach beyond the mask, or where neither rows nor columns are contiguous.
template <typename Bits>
DEVICE bool surely_blank(const DenseMask& dense, const Mask& mask, i64 corner, int rows, int columns,
                         const PixelTest<Bits>& is_set) {
  const i64 size = sizeof(Bits);
  const bool by_rows = dense.column_stride == size;
  const i64 stride = by_rows ? dense.row_stride : dense.column_stride;
  if (!(by_rows || dense.row_stride == size) || stride < 0 || (corner | stride) % size) return false;
  const int lines = by_rows ? rows : columns, length = size * (by_rows ? columns : rows);
  const int blocks = ((stride & 15 ? 16 - size : corner & 15) + length + 15) >> 4;
  const i64 end = dense.address + (mask.height - 1) * dense.row_stride + (mask.width - 1) * dense.column_stride + size;
  if ((corner & -16) < dense.address || ((corner + (lines - 1) * stride) & -16) + 16 * blocks > end) return false;
  return !any_pixel_set(corner, stride, lines, blocks, is_set);
}

// Bit r of words[c] is the pixel in row r and column c.
template <typename Bits>
DEVICE void pack_pixels(const DenseMask& dense, i64 corner, int rows, int columns, const PixelTest<Bits>& is_set,
                        u32* words) {
  for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] = 0;
  for (int row = 0; row < rows; ++row) {
    const char* line = (const char*)(corner + row * dense.row_stride);
    const u32 bit = 1u << row;
    if (columns == STRIP_COLUMNS && dense.column_stride == sizeof(Bits)) {  // a loop that the CPU can vectorise
      for (int column = 0; column < STRIP_COLUMNS; ++column)
        words[column] |= is_set(load<Bits>(line + column * sizeof(Bits))) ? bit : 0;
    } else {
      for (int column = 0; column < STRIP_COLUMNS; ++column)
        if (column < columns) words[column] |= is_set(load<Bits>(line + column * dense.column_stride)) ? bit : 0;
    }
  }
}

// A mask's tiles are numbered row by row.
struct Tiles {
  const i64* first;  // [M + 1]
  u8* filled;        // [T]
  u32* words;        // [T, STRIP_COLUMNS]; those of a tile that is not filled mean nothing
};

template <typename Bits>
DEVICE void pack_tile(const MaskGroup& strips, const DenseMask& dense, const PixelRule& rule, const Tiles& tiles,
                      i64 member, i64 tile, u32* run_counts) {
  const PixelTest<Bits> is_set = {(Bits)rule.lowest, (Bits)rule.positives, (Bits)rule.negatives};
  const Mask& mask = strips.masks[strips.rows[member]];
  const u32 across = strips.first_item[member + 1] - strips.first_item[member], place = tile - tiles.first[member];
  const u32 strip = place % across, top = place / across * TILE_ROWS, left = strip * STRIP_COLUMNS;
  const int rows = smaller<u32>(TILE_ROWS, mask.height - top), columns = smaller<u32>(STRIP_COLUMNS, mask.width - left);
  const i64 corner = dense.address + top * dense.row_stride + left * dense.column_stride;
  tiles.filled[tile] = 0;
  if (surely_blank(dense, mask, corner, rows, columns, is_set)) return;

  u32 words[STRIP_COLUMNS], above[STRIP_COLUMNS], any = 0, starts = 0;
  pack_pixels(dense, corner, rows, columns, is_set, words);
  for (int column = 0; column < STRIP_COLUMNS; ++column) any |= words[column];
  if (!any) return;
  pack_pixels(dense, corner - dense.row_stride, top ? 1 : 0, columns, is_set, above);
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    tiles.words[tile * STRIP_COLUMNS + column] = words[column];
    starts += count_bits(words[column] & ~(words[column] << 1 | above[column]));
  }
  tiles.filled[tile] = 1;
  if (starts) atomic_add(&run_counts[strips.first_item[member] + strip], starts);
}

// One item per tile.
KERNEL(pack_tiles, MaskGroup strips,
       const DenseMask* __restrict__ dense,  // [M]
       PixelRule rule, Tiles tiles,
       u32* __restrict__ run_counts) {  // [strips] zeroed
  i64 member = 0;
  FOR_EACH(tile) {
    member = member_of(tiles.first, strips.count, tile, member);
    if (rule.bytes == 1) pack_tile<u8>(strips, dense[member], rule, tiles, member, tile, run_counts);
    else if (rule.bytes == 2) pack_tile<u16>(strips, dense[member], rule, tiles, member, tile, run_counts);
    else if (rule.bytes == 4) pack_tile<u32>(strips, dense[member], rule, tiles, member, tile, run_counts);
    else pack_tile<u64>(strips, dense[member], rule, tiles, member, tile, run_counts);
  }
}

// One item per strip.
KERNEL(trace_tiles, MaskGroup strips, Tiles tiles,
       const i64* __restrict__ first_run,  // [strips + 1]
       Run* __restrict__ runs) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(strips.first_item, strips.count, item, member);
    const i64 strip = item - strips.first_item[member], across = strips.first_item[member + 1] - strips.first_item[member];
    if (strip == 0) place_runs(strips, member, first_run);
    if (first_run[item] == first_run[item + 1]) continue;
    Mask& mask = strips.masks[strips.rows[member]];
    const u32 height = mask.height;
    const i64 top_tile = tiles.first[member] + strip;
    i64 highest = 0, lowest = (height - 1) / TILE_ROWS;
    while (!tiles.filled[top_tile + highest * across]) ++highest;
    while (!tiles.filled[top_tile + lowest * across]) --lowest;

    // Starts and ends alternate. The bound holds even if the caller changed the pixels while they were being read.
    u32 *edge = (u32*)(runs + first_run[item]), *const end = (u32*)(runs + first_run[item + 1]);
    for (int column = 0; column < STRIP_COLUMNS; ++column) {
      const u32 column_start = (strip * STRIP_COLUMNS + column) * height;
      u32 above = 0;
      for (i64 band = highest; band <= lowest; ++band) {
        const i64 tile = top_tile + band * across;
        const u32 word = tiles.filled[tile] ? tiles.words[tile * STRIP_COLUMNS + column] : 0;
        for (u32 changes = word ^ (word << 1 | above); changes && edge < end; changes &= changes - 1)
          *edge++ = column_start + band * TILE_ROWS + lowest_bit(changes);
        above = word >> 31;
      }
      if (above && edge < end) *edge++ = column_start + (lowest + 1) * TILE_ROWS;
    }
    MaskTally tally;
    for (i64 run = first_run[item]; run < first_run[item + 1]; ++run) tally.add(runs[run].start, runs[run].end, height);
    tally.hand_in(mask);
  }
}

// `shares` items per mask. The masks have one size.
KERNEL(paint_masks, const Mask* __restrict__ masks, const Run* __restrict__ runs, i64 shares,
       u8* __restrict__ pixels) {  // [N, W, H] zeroed
  FOR_EACH(item) {
    const Mask& mask = masks[item / shares];
    const Share share = share_of(mask.first, mask.end, item % shares, shares);
    u8* own = pixels + item / shares * mask.height * mask.width;
    for (i64 run = share.first; run < share.end; ++run)
      for (i64 pixel = runs[run].start, end = runs[run].end; pixel < end; ++pixel) own[pixel] = 1;
  }
}
