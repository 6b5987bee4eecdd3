// The evaluation grid. Each (area range, IoU threshold) pair is a lane: bit a * T + t of a row of W 64-bit words.
//
// An area is stored as its size class: its place among the E sorted ends of all ranges, with a class of its own for
// being exactly on an end, since ranges include both of theirs. Class 0 lies in no range.
#pragma once
#include "prelude.cuh"

struct Grid {
  i64 thresholds;          // T
  i64 areas;               // A
  i64 words;               // W
  i64 flag_bytes;          // stored bytes per row of lanes
  i64 edge_count;          // E
  const f64* floors;       // [T] the least IoU that meets each threshold, ascending
  const u64* reached;      // [T + 1, W] lanes met by an IoU that reaches this many floors
  const f64* edges;        // [E]
  const u64* inside;       // [2E + 1, W] lanes whose range holds this size class
  const i32* area_sizes;   // [A, 2] first and last size class of each range
};

// UNCOUNTED is pycocotools' object with id 0: it is used up by a match that then does not count.
// COUNTED_JOINTS is an object whose `num_keypoints` field is positive.
enum ObjectFlag { CROWD = 1, IGNORED = 2, UNCOUNTED = 4, COUNTED_JOINTS = 8 };

DEVICE u16 size_class(const Grid& grid, f64 area) {
  int size = 0;
  for (i64 edge = 0; edge < grid.edge_count; ++edge) size += (grid.edges[edge] < area) + (grid.edges[edge] <= area);
  return size;
}

DEVICE u64 lanes_reached(const Grid& grid, f64 similarity, i64 word) {
  return grid.reached[first_not(0, grid.thresholds, [&](i64 t) { return grid.floors[t] <= similarity; }) * grid.words + word];
}

// Rows of lanes are stored in whole bytes, not whole words: 5 bytes for the default grid.
DEVICE u64 load_lanes(const Grid& grid, const u8* flags, i64 row, i64 word) {
  const u8* bytes = flags + row * grid.flag_bytes + 8 * word;
  u64 lanes = 0;
  for (i64 byte = smaller<i64>(8, grid.flag_bytes - 8 * word); byte--;) lanes = lanes << 8 | bytes[byte];
  return lanes;
}

DEVICE void store_lanes(const Grid& grid, u8* flags, i64 row, i64 word, u64 lanes) {
  u8* bytes = flags + row * grid.flag_bytes + 8 * word;
  for (i64 byte = 0; byte < smaller<i64>(8, grid.flag_bytes - 8 * word); ++byte, lanes >>= 8) bytes[byte] = (u8)lanes;
}
