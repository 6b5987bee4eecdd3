// Dense masks to runs, and back.
//
// The caller's pixels are read once, in tiles of 32 rows of one strip. Neighbouring items read neighbouring memory, 16
// bytes at a time. Most tiles are blank and leave one byte behind; the others leave a 32-bit word per column.
#include "common/status.cuh"
#include "geometry/masks/runs.cuh"

enum MaskTile { TILE_ROWS = 32 };

// Where a mask lies in the caller's memory. Strides are in bytes.
struct DenseMask {
  i64 address;
  i64 row_stride;
  i64 column_stride;
};

// Pixels are compared as integers, since a GPU would flush denormals in a float32 comparison. A pixel exceeds the
// bounds if its bits exceed one when read as a signed integer, or the other when read as an unsigned one. For a float,
// the first bounds the positive values and the second the size of the negative ones; a NaN lies beyond its sign's
// infinity.
struct PixelBounds {
  i64 as_signed;
  i64 as_unsigned;
};

struct PixelRule {
  i64 bytes;          // of one pixel
  PixelBounds blank;  // a pixel that exceeds these is set
  i64 inverted;       // if nonzero, a pixel that does not exceed `blank` is set instead
  PixelBounds valid;  // a pixel that exceeds these is refused
  i64 infinity;       // the bits of +infinity, which tell a NaN from other refused pixels; 0 for integers
};

// A rule for pixels of one width. A survey reads them in units. A unit is a pixel, with two exceptions: it is half of a
// 64-bit pixel, and it is four pixels of the commonest masks, bytes that are set unless they are 0.
template <typename Signed, typename Unsigned, typename SignedWord = Signed, typename Word = Unsigned>
struct PixelTest {
  typedef Unsigned Bits;
  typedef SignedWord SignedUnit;
  typedef Word Unit;
  static const bool NONZERO_BYTES = sizeof(Unit) > sizeof(Bits);
  const PixelRule rule;

  static DEVICE bool exceeds(Signed as_signed, Unsigned as_unsigned, const PixelBounds& bounds) {
    return (as_signed > (Signed)bounds.as_signed) | (as_unsigned > (Unsigned)bounds.as_unsigned);
  }
  DEVICE bool exceeds_blank(Bits pixel) const { return NONZERO_BYTES ? pixel != 0 : exceeds(pixel, pixel, rule.blank); }
};

// What one look at a rectangle of pixels tells.
enum Survey {
  ALL_BLANK,  // no pixel is set or refused
  ALL_VALID,  // no pixel is refused
  UNDECIDED
};

// A GPU must unroll a short loop to keep its array in registers. GCC vectorises only a loop that it has not unrolled.
#ifdef __CUDACC__
#define ACROSS_LANES _Pragma("unroll")
#else
#define ACROSS_LANES _Pragma("GCC unroll 1")
#endif

template <typename Unit>
struct alignas(16) PixelBlock {
  Unit units[16 / sizeof(Unit)];
};

// The largest units so far at each place of a block, read both ways. A maximum takes a CPU one instruction a block.
template <typename Test>
struct Maxima {
  typedef typename Test::SignedUnit SignedUnit;
  typedef typename Test::Unit Unit;
  static const u32 UNITS = 16 / sizeof(Unit);
  SignedUnit as_signed[UNITS];
  Unit as_unsigned[UNITS];

  DEVICE Maxima() {
    for (u32 unit = 0; unit < UNITS; ++unit) {
      as_signed[unit] = (Unit)1 << (8 * sizeof(Unit) - 1);  // the lowest there is
      as_unsigned[unit] = 0;
    }
  }

  DEVICE void add_block(i64 address) {
    const PixelBlock<Unit> read = *(const PixelBlock<Unit>*)address;
    ACROSS_LANES
    for (u32 unit = 0; unit < UNITS; ++unit) {
      if (!Test::NONZERO_BYTES) as_signed[unit] = maximum<SignedUnit>(as_signed[unit], read.units[unit]);
      as_unsigned[unit] = maximum(as_unsigned[unit], read.units[unit]);
    }
  }

  // False only if no pixel exceeds the bounds.
  DEVICE bool may_exceed(const PixelBounds& bounds) const {
    bool any = false;
    for (u32 unit = 0; unit < UNITS; ++unit) {
      if (Test::NONZERO_BYTES) {
        any |= as_unsigned[unit] != 0;
      } else if (sizeof(typename Test::Bits) < 8) {
        any |= Test::exceeds(as_signed[unit], as_unsigned[unit], bounds);
      } else if (unit % 2) {  // no pixel is above the largest upper half joined to the largest lower half
        const u64 lower = as_unsigned[unit - 1];
        any |= Test::exceeds((u64)as_signed[unit] << 32 | lower, (u64)as_unsigned[unit] << 32 | lower, bounds);
      }
    }
    return any;
  }
};

// Surveys `lines` lines of `blocks` aligned blocks each. The longer loop is the inner one.
template <typename Test>
DEVICE Survey survey_blocks(i64 corner, i64 stride, int lines, int blocks, const Test& test) {
  Maxima<Test> maxima;
  if (blocks > 16) {
    for (int line = 0; line < lines; ++line) {
      i64 address = (corner + line * stride) & -16;
      const i64 end = address + 16 * blocks;
      for (; address + 64 <= end; address += 64) {
        maxima.add_block(address);
        maxima.add_block(address + 16);
        maxima.add_block(address + 32);
        maxima.add_block(address + 48);
      }
      for (; address < end; address += 16) maxima.add_block(address);
    }
  } else {
    for (int block = 0; block < blocks; ++block) {
#pragma unroll 8
      for (int line = 0; line < lines; ++line) maxima.add_block(((corner + line * stride) & -16) + 16 * block);
    }
  }
  // Unless the rule is inverted, a pixel that is refused exceeds `blank` too.
  if (!test.rule.inverted && !maxima.may_exceed(test.rule.blank)) return ALL_BLANK;
  return test.rule.infinity && maxima.may_exceed(test.rule.valid) ? UNDECIDED : ALL_VALID;
}

// Surveys the aligned blocks around a rectangle, so rows of any length get wide loads. It is undecided where those
// would reach beyond the mask, or where neither rows nor columns are contiguous.
template <typename Test>
DEVICE Survey survey_pixels(const DenseMask& dense, const Mask& mask, i64 corner, int rows, int columns,
                            const Test& test) {
  const i64 size = sizeof(typename Test::Bits);
  const bool by_rows = dense.column_stride == size;
  const i64 stride = by_rows ? dense.row_stride : dense.column_stride;
  if (!(by_rows || dense.row_stride == size) || stride < 0 || (corner | stride) % size) return UNDECIDED;
  const int lines = by_rows ? rows : columns, length = size * (by_rows ? columns : rows);
  const int blocks = ((stride & 15 ? 16 - size : corner & 15) + length + 15) >> 4;
  const i64 end =
      dense.address + ((i64)mask.height - 1) * dense.row_stride + ((i64)mask.width - 1) * dense.column_stride;
  if ((corner & -16) < dense.address || ((corner + (lines - 1) * stride) & -16) + 16 * blocks > end + size)
    return UNDECIDED;
  return survey_blocks(corner, stride, lines, blocks, test);
}

// Bit r of words[c] is the pixel in row r and column c.
template <typename Test>
DEVICE void pack_pixels(const DenseMask& dense, i64 corner, int rows, int columns, const Test& test, u32* words) {
  typedef typename Test::Bits Bits;
  for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] = 0;
  if (columns == STRIP_COLUMNS && dense.column_stride == sizeof(Bits)) {
    // Rows are gathered in lanes as wide as a pixel, which the CPU can fill with one instruction.
    for (int top = 0; top < rows; top += 8 * sizeof(Bits)) {
      Bits lanes[STRIP_COLUMNS] = {};
      for (int row = minimum<int>(rows, top + 8 * sizeof(Bits)); row-- > top;) {
        const char* line = (const char*)(corner + row * dense.row_stride);
        ACROSS_LANES
        for (int column = 0; column < STRIP_COLUMNS; ++column)
          lanes[column] = 2 * lanes[column] + test.exceeds_blank(load<Bits>(line + column * sizeof(Bits)));
      }
      ACROSS_LANES
      for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] |= (u32)lanes[column] << top;
    }
  } else {
    ACROSS_LANES
    for (int column = 0; column < STRIP_COLUMNS; ++column) {
      u32 word = 0;
      for (int row = column < columns ? rows : 0; row--;) {
        const Bits pixel = load<Bits>((const char*)(corner + column * dense.column_stride + row * dense.row_stride));
        word = 2 * word + test.exceeds_blank(pixel);
      }
      words[column] = word;
    }
  }
  if (test.rule.inverted) {
    const u32 all_rows = (1ull << rows) - 1;
    for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] ^= column < columns ? all_rows : 0;
  }
}

// Checks a rectangle of floats pixel by pixel, where its survey was undecided.
template <typename Test>
DEVICE void check_pixels(const DenseMask& dense, i64 corner, int rows, int columns, const Test& test, Status* status,
                         Mask* masks, i64 record) {
  typedef typename Test::Bits Bits;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const Bits pixel = load<Bits>((const char*)(corner + row * dense.row_stride + column * dense.column_stride));
      if (!Test::exceeds(pixel, pixel, test.rule.valid)) continue;
      const Bits magnitude = pixel & ((Bits)-1 >> 1);
      const bool is_nan = magnitude > (Bits)test.rule.infinity;
      report_fault(status, record, is_nan ? NAN_PIXEL : PIXEL_OUT_OF_RANGE);
      if (is_nan) atomic_or(&masks[record].has_nan, 1ull);
      return;
    }
  }
}

// A mask's tiles are stored row by row.
struct Tiles {
  const i64* first;  // [M + 1]
  u8* filled;        // [T] zeroed
  u32* words;        // [T, STRIP_COLUMNS]; those of a tile that is not filled mean nothing
};

// Packs a mask's tile number `place` in the order of its memory. Returns how many tiles from it on are dealt with.
template <typename Test>
DEVICE i64 pack_tile(const MaskGroup& strips, const DenseMask& dense, const Test& test, const Tiles& tiles, i64 member,
                     u32 place, u32 sweep, u32* run_counts, Status* status) {
  typedef typename Test::Bits Bits;
  const Mask& mask = strips.masks[strips.rows[member]];
  const u32 across = (mask.width - 1) / STRIP_COLUMNS + 1, down = (mask.height - 1) / TILE_ROWS + 1;
  const bool by_rows = dense.row_stride != sizeof(Bits);
  const u32 along = place % (by_rows ? across : down), beside = place / (by_rows ? across : down);
  const u32 strip = by_rows ? along : beside, band = by_rows ? beside : along;
  const u32 rows_left = mask.height - band * TILE_ROWS, columns_left = mask.width - strip * STRIP_COLUMNS;
  const int rows = minimum<u32>(TILE_ROWS, rows_left), columns = minimum<u32>(STRIP_COLUMNS, columns_left);
  const i64 corner = dense.address + band * TILE_ROWS * dense.row_stride + strip * STRIP_COLUMNS * dense.column_stride;
  if (sweep > 1 && along % sweep == 0 &&
      survey_pixels(dense, mask, corner, by_rows ? rows : minimum(sweep * TILE_ROWS, rows_left),
                    by_rows ? minimum(sweep * STRIP_COLUMNS, columns_left) : columns, test) == ALL_BLANK)
    return minimum(sweep, (by_rows ? across : down) - along);
  const Survey survey = survey_pixels(dense, mask, corner, rows, columns, test);
  if (survey == ALL_BLANK) return 1;
  if (survey == UNDECIDED && test.rule.infinity)
    check_pixels(dense, corner, rows, columns, test, status, strips.masks, strips.rows[member]);

  u32 words[STRIP_COLUMNS], above[STRIP_COLUMNS], any = 0, starts = 0;
  pack_pixels(dense, corner, rows, columns, test, words);
  for (int column = 0; column < STRIP_COLUMNS; ++column) any |= words[column];
  if (!any) return 1;
  pack_pixels(dense, corner - dense.row_stride, band ? 1 : 0, columns, test, above);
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
       u32* __restrict__ run_counts,  // [strips] zeroed
       Status* __restrict__ status) {
  const bool nonzero_bytes = rule.bytes == 1 && rule.blank.as_signed == 0 && rule.blank.as_unsigned == 0;
  i64 member = 0, done = 0;
  FOR_EACH(item) {
    if (item < done) continue;
    member = member_of(tiles.first, strips.count, item, member);
    const u32 place = item - tiles.first[member];
    const DenseMask own = dense[member];
    const auto pack = [&](const auto& test) {
      done = item + pack_tile(strips, own, test, tiles, member, place, sweep, run_counts, status);
    };
    if (nonzero_bytes)
      pack(PixelTest<i8, u8, i32, u32>{rule});
    else if (rule.bytes == 1)
      pack(PixelTest<i8, u8>{rule});
    else if (rule.bytes == 2)
      pack(PixelTest<i16, u16>{rule});
    else if (rule.bytes == 4)
      pack(PixelTest<i32, u32>{rule});
    else
      pack(PixelTest<i64, u64, i32, u32>{rule});
  }
}

// One item per strip.
KERNEL(trace_tiles, MaskGroup strips, Tiles tiles,
       const i64* __restrict__ first_run,  // [strips + 1]
       Run* __restrict__ runs) {
  i64 member = 0;
  FOR_EACH(item) {
    member = member_of(strips.first_item, strips.count, item, member);
    const i64 strip = item - strips.first_item[member],
              across = strips.first_item[member + 1] - strips.first_item[member];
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
