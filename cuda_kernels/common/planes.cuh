// Bit planes hold flags by flag and not by row: bit r of a block's word p is flag p of row 64 * block + r.
// So one load reads a flag of 64 rows, and one instruction counts them.
#pragma once
#include "common/chunks.cuh"
#include "common/groups.cuh"

struct Planes {
  i64 count;   // a multiple of 8
  u64* words;  // [blocks, count]
};

DEVICE u64 plane_at(const Planes& planes, i64 block, i64 plane) { return planes.words[block * planes.count + plane]; }

// Writes eight planes, from `8 * byte` on, for the eight rows from `8 * eight` on. Byte n of `flags` is of row n.
// The rows may be spread over SHARERS neighbouring lanes, each of which gives 0 for the rows of the others.
template <int SHARERS = 1>
DEVICE void store_transposed(const Planes& planes, i64 eight, i64 byte, u64 flags) {
  flags = group_or<SHARERS>(flags);
  // Each step swaps the two off-diagonal quarters of every square: first of those with a side of 2, then 4, then 8.
  const auto swap_quarters = [&](int distance, u64 quarter) {
    const u64 differing = (flags ^ flags >> distance) & quarter;
    flags ^= differing | differing << distance;
  };
  swap_quarters(7, 0x00aa00aa00aa00aaull);
  swap_quarters(14, 0x0000cccc0000ccccull);
  swap_quarters(28, 0x00000000f0f0f0f0ull);
  u8* bytes = (u8*)&planes.words[(eight >> 3) * planes.count + 8 * byte] + (eight & 7);
  for (int n = 0; n < 8 / SHARERS; ++n) {
    const int plane = n * SHARERS + lane() % SHARERS;
    bytes[8 * plane] = flags >> 8 * plane;
  }
}

// Calls `visit(block, rows)` for each block that meets the chunk. `rows` has the bits of the chunk's own.
template <typename Visit>
DEVICE void each_block(const Chunk& chunk, Visit visit) {
#pragma unroll 1
  for (i64 first = chunk.begin; first < chunk.end; first = (first | 63) + 1)
    visit(first >> 6, ~0ull << (first & 63) & ~0ull >> maximum<i64>((first | 63) + 1 - chunk.end, 0));
}
