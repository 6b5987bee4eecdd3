// The grid of criteria. A criterion is an (area range, IoU threshold) pair: bit a * T + t of a row of W 64-bit words.
//
// An area is stored as its size class: its position among the E sorted ends of all ranges, with a class of its own for
// being exactly on an end, since ranges include both of theirs. Class 0 lies in no range.
#pragma once
#include "common/prelude.cuh"

struct Grid {
  i64 threshold_count;    // T
  i64 area_count;         // A
  i64 words;              // W
  i64 flag_bytes;         // of a stored row of criteria
  i64 edge_count;         // E
  const f64* thresholds;  // [T] ascending
  const u64* reached;     // [T + 1, W] the criteria that an IoU meets if it reaches this many thresholds
  const f64* edges;       // [E] ascending
  const u64* inside;      // [2E + 1, W] the criteria whose range holds this size class
  const i32* area_sizes;  // [A, 2] the first and the last size class of each range
};

DEVICE u16 size_class(const Grid& grid, f64 area) {
  const auto among = [&](i64 edges) {
    int size = 0;
    for (i64 edge = 0; edge < edges; ++edge) size += (grid.edges[edge] < area) + (grid.edges[edge] <= area);
    return size;
  };
  return grid.edge_count == 4 ? among(4) : among(grid.edge_count);  // The default, as a constant, unrolls the loop.
}

DEVICE u64 criteria_reached(const Grid& grid, f64 similarity, i64 word) {
  const i64 met = partition_point(0, grid.threshold_count, [&](i64 t) { return grid.thresholds[t] <= similarity; });
  return grid.reached[met * grid.words + word];
}

// Rows of criteria are stored in whole bytes and not in whole words, so the default grid takes 5 bytes.
DEVICE void store_criteria(const Grid& grid, u8* flags, i64 row, i64 word, u64 criteria) {
  u8* bytes = flags + row * grid.flag_bytes + 8 * word;
#pragma unroll 1
  for (i64 byte = 0; byte < minimum<i64>(8, grid.flag_bytes - 8 * word); ++byte) bytes[byte] = criteria >> 8 * byte;
}
