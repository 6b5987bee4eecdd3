// Dense masks to runs.
//
// The caller's pixels are read once, in tiles of 32 rows of one strip. Neighbouring items read neighbouring memory, 16
// bytes at a time. Most tiles are blank and leave one byte behind; the others leave a 32-bit word per column.
#include "common/status.cuh"
#include "geometry/masks/tiles.cuh"

// A CPU thread is given consecutive tiles, and first scans so many at once, since its prefetcher follows only long
// lines. Being a constant, it spares a GPU from compiling that path.
const u32 SWEEP_TILES = LANES == 1 ? 64 : 1;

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
  PixelBounds blank;  // A pixel that exceeds these is set.
  i64 inverted;       // If this is nonzero, a pixel that does not exceed `blank` is set instead.
  PixelBounds valid;  // A pixel that exceeds these is refused.
  i64 infinity;       // The bits of +infinity tell a NaN from other refused pixels. For integers this is 0.
};

// A rule for pixels of one width. A scan reads them in units. A unit is a pixel, with two exceptions: it is half of a
// 64-bit pixel, and it is four pixels of the commonest masks, bytes that are set unless they are 0.
template <typename Signed, typename Unsigned, typename SignedWord = Signed, typename Word = Unsigned>
struct PixelTest {
  typedef Unsigned Bits;
  typedef SignedWord SignedUnit;
  typedef Word Unit;
  static const bool NONZERO_BYTES = sizeof(Unit) > sizeof(Bits);
  const PixelRule rule;

  DEVICE static bool exceeds(Signed as_signed, Unsigned as_unsigned, const PixelBounds& bounds) {
    return (as_signed > (Signed)bounds.as_signed) | (as_unsigned > (Unsigned)bounds.as_unsigned);
  }
  DEVICE bool exceeds_blank(Bits pixel) const { return NONZERO_BYTES ? pixel != 0 : exceeds(pixel, pixel, rule.blank); }
};

// A scan of a rectangle of pixels keeps only their maxima, which tell one of these.
enum Verdict {
  ALL_BLANK,  // No pixel is set or refused.
  ALL_VALID,  // No pixel is refused.
  UNDECIDED
};

template <typename Unit>
struct alignas(16) PixelBlock {
  Unit units[16 / sizeof(Unit)];
};

// The largest units so far at each position of a block, read both ways. A maximum takes a CPU one instruction a block.
template <typename Test>
struct Maxima {
  typedef typename Test::SignedUnit SignedUnit;
  typedef typename Test::Unit Unit;
  static const u32 UNITS = 16 / sizeof(Unit);
  SignedUnit as_signed[UNITS];
  Unit as_unsigned[UNITS];

  DEVICE Maxima() {
    for (u32 unit = 0; unit < UNITS; ++unit) {
      as_signed[unit] = (Unit)((Unit)1 << (8 * sizeof(Unit) - 1));  // the lowest signed value
      as_unsigned[unit] = 0;
    }
  }

  DEVICE void add_block(i64 address) {
    const PixelBlock<Unit> read = *(const PixelBlock<Unit>*)address;
    SIDE_BY_SIDE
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
      } else if (unit % 2) {  // No pixel is above the largest upper half joined to the largest lower half.
        const u64 lower = as_unsigned[unit - 1];
        any |= Test::exceeds((u64)as_signed[unit] << 32 | lower, (u64)as_unsigned[unit] << 32 | lower, bounds);
      }
    }
    return any;
  }
};

// Scans `lines` lines of `blocks` aligned blocks each. The longer loop is the inner one.
template <typename Test>
DEVICE Verdict scan_blocks(i64 corner, i64 stride, int lines, int blocks, const Test& test) {
  Maxima<Test> maxima;
  if (SWEEP_TILES > 1 && blocks > 16) {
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
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
#pragma unroll 8
      for (int line = 0; line < lines; ++line) maxima.add_block(((corner + line * stride) & -16) + 16 * block);
    }
  }
  // Unless the rule is inverted, a pixel that is refused exceeds `blank` too.
  if (!test.rule.inverted && !maxima.may_exceed(test.rule.blank)) return ALL_BLANK;
  return test.rule.infinity && maxima.may_exceed(test.rule.valid) ? UNDECIDED : ALL_VALID;
}

// Scans the aligned blocks around a rectangle, so rows of any length get wide loads. It is undecided where those
// would reach beyond the mask, or where neither rows nor columns are contiguous.
template <typename Test>
DEVICE Verdict scan_pixels(const DenseStack& dense, i64 corner, int rows, int columns, const Test& test) {
  const i64 size = sizeof(typename Test::Bits);
  const bool by_rows = dense.column_stride == size;
  const i64 stride = by_rows ? dense.row_stride : dense.column_stride;
  if (!(by_rows || dense.row_stride == size) || stride < 0 || (corner | stride) % size) return UNDECIDED;
  const int lines = by_rows ? rows : columns;
  const int length = size * (by_rows ? columns : rows);
  const int blocks = ((stride & 15 ? 16 - size : corner & 15) + length + 15) >> 4;
  const i64 end = dense.address + (dense.height - 1) * dense.row_stride + (dense.width - 1) * dense.column_stride;
  if ((corner & -16) < dense.address || ((corner + (lines - 1) * stride) & -16) + 16 * blocks > end + size)
    return UNDECIDED;
  return scan_blocks(corner, stride, lines, blocks, test);
}

// A GPU can load 16 bytes at once only from an address that is aligned to them. A CPU does not mind.
template <typename Bits>
DEVICE PixelBlock<Bits> load_block(const char* address) {
  if (LANES == 1 || (i64)address % 16 == 0) return load<PixelBlock<Bits>>(address);
  PixelBlock<Bits> block;
  SIDE_BY_SIDE
  for (u32 unit = 0; unit < 16 / sizeof(Bits); ++unit) block.units[unit] = load<Bits>(address + unit * sizeof(Bits));
  return block;
}

// The bits that some nonzero pixel has, and those that all have. The two are equal if those pixels have one value.
// A CPU keeps them for each position of a block, so that it can work on a block side by side.
template <typename Bits>
struct SetBits {
  static const int KEPT = LANES == 1 ? 16 / sizeof(Bits) : 1;
  Bits of_some[KEPT];
  Bits of_all[KEPT];

  DEVICE SetBits() {
    for (int n = 0; n < KEPT; ++n) {
      of_some[n] = 0;
      of_all[n] = (Bits)-1;
    }
  }

  DEVICE void add(int position, Bits pixel) {
    of_some[position % KEPT] |= pixel;
    of_all[position % KEPT] &= pixel | -(Bits)(pixel == 0);
  }

  // Returns that one value, or 0 if there are several.
  DEVICE Bits only_value() const {
    Bits some = 0;
    Bits all = (Bits)-1;
    SIDE_BY_SIDE
    for (int n = 0; n < KEPT; ++n) {
      some |= of_some[n];
      all &= of_all[n];
    }
    return some == all ? some : 0;
  }
};

// Bit r of words[c] becomes the pixel in row r and column c. WITH_VALUES is for integers without a threshold, which are
// also added to `set_bits`. Unrolling the rows would take NVRTC seconds.
template <bool WITH_VALUES, typename Test>
DEVICE void pack_pixels(const DenseStack& dense, i64 corner, int rows, int columns, const Test& test, u32* words,
                        SetBits<typename Test::Bits>& set_bits) {
  typedef typename Test::Bits Bits;
  const int BLOCK_PIXELS = 16 / sizeof(Bits);
  const auto is_set = [&](Bits pixel) { return WITH_VALUES ? pixel != 0 : test.exceeds_blank(pixel); };
  for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] = 0;
  if (columns == STRIP_COLUMNS && dense.column_stride == sizeof(Bits)) {
    // Rows are gathered in words as wide as a pixel, which the CPU can fill side by side with one instruction.
#pragma unroll 1
    for (int top = 0; top < rows; top += 8 * sizeof(Bits)) {
      Bits gathered[STRIP_COLUMNS] = {};
#pragma unroll 1
      for (int row = minimum<int>(rows, top + 8 * sizeof(Bits)); row-- > top;) {
        const char* line = (const char*)(corner + row * dense.row_stride);
#pragma unroll
        for (int left = 0; left < STRIP_COLUMNS; left += BLOCK_PIXELS) {
          const PixelBlock<Bits> block = load_block<Bits>(line + left * sizeof(Bits));
          SIDE_BY_SIDE
          for (int n = 0; n < BLOCK_PIXELS; ++n) {
            gathered[left + n] = 2 * gathered[left + n] + is_set(block.units[n]);
            if (WITH_VALUES) set_bits.add(n, block.units[n]);
          }
        }
      }
      SIDE_BY_SIDE
      for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] |= (u32)gathered[column] << top;
    }
  } else {
    SIDE_BY_SIDE
    for (int column = 0; column < STRIP_COLUMNS; ++column) {
      u32 word = 0;
      Bits previous = 0;
      u32 bit = 0;
#pragma unroll 1
      for (int row = column < columns ? rows : 0; row--;) {
        const Bits pixel = load<Bits>((const char*)(corner + column * dense.column_stride + row * dense.row_stride));
        if (!WITH_VALUES || pixel != previous) {  // Most pixels repeat their neighbour, and so add no value.
          bit = is_set(previous = pixel);
          if (WITH_VALUES) set_bits.add(0, pixel);
        }
        word = 2 * word + bit;
      }
      words[column] = word;
    }
  }
  if (test.rule.inverted) {
    const u32 all_rows = (1ull << rows) - 1;
    for (int column = 0; column < STRIP_COLUMNS; ++column) words[column] ^= column < columns ? all_rows : 0;
  }
}

// Checks a rectangle of floats pixel by pixel, where its scan was undecided.
template <typename Test>
DEVICE void check_pixels(const DenseStack& dense, i64 corner, int rows, int columns, const Test& test, Status* status,
                         Mask* masks, i64 record) {
  typedef typename Test::Bits Bits;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
#pragma unroll 1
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

// Says whether the set pixels of a tile have one value, and the same as the mask's other tiles so far.
DEVICE bool agrees(u64* of_mask, u64 of_tile) {
  u64 known = atomic_load(of_mask);
  if (!known) known = atomic_swap_if(of_mask, 0ull, of_tile);
  return of_tile && (!known || known == of_tile);
}

// Packs the tile that comes at `position` in the memory of a stack's mask `number`, which lies at `dense.address`.
// Returns how many tiles from that one on are dealt with.
template <typename Test>
DEVICE u32 pack_tile(const DenseStack& dense, u32 number, u32 position, const Test& test, const Tiles& tiles,
                     u32* run_counts, Status* status) {
  typedef typename Test::Bits Bits;
  const i64 record = dense.first_row + number;
  const u32 across = strips_across(dense);
  const u32 down = tiles_down(dense);
  const bool by_rows = dense.row_stride != sizeof(Bits);
  const u32 line_tiles = by_rows ? across : down;
  const u32 along = position % line_tiles;
  const u32 strip = by_rows ? along : position / line_tiles;
  const u32 band = by_rows ? position / line_tiles : along;
  const u32 rows_left = dense.height - band * TILE_ROWS;
  const u32 columns_left = dense.width - strip * STRIP_COLUMNS;
  const int rows = minimum<u32>(TILE_ROWS, rows_left);
  const int columns = minimum<u32>(STRIP_COLUMNS, columns_left);
  const i64 corner = dense.address + band * TILE_ROWS * dense.row_stride + strip * STRIP_COLUMNS * dense.column_stride;
  if (SWEEP_TILES > 1 && along % SWEEP_TILES == 0) {
    const int swept_rows = by_rows ? rows : minimum(SWEEP_TILES * TILE_ROWS, rows_left);
    const int swept_columns = by_rows ? minimum(SWEEP_TILES * STRIP_COLUMNS, columns_left) : columns;
    if (scan_pixels(dense, corner, swept_rows, swept_columns, test) == ALL_BLANK)
      return minimum(SWEEP_TILES, line_tiles - along);
  }
  const Verdict verdict = scan_pixels(dense, corner, rows, columns, test);
  if (verdict == ALL_BLANK) return 1;
  if (sizeof(Bits) > 1 && verdict == UNDECIDED && test.rule.infinity)
    check_pixels(dense, corner, rows, columns, test, status, tiles.masks, record);

  u32 words[STRIP_COLUMNS];
  u32 any = 0;
  SetBits<Bits> set_bits;
  if (tiles.set_value)
    pack_pixels<true>(dense, corner, rows, columns, test, words, set_bits);
  else
    pack_pixels<false>(dense, corner, rows, columns, test, words, set_bits);
  for (int column = 0; column < STRIP_COLUMNS; ++column) any |= words[column];
  if (!any) return 1;
  if (tiles.set_value && !agrees(&tiles.set_value[record], set_bits.only_value()))
    report_fault(status, record, SEVERAL_PIXEL_VALUES);
  u32 above[STRIP_COLUMNS];
  u32 starts = 0;
  pack_pixels<false>(dense, corner - dense.row_stride, band ? 1 : 0, columns, test, above, set_bits);
  const i64 tile = dense.first_tile + (number * down + band) * across + strip;
  for (int column = 0; column < STRIP_COLUMNS; ++column) {
    tiles.words[tile * STRIP_COLUMNS + column] = words[column];
    starts += count_bits(words[column] & ~(words[column] << 1 | above[column]));
  }
  tiles.filled[tile] = 1;
  if (starts) atomic_add(&run_counts[dense.first_strip + number * across + strip], starts);
  return 1;
}

// Each tile is an item.
KERNEL(pack_tiles, Tiles tiles, PixelRule rule,
       const i32* __restrict__ image,  // [N] The pixels of a row whose image is -1 are not read.
       u32* __restrict__ run_counts,   // [strips] zeroed
       Status* __restrict__ status) {
  const bool nonzero_bytes = rule.bytes == 1 && rule.blank.as_signed == 0 && rule.blank.as_unsigned == 0;
  i64 stack = 0;
  i64 done = 0;
  FOR_EACH(item) {
    if (item < done) continue;
    stack = stack_of(tiles, &DenseStack::first_tile, item, stack);
    DenseStack dense = tiles.stacks[stack];
    const u32 mask_tiles = strips_across(dense) * tiles_down(dense);
    const u32 number = (u32)(item - dense.first_tile) / mask_tiles;
    const u32 position = (u32)(item - dense.first_tile) % mask_tiles;
    dense.address += number * dense.mask_stride;
    const auto pack = [&](const auto& test) {
      done = item + pack_tile(dense, number, position, test, tiles, run_counts, status);
    };
    if (image[dense.first_row + number] < 0)
      done = item + (mask_tiles - position);
    else if (nonzero_bytes)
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

// Writes the runs, and completes the masks. Each strip is an item, whose lanes share its columns.
GROUP_KERNEL(trace_tiles, Tiles tiles,
             const i64* __restrict__ first_run,  // [strips + 1]
             i64 base,                           // the position of `runs` in the pool
             Run* runs) {
  i64 stack = 0;
  FOR_EACH_GROUP(item) {
    stack = stack_of(tiles, &DenseStack::first_strip, item, stack);
    const DenseStack& dense = tiles.stacks[stack];
    const u32 across = strips_across(dense);
    const u32 number = (u32)(item - dense.first_strip) / across;
    const u32 strip = (u32)(item - dense.first_strip) % across;
    const u32 height = dense.height;
    const i64 first = first_run[item];
    const i64 end = first_run[item + 1];
    Mask& mask = tiles.masks[dense.first_row + number];
    if (strip == 0 && lane() == 0) {
      mask.height = height;
      mask.width = dense.width;
      mask.first = base + first;
      mask.end = base + first_run[item + across];
    }
    if (first == end) continue;
    const i64 top_tile = dense.first_tile + number * tiles_down(dense) * across + strip;
    i64 highest = 0;
    i64 lowest = tiles_down(dense) - 1;
    while (!tiles.filled[top_tile + highest * across]) ++highest;
    while (!tiles.filled[top_tile + lowest * across]) --lowest;

    // Starts and ends alternate. The capacity holds even if the caller changed the pixels while they were being read.
    write_in_lanes((u32*)(runs + first), 2 * (end - first), [&](auto emit) {
      for (int column = lane(); column < STRIP_COLUMNS; column += LANES) {
        const u32 column_start = (strip * STRIP_COLUMNS + column) * height;
        u32 above = 0;
#pragma unroll 1
        for (i64 band = highest; band <= lowest; ++band) {
          const i64 tile = top_tile + band * across;
          const u32 word = tiles.filled[tile] ? tiles.words[tile * STRIP_COLUMNS + column] : 0;
          for (u32 changes = word ^ (word << 1 | above); changes; changes &= changes - 1)
            emit(column_start + band * TILE_ROWS + lowest_bit(changes));
          above = word >> 31;
        }
        if (above) emit(column_start + (lowest + 1) * TILE_ROWS);
      }
    });
    tally_in_lanes(runs, first, end, mask, height);
  }
}
