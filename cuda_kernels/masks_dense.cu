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

  DEVICE bool positive(Bits bits) const { return sizeof(Bits) == 1 ? bits != 0 : (Bits)(bits - lowest) < positives; }

  DEVICE bool operator()(Bits bits) const {
    const Bits sign = (Bits)1 << (8 * sizeof(Bits) - 1);
    return positive(bits) | (sizeof(Bits) > 1 && (Bits)(bits - sign) < negatives);
  }
};

// A GPU must unroll a short loop to keep its array in registers. GCC vectorises only a loop that it has not unrolled.
#ifdef __CUDACC__
#define ACROSS_LANES _Pragma("unroll")
#else
#define ACROSS_LANES _Pragma("GCC unroll 1")
#endif

template <typename Unit> struct alignas(16) PixelBlock {
  Unit units[16 / sizeof(Unit)];
};

// Adds a block's pixels to `found`, which stays zero for as long as none is set.
template <typename Bits, typename Unit>
DEVICE void look_at_block(i64 address, const PixelTest<Bits>& is_set, PixelBlock<Unit>& found) {
  const PixelBlock<Unit> read = *(const PixelBlock<Unit>*)address;
  ACROSS_LANES
  for (u32 unit = 0; unit < 16 / sizeof(Unit); ++unit)
    found.units[unit] |= sizeof(Bits) == 1 ? read.units[unit] : -(Unit)is_set.positive(read.units[unit]);
}

// Whether a pixel is set in `lines` lines of `blocks` aligned blocks each. The longer loop is the inner one.
template <typename Unit, typename Bits>
DEVICE bool any_pixel_set(i64 corner, i64 stride, int lines, int blocks, const PixelTest<Bits>& is_set) {
  PixelBlock<Unit> found = {};
  if (blocks > 16) {
    for (int line = 0; line < lines; ++line) {
      i64 address = (corner + line * stride) & -16;
      const i64 end = address + 16 * blocks;
      for (; address + 64 <= end; address += 64) {
        look_at_block(address, is_set, found), look_at_block(address + 16, is_set, found);
        look_at_block(address + 32, is_set, found), look_at_block(address + 48, is_set, found);
      }
      for (; address < end; address += 16) look_at_block(address, is_set, found);
    }
  } else {
    for (int block = 0; block < blocks; ++block) {
#pragma unroll 8
      for (int line = 0; line < lines; ++line) look_at_block(((corner + line * stride) & -16) + 16 * block, is_set, found);
    }
  }
  Unit any = 0;
  for (u32 unit = 0; unit < 16 / sizeof(Unit); ++unit) any |= found.units[unit];
  return any;
}

// True only if a rectangle is blank. It reads the aligned blocks around it, so rows of any length get wide loads. It
// gives up where those would reach beyond the mask, or where neither rows nor columns are contiguous.
template <typename Bits>
DEVICE bool surely_blank(const DenseMask& dense, const Mask& mask, i64 corner, int rows, int columns,
                         const PixelTest<Bits>& is_set) {
  const i64 size = sizeof(Bits);
  const bool by_rows = dense.column_stride == size;
  const i64 stride = by_rows ? dense.row_stride : dense.column_stride;
  if (!(by_rows || dense.row_stride == size) || stride < 0 || (corner | stride) % size || is_set.negatives) return false;
  const int lines = by_rows ? rows : columns, length = size * (by_rows ? columns : rows);
  const int blocks = ((stride & 15 ? 16 - size : corner & 15) + length + 15) >> 4;
  const i64 end = dense.address + ((i64)mask.height - 1) * dense.row_stride + ((i64)mask.width - 1) * dense.column_stride;
  if ((corner & -16) < dense.address || ((corner + (lines - 1) * stride) & -16) + 16 * blocks > end + size) return false;
  return size == 1 ? !any_pixel_set<u32>(corner, stride, lines, blocks, is_set)
                   : !any_pixel_set<Bits>(corner, stride, lines, blocks, is_set);
}

// Bit r of words[c] is the pixel in row r and column c.
template <typename Bits>
DEVICE void pack_pixels(const DenseMask& dense, i64 corner, int rows, int columns, const PixelTest<Bits>& is_set,
                        u32* words) {
  for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] = 0;
  if (columns == STRIP_COLUMNS && dense.column_stride == sizeof(Bits)) {
    // Rows are gathered in lanes as wide as a pixel, which the CPU can fill with one instruction.
    for (int top = 0; top < rows; top += 8 * sizeof(Bits)) {
      Bits lanes[STRIP_COLUMNS] = {};
      for (int row = smaller<int>(rows, top + 8 * sizeof(Bits)); row-- > top;) {
        const char* line = (const char*)(corner + row * dense.row_stride);
        ACROSS_LANES
        for (int column = 0; column < STRIP_COLUMNS; ++column)
          lanes[column] = 2 * lanes[column] + is_set(load<Bits>(line + column * sizeof(Bits)));
      }
      ACROSS_LANES
      for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] |= (u32)lanes[column] << top;
    }
    return;
  }
  ACROSS_LANES
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    u32 word = 0;
    for (int row = column < columns ? rows : 0; row--;)
      word = 2 * word + is_set(load<Bits>((const char*)(corner + column * dense.column_stride + row * dense.row_stride)));
    words[column] = word;
  }
}

// A mask's tiles are stored row by row.
struct Tiles {
  const i64* first;  // [M + 1]
  u8* filled;        // [T] zeroed
  u32* words;        // [T, STRIP_COLUMNS]; those of a tile that is not filled mean nothing
};

// Packs a mask's tile number `place` in the order of its memory. Returns how many tiles from it on are dealt with.
template <typename Bits>
DEVICE i64 pack_tile(const MaskGroup& strips, const DenseMask& dense, const PixelRule& rule, const Tiles& tiles,
                     i64 member, u32 place, u32 sweep, u32* run_counts) {
  const PixelTest<Bits> is_set = {(Bits)rule.lowest, (Bits)rule.positives, (Bits)rule.negatives};
  const Mask& mask = strips.masks[strips.rows[member]];
  const u32 across = (mask.width - 1) / STRIP_COLUMNS + 1, down = (mask.height - 1) / TILE_ROWS + 1;
  const bool by_rows = dense.row_stride != sizeof(Bits);
  const u32 along = place % (by_rows ? across : down), beside = place / (by_rows ? across : down);
  const u32 strip = by_rows ? along : beside, band = by_rows ? beside : along;
  const u32 rows_left = mask.height - band * TILE_ROWS, columns_left = mask.width - strip * STRIP_COLUMNS;
  const int rows = smaller<u32>(TILE_ROWS, rows_left), columns = smaller<u32>(STRIP_COLUMNS, columns_left);
  const i64 corner = dense.address + band * TILE_ROWS * dense.row_stride + strip * STRIP_COLUMNS * dense.column_stride;
  if (sweep > 1 && along % sweep == 0 &&
      surely_blank(dense, mask, corner, by_rows ? rows : smaller(sweep * TILE_ROWS, rows_left),
                   by_rows ? smaller(sweep * STRIP_COLUMNS, columns_left) : columns, is_set))
    return smaller(sweep, (by_rows ? across : down) - along);
  if (surely_blank(dense, mask, corner, rows, columns, is_set)) return 1;

  u32 words[STRIP_COLUMNS], above[STRIP_COLUMNS], any = 0, starts = 0;
  pack_pixels(dense, corner, rows, columns, is_set, words);
  for (int column = 0; column < STRIP_COLUMNS; ++column) any |= words[column];
  if (!any) return 1;
  pack_pixels(dense, corner - dense.row_stride, band ? 1 : 0, columns, is_set, above);
  const i64 tile = tiles.first[member] + band * across + strip;
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    tiles.words[tile * STRIP_COLUMNS + column] = words[column];
    starts += count_bits(words[column] & ~(words[column] << 1 | above[column]));
  }
  tiles.filled[tile] = 1;
  if (starts) atomic_add(&run_counts[strips.first_item[member] + strip], starts);
  return 1;
}

// One item per tile. A CPU thread, which is given consecutive tiles, first looks at `sweep` of them at once, since its
// prefetcher follows only long lines.
KERNEL(pack_tiles, MaskGroup strips,
       const DenseMask* __restrict__ dense,  // [M]
       PixelRule rule, Tiles tiles, i64 sweep,
       u32* __restrict__ run_counts) {  // [strips] zeroed
  i64 member = 0, done = 0;
  FOR_EACH(item) {
    if (item < done) continue;
    member = member_of(tiles.first, strips.count, item, member);
    const u32 place = item - tiles.first[member];
    const DenseMask own = dense[member];
    done = item + (rule.bytes == 1   ? pack_tile<u8>(strips, own, rule, tiles, member, place, sweep, run_counts)
                   : rule.bytes == 2 ? pack_tile<u16>(strips, own, rule, tiles, member, place, sweep, run_counts)
                   : rule.bytes == 4 ? pack_tile<u32>(strips, own, rule, tiles, member, place, sweep, run_counts)
                                     : pack_tile<u64>(strips, own, rule, tiles, member, place, sweep, run_counts));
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
    tally.add_to(mask);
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
