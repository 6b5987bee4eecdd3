// The caller's dense masks, and their pixels as bits, in tiles of 32 rows of one strip.
#pragma once
#include "geometry/masks/runs.cuh"

enum MaskTile { TILE_ROWS = 32 };

// Evenly spaced masks of one size in the caller's memory, which belong to consecutive rows. Strides are in bytes.
struct DenseStack {
  i64 address;
  i64 mask_stride;
  i64 row_stride;
  i64 column_stride;
  i64 height;
  i64 width;
  i64 first_row;
  i64 first_strip;
  i64 first_tile;
};

// Strips and tiles are numbered mask after mask, and a mask's tiles are stored row by row.
struct Tiles {
  i64 stack_count;           // S
  const DenseStack* stacks;  // [S + 1] The last has only the totals of strips and of tiles.
  u8* filled;                // [T] zeroed
  u32* words;                // [T, STRIP_COLUMNS] Those of a tile that is not filled mean nothing.
  Mask* masks;               // [N]
  OPTIONAL u64* set_value;   // [N] zeroed. With it, all the set pixels of a mask must have one value, which goes here.
};

DEVICE u32 strips_across(const DenseStack& stack) { return (u32)(stack.width - 1) / STRIP_COLUMNS + 1; }
DEVICE u32 tiles_down(const DenseStack& stack) { return (u32)(stack.height - 1) / TILE_ROWS + 1; }

// Returns the stack that holds a strip or a tile. `stack` is the answer for this thread's previous item, or 0.
DEVICE i64 stack_of(const Tiles& tiles, i64 DenseStack::* first, i64 item, i64 stack) {
  if (item < tiles.stacks[stack + 1].*first) return stack;
  return partition_point(stack + 1, tiles.stack_count, [&](i64 each) { return tiles.stacks[each + 1].*first <= item; });
}

// A GPU must unroll a short loop to keep its array in registers. GCC vectorises only a loop that it has not unrolled.
#ifdef __CUDACC__
#define SIDE_BY_SIDE _Pragma("unroll")
#else
#define SIDE_BY_SIDE _Pragma("GCC unroll 1")
#endif
